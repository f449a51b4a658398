"""The row kernels of large tensors, which sampled examples are too small for, and what the norms promise."""

from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, describe
from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import Feature
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.examples import as_gpu
from tests.ptx_emulation import emulated


@pytest.fixture(params=["opencl", *(pytest.param(api, marks=pytest.mark.slow) for api in ("gles", "vulkan"))])
def target(request):
    return device_with(request.param)


def checked_plan(device, problem, info=None, **knobs):
    """On rows whose mean is 1,000 standard deviations, or as near to that as f16 can tell the values apart."""
    variants, fixture = Variants(problem, info or as_gpu(device.info)), Fixture.of(problem)
    x = fixture.inputs["x"]
    x += 570 if x.dtype == np.float32 else 50
    answer = fixture.answers[0]._replace(expected=problem.op.reference(problem, fixture.inputs))
    verifier = Verifier(device, replace(fixture, answers=(answer,)), misaligned=True)
    plan = variants.plan(variants.completed(knobs))
    assert verifier.fault(*verifier.load(plan if device.info.has(Feature.PTX_MMA) else emulated(plan))) is None
    return plan


def group_norm(shape, layout, dtype="f32"):
    scale = TensorSpec(shape[layout.index("C")], dtype)
    return describe("group_norm", TensorSpec(shape, dtype), scale, scale, groups=4, activation="silu", layout=layout)


def with_ptx(device):
    info = as_gpu(device.info)
    return replace(info, features=(*info.features, "ptx_mma", "subgroup_arithmetic"), subgroup_size=32)


@pytest.mark.thorough
def test_looking_ahead_to_a_later_row(opencl):
    problem = group_norm((2, 12, 37, 80), "NCHW", "f16")
    info = replace(with_ptx(opencl), compute_units=3)
    plan = checked_plan(opencl, problem, info, algorithm="teams", lookahead=1, slices=128, local_size=128)
    assert plan.launches[0].code.count("fetch_ahead(&x[") == 2


def test_looking_ahead_to_a_later_box(opencl):
    problem = describe("depthwise_conv2d", TensorSpec((3, 16, 19, 19)), TensorSpec((16, 1, 3, 3)), padding=1)
    info = replace(with_ptx(opencl), compute_units=1)
    plan = checked_plan(opencl, problem, info, algorithm="staged", lookahead=1, planes=4)
    assert "fetch_ahead(&x[" in plan.launches[0].code


@pytest.mark.parametrize("slices", [8, 128])
def test_teams_that_swap_registers(opencl, slices):
    problem = describe("layer_norm", TensorSpec((21, 1031)))
    plan = checked_plan(opencl, problem, with_ptx(opencl), algorithm="teams", slices=slices, local_size=256)
    assert plan.launches[0].code.count("barrier") == (2 if slices > 32 else 0)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_passes_over_a_long_row_change_direction(target, name):
    problem = describe(name, TensorSpec((2, 9403)))
    plan = checked_plan(target, problem, algorithm="teams", slices=32, unroll=2, vector_width=2)
    assert "- k0" in plan.launches[0].code


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"), [((2, 8, 12, 40), "NHWC", "f16"), ((2, 12, 8, 12), "NCHW", "f32")]
)
def test_a_split_group_norm_ends_with_whole_vectors(target, shape, layout, dtype):
    plan = checked_plan(target, group_norm(shape, layout, dtype), algorithm="split")
    if target.info.api == "opencl":
        assert f"*(global {'uint4' if dtype == 'f16' else 'float4'} *)&y[" in plan.launches[-1].code
