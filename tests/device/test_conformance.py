"""Every registered operator against its reference, over sampled shapes, views and configs, on each back end.

Each tensor sits between canaries at the worst address that its spec allows, and the output starts out poisoned.
KERNWRIGHT_DEVICE narrows the run to the device that it names.
"""

import os

import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st

import kernwright
from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import Feature
from kernwright.core.errors import UnsupportedError
from kernwright.operators import ALL_OPERATORS
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.examples import as_gpu, each_algorithm, example_config, example_problem, examples, picker

#: Vulkan's shaders are those of OpenGL ES in another frame, and take twice as long to build. The quick run has a few.
QUICK_ON_VULKAN = ("depthwise_conv2d", "gemm", "pad", "reorg")


@pytest.fixture(params=["chosen"] if os.environ.get("KERNWRIGHT_DEVICE") else ["opencl", "gles", "vulkan"])
def device(request, name):
    quick = request.function.__name__ == "test_every_algorithm" and name in QUICK_ON_VULKAN
    if request.param == "vulkan" and not quick and not request.config.getoption("--slow"):
        pytest.skip("slow: give --slow to run it")
    return kernwright.get_device() if request.param == "chosen" else device_with(request.param)


def conforms(device, info, op, data):
    pick = picker(data)
    problem = example_problem(op, pick)
    try:
        variants = Variants(problem, info)
    except UnsupportedError:
        assume(False)
    config = variants.default if pick((True, False, False, False)) else example_config(variants, pick)
    note(f"{problem.to_json()}\n{config}")
    verifier = Verifier(device, Fixture.of(problem), misaligned=True)
    assert verifier.fault(*verifier.load(variants.plan(config))) is None


@pytest.mark.parametrize("name", ALL_OPERATORS)
@examples(8)
@given(data=st.data())
def test_the_device_s_own_kernels(device, name, data):
    conforms(device, device.info, ALL_OPERATORS[name], data)


@pytest.mark.parametrize("name", ALL_OPERATORS)
@examples(8)
@given(data=st.data())
def test_kernels_meant_for_a_gpu(device, name, data):
    if device.info.has(Feature.FAST_LOCAL_MEMORY):
        pytest.skip("the device's own kernels are these")
    conforms(device, as_gpu(device.info), ALL_OPERATORS[name], data)


@pytest.mark.parametrize("name", ALL_OPERATORS)
def test_every_algorithm(device, name):
    """Sampling alone may miss an algorithm that applies to few shapes."""
    for info in dict.fromkeys([device.info, as_gpu(device.info)] if device.info.kind == "cpu" else [device.info]):
        for variants, config in each_algorithm(ALL_OPERATORS[name], info):
            verifier = Verifier(device, Fixture.of(variants.problem), misaligned=True)
            assert verifier.fault(*verifier.load(variants.plan(config))) is None, (variants.problem.to_json(), config)
