"""Kernels that sort and select, in the forms that drivers have miscompiled."""

import pytest

from kernwright import TensorSpec
from kernwright.algorithms.variants import Variants
from kernwright.operators import ALL_OPERATORS
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with


@pytest.mark.parametrize(("api", "algorithm"), [("vulkan", "serial"), ("opencl", "groups")])
def test_classes_with_different_numbers_of_candidates(api, algorithm):
    device, op = device_with(api), ALL_OPERATORS["non_max_suppression"]
    problem = op.problem(TensorSpec((2, 70, 4)), TensorSpec((2, 9, 70)), max_boxes=70, score_threshold=0.3)
    variants, verifier = Variants(problem, device.info), Verifier(device, Fixture.of(problem))
    plan = variants.plan(variants.completed({"algorithm": algorithm, "local_size": 64}))
    assert verifier.fault(*verifier.load(plan)) is None
