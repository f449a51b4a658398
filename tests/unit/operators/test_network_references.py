"""The references of the operators whose meaning is ONNX's, against onnxruntime. Kernels are judged by these."""

import itertools

import numpy as np
import pytest

import kernwright

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = np.random.default_rng(0).standard_normal((2, 8, 7, 10)).astype(np.float32)


def reference(name, **params):
    problem = kernwright.describe(name, X, **params)
    result = problem.op.reference(problem, {"x": X})
    assert result.shape == problem.output.shape
    return result


def judged(node_type, *constants, **attributes):
    names = ["" if value is None else f"constant{at}" for at, value in enumerate(constants)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(node_type, ["x", *names], ["y"], **attributes)],
        "one",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, X.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(value, name) for name, value in zip(names, constants, strict=True) if name],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]


def assert_close(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["max", "average", "average with padding"])
def test_pooling(kind):
    for kernel, stride, (top, bottom, left, right), dilation, ceil_mode in itertools.product(
        ((3, 3), (2, 3)), (2, 3), ((0, 0, 0, 0), (1, 1, 1, 1), (0, 1, 2, 0)), (1, 2), (False, True)
    ):
        attributes = {"kernel_shape": kernel, "strides": [stride] * 2, "dilations": [dilation] * 2}
        attributes.update(pads=[top, left, bottom, right], ceil_mode=ceil_mode)
        counted = kind.endswith("padding")
        expected = (
            judged("MaxPool", **attributes)
            if kind == "max"
            else judged("AveragePool", count_include_pad=counted, **attributes)
        )
        params = {"kernel": kernel, "stride": stride, "padding": (top, bottom, left, right), "dilation": dilation}
        got = reference("pool2d", kind=kind.split()[0], ceil_mode=ceil_mode, count_padding=counted, **params)
        assert_close(got, expected)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
@pytest.mark.parametrize("rounding", [None, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_resizing(coordinates, rounding):
    mode, rounding = "nearest" if rounding else "linear", rounding or "floor"
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    params = {"mode": mode, "coordinates": coordinates, "rounding": rounding}
    for size in ((14, 20), (1, 5), (23, 7), (13, 19)):
        expected = judged("Resize", None, None, np.array([2, 8, *size]), **attributes)
        assert_close(reference("resize", size=size, **params), expected)
    expected = judged("Resize", None, np.float32([1, 1, 0.6, 1.75]), **attributes)
    assert_close(reference("resize", size=(4, 17), scales=(0.6, 1.75), **params), expected)


@pytest.mark.parametrize("order", ["dcr", "crd"])
def test_depth_to_space(order):
    assert_close(
        reference("depth_to_space", block=2, order=order), judged("DepthToSpace", blocksize=2, mode=order.upper())
    )


def test_slices_are_python_s():
    got = reference("slice", starts=(None, -3, 2**63, 1), stops=(2**63, -1, -99, 8), steps=(1, None, -2, 3))
    assert_close(got, X[:, -3:-1, ::-2, 1:8:3])
    assert reference("slice", starts=(0, 5, 0, -99), stops=(2, 2, 7, None), steps=(1, 1, 1, -1)).shape == (2, 0, 7, 0)
