"""Thousands of equal terms all round the same way. Every algorithm must keep its tolerance on them."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, UnsupportedError, describe
from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.operators import ALL_OPERATORS
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.examples import GPU, as_gpu

TERMS = 9216


def call(name, *shapes, **params):
    return describe(
        name, *(shape if isinstance(shape, TensorSpec) else TensorSpec(shape) for shape in shapes), **params
    )


def conv_block():
    depthwise = call("conv2d", (1, 3, 3, TERMS), (TERMS, 3, 3, 1), groups=TERMS, padding=1, layout="NHWC")
    project = call("conv2d", depthwise.output, (16, 1, 1, TERMS), layout="NHWC")
    return ALL_OPERATORS["conv_block"].problem(depthwise=depthwise, project=project)


CASES = {
    "gemm": call("gemm", (16, TERMS), (TERMS, 16)),
    "gemm of a depth with no small factor": call("gemm", (16, 9221), (9221, 16)),
    "gemm of one row": call("gemm", (1, 8 * TERMS), (8 * TERMS, 40)),
    "gemm of one row, transposed": call("gemm", (1, 16 * TERMS + 3), (16, 16 * TERMS + 3), trans_b=True),
    "gemm_nbits": call("gemm_nbits", (8, 8 * TERMS), TensorSpec((8, TERMS // 4, 16), "u8"), (8, TERMS // 4)),
    "conv2d": call("conv2d", (1, 1024, 4, 6), (16, 1024, 3, 3)),
    "conv2d NHWC": call("conv2d", (1, 4, 6, 1024), (16, 3, 3, 1024), layout="NHWC"),
    "conv_transpose2d": call("conv_transpose2d", (1, TERMS, 3, 3), (TERMS, 8, 2, 2), stride=2),
    "conv_block": conv_block(),
    "depthwise_conv2d": call("depthwise_conv2d", (1, 16, 96, 96), (16, 1, 96, 96)),
    "pool2d across": call("pool2d", (1, 16, 1, TERMS + 1), kernel=(1, TERMS), kind="average"),
    "pool2d down": call("pool2d", (1, 16, TERMS + 1, 1), kernel=(TERMS, 1), kind="average"),
    "reduce_mean": call("reduce_mean", (16, TERMS), axes=(1,)),
    "attention": call("attention", (1, 1, 16, 8), (1, 1, TERMS + 3, 8), (1, 1, TERMS + 3, 16)),
}


def with_equal_terms(problem):
    """Values differ only along an axis of 8 or 16, none of which is a long sum's, so that several roundings are met."""
    fixture = Fixture.of(problem)
    for values in fixture.inputs.values():
        first = tuple(slice(None if extent in (8, 16) else 1) for extent in values.shape)
        values[...] = np.abs(values[first]) if values.dtype.kind == "f" else 0xDD
    answer = fixture.answers[0]._replace(expected=problem.op.reference(problem, fixture.inputs), slack=None)
    return replace(fixture, answers=(answer,))


def faults(device, info, fixture, problem, algorithms=None):
    """By algorithm, each without a split of the sum, which would shorten it."""
    variants, verifier = Variants(problem, info), Verifier(device, fixture)
    configs = [variants.nearest({**guess, "splits": 1}) for guess in variants.starting_points()]
    plans = {}
    for config in configs:
        if algorithms is None or config[ALGORITHM] in algorithms:
            with contextlib.suppress(UnsupportedError):  # llvmpipe limits the length of loops.
                plans[config[ALGORITHM]] = variants.plan(config)
    return {name: verifier.fault(*verifier.load(plan)) for name, plan in plans.items()}


@pytest.mark.parametrize("name", ["gemm", "conv2d NHWC", "attention"])
def test_the_algorithm_that_runs_everywhere(device, name):
    problem = CASES[name]
    assert faults(device, device.info, with_equal_terms(problem), problem, ["direct"]) == {"direct": None}


@pytest.mark.slow
@pytest.mark.parametrize("api", ["opencl", "gles"])
@pytest.mark.parametrize("name", CASES)
def test_every_algorithm(name, api):
    device, problem = device_with(api), CASES[name]
    for info in dict.fromkeys([device.info, as_gpu(device.info)] if api == "opencl" else [as_gpu(device.info)]):
        found = faults(device, info, with_equal_terms(problem), problem)
        assert found == dict.fromkeys(found or ["any algorithm"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm of a depth with no small factor", "conv2d", "attention"])
def test_no_run_is_lost_or_taken_twice(device, name):
    """Equal terms would hide a run that read the wrong ones."""
    found = faults(device, as_gpu(device.info), Fixture.of(CASES[name]), CASES[name])
    assert found == dict.fromkeys(found or ["any algorithm"])


@pytest.mark.parametrize("rows", [16, 4096])
def test_a_gpu_spends_no_registers_on_totals_at_common_depths(rows):
    for depth, in_runs in ((4608, False), (TERMS, True)):
        variants = Variants(call("gemm", (rows, depth), (depth, 4096)), GPU)
        for splits in (1, 2):
            plan = variants.plan(variants.nearest({**variants.default, "splits": splits}))
            assert any("_total" in source for source in plan.sources.values()) == in_runs
