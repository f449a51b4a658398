"""Imported graphs give the right answers when their plans are run by the operators' references."""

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
from tests.onnx_forms import FORMS, form_model, noise


def checked(model, folder, shapes=None, tolerance=1e-5):
    path = saved(model, folder)
    graph = read_onnx(path, shapes)
    inputs = random_inputs(graph)
    expected = run_onnxruntime(path, inputs)
    for layout in ("nchw", "nhwc"):
        assert_agree(interpret(path, inputs, layout), expected, tolerance)
    return graph


def check_case(case, match):
    model, inputs, expected = node_cases.prepared(case)
    if node_cases.reason(case, node_cases.REFUSED):
        with pytest.raises(UnsupportedError, match=match):
            interpret(model, inputs)
    elif not node_cases.reason(case, node_cases.LEFT_OUT):
        node_cases.assert_passes(case, interpret(model, inputs), expected)


@pytest.mark.parametrize("op", node_cases.OPERATORS)
def test_node_tests_of_onnx(op):
    assert node_cases.runnable(op)
    for case in node_cases.cases_of(op):
        check_case(case, op)


def test_node_tests_that_are_spelled_out():
    cases = node_cases.expanded_cases()
    assert len(cases) > 100
    for case in cases:
        check_case(case, "cannot run")


_QUICK = (*TINY, "mobilenet_v2", "mobilenet_v3", "efficientnet_b0", "resnet18", "shufflenet", "inception_v1")


@pytest.mark.parametrize("name", [*_QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in FULL if n not in _QUICK)])
@pytest.mark.thorough
def test_architectures(name, tmp_path):
    checked(network(name) if name in LIGHT else network(name, batch=2, size=64), tmp_path)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(InvalidArgumentError, match="mobilenet_v2, resnet18"):
        build("lenet")


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_the_node_tests_lack(form, tmp_path):
    model, tolerance = form_model(form)
    checked(model, tmp_path, tolerance=tolerance)


def test_shape_arithmetic_leaves_no_nodes(tmp_path):
    """A channel shuffle as PyTorch traces it. The Relu is needed for its shape alone."""
    text = """(float[N,6,H,W] x) => (y) {
        r = Relu(x) shape = Shape(r) c = Gather(shape, one) part = Div(c, two) parts = Unsqueeze(part, zeros)
        n = Slice(shape, zeros, ones) area = Slice(shape, twos, end) split = Concat<axis=0>(n, twos, parts, area)
        a = Reshape(x, split) b = Transpose<perm=[0,2,1,3,4]>(a) y = Reshape(b, shape)
    }"""
    model = small_model(text, one=1, two=2, zeros=[0], ones=[1], twos=[2], end=[2**63 - 1])
    graph = checked(model, tmp_path, {"x": np.array([3, 6, 4, 5])})
    assert not graph.nodes


@pytest.mark.parametrize(("batch", "name"), [(1, "a"), (2, "q")])
def test_a_branch_on_a_shape_is_taken_at_load(batch, name, tmp_path):
    text = """(float[N,3] x) => (y) {
        a = Relu(x) n = Shape<end=1>(x) single = Equal(n, ones)
        y = If<then_branch = t () => (p) { p = Squeeze(a, zeros) }, else_branch = e () => (q) { q = Add(x, w) }>(single)
    }"""
    graph = checked(small_model(text, ones=[1], zeros=[0], w=noise(3)), tmp_path, {"x": (batch, 3)})
    assert [node.name for node in graph.nodes] == [name]


def test_arithmetic_on_weights_is_done_at_load(tmp_path):
    text = """(float[1,2,5,5] x) => (y) {
        mean = ReduceMean<axes=[1,2,3]>(w) centred = Sub(w, mean) a = Tanh(centred) b = Pad(a, pads) y = Conv(x, b)
    }"""
    graph = checked(small_model(text, w=noise(3, 2, 2, 2), pads=[0, 0, 1, 1, 0, 0, 0, 0]), tmp_path)
    assert [node.op.name for node in graph.nodes] == ["conv2d"]


def test_a_dynamic_batch_is_one_unless_another_input_sets_it(tmp_path):
    path = saved(small_model("(float[N,3] a, float[N,3] b, float[?,3] c) => (y) { y = Sum(a, b, c) }"), tmp_path)
    assert [value.shape for value in read_onnx(path).inputs] == [(1, 3)] * 3
    assert [value.shape for value in read_onnx(path, {"b": [5, 3]}).inputs] == [(5, 3), (5, 3), (1, 3)]


def test_dead_nodes_need_not_be_supported(tmp_path):
    graph = checked(small_model("(float[3,3] x) => (y) { dead = Det(x) y = Relu(x) }"), tmp_path)
    assert len(graph.nodes) == 1


def test_outputs_may_be_inputs_constants_or_each_other(tmp_path):
    text = "(float[3] x) => (z, same, w, y) { y = Relu(x) z = Identity(y) same = Identity(x) w = Add(k, k) }"
    graph = checked(small_model(text, k=noise(2)), tmp_path)
    assert list(graph.outputs) == ["z", "same", "w", "y"]
    assert len(graph.nodes) == 1


def test_nodes_may_come_in_any_order(tmp_path):
    graph = checked(small_model("(float[3] x) => (y) { y = Neg(b) b = Exp(a) a = Abs(x) }"), tmp_path)
    assert [node.writes[0].name for node in graph.nodes] == ["a", "b", "y"]


def test_functions_are_inlined(tmp_path):
    model = small_model("(float[3] x) => (y) { y = own.Block(x) }")
    model.opset_import.append(helper.make_opsetid("own", 1))
    function = '<domain: "own", opset_import: ["": 17]> Block (a) => (c) { b = Tanh(a) c = Add(a, b) }'
    model.functions.append(onnx.parser.parse_function(function))
    assert len(checked(model, tmp_path).nodes) == 2
