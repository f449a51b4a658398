"""Values and shapes at the ends of their ranges, on every back end."""

import numpy as np
import pytest

import kernwright
from kernwright import ops
from tests.back_ends import device_with

Sketch = pytest.importorskip("tests.graphs").Sketch
INF, NAN = np.inf, np.nan


@pytest.fixture(params=["opencl", "gles", "vulkan"])
def device(request):
    return device_with(request.param)


def floats(*values, dtype="f4"):
    return np.array(values, dtype)


def run_nodes(device, x, build):
    net = Sketch(1)
    net.inputs.clear()
    return kernwright.load_onnx(net.model(*build(net, net.input(x))), device=device).run(net.inputs)


def test_powers_of_one_half_are_not_roots_at_the_ends(device):
    def build(net, x):
        return net("Pow", x, 0.5), net("Pow", x, -0.5), net("Add", x, net("Pow", floats(-INF), 0.5))

    root, inverse, folded = run_nodes(device, floats(-INF, -0.0, 4, -4), build)
    np.testing.assert_allclose(root, [INF, 0, 2, NAN], 1e-6)
    np.testing.assert_allclose(inverse, [0, INF, 0.5, NAN], 1e-6)
    np.testing.assert_array_equal(folded, [NAN, INF, INF, INF])


@pytest.mark.parametrize(
    ("x", "settings", "expected"),
    [
        ([0, NAN, 1, 2], {"beta": 0.6}, [NAN, NAN, NAN, 1.9998]),
        ([1, INF, 1, 2], {"beta": 0.6}, [0, NAN, 0, 1.9998]),
        ([0, 0, 0, 1], {"beta": 0.6, "kappa": 0, "alpha": 3}, [NAN, NAN, 0, 1]),
        ([0, 0, 0, 1], {"beta": 3, "kappa": -3, "alpha": 3}, [0, 0, 0, -0.125]),
    ],
)
def test_lrn_with_any_power(device, x, settings, expected):
    y = ops.lrn(floats(*x).reshape(1, 1, 1, 4), size=3, kind="in_map_1d", device=device, **settings)
    np.testing.assert_allclose(y.ravel(), expected, 1e-5)


def test_no_step_overflows_where_the_result_does_not(device):
    [y] = run_nodes(device, floats(3e38, -3e38), lambda net, x: [net("HardSwish", x)])
    np.testing.assert_array_equal(y, floats(3e38, 0))
    [y] = run_nodes(device, floats(40000, -40000, dtype="f2"), lambda net, x: [net("Mean", x, x, x)])
    np.testing.assert_array_equal(y, [40000, -40000])


def test_softmaxes_over_an_empty_axis(device):
    x = np.empty((2, 0), "f4")
    results = run_nodes(device, x, lambda net, x: [net(op, x) for op in ("LogSoftmax", "Softmax", "Hardmax")])
    assert [y.shape for y in (*results, ops.softmax(x, device=device))] == [(2, 0)] * 4


def test_powers_and_logarithms_of_the_smallest_numbers(device):
    a, b = floats(1e-40, 1e-38, -1e-40, -0.0, -0.0, -0.0, -INF), floats(-0.75, -1, -1, -3, -2, -0.5, 0.5)
    powers = ops.elementwise(a, b, function="pow", device=device)
    np.testing.assert_allclose(powers, [1e30, 1e38, -INF, -INF, INF, INF, INF], 1e-4)
    np.testing.assert_allclose(ops.elementwise(a[:2], function="log", device=device), [-92.10341, -87.49823], 1e-6)


def test_sines_of_huge_angles_stay_in_range(device):
    results = run_nodes(device, floats(1e9, -1e20, 3e38), lambda net, x: [net("Sin", x), net("Cos", x)])
    assert np.abs(results).max() <= 1.000001


@pytest.mark.parametrize(("step", "expected"), [("stride", [0, 0, 0, 0, 18, 0, 0, 0, 0]), ("dilation", [2] * 9)])
def test_padding_that_would_not_fit_in_memory(device, step, expected):
    tensors = {"x": np.ones((1, 2, 3, 3), "f4"), "weights": np.ones((1, 2, 3, 3), "f4")}
    settings = {"padding": 10**6, step: 10**6}
    assert ops.conv2d(**tensors, **settings, device=device).ravel().tolist() == expected
    problem = kernwright.describe(ops.conv2d, **tensors, **settings)
    assert problem.op.reference(problem, tensors).ravel().tolist() == expected
