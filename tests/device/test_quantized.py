"""8-bit products and packed weights as a user calls them, against answers that are worked out here."""

import numpy as np
import pytest

import kernwright
from kernwright import ops
from kernwright.graph.checking import check
from kernwright.graph.inspection import layer_results
from tests.back_ends import device_with
from tests.networks import assert_agree
from tests.quantized_models import FORMS, float_model, plain_onnxruntime, quantized_form


@pytest.fixture(params=["opencl", "gles", "vulkan"])
def each_device(request):
    return device_with(request.param)


def whole(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("types", ["u1 u1", "u1 i1", "i1 u1", "i1 i1"])
def test_sums_are_exact_beyond_what_a_float_holds(each_device, types):
    a, b = (whole(shape, own, 1) for shape, own in zip(((2, 4001), (4001, 5)), types.split(), strict=True))
    a[0], b[:, 0] = np.iinfo(a.dtype).max, np.iinfo(b.dtype).max
    got = ops.gemm(a, b, a_quant=(1, 3), b_quant=(1, 6), device=each_device)
    np.testing.assert_array_equal(got, ((a.astype(int) - 3) @ (b.astype(int) - 6)).astype("i4"), strict=True)


@pytest.mark.parametrize(("rounding", "expected"), [("onnx", [-1, -1, 1, 1, 3, 3]), ("tflite", [-1, 0, 1, 2, 3, 4])])
def test_ties_with_an_odd_zero_point(each_device, rounding, expected):
    a, quants = np.int8([[-5], [-3], [-1], [1], [3], [5]]), {"a_quant": (1, 0), "b_quant": (1, 0)}
    got = ops.gemm(a, np.int8([[1]]), **quants, output_quant=(2, 1), rounding=rounding, device=each_device)
    assert got.ravel().tolist() == expected


def test_padding_reads_as_the_zero_point(each_device):
    x, weights = np.full((1, 3, 4, 4), 77, "u1"), whole((5, 3, 3, 3), "i1")
    assert not ops.conv2d(x, weights, padding=1, input_quant=(1, 77), weight_quant=(1, 4), device=each_device).any()


def test_calls_that_differ_in_their_scales_share_a_problem_but_not_a_result():
    a, b = whole((3, 8), "u1"), whole((8, 4), "i1")
    calls = [{"a_quant": (own, 9), "b_quant": ([1, 2, 3, own], 0), "output_quant": (900, 100)} for own in (0.5, 2)]
    assert len({kernwright.describe(ops.gemm, a, b, **own).config_id for own in calls}) == 1
    for own in calls:
        ratios = np.float32(own["a_quant"][0]) * np.float32(own["b_quant"][0]) / np.float32(900)
        expected = np.clip(np.rint(((a.astype(int) - 9) @ b).astype("f4") * ratios) + 100, 0, 255)
        np.testing.assert_array_equal(ops.gemm(a, b, **own, rounding="onnx"), expected)


def test_packed_weights_have_their_low_half_first(each_device):
    weights, a = np.zeros((1, 1, 8), "u1"), np.zeros((2, 16), "f4")
    weights[0, 0, 0], a[0, 0], a[1, 1] = 0x2F, 1, 1
    got = ops.gemm_nbits(a, weights, np.float32([[0.5]]), block=16, device=each_device)
    assert got.tolist() == [[(15 - 8) / 2], [(2 - 8) / 2]]


_QUICK = "images-QDQ-s8_s8"


@pytest.mark.parametrize("form", [own if own == _QUICK else pytest.param(own, marks=pytest.mark.slow) for own in FORMS])
@pytest.mark.thorough
def test_models(device, form, tmp_path):
    path, inputs = quantized_form(form, tmp_path)
    model = kernwright.load_onnx(path, device=device)
    assert_agree(model.run(inputs), plain_onnxruntime(path, inputs), 2e-2)
    assert check(model, path, inputs).agrees


def test_a_layer_can_start_from_given_values(device):
    model = float_model(
        "(float[2, 4] x) => (float[2, 4] y) { a = MatMul(x, w) y = MatMul(a, w) }", w=np.eye(4, dtype="f4")
    )
    given = np.arange(8, dtype="f4").reshape(2, 4)
    results = layer_results(kernwright.load_onnx(model, device=device), {"x": -given}, {"a": given})
    assert [got.tolist() for _, _, got in results] == [(-given).tolist(), given.tolist()]
