"""Invalid calls of every operator. Each is refused before a device is needed, by an error that names the argument."""

import inspect
import re

import numpy as np
import pytest

import kernwright
from kernwright import TensorSpec, ops
from kernwright.api.describing import op_of, signature_of
from tests.calls import BYTES, CALLS

NAN, INF = float("nan"), float("inf")
_SIZES = [0, -1, 1.5, 2.0, True, None, "two", (), (1, 0), (1, 1, 1), (1.0, 1), {}, 2**70, np.ones(2)]
_MARGINS = [-1, 0.5, None, "full", (), (1, 1, 1), (0, -2), ((0, 0), (0,)), ((0, 0), 0), (0,) * 5, 2**70]
_REALS = [NAN, INF, 1e39, 10**400, None, "1", (1, 2), 1j]
_PER_AXIS = [None, 1, (1, 1, 1), (1,) * 5, (1, 1, 1, 1.0), (1, 1, 1, True), "1111"]
_FLAGS = [None, "no", 2, (True,)]
_WORDS = ["", "other", None, 3, ["NCHW"]]
_ACTIVATIONS = ["tanh", "", 3, (), "clamp", ("clamp", 1), ("clamp", 2, 1), ("clamp", NAN, 1), ("clamp", "a", "b")]
BAD_VALUES = {
    **dict.fromkeys(("stride", "dilation", "block", "size", "groups", "kernel"), _SIZES),
    **dict.fromkeys(("padding", "crop"), _MARGINS),
    **dict.fromkeys(("alpha", "beta", "kappa", "scale", "shift", "cubic_coefficient"), _REALS),
    **dict.fromkeys(("exclude_outside", "antialias", "causal"), _FLAGS),
    **dict.fromkeys(("scaled", "trans_a", "trans_b", "ceil_mode", "count_padding", "keepdims"), _FLAGS),
    **dict.fromkeys(("layout", "order", "kind", "function", "mode", "coordinates", "rounding"), _WORDS),
    **{name: [(0.5, 0)] for name in ("input_quant", "weight_quant", "output_quant", "a_quant", "b_quant")},
    "bits": [*_SIZES, 2, 5, 16],
    "arithmetic": _WORDS,
    "output_padding": [-1, 0.5, None, "one", (), (0, 0, 0), (0, -1), 2**70],
    "epsilon": [*_REALS, -1e-5],
    **{name: [None, "0", (0, 0), 1e39, 1j] for name in ("zero_point", "value")},
    **dict.fromkeys(("starts", "stops"), _PER_AXIS),
    **{name: [*_PER_AXIS, (0, 0, 0, -1), (0, 0, 0, None)] for name in ("before", "after")},
    "steps": [*_PER_AXIS[1:], (1, 1, 1, 0)],
    "axis": [4, -5, None, 1.0, True, (1,), "c"],
    "axes": [4, None, (0, 1, 2, 4), (0, 1, 3, -1), (0, 1, 2, 3.0), "hw"],
    "scales": [0, -1, NAN, (1, 1, 1), (1, None), "2"],
    "dtype": [None, "u8", "f64", "other", 3],
    "activation": [*_ACTIVATIONS, ("leaky_relu",), ("leaky_relu", NAN), ("leaky_relu", 1, 2), ("relu", 1), (1, 2)],
}
_ANY_RANK = ("elementwise", "reduce_mean", "softmax", "transpose", "slice", "pad", "cast")
#: Tensors that broadcast, or that have any number of leading axes.
_SEVERAL_RANKS = (("gemm", "c"), ("gemm_nbits", "a"), ("attention", "mask"), ("layer_norm", "x"), ("rms_norm", "x"))
TENSORS = [(name, tensor) for name in CALLS for tensor in CALLS[name][0]]
PARAMETERS = [
    (name, parameter.name)
    for name in CALLS
    for parameter in signature_of(op_of(name)).parameters.values()
    if parameter.kind is parameter.KEYWORD_ONLY
]


def describe(name, **changes):
    shapes, params = CALLS[name]
    specs = {tensor: TensorSpec(shape, "u8" if (name, tensor) in BYTES else "f32") for tensor, shape in shapes.items()}
    return kernwright.describe(getattr(ops, name), **{**specs, **params, **changes})


def assert_refused(name, blamed, **changes):
    with pytest.raises(kernwright.InvalidArgumentError) as caught:
        pytest.fail(f"{changes} gave {describe(name, **changes)}")
    message = str(caught.value)
    assert isinstance(caught.value, ValueError)
    assert re.search(rf"\b{blamed}\b", message), message
    assert "expected" in message
    assert len(message) < 300


@pytest.mark.parametrize(("name", "parameter"), PARAMETERS)
def test_a_wrong_parameter(name, parameter):
    default = signature_of(op_of(name)).parameters[parameter].default
    for value in BAD_VALUES[parameter]:
        if value is not None or default is not None:
            assert_refused(name, parameter, **{parameter: value})


@pytest.mark.parametrize(("name", "tensor"), TENSORS)
def test_what_is_no_tensor(name, tensor):
    for value in ("text", object(), [[1.0], [1.0, 2.0]], {"a": 1}, np.array([None])):
        assert_refused(name, tensor, **{tensor: value})
    if signature_of(op_of(name)).parameters[tensor].default is not None:
        assert_refused(name, tensor, **{tensor: None})


@pytest.mark.parametrize(
    ("name", "tensor"), [pair for pair in TENSORS if pair not in _SEVERAL_RANKS and pair[0] not in _ANY_RANK]
)
def test_a_wrong_rank(name, tensor):
    shape = CALLS[name][0][tensor]
    for wrong in ((), (4,), (4, 4), (1, *shape)) if len(shape) == 4 else ((), (6,) if len(shape) == 2 else (4, 4)):
        assert_refused(name, tensor, **{tensor: TensorSpec(wrong)})


@pytest.mark.parametrize(("name", "tensor"), TENSORS)
def test_a_wrong_type(name, tensor):
    computes = name in ("depthwise_conv2d", "lrn", "batch_norm", "gemm", "gemm_nbits", "conv2d")
    computes |= name in ("pool2d", "elementwise", "reduce_mean", "softmax", "cast")
    computes |= name in ("layer_norm", "rms_norm", "group_norm", "attention", "conv_transpose2d") and tensor != "mask"
    for dtype in ("complex128", "float64", "int64", "bool", "complex64") if computes else ("complex128",):
        assert_refused(name, tensor, **{tensor: TensorSpec(CALLS[name][0][tensor], dtype)})


@pytest.mark.parametrize(
    ("name", "blamed", "changes"),
    [
        ("depthwise_conv2d", "weights", {"weights": TensorSpec((5, 1, 3, 3))}),
        ("depthwise_conv2d", "weights", {"weights": TensorSpec((4, 4, 3, 3))}),
        ("depthwise_conv2d", "weights", {"weights": TensorSpec((4, 1, 0, 3))}),
        ("depthwise_conv2d", "weights", {"weights": TensorSpec((4, 1, 3, 3), "f16")}),
        ("depthwise_conv2d", "weights", {"layout": "NHWC"}),
        ("depthwise_conv2d", "(weights|kernel)", {"weights": TensorSpec((4, 1, 9, 9))}),
        ("depthwise_conv2d", "dilation", {"dilation": 9}),
        ("depthwise_conv2d", "bias", {"bias": TensorSpec(5)}),
        ("layer_norm", "x", {"x": TensorSpec(())}),
        ("layer_norm", "scale", {"x": TensorSpec((4, 4))}),
        ("rms_norm", "x", {"x": TensorSpec(())}),
        ("rms_norm", "axis", {"x": TensorSpec((6, 6))}),
        ("attention", "mask", {"mask": TensorSpec((1, 2, 4, 6, 5))}),
        ("attention", "mask", {"mask": TensorSpec((5, 6))}),
        ("space_to_batch", "block", {"block": 4}),
        ("space_to_batch", "padding", {"padding": "same"}),
        ("space_to_batch", "zero_point", {"x": TensorSpec((1, 1, 2, 2), "u8"), "zero_point": 256}),
        ("space_to_batch", "zero_point", {"x": TensorSpec((1, 1, 2, 2), "s8"), "zero_point": 0.5}),
        ("batch_to_space", "block", {"block": 3}),
        ("batch_to_space", "crop", {"crop": 4}),
        ("batch_to_space", "x", {"x": TensorSpec((4, 3, 3))}),
        ("reorg", "stride", {"stride": 4}),
        ("reorg", "stride", {"stride": (2, 2)}),
        ("reorg", "darknet", {"stride": 3, "order": "darknet"}),
        ("batch_norm", "mean", {"layout": "NHWC"}),
        ("batch_norm", "var", {"var": TensorSpec(3)}),
        ("batch_norm", "gamma", {"gamma": TensorSpec(1)}),
        ("gemm", "b", {"b": TensorSpec((5, 6))}),
        ("gemm", "b", {"b": TensorSpec((6, 6), "f16")}),
        ("gemm", "b", {"a": TensorSpec((2, 6, 6)), "b": TensorSpec((3, 6, 6))}),
        ("gemm", "c", {"c": TensorSpec((6, 5))}),
        ("pool2d", "kernel", {"kernel": 9}),
        ("elementwise", "b", {"b": TensorSpec(4)}),
        ("elementwise", "b", {"b": None}),
        ("elementwise", "b", {"function": "exp"}),
        ("reduce_mean", "axes", {"x": TensorSpec((2, 4, 0, 6))}),
        ("softmax", "axis", {"x": TensorSpec(())}),
        ("resize", "size", {"size": 2**16 + 1}),
        ("resize", "x", {"x": TensorSpec((1, 1, 0, 2))}),
        ("resize", "x", {"x": TensorSpec((1, 1, 2, 2), "u8"), "mode": "linear"}),
        ("depth_to_space", "block", {"block": 3}),
        ("transpose", "axes", {"axes": (1, 0)}),
        ("pad", "mode", {"x": TensorSpec((1, 1, 0, 2)), "mode": "edge"}),
        ("concat", "b", {"axis": 0}),
        ("concat", "b", {"b": TensorSpec((2, 1, 6, 6), "f16")}),
    ],
)
def test_arguments_that_do_not_fit_together(name, blamed, changes):
    assert_refused(name, blamed, **changes)


@pytest.mark.parametrize(
    ("blamed", "value"),
    [
        *[("input_quant", value) for value in (None, 0.5, (0, 0), (-1, 0), (NAN, 0), (1, 256), (1, 0.5), (1, 0, 0))],
        ("input_quant", ([0.5] * 4, 0)),
        ("weight_quant", ([0.5] * 3, 0)),
        ("weight_quant", ([0.5, 0.5, 0.5, 0], 0)),
        ("output_quant", (1e-60, 0)),
        ("output_quant", (1, -1)),
        ("activation", "sigmoid"),
        ("bias", TensorSpec(4, "f32")),
        ("weights", TensorSpec((4, 1, 3, 3), "f32")),
    ],
)
def test_a_wrong_quantization(blamed, value):
    tensors = {"x": TensorSpec((1, 4, 6, 6), "u8"), "weights": TensorSpec((4, 1, 3, 3), "u8")}
    valid = {**tensors, "bias": None, **dict.fromkeys(("input_quant", "weight_quant", "output_quant"), (0.5, 1))}
    assert describe("depthwise_conv2d", **valid).output.dtype == np.uint8
    assert_refused("depthwise_conv2d", blamed, **{**valid, blamed: value})


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_out(name):
    shape = describe(name).output.shape
    for out in (np.empty((1, *shape), "f4"), np.empty(shape, "f2"), np.empty(shape, "f4").tolist(), 3, "y"):
        assert_refused(name, "out", out=out)


@pytest.mark.parametrize("name", ops.__all__)
def test_the_function_has_its_definition_s_signature(name):
    def outline(signature):
        return [(one.name, one.kind, one.default) for one in signature.parameters.values()]

    common = [(extra, inspect.Parameter.KEYWORD_ONLY, None) for extra in ("out", "device")]
    assert outline(inspect.signature(getattr(ops, name))) == outline(signature_of(op_of(name))) + common


@pytest.mark.parametrize("name", ops.__all__)
def test_the_function_passes_every_argument_on(name, monkeypatch):
    monkeypatch.setattr(ops, "call", lambda *passed: passed)
    op, given = op_of(name), {argument: object() for argument in inspect.signature(getattr(ops, name)).parameters}
    called, tensors, params, out, device = getattr(ops, name)(**given)
    assert called is op
    assert {**dict(zip(op.tensors, tensors, strict=True)), **params, "out": out, "device": device} == given


def test_describe_names_an_unknown_argument_or_operator():
    with pytest.raises(kernwright.InvalidArgumentError, match=r"strides.*its arguments are x, stride"):
        describe("reorg", strides=2)
    with pytest.raises(kernwright.InvalidArgumentError, match="the operator"):
        kernwright.describe(np.add, TensorSpec(4))


def test_equal_calls_in_other_spellings_are_one_problem():
    spellings = [1, (1, 1), [1, 1, 1, 1], ((1, 1), [1, 1]), np.ones((2, 2), np.int32), np.int64(1), "SAME"]
    assert len({describe("depthwise_conv2d", padding=padding, layout="nchw") for padding in spellings}) == 1
