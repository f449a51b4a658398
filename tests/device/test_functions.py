"""Every function of the expression graph, in every type that it takes, on values at the edges of the type."""

import itertools

import numpy as np
import pytest

from kernwright.algorithms.variants import Variants
from kernwright.core.dtypes import BOOL, F32
from kernwright.core.expression import apply, cast, load
from kernwright.core.functions import FUNCTIONS
from kernwright.core.tensor import TensorSpec
from kernwright.operators import ALL_OPERATORS
from kernwright.operators.common.formulas import Formula
from kernwright.runtime.executor import Executor
from tests.back_ends import device_with

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [0, 1e-6, 0.01, 0.3, 0.5, 0.9, 1, 1.5, 2, 2.5, 3, 7, 20.25, 80, 1000]
#: Within the limit on storage buffers of any driver that the tests meet.
AT_ONCE = 10


@pytest.fixture(params=["opencl", "gles"])
def device(request):
    return device_with(request.param)


def values_of(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype == F32:
        return np.array([*FLOATS, *np.negative(FLOATS[1:]), np.inf, -np.inf, np.nan], F32)
    limits = np.iinfo(dtype)
    wanted = [0, 1, 2, 3, 7, 33, 63, -1, -2, -7, limits.min, limits.max, limits.max // 3, 2**32, -(2**32) - 5]
    return np.array([value for value in wanted if limits.min <= value <= limits.max], dtype)


def check(device, results, arrays):
    op, shape = ALL_OPERATORS["fused"], arrays["a"].shape
    for first in range(0, len(results), AT_ONCE):
        own = results[first : first + AT_ONCE]
        inputs = {name: TensorSpec(shape, array.dtype) for name, array in arrays.items()}
        outputs = [TensorSpec(shape, result.dtype) for result in own]
        problem = op.problem(formula=Formula(own, shape), inputs=inputs, outputs=outputs)
        variants, answers = Variants(problem, device.info), [device.allocate(spec) for spec in outputs]
        plan = variants.plan(variants.completed({"columns": 1}))
        Executor(device, plan).run([*map(device.to_device, arrays.values()), *answers])
        for result, got, expected in zip(own, answers, op.references(problem, arrays), strict=True):
            if result.dtype == F32:
                np.testing.assert_allclose(got.get(), expected, 2e-5, 5e-7, err_msg=repr(result))
            else:
                np.testing.assert_array_equal(got.get(), expected, err_msg=repr(result), strict=True)


def pairs_of(dtype):
    values = values_of(dtype)
    # A multiple of every vector width, so that one kind of access serves.
    a, b = (
        np.resize(np.array(own, dtype), 16 * len(values) ** 2)
        for own in zip(*itertools.product(values, values), strict=True)
    )
    return {"a": a, "b": b}


@pytest.mark.parametrize("dtype", [F32, BOOL, *INTEGERS], ids=str)
@pytest.mark.thorough
def test_functions(device, dtype):
    # Remainders of floats and large whole powers have tests of their own: GLSL has no exact form of them.
    apart = ("fmod", "mod") if dtype == F32 else ("pow", "rescale")
    operands = [load(name, dtype) for name in "abb"]
    taken = {name: own for name, own in FUNCTIONS.items() if dtype.kind in own.kinds and name not in apart}
    check(device, [apply(name, *operands[: own.arity]) for name, own in taken.items()], pairs_of(dtype))


def test_clamps_between_any_bounds(device):
    check(device, [apply("clamp", load("a"), *own) for own in ((load("b"), 2.0), (-1.0, load("b")))], pairs_of(F32))


def test_exact_quotients_round_ties_as_ieee_does(device):
    """Quotients at, and a rounding away from, each half that an 8-bit value can have."""
    scales = np.random.default_rng(0).uniform(0.001, 3, (64, 1, 1)).astype(F32)
    ties = (np.arange(-256, 256, dtype=F32)[:, None] + 0.5) * scales
    a = np.concatenate([np.nextafter(ties, F32.type(-np.inf)), ties, np.nextafter(ties, F32.type(np.inf))], 2)
    steps = cast(apply("round", apply("exact_div", load("a"), load("b"))), np.dtype("i4"))
    check(device, [steps], {"a": a.ravel(), "b": np.broadcast_to(scales, a.shape).ravel()})


def test_rescaling(device):
    rng = np.random.default_rng(0)
    ranges = {"a": (-(2**20), 2**20), "b": (2**30, 2**31), "c": (-31, 10)}
    arrays = {name: rng.integers(*ends, 4096, np.int32) for name, ends in ranges.items()}
    # With a multiplier of a half, small sums are ties in one rounding or in both.
    sums = [*range(-40, 40), 1 - 2**31, 2**31 - 1]
    edges = np.array(list(itertools.product(sums, (0, 2**30, 2**31 - 1), (-31, -3, -2, -1, 0))), np.int32)
    arrays = {name: np.append(arrays[name], column) for name, column in zip(arrays, edges.T, strict=True)}
    check(device, [apply("rescale", *(load(name, np.dtype("i4")) for name in arrays))], arrays)


def test_remainders_of_floats(device):
    a, b = np.meshgrid(np.arange(-64, 64, dtype=F32) / 4, np.array([-3, -0.75, 0.5, 2, 100], F32))
    check(device, [apply(name, load("a"), load("b")) for name in ("fmod", "mod")], {"a": a.ravel(), "b": b.ravel()})


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_whole_powers(device, dtype):
    a, b = (own.ravel() for own in np.meshgrid(np.arange(-4, 4, dtype=dtype), np.arange(-2, 40, dtype=dtype)))
    check(device, [apply("pow", load("a", a.dtype), load("b", b.dtype))], {"a": a, "b": b})


@pytest.mark.parametrize("dtype", [BOOL, *INTEGERS], ids=str)
def test_casts_of_integers(device, dtype):
    x = np.resize(values_of(dtype), 32)
    check(device, [cast(load("a", dtype), target) for target in (F32, BOOL, *INTEGERS)], {"a": x})


def test_casts_of_floats_cut_toward_zero(device):
    x = np.resize(np.array([0, 0.9, 1.5, 100.99, 127], F32), 32)
    signed = [cast(-load("a"), dtype) for dtype in INTEGERS[:4]]
    large = [cast(load("a") * sign * 2.0**40, INTEGERS[3]) for sign in (1, -1)]
    check(device, [*(cast(load("a"), dtype) for dtype in (BOOL, *INTEGERS)), *signed, *large], {"a": x})
