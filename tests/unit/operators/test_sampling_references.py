"""The references of transposed convolution, resizing, grid sampling and the recurrences, against onnxruntime."""

import itertools

import numpy as np
import pytest

from kernwright import InvalidArgumentError, TensorSpec, describe
from kernwright.operators import ALL_OPERATORS

helper = pytest.importorskip("onnx.helper")
onnxruntime = pytest.importorskip("onnxruntime")


def random(*shape, reach=1):
    return np.random.default_rng(shape).uniform(-reach, reach, shape).astype(np.float32)


def theirs(kind, inputs, outputs=1, **attributes):
    """The outputs of one node. An input of None is left out."""
    names = ["" if array is None else f"in{at}" for at, array in enumerate(inputs)]
    given = {name: array for name, array in zip(names, inputs, strict=True) if name}
    results = [f"out{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(own.dtype), None)
            for name, own in given.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)


def assert_agrees(expected, name, *tensors, **params):
    op = ALL_OPERATORS[name]
    problem = describe(op, *tensors, **params)
    ours = op.references(
        problem, {name: own for name, own in zip(op.tensors, tensors, strict=False) if own is not None}
    )
    assert [own.shape for own in ours] == [spec.shape for spec in problem.outputs.values()]
    for own, other in zip(ours, expected, strict=True):
        np.testing.assert_allclose(own, other, atol=2e-5)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "extra", "dilation", "groups"),
    [
        ((4, 4), (2, 2), (1, 1, 1, 1), (0, 0), (1, 1), 1),
        ((3, 2), (2, 3), (0, 1, 2, 0), (1, 2), (2, 1), 2),
        ((3, 3), (1, 2), (1, 1, 0, 3), (0, 1), (1, 3), 6),
    ],
)
def test_conv_transpose(kernel, stride, padding, extra, dilation, groups):
    tensors = random(2, 6, 5, 4), random(6, 2, *kernel), random(2 * groups)
    pads = [*padding[::2], *padding[1::2]]
    expected = theirs(
        "ConvTranspose", tensors, strides=stride, pads=pads, output_padding=extra, dilations=dilation, group=groups
    )
    window = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation, "groups": groups}
    assert_agrees(expected, "conv_transpose2d", *tensors, **window)
    last = [tensor.transpose(0, 2, 3, 1).copy() for tensor in (*tensors[:2], *expected)]
    assert_agrees(last[2:], "conv_transpose2d", *last[:2], tensors[2], **window, layout="NHWC")


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, coordinates):
    x, flags = random(1, 2, 11, 9), (False, True) if mode != "nearest" else (False,)
    for scales, antialias, exclude in itertools.product([(0.375, 0.625), (1.75, 2.5), (0.625, 1.5)], flags, flags):
        if exclude and mode == "linear" and not antialias:
            continue  # onnxruntime refuses it.
        shared = {"mode": mode, "antialias": antialias, "exclude_outside": exclude}
        inputs = x, None, np.float32([1, 1, *scales])
        expected = theirs("Resize", inputs, **shared, coordinate_transformation_mode=coordinates, cubic_coeff_a=-0.6)
        own = {"size": expected[0].shape[2:], "scales": scales, "coordinates": coordinates, "cubic_coefficient": -0.6}
        assert_agrees(expected, "resize", x, **shared, **own)


def test_options_of_resize_that_change_nothing_leave_the_config_id():
    x, options = TensorSpec((1, 3, 8, 8)), {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}
    for call in ({"size": 16, "mode": "linear"}, {"size": 4}):
        assert describe("resize", x, **call, **options) == describe("resize", x, **call)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding_mode):
    x, grid = random(2, 3, 5, 8), random(2, 9, 11, 2, reach=3.5)
    grid[:, :3] = np.rint(grid[:, :3] * 4) / 8  # These lie on pixels, or halfway between them.
    for align_corners in (False, True):
        params = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        assert_agrees(theirs("GridSample", (x, grid), **params), "grid_sample", x, grid, **params)


ONNX_NAMES = {
    "hard_sigmoid": "HardSigmoid",
    **{name: name.title() for name in ("sigmoid", "tanh", "relu", "softplus", "softsign")},
}
LENGTHS = np.int32([5, 2, 0])


def recurrent_tensors(gates, direction):
    """ONNX's X, W, R and B, and X times the transpose of W."""
    count = 2 if direction == "bidirectional" else 1
    x, w, r, b = random(5, 3, 6), random(count, gates * 4, 6), random(count, gates * 4, 4), random(count, gates * 8)
    return (x, w, r, b), np.einsum("tbi,dgi->tbdg", x, w), random(count, 3, 4)


def as_attributes(params):
    names = params.get("activations")
    return {**params, "hidden_size": 4, "activations": names and [ONNX_NAMES[name] for name in names]}


@pytest.mark.parametrize(
    "params",
    [
        {"direction": "forward"},
        {"direction": "reverse", "clip": 0.5},
        {"direction": "bidirectional", "input_forget": True},
        {
            "direction": "bidirectional",
            "activations": ("hard_sigmoid", "softsign", "relu", "sigmoid", "tanh", "softplus"),
        },
    ],
)
def test_lstm(params):
    (x, w, r, b), projected, hidden = recurrent_tensors(4, params["direction"])
    projected += b[:, :16] + b[:, 16:]
    for hidden_, cell, lengths, peepholes in [(None,) * 4, (hidden, 2 * hidden[:, ::-1], LENGTHS, random(len(w), 12))]:
        expected = theirs("LSTM", (x, w, r, b, lengths, hidden_, cell, peepholes), 3, **as_attributes(params))
        assert_agrees(expected, "lstm", projected, r.swapaxes(1, 2), hidden_, cell, lengths, peepholes, **params)


@pytest.mark.parametrize("linear_before_reset", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {"direction": "forward"},
        {"direction": "reverse", "clip": 0.5},
        {"direction": "bidirectional", "activations": ("hard_sigmoid", "softsign", "sigmoid", "relu")},
    ],
)
def test_gru(params, linear_before_reset):
    params = {**params, "linear_before_reset": linear_before_reset}
    (x, w, r, b), projected, first = recurrent_tensors(3, params["direction"])
    projected += b[:, :12] + b[:, 12:] * (np.arange(12) < 8)
    for hidden, lengths in [(None, None), (first, LENGTHS)]:
        expected = theirs("GRU", (x, w, r, b, lengths, hidden), 2, **as_attributes(params))
        assert_agrees(expected, "gru", projected, r.swapaxes(1, 2), b[:, 20:], hidden, lengths, **params)


@pytest.mark.parametrize(
    ("name", "shapes", "params", "cause"),
    [
        ("conv_transpose2d", [(1, 4, 3, 3), (3, 2, 2, 2)], {}, "shape of weights"),
        ("conv_transpose2d", [(1, 4, 3, 3), (4, 2, 2, 2)], {"stride": 2, "output_padding": 2}, "output_padding"),
        ("conv_transpose2d", [(1, 4, 3, 3), (4, 2, 2, 2)], {"padding": 2}, "padding"),
        ("resize", [(1, 1, 8, 8)], {"size": 4, "mode": "cubic", "cubic_coefficient": 100}, "cubic_coefficient"),
        ("resize", [(1, 1, 8, 8)], {"size": 4, "mode": "linear", "antialias": True, "scales": 1e-7}, "scales"),
        ("grid_sample", [(2, 1, 8, 8), (1, 4, 4, 2)], {}, "shape of grid"),
        ("lstm", [(2, 1, 1, 8), (1, 2, 8)], {"direction": "bidirectional"}, "shape of x"),
        ("gru", [(2, 1, 1, 6), (1, 2, 6)], {"activations": ("tanh",)}, "activations"),
        ("gru", [(2, 1, 1, 6), (1, 6, 2)], {}, "shape of weights"),
    ],
)
def test_a_bad_call_is_told_its_cause(name, shapes, params, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        describe(ALL_OPERATORS[name], *map(TensorSpec, shapes), **params)
