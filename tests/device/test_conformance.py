"""Every registered operator against its reference, over sampled shapes, views and configs, on each back end.

Each tensor sits between canaries at the worst address that its spec allows, and the output starts out poisoned.
The quick run takes one kernel of each operator. KERNWRIGHT_DEVICE runs the whole suite on the device that it names.
"""

import itertools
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
from tests.examples import DEPTH, as_gpu, each_algorithm, example_config, example_problem, examples, picker

APIS = ("opencl", "gles", "vulkan")
SLOW_ON_EACH = [pytest.param(api, marks=pytest.mark.slow) for api in APIS]


@pytest.fixture(params=["chosen"] if os.environ.get("KERNWRIGHT_DEVICE") else SLOW_ON_EACH)
def device(request):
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


@pytest.mark.skipif(bool(os.environ.get("KERNWRIGHT_DEVICE")), reason="the whole suite runs on the chosen device")
@pytest.mark.parametrize(("name", "api"), list(zip(ALL_OPERATORS, itertools.cycle(APIS))))
@examples(1)
@given(data=st.data())
def test_a_sample(name, api, data):
    """The back ends take turns."""
    device = device_with(api)
    conforms(device, device.info, ALL_OPERATORS[name], data)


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
    also_as_gpu = device.info.kind == "cpu" and DEPTH >= 1
    for info in dict.fromkeys([device.info, as_gpu(device.info)] if also_as_gpu else [device.info]):
        for variants, config in each_algorithm(ALL_OPERATORS[name], info):
            verifier = Verifier(device, Fixture.of(variants.problem), misaligned=True)
            assert verifier.fault(*verifier.load(variants.plan(config))) is None, (variants.problem.to_json(), config)


@pytest.mark.parametrize(("patch", "repeat"), [(8, 1), (2, 4)])
def test_patches_of_a_transposition(device, patch, repeat):
    """Few examples have rows as long as this takes."""
    problem = kernwright.describe("transpose1xw", kernwright.TensorSpec((131, 125), "f16"))
    variants, verifier = Variants(problem, as_gpu(device.info)), Verifier(device, Fixture.of(problem), misaligned=True)
    config = variants.completed({"patch": patch, "repeat": repeat})
    assert verifier.fault(*verifier.load(variants.plan(config))) is None
