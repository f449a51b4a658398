import numpy as np
import pytest

from tests.graphs import Sketch, assert_like_onnxruntime, assert_same, random_graph
from tests.networks import interpret, kernels_of, run_onnxruntime


def kernels(net, *outputs):
    """The plan's operators, once it has given onnxruntime's results."""
    model = net.model(*outputs)
    assert_same(interpret(model, net.inputs), run_onnxruntime(model, net.inputs))
    return kernels_of(model, net.inputs)


def spelled_out_hardswish(net, x):
    return net("Div", net("Mul", x, net("Clip", net("Add", x, 3.0), 0.0, 6.0)), 6.0)


def spelled_out_gelu(net, x):
    return net("Mul", net("Mul", x, net("Add", net("Erf", net("Div", x, 2**0.5)), 1.0)), 0.5)


def spelled_out_layer_norm(net, x):
    centred = net("Sub", x, net("ReduceMean", x, [-1]))
    deviation = net("Sqrt", net("Add", net("ReduceMean", net("Pow", centred, 2.0), [-1]), 1e-5))
    return net("Add", net("Mul", net("Div", centred, deviation), x.shape[-1:]), x.shape[-1:])


def spelled_out_rms_norm(net, x):
    scale = net("Reciprocal", net("Sqrt", net("Add", net("ReduceMean", net("Pow", x, 2.0), [-1]), 1e-6)))
    return net("Mul", x.shape[-1:], net("Mul", x, scale))


def spelled_out_group_norm(net, x):
    groups = net("InstanceNormalization", net("Reshape", x, [0, 2, -1]), np.ones(2), np.zeros(2))
    return net("Add", net("Mul", net("Reshape", groups, list(x.shape)), (4, 1, 1)), (4, 1, 1))


def padded(net, before, *value):
    return net("Pad", net.x, [*before, 0, 0, 1, 2], *value)


def chain_of_ten(net, x):
    for op in ("Tanh", "Neg", "Exp", "Sqrt", "Sigmoid"):
        x = net("Mul", net(op, x), 0.5)
    return x


CASES = {
    "batch norm": (lambda net, y: net("Relu", net.norm(y)), ["conv2d"]),
    "per channel": (lambda net, y: net("Sub", (4, 1, 1), net("Mul", y, (1, 4, 1, 1))), ["conv2d"]),
    "per column": (lambda net, y: net("Mul", y, (5,)), ["conv2d"]),
    "after an activation": (lambda net, y: net.norm(net("Relu", y)), ["conv2d"]),
    "batch norm alone": (lambda net, y: net("Relu", net.norm(net.x)), ["batch_norm"]),
    "residual": (lambda net, y: net("Relu", net("Add", net.x, net.norm(y))), ["conv2d"]),
    "scaled residual": (lambda net, y: net.norm(net("Add", y, net.x)), ["conv2d"]),
    "read twice": (lambda net, y: net("Sub", net("Relu", y), y), ["conv2d"]),
    "silu": (lambda net, y: net("Mul", net("Sigmoid", y), y), ["conv2d"]),
    "hardswish": (spelled_out_hardswish, ["conv2d"]),
    "gelu": (spelled_out_gelu, ["conv2d"]),
    "through a reshape": (lambda net, y: net("Tanh", net("Flatten", y)), ["conv2d"]),
    "zero pad": (lambda net, y: net.conv(padded(net, (0, 0, 0, 1)), 4, 3, strides=[2, 2]), ["conv2d"]),
    "other pad": (lambda net, y: net.conv(padded(net, (0, 0, 1, 1), 1.0), 4, 3), ["pad", "conv2d"]),
    "channel pad": (lambda net, y: net.conv(padded(net, (0, 1, 0, 0)), 4, 3), ["pad", "conv2d"]),
    "linear with gelu": (lambda net, y: spelled_out_gelu(net, net.linear(net.x, 7)), ["gemm"]),
    "chain of ten": (lambda net, y: chain_of_ten(net, net.x), ["fused"]),
    "through a transpose": (lambda net, y: net("Exp", net("Transpose", net("Tanh", net.x))), ["fused"]),
    "layer norm": (lambda net, y: spelled_out_layer_norm(net, net.x), ["fused"]),
    "rms norm": (lambda net, y: spelled_out_rms_norm(net, net.x), ["fused"]),
    "group norm": (lambda net, y: net("Relu", spelled_out_group_norm(net, net.x)), ["fused"]),
}


@pytest.mark.parametrize("case", CASES)
def test_fusion_keeps_the_result_and_leaves_these_kernels(case):
    (build, wanted), net = CASES[case], Sketch(2, 4, 5, 5)
    assert kernels(net, build(net, net.conv(net.x, 4, 3))) == wanted


def test_an_output_is_not_fused_away():
    net = Sketch(1, 4, 3, 3)
    y = net.conv(net.x, 4)
    assert kernels(net, y, net("Relu", y)) == ["conv2d", "elementwise"]


def test_a_sum_and_its_norm_are_two_outputs_of_one_kernel():
    net = Sketch(3, 8)
    total = net("Add", net.x, net.input(net.inputs["x"][::-1].copy()))
    assert kernels(net, total, spelled_out_layer_norm(net, total)) == ["fused"]


def attention(net, x, mask):
    def heads(perm):
        return net("Transpose", net("Reshape", net.linear(x, 16), [2, 5, 4, 4]), perm=perm)

    scores = net("Div", net("MatMul", heads((0, 2, 1, 3)), heads((0, 2, 3, 1))), 2.0)
    y = net("MatMul", net("Softmax", mask(net, scores)), heads((0, 2, 1, 3)))
    return net.linear(net("Reshape", net("Transpose", y, perm=(0, 2, 1, 3)), [2, 5, 16]), 16)


MASKS = {
    "none": lambda net, scores: scores,
    "causal": lambda net, scores: net("Add", scores, np.triu(np.full((5, 5), -np.inf), 1)),
    "filled": lambda net, scores: net("Where", np.tri(5, dtype=bool), scores, -1e9),
    "given": lambda net, scores: net("Add", scores, net.input(np.float32([[[[0, 0, 0, -1e9, -1e9]]]] * 2))),
}


@pytest.mark.parametrize("norm", [spelled_out_layer_norm, spelled_out_rms_norm])
@pytest.mark.parametrize("mask", MASKS)
def test_a_pre_norm_block_is_seven_layers(mask, norm):
    net = Sketch(2, 5, 16)
    x = net("Add", net.x, attention(net, norm(net, net.x), MASKS[mask]))
    y = net("Add", x, net.linear(spelled_out_gelu(net, net.linear(norm(net, x), 32)), 16))
    assert kernels(net, y) == ["fused", "gemm", "attention", "gemm", "fused", "gemm", "gemm"]


@pytest.mark.parametrize(
    "seeds", [range(100), *(pytest.param(range(at, at + 300), marks=pytest.mark.slow) for at in (100, 400, 700))]
)
def test_random_graphs_keep_their_results(seeds):
    for seed in seeds:
        model, inputs = random_graph(seed, steps=10 + seed % 3 * 5)
        print(f"seed {seed}")
        assert_like_onnxruntime(interpret(model, inputs, ("nchw", "nhwc")[seed % 2]), model, inputs)


def test_random_graphs_would_show_a_small_error():
    caught = 0
    for seed in range(20):
        model, inputs = random_graph(seed)
        try:
            assert_like_onnxruntime([y * np.float32(1.001) for y in interpret(model, inputs)], model, inputs)
        except AssertionError:
            caught += 1
    assert caught >= 18


def test_a_linear_layer_on_pixels_takes_the_residual_of_an_image():
    net = Sketch(2, 8, 4, 4)
    x = net.conv(net.x, 8)
    y = net("Transpose", net.linear(net("Transpose", x, perm=(0, 2, 3, 1)), 8), perm=(0, 3, 1, 2))
    model = net.model(net("GlobalAveragePool", net.conv(net("Add", x, y), 8, 3)))
    assert_same(interpret(model, net.inputs, "nhwc"), run_onnxruntime(model, net.inputs))
    assert kernels_of(model, net.inputs, "nhwc") == ["transpose", "conv2d", "gemm", "conv2d", "reduce_mean"]
