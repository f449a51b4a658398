"""The short forms of rounding for NVIDIA's GPUs, on ties and far outside the range. Elsewhere the PTX is emulated."""

from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, describe
from kernwright.core.dtypes import F32
from kernwright.core.epilogue import RESULT, Epilogue
from kernwright.core.expression import cast, constant, load
from kernwright.core.saturation import saturated
from kernwright.runtime.executor import Executor
from tests.device.test_integer_units import ptx_plans

HALVES = np.float32([*np.arange(-300, 300, 0.5), 5e6, -5e6, 2e7, -2e7, 1e30, -1e30, np.inf, -np.inf])


def computed(device, problem, inputs, mark, algorithm, **wanted):
    [(written, plan)] = ptx_plans(device, problem, algorithm, wanted=wanted)
    assert mark in written.launches[-1].source
    arrays = [*map(device.to_device, inputs), device.allocate(problem.output)]
    Executor(device, plan).run(arrays)
    return arrays[-1].get()


def finished(device, result, x, mark, width=8):
    """As the epilogue of a product that leaves x as it is."""
    a, b = np.float32([[1]]), x[None]
    problem = replace(describe("gemm", a, b), output=TensorSpec(b.shape, result.dtype), epilogue=Epilogue(result))
    return computed(device, problem, [a, b], mark, "direct", vector_width=width)[0]


@pytest.mark.parametrize(
    ("dtype", "zero", "bounds", "width"),
    [("u1", 77, (), 8), ("i1", -3, (), 4), ("i1", 4, (4, 100), 8), ("u1", 1, (), 2)],
)
def test_ties_go_to_even_before_the_zero_point_is_added(device, dtype, zero, bounds, width):
    result = saturated(load(RESULT), *(constant(own, np.dtype(dtype)) for own in (zero, *bounds)))
    expected = np.clip(np.rint(HALVES) + zero, *(bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max)))
    np.testing.assert_array_equal(finished(device, result, HALVES, "saturated_", width), expected)


def test_a_product_is_rounded_to_a_float_first(device):
    x, result = HALVES * np.float32(10), saturated(load(RESULT) * 0.1, constant(0, np.dtype("i1")))
    expected = np.clip(np.rint(x * np.float32(0.1)), -128, 127)
    np.testing.assert_array_equal(finished(device, result, x, "cvt.pack"), expected)


def test_a_value_that_is_dequantized_at_once(device):
    zero = constant(77, np.dtype("u1"))
    result = cast(saturated(load(RESULT), zero), F32) - cast(zero, F32)
    np.testing.assert_array_equal(finished(device, result, HALVES, "plus_large"), np.clip(np.rint(HALVES), -77, 178))


@pytest.mark.parametrize(("dtype", "zero"), [("u1", 101), ("i1", -128)])
def test_tensorflow_lite_s_two_roundings_with_any_bias(device, dtype, zero):
    scales = [0.25, 0.125, 0.3, 0.499, 1 / 3, 0.01, 2.0**-18, 0.25, 0.25, 2.0**-18, 2.0**-18, 0.002]
    bias = np.int32([-128, -128, -100, -150, -7, 40, 3 << 17, 2**31 - 300, 300 - 2**31, 2**30, -(2**30), -300])
    x, weights = np.arange(256).astype(dtype).repeat(12).reshape(1, 16, 16, 12), np.ones((1, 1, 1, 12), dtype)
    quants = {"input_quant": (1, 0), "weight_quant": (scales, 0), "output_quant": (1, zero)}
    problem = describe("depthwise_conv2d", x, weights, bias, layout="NHWC", **quants)
    expected = problem.op.reference(problem, {"x": x, "weights": weights, "bias": bias})
    np.testing.assert_array_equal(computed(device, problem, [x, weights, bias], "rescale_lifted", "dots"), expected)
