"""What attention promises beyond random data: masks at their extremes, NaNs, odd sizes, and views of one product."""

from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright import TensorSpec, ops
from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import Feature
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.examples import as_gpu
from tests.ptx_emulation import emulated

LOWEST = np.finfo(np.float32).min
ALGORITHMS = ("direct", "query_lanes", "blocks", "tensor_cores", "matrices")
slow = pytest.mark.slow


def fault(device, problem, config, change=lambda inputs: None):
    """What is wrong with one config on the tuner's data, after `change` has edited it. None if nothing is."""
    info, grouped = device.info, config["algorithm"] in ("blocks", "tensor_cores")
    if grouped and not info.has(Feature.FAST_LOCAL_MEMORY):
        info = as_gpu(info)
    if config["algorithm"] == "matrices" and not info.has(Feature.COOPERATIVE_MATRIX):
        pytest.skip("it needs cooperative matrices")
    emulates = config["algorithm"] == "tensor_cores" and not info.has(Feature.PTX_MMA)
    if emulates:
        if device.name != "Oclgrind Simulator":
            pytest.skip("it needs tensor cores, or the simulator to emulate them")
        info = replace(info, features=(*info.features, "ptx_mma"))
    variants, fixture = Variants(problem, info), Fixture.of(problem)
    change(fixture.inputs)
    answer = fixture.answers[0]._replace(expected=problem.op.reference(problem, fixture.inputs))
    verifier = Verifier(device, replace(fixture, answers=(answer,), trusted=False), misaligned=True)
    plan = variants.plan(variants.completed(config))
    return verifier.fault(*verifier.load(emulated(plan) if emulates else plan))


def described(queries, keys, depth, columns, mask=None, dtype="f16", **params):
    shapes = (1, 2, queries, depth), (1, 1, keys, depth), (1, 1, keys, columns)
    return kernwright.describe("attention", *(TensorSpec(shape, dtype) for shape in shapes), mask, **params)


@pytest.fixture(params=["default", pytest.param("gles", marks=slow), pytest.param("vulkan", marks=slow)])
def target(request, device):
    return device if request.param == "default" else device_with(request.param)


@pytest.mark.parametrize("splits", [pytest.param(1, marks=slow), 2])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_float_masks_at_their_extremes(target, algorithm, splits):
    def change(inputs):
        mask = inputs["mask"]
        mask[0], mask[1], mask[2] = LOWEST, -1e9, -np.inf
        mask[3, :65], mask[4, 5:], mask[5, :65] = LOWEST, -1e9, -np.inf
        inputs["q"][0, 0, 6, 1] = np.nan

    problem = described(8, 70, 8, 8, TensorSpec((8, 70)))
    assert fault(target, problem, {"algorithm": algorithm, "splits": splits}, change) is None


@pytest.mark.parametrize("splits", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_hidden_keys_do_not_matter(target, algorithm, splits):
    def change(inputs):
        inputs["mask"][:] = True
        inputs["mask"][[0, 3]] = False
        inputs["k"][..., [3, 66], :] = np.nan
        inputs["v"][..., 3, :], inputs["v"][..., 64, 2] = np.inf, np.nan
        inputs["q"][0, 1, 5, 0] = np.nan

    problem = described(68, 70, 8, 8, TensorSpec(70, bool), causal=True)
    assert fault(target, problem, {"algorithm": algorithm, "splits": splits}, change) is None


@slow
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (80, 80), (131, 7), (256, 256), (512, 512)])
@pytest.mark.parametrize("algorithm", ["direct", "blocks", "tensor_cores"])
def test_any_depth(device, algorithm, depth, columns):
    assert fault(device, described(5, 37, depth, columns), {"algorithm": algorithm}) is None


@slow
@pytest.mark.parametrize(("queries", "keys", "depth"), [(49, 1500, 64), (1, 70_000, 4), (20, 50, 512), (9, 33, 131)])
def test_the_default_on_long_inputs(target, queries, keys, depth):
    problem = described(queries, keys, depth, depth, dtype="f32")
    assert fault(target, problem, Variants(problem, target.info).default) is None


def test_slices_of_one_product_are_read_in_place(device):
    merged = TensorSpec((2, 3, 20, 8), strides=(20 * 72, 8, 72, 1))
    shared = TensorSpec((2, 3, 20, 8), strides=(0, 8, 24, 1))
    out = TensorSpec((2, 3, 20, 8), strides=(20 * 24, 8, 24, 1))
    problem = kernwright.describe("attention", merged, merged, shared, out=out)
    variants = Variants(problem, device.info)
    assert [len(variants.plan(config).launches) for config in variants.starting_points()] == [1] * len(
        variants.starting_points()
    )

    def repeat(inputs):
        inputs["v"][1] = inputs["v"][0]

    assert fault(device, problem, variants.default, repeat) is None


def test_no_keys_give_zeros(device):
    q, empty = np.ones((1, 2, 3, 4), np.float32), np.ones((1, 1, 0, 4), np.float32)
    assert np.array_equal(ops.attention(q, empty, empty, out=np.ones_like(q)), np.zeros_like(q))
