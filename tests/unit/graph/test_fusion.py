import numpy as np
import pytest

from kernwright import InvalidArgumentError
from kernwright.graph.passes.fusion import fuse
from kernwright.graph.passes.precision import converted
from tests.graphs import Sketch, assert_same, evaluate, sample_input, small_network

F16 = np.dtype("f2")


def hard_sigmoid(net, x, scale=1 / 6):
    return net.act(x, ("clamp", 0, 1), scale=float(np.float32(scale)), shift=0.5)


def spelled_out_hardswish(net, x):
    gate = net.act(net.map("add", x, net.constant(3)), "relu6")
    return net.map("div", net.map("mul", x, gate), net.constant(6))


def padded(net, before, **params):
    return net.call("pad", net.x, before=before, after=(0, 0, 1, 2), **params)


def dense(net, **params):
    return net.call("gemm", net.reshape(net.x, 2, -1), (100, 100), **params)


CASES = {
    "batch norm": (lambda net, y: net.act(net.norm(y), "relu"), ["conv2d"]),
    "per channel": (lambda net, y: net.map("sub", (4, 1, 1), net.map("mul", y, (1, 4, 1, 1))), ["conv2d"]),
    "per column": (lambda net, y: net.map("mul", y, (5,)), ["conv2d", "elementwise"]),
    "after an activation": (lambda net, y: net.norm(net.act(y, "relu")), ["conv2d", "batch_norm"]),
    "into batch norm": (lambda net, y: net.act(net.map("mul", net.norm(net.x), (4, 1, 1)), "relu"), ["batch_norm"]),
    "residual": (lambda net, y: net.act(net.map("add", net.x, net.norm(y)), "relu"), ["conv2d"]),
    "later residual": (lambda net, y: net.map("add", y, net.act(net.x, "relu")), ["elementwise", "conv2d"]),
    "scaled residual": (lambda net, y: net.norm(net.map("add", y, net.x)), ["conv2d", "batch_norm"]),
    "added to itself": (lambda net, y: net.map("add", y, y), ["conv2d", "elementwise"]),
    "read twice": (lambda net, y: net.map("sub", net.act(y, "relu"), y), ["conv2d", "elementwise", "elementwise"]),
    "silu": (lambda net, y: net.map("mul", net.act(y, "sigmoid"), y), ["conv2d"]),
    "hardswish": (lambda net, y: net.map("mul", y, hard_sigmoid(net, y)), ["conv2d"]),
    "hardswish spelled out": (spelled_out_hardswish, ["conv2d"]),
    "another slope": (
        lambda net, y: net.map("mul", y, hard_sigmoid(net, y, 0.2)),
        ["conv2d", "elementwise", "elementwise"],
    ),
    "hard sigmoid": (hard_sigmoid, ["conv2d"]),
    "zero pad": (lambda net, y: net.conv(padded(net, (0, 0, 0, 1)), 4, 3, stride=2), ["conv2d"]),
    "other pad": (lambda net, y: net.conv(padded(net, (0, 0, 1, 1), value=1), 4, 3), ["pad", "conv2d"]),
    "channel pad": (lambda net, y: net.conv(padded(net, (0, 1, 0, 0)), 4, 3), ["pad", "conv2d"]),
    "product": (
        lambda net, y: net.act(net.map("add", net.map("mul", dense(net, trans_b=True), (100,)), (100,)), "relu"),
        ["gemm"],
    ),
    "product's residual": (lambda net, y: net.map("add", dense(net, beta=0.0), net.reshape(net.x, 2, -1)), ["gemm"]),
}


@pytest.mark.parametrize("case", CASES)
def test_fusion_keeps_the_result_and_leaves_these_kernels(case):
    (build, kernels), net = CASES[case], Sketch(2, 4, 5, 5)
    graph = net.graph(build(net, net.conv(net.x, 4, 3)))
    fused, x = fuse(graph), sample_input(graph)
    assert [node.op for node in fused.nodes if node.op != "reshape"] == kernels
    assert_same(evaluate(fused, x), evaluate(graph, x))


def test_an_output_is_not_fused_away():
    net = Sketch(1, 4, 3, 3)
    y = net.conv(net.x, 4)
    graph = net.graph(y, net.act(y, "relu"))
    assert_same(evaluate(fuse(graph), sample_input(graph)), evaluate(graph, sample_input(graph)))


def test_f16_converts_all_but_the_ends_and_the_biases():
    graph = small_network()
    halves, x = converted(fuse(graph), F16), sample_input(graph)
    assert [node.op for node in halves.nodes].count("cast") == 3
    conv = next(node for node in halves.nodes if node.op == "conv2d")
    assert [value.dtype.name for value in conv.inputs.values()] == ["float16", "float16", "float32"]
    assert_same(evaluate(halves, x), evaluate(graph, x), 5e-3)


def test_a_constant_beyond_f16_is_refused():
    net = Sketch(4)
    with pytest.raises(InvalidArgumentError, match="beyond the range of f16"):
        converted(net.graph(net.map("max", net.x, net.constant([1e9] * 4))), F16)
