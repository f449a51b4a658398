"""Knobs that a config may leave out, and the parameter that allows half arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, describe, ops
from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import Feature
from kernwright.core.space import Space
from tests.examples import GPU

FEATURES = (Feature.HALF_ARITHMETIC, Feature.SUBGROUP_ARITHMETIC, Feature.TEXEL_BUFFERS)
ABLE = replace(GPU, features=(*GPU.features, *FEATURES), subgroup_size=32, max_texels=1 << 27)
HALVES = TensorSpec((64, 64), "f16")


def test_none_is_left_out_of_a_config():
    space = Space({"rows": [1, 2], "half": [None, 1]}, {"rows": 2, "half": 1})
    assert list(space) == [{"rows": 1}, {"rows": 1, "half": 1}, {"rows": 2}, {"rows": 2, "half": 1}]
    assert [own in space for own in ({"rows": 1}, {"half": 1}, {"rows": 1, "half": None})] == [True, False, False]
    assert (space.nearest(), space.nearest(fixed={"half": None})) == ({"rows": 2, "half": 1}, {"rows": 2})


@pytest.mark.parametrize("rows", [1, 64])
def test_a_config_from_before_the_features_gives_the_same_kernel(rows):
    problem = describe(ops.gemm, TensorSpec((rows, 64), "f16"), HALVES, arithmetic="f16")
    plain, able = (Variants(problem, replace(own, profile="nvidia")) for own in (GPU, ABLE))
    for config in plain.starting_points():
        assert able.plan(able.completed(config)).hash == plain.plan(config).hash
    assert able.default.keys() - plain.default.keys() == {"subgroups" if rows == 1 else "half"}


def test_a_bounded_activation_keeps_f32_by_default_and_is_judged_by_the_sums():
    relu, relu6 = (describe(ops.gemm, HALVES, HALVES, arithmetic="f16", activation=own) for own in ("relu", "relu6"))
    assert ["half" in Variants(problem, ABLE).default for problem in (relu, relu6)] == [True, False]
    inputs = relu.op.tuning_inputs(relu, np.random.default_rng(0))
    assert relu.op.slack(relu, inputs) is None
    assert relu6.op.slack(relu6, inputs)[0].max() > 0


def test_half_arithmetic_is_part_of_an_f16_problem_and_needs_to_be_asked_for():
    usual, half = (describe(ops.gemm, HALVES, HALVES, arithmetic=own) for own in ("f32", "f16"))
    assert usual == describe(ops.gemm, HALVES, HALVES) != half
    assert (usual.op.tolerance(usual), half.op.tolerance(half)) == (2e-3, 1e-2)
    assert not any("half" in config for config in Variants(usual, ABLE).configs())
    floats = TensorSpec((64, 64))
    assert describe(ops.gemm, floats, floats, arithmetic="f16") == describe(ops.gemm, floats, floats)
    with pytest.raises(ValueError, match="arithmetic is 'half'"):
        describe(ops.gemm, HALVES, HALVES, arithmetic="half")
