"""Imported graphs give the right answers when run by their operators' references."""

import numpy as np
import onnx
import pytest
from onnx import helper

from kernwright import InvalidArgumentError, UnsupportedError
from kernwright.bench.architectures import build
from kernwright.graph.onnx_import import read_onnx
from tests import node_cases
from tests.networks import (
    FULL,
    LIGHT,
    TINY,
    assert_agree,
    interpret,
    network,
    random_inputs,
    run_onnxruntime,
    saved,
    small_model,
)


def checked(model, folder, shapes=None, tolerance=1e-5):
    path = saved(model, folder)
    graph = read_onnx(path, shapes)
    inputs = random_inputs(graph)
    assert_agree(interpret(graph, inputs), run_onnxruntime(path, inputs), tolerance)
    return graph


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("op", [op for op in node_cases.OPERATORS if op != "Swish" or onnx.defs.has(op)])
def test_node_tests_of_onnx(op, tmp_path):
    assert node_cases.runnable(op)
    for case in node_cases.cases_of(op):
        model, inputs, expected = node_cases.prepared(case)
        if node_cases.reason(case, node_cases.REFUSED):
            with pytest.raises(UnsupportedError, match=op):
                read_onnx(saved(model, tmp_path))
        elif not node_cases.reason(case, node_cases.LEFT_OUT):
            node_cases.assert_passes(case, interpret(read_onnx(saved(model, tmp_path)), inputs), expected)


_QUICK = (*TINY, "mobilenet_v2", "mobilenet_v3", "efficientnet_b0", "resnet18", "shufflenet", "inception_v1")


@pytest.mark.parametrize("name", [*_QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in FULL if n not in _QUICK)])
def test_architectures(name, tmp_path):
    checked(network(name) if name in LIGHT else network(name, batch=2, size=64), tmp_path)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(InvalidArgumentError, match="mobilenet_v2, resnet18"):
        build("lenet")


_IMAGE = "(float[2,4,7,6] x) => (y)"
_SIGNAL = "(float[2,4,9] x) => (y)"
_FORMS = {
    "softmax over merged axes": (9, _IMAGE, "y = Softmax(x)"),
    "softmax from a later axis": (11, _IMAGE, "y = LogSoftmax<axis=-2>(x)"),
    "clip by attributes": (9, _IMAGE, "y = Clip<min=-0.5, max=0.25>(x)"),
    "clip on one side": (9, _IMAGE, "y = Clip<max=0.25>(x)"),
    "clip by constants": (13, _IMAGE, 'y = Clip(x, "", half)'),
    "slice by attributes": (9, _IMAGE, "y = Slice<starts=[1,-3], ends=[3,99], axes=[1,3]>(x)"),
    "slice backwards from far before": (13, _IMAGE, "y = Slice(x, far, far, two, back)"),
    "slice backwards to the start": (13, _IMAGE, "y = Slice(x, back, far, two, back)"),
    "pad by attributes": (9, _IMAGE, "y = Pad<pads=[0,0,1,2,0,1,0,3], value=1.5>(x)"),
    "pad that also crops": (9, _IMAGE, 'y = Pad<pads=[0,0,-1,2,0,0,2,-2], mode="edge">(x)'),
    "split by attribute": (11, _IMAGE, "a, b = Split<axis=1, split=[1,3]>(x) y = Concat<axis=1>(b, a, x)"),
    "squeeze by attributes": (11, _IMAGE, "a = Unsqueeze<axes=[-1,0]>(x) y = Squeeze<axes=[0]>(a)"),
    "upsample by attribute": (7, _IMAGE, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)"),
    "linear upsample": (9, _IMAGE, 'y = Upsample<mode="linear">(x, up)'),
    "first resize, up": (10, _IMAGE, "y = Resize(x, up)"),
    "first resize, down": (10, _IMAGE, "y = Resize(x, down)"),
    "resize with empty inputs": (11, _IMAGE, 'y = Resize<mode="linear">(x, none, none, sizes)'),
    "resize that keeps the shape": (13, _IMAGE, 'y = Resize<mode="linear">(x, "", slight)'),
    "resize of a signal": (13, _SIGNAL, 'y = Resize<mode="linear">(x, "", longer)'),
    "mean by attribute": (13, _IMAGE, "y = ReduceMean<axes=[-1,1], keepdims=0>(x)"),
    "same padding, lower": (11, _IMAGE, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,1], group=2>(x, filters)'),
    "same padding, upper": (11, _IMAGE, 'y = Conv<auto_pad="SAME_UPPER", strides=[3,2], group=2>(x, filters)'),
    "uneven padding": (11, _IMAGE, "y = Conv<pads=[0,1,2,3], dilations=[2,1], group=2>(x, filters)"),
    "convolution of a signal": (11, _SIGNAL, "y = Conv<pads=[2,1], strides=[2], dilations=[2]>(x, taps, four)"),
    "pool in ceil mode": (11, _IMAGE, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)"),
    "LRN's pool": (11, "(float[2,1,8,3,4] x) => (y)", "y = AveragePool<kernel_shape=[5,1,1]>(x)"),
    "norm of a signal": (15, _SIGNAL, "y = BatchNormalization(x, four, four, four, four)"),
    "norm of vectors": (15, "(float[3,4] x) => (y)", "y = BatchNormalization(x, four, four, four, four)"),
    "numbers on either side": (13, _IMAGE, "a = Sub(half, x) b = Div(a, half) c = Sub(b, half) y = Mul(half, c)"),
    "a number of higher rank": (13, "(float[3] x) => (y)", "y = Add(x, boxed)"),
    "slopes by channel": (9, _IMAGE, "y = PRelu(x, slopes)"),
    "one index": (13, _IMAGE, "y = Gather<axis=2>(x, last)"),
    "channels reversed": (13, _IMAGE, "y = Gather<axis=1>(x, reverse)"),
    "an unused mask": (9, _IMAGE, "a, mask = Dropout<ratio=0.5>(x) y = Relu(a)"),
    "halves": (13, "(float16[2,4,7,6] x) => (y)", "a = Conv<group=2>(x, halves) b = Relu(a) y = Cast<to=1>(b)"),
}
_WEIGHTS = {
    "half": np.float32(0.5),
    "boxed": np.float32([[[2]]]),
    "far": [-99],
    "two": [2],
    "back": [-1],
    "last": -1,
    "reverse": np.int32([2, 1, 0]),
    "none": np.float32([]),
    "sizes": [2, 4, 10, 5],
    "up": np.float32([1, 1, 1.5, 2]),
    "down": np.float32([1, 1, 0.6, 0.7]),
    "slight": np.float32([1, 1, 1.1, 1.1]),
    "longer": np.float32([1, 1, 2.5]),
    "four": np.float32([0.5, 1, 2, 3]),
    "slopes": noise(4, 1, 1),
    "filters": noise(6, 2, 2, 3),
    "halves": noise(6, 2, 2, 3, dtype=np.float16),
    "taps": noise(4, 4, 3),
}


@pytest.mark.parametrize("form", _FORMS)
def test_forms_that_the_node_tests_lack(form, tmp_path):
    opset, signature, body = _FORMS[form]
    model = small_model(f"{signature} {{ {body} }}", opset, **_WEIGHTS)
    checked(model, tmp_path, tolerance=2e-3 if form == "halves" else 1e-5)


def test_shape_arithmetic_leaves_no_nodes(tmp_path):
    """A channel shuffle as PyTorch traces it. The Relu is needed for its shape alone."""
    text = """(float[N,6,H,W] x) => (y) {
        r = Relu(x) shape = Shape(r) c = Gather(shape, one) part = Div(c, two) parts = Unsqueeze(part, zeros)
        n = Slice(shape, zeros, ones) area = Slice(shape, twos, end) split = Concat<axis=0>(n, twos, parts, area)
        a = Reshape(x, split) b = Transpose<perm=[0,2,1,3,4]>(a) y = Reshape(b, shape)
    }"""
    model = small_model(text, one=1, two=2, zeros=[0], ones=[1], twos=[2], end=[2**63 - 1])
    graph = checked(model, tmp_path, {"x": np.array([3, 6, 4, 5])})
    assert [(node.op, node.output.name) for node in graph.nodes] == [
        ("reshape", "a"),
        ("transpose", "b"),
        ("reshape", "y"),
    ]


@pytest.mark.parametrize(("batch", "ops"), [(1, ["elementwise", "reshape"]), (2, ["elementwise"])])
def test_a_branch_on_a_shape_is_taken_at_load(batch, ops, tmp_path):
    text = """(float[N,3] x) => (y) {
        a = Relu(x) n = Shape<end=1>(x) single = Equal(n, ones)
        y = If<then_branch = t () => (p) { p = Squeeze(a, zeros) }, else_branch = e () => (q) { q = Add(x, w) }>(single)
    }"""
    graph = checked(small_model(text, ones=[1], zeros=[0], w=noise(3)), tmp_path, {"x": (batch, 3)})
    assert [node.op for node in graph.nodes] == ops


def test_arithmetic_on_weights_is_done_at_load(tmp_path):
    text = """(float[1,2,5,5] x) => (y) {
        mean = ReduceMean<axes=[1,2,3]>(w) centred = Sub(w, mean) a = Tanh(centred) b = Pad(a, pads) y = Conv(x, b)
    }"""
    graph = checked(small_model(text, w=noise(3, 2, 2, 2), pads=[0, 0, 1, 1, 0, 0, 0, 0]), tmp_path)
    assert [node.op for node in graph.nodes] == ["conv2d"]


def test_a_dynamic_batch_is_one_unless_another_input_sets_it(tmp_path):
    path = saved(small_model("(float[N,3] a, float[N,3] b, float[?,3] c) => (y) { y = Sum(a, b, c) }"), tmp_path)
    assert [value.shape for value in read_onnx(path).inputs] == [(1, 3)] * 3
    assert [value.shape for value in read_onnx(path, {"b": [5, 3]}).inputs] == [(5, 3), (5, 3), (1, 3)]


def test_dead_nodes_need_not_be_supported(tmp_path):
    graph = checked(small_model("(float[3] x) => (y) { dead = Sin(x) y = Relu(x) }"), tmp_path)
    assert len(graph.nodes) == 1


def test_outputs_may_be_inputs_constants_or_each_other(tmp_path):
    text = "(float[3] x) => (z, same, w, y) { y = Relu(x) z = Identity(y) same = Identity(x) w = Add(k, k) }"
    graph = checked(small_model(text, k=noise(2)), tmp_path)
    assert list(graph.outputs) == ["z", "same", "w", "y"]
    assert len(graph.nodes) == 1


def test_nodes_may_come_in_any_order(tmp_path):
    graph = checked(small_model("(float[3] x) => (y) { y = Neg(b) b = Exp(a) a = Abs(x) }"), tmp_path)
    assert [node.output.name for node in graph.nodes] == ["a", "b", "y"]


def test_functions_are_inlined(tmp_path):
    model = small_model("(float[3] x) => (y) { y = own.Block(x) }")
    model.opset_import.append(helper.make_opsetid("own", 1))
    function = '<domain: "own", opset_import: ["": 17]> Block (a) => (c) { b = Tanh(a) c = Add(a, b) }'
    model.functions.append(onnx.parser.parse_function(function))
    assert len(checked(model, tmp_path).nodes) == 2
