"""A model converted to f16 stays close to its f32 results, also where halves alone would overflow or vanish."""

import numpy as np
import pytest

from kernwright import InvalidArgumentError
from tests.graphs import Sketch, assert_same, small_network
from tests.networks import interpret, planned, run_onnxruntime
from tests.unit.graph.test_fusion import attention, spelled_out_layer_norm


def standardized_image(net):
    return net.conv(net("Div", net("Sub", net("Add", net.x, 1000.0), np.full((4, 1, 1), 1000.0)), 0.01), 4)


def masked(value):
    mask = np.float32([0, 0, 0, value, value])
    return lambda net: attention(net, net("Reshape", net.x, [2, 5, 16]), lambda net, x: net("Add", x, net.input(mask)))


CASES = {
    "squares beyond f16": lambda net: net.linear(
        spelled_out_layer_norm(net, net("Mul", net.linear(net.x, 8), 500.0)), 4
    ),
    "a scale that would make weights subnormal": lambda net: net("Mul", net.linear(net("Mul", net.x, 1e4), 4), 1e-7),
    "weights beyond f16": lambda net: net("MatMul", net("Mul", net.x, 1e-2), net.rng.uniform(1e5, 2e5, (4, 3))),
    "a constant beyond f16": lambda net: net("Max", net.linear(net.x, 4), np.full(4, 1e9)),
    "a mean that cancels": standardized_image,
    "a mask of -1e9": masked(-1e9),
    "a mask of the lowest float": masked(np.finfo("f4").min),
}


@pytest.mark.parametrize("case", CASES)
def test_halves_stay_close(case):
    net = Sketch(2, 4, 5, 4)
    model = net.model(CASES[case](net))
    assert_same(interpret(model, net.inputs, dtype="f16"), run_onnxruntime(model, net.inputs), 1e-2)


def test_products_take_halves_and_the_ends_keep_their_type():
    model, inputs = small_network()
    steps = planned(model, inputs, dtype="f16", layout="nchw")[1].schedules["NCHW"].steps
    products = [step.problem for step in steps if step.problem.op.is_product]
    assert [problem.first_input.dtype.name for problem in products] == ["float16"] * 3
    assert products[0].inputs["bias"].dtype == np.float32
    assert_same(interpret(model, inputs, dtype="f16"), run_onnxruntime(model, inputs), 5e-3)


def overflowing():
    net = Sketch(3, 8)
    large = net("MatMul", net("Abs", net.x), np.full((8, 8), 3e4))
    return net.model(net("MatMul", large, net.rng.uniform(1e-3, 2e-3, (8, 2)))), net.inputs


def test_a_layer_that_overflows_can_be_kept_in_f32():
    model, inputs = overflowing()
    assert not np.isfinite(interpret(model, inputs, dtype="f16")[0]).all()
    for name in ("MatMul1", "MatMul*"):
        assert_same(interpret(model, inputs, dtype="f16", keep_f32=[name]), run_onnxruntime(model, inputs), 5e-3)
    with pytest.raises(InvalidArgumentError, match="a layer to keep in f32 is 'nothing'"):
        interpret(model, inputs, dtype="f16", keep_f32=["nothing"])
