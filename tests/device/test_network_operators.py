"""What sampled conformance does not reach: special values, the ends of functions' ranges, and long sums."""

import numpy as np
import pytest

import kernwright
from kernwright import TensorSpec, ops
from kernwright.algorithms.variants import Variants
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.calls import assert_right
from tests.examples import as_gpu

NAN, INF = np.nan, np.inf


@pytest.fixture(params=["opencl", "gles"])
def device(request):
    return device_with(request.param)


def check(device, operator, *tensors, **params):
    got = operator(*tensors, **params, device=device)
    assert_right(got, operator, tensors, params)
    return got


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_max_pooling_keeps_nan_and_never_takes_the_padding(device, dtype):
    x = np.full((1, 3, 6, 8), -5, dtype)
    x[0, 0, 1, 3], x[0, 1] = NAN, -INF
    got = check(device, ops.pool2d, x, kernel=3, stride=2, padding=1)
    assert np.isnan(got).sum() == 4
    assert (got[0, 1:] == np.array([-INF, -5])[:, None, None]).all()


@pytest.mark.parametrize("function", ["max", "min", "pow", "prelu"])
def test_binary_functions_at_special_values(device, function):
    values = np.float32([NAN, -3, -2, -0.5, 0, 0.5, 1.5, 2, 3])
    check(device, ops.elementwise, values[:, None], values, function=function)


@pytest.mark.parametrize("function", ["tanh", "erf", "softplus"])
def test_spelled_out_functions_are_precise_everywhere(device, function):
    sizes = np.geomspace(1e-8, 80, 500)
    a = np.float32([*-sizes, *sizes, 0, 1e30, -1e30, INF, -INF, NAN])
    problem = kernwright.describe(ops.elementwise, a, function=function)
    expected = problem.op.reference(problem, {"a": a})
    np.testing.assert_allclose(ops.elementwise(a, function=function, device=device), expected, rtol=1e-5, atol=1e-37)


def test_softmax_neither_overflows_nor_hides_a_nan(device):
    x = np.tile(np.float32([1, 2, 3, 4, 5]), (5, 8))
    x[0] += 1e4
    x[1, ::2], x[2, 7], x[3] = -INF, NAN, -INF
    got = check(device, ops.softmax, x)
    assert np.isnan(got).all(axis=1).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("length", [300_007, 2**20])
def test_a_long_mean_does_not_drift(device, length):
    check(device, ops.reduce_mean, np.full(length, 0.1, np.float32), axes=0)


def test_f16_is_summed_in_f32(device):
    assert ops.reduce_mean(np.full((2, 100), 60000, np.float16), axes=1, device=device).tolist() == [[60000]] * 2


def test_in_place_with_broadcasting(device):
    a, b = np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.float32([[1], [2], [3]])
    a_dev = device.to_device(a)
    np.testing.assert_array_equal(ops.elementwise(b, a_dev, function="sub", out=a_dev).get(), b - a)


def test_empty_inputs_and_margins_wider_than_the_tensor(device):
    x = np.arange(6, dtype=np.int16).reshape(2, 3)
    np.testing.assert_array_equal(ops.concat(x[:, :0], x, axis=1, device=device), x)
    assert ops.pad(x[:0], before=(1, 0), after=(0, 1), value=7, device=device).tolist() == [[7] * 4]
    got = ops.pad(x, before=(0, 7), after=(3, 9), mode="reflect", device=device)
    np.testing.assert_array_equal(got, np.pad(x, ((0, 3), (7, 9)), "reflect"))


@pytest.mark.parametrize(
    ("name", "shapes", "params", "algorithm"),
    [
        ("reduce_mean", [(2, 128, 7, 7)], {"axes": (2, 3)}, "staged"),
        ("reduce_mean", [(1, 48, 48, 6)], {"axes": (1, 2)}, "split"),
        ("elementwise", [(2, 12, 7, 7), (2, 12, 1, 1)], {"function": "mul"}, "flat"),
        ("transpose", [(2, 64, 8, 8)], {"axes": (0, 2, 3, 1)}, "crosswise"),
    ],
)
def test_the_algorithms_that_small_examples_seldom_get(device, name, shapes, params, algorithm):
    problem = kernwright.describe(name, *map(TensorSpec, shapes), **params)
    variants = Variants(problem, as_gpu(device.info))
    (config,) = (config for config in variants.starting_points() if config["algorithm"] == algorithm)
    verifier = Verifier(device, Fixture.of(problem), misaligned=True)
    assert verifier.fault(*verifier.load(variants.plan(config))) is None
