"""Attention's arguments, reference and cost, with no device."""

import math

import numpy as np
import pytest

import kernwright
from kernwright import TensorSpec
from kernwright.core.errors import InvalidArgumentError

Q, KV = TensorSpec((2, 4, 3, 8)), TensorSpec((2, 2, 5, 8))


def reference(mask=None, **params):
    """Three queries whose scores for two keys are 0 and log 3, and values of 4 and 8."""
    q, k, v = (np.float32(own).reshape(1, 1, -1, 1) for own in ([1, 1, 1], [0, math.log(3)], [4, 8]))
    problem = kernwright.describe("attention", q, k, v, mask, **params)
    inputs = {"q": q, "k": k, "v": v, **({} if mask is None else {"mask": mask})}
    return problem.op.reference(problem, inputs).ravel()


def test_the_reference_on_known_answers():
    assert reference() == pytest.approx([7, 7, 7])
    assert reference(scale=2) == pytest.approx([7.6] * 3)
    assert reference(causal=True) == pytest.approx([4, 7, 7])
    assert reference(np.array([[False, True], [False, False], [True, True]]), causal=True) == pytest.approx([0, 0, 7])
    assert reference(np.float32([[-1e9], [np.finfo(np.float32).min], [-np.inf]])) == pytest.approx([6, 6, 0])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q": TensorSpec((4, 3, 8))}, "shape of q"),
        ({"k": TensorSpec((2, 2, 5, 7))}, "shape of k"),
        ({"k": TensorSpec((2, 3, 5, 8))}, "divides the 4"),
        ({"k": TensorSpec((2, 0, 5, 8))}, "divides the 4"),
        ({"v": TensorSpec((2, 2, 6, 8))}, "shape of v"),
        ({"v": TensorSpec(KV.shape, "f16")}, "dtype of v"),
        ({"v": None}, "a tensor"),
        ({"mask": TensorSpec((2, 3, 5))}, "shape of mask"),
        ({"mask": TensorSpec((1, 2, 4, 3, 5))}, "shape of mask"),
        ({"mask": TensorSpec(5, "s32")}, "dtype of mask"),
        ({"scale": math.nan}, "scale"),
        ({"causal": "yes"}, "causal"),
        ({"arithmetic": "bf16"}, "arithmetic"),
    ],
)
def test_bad_arguments_are_named(change, named):
    with pytest.raises(InvalidArgumentError, match=named):
        kernwright.describe("attention", **{"q": Q, "k": KV, "v": KV, **change})


def test_half_arithmetic_counts_only_for_f16_tensors():
    assert kernwright.describe("attention", Q, KV, KV, arithmetic="f16") == kernwright.describe("attention", Q, KV, KV)
    halves = [TensorSpec(spec.shape, "f16") for spec in (Q, KV, KV)]
    problems = [kernwright.describe("attention", *halves, arithmetic=kind) for kind in ("f32", "f16")]
    assert [problem.op.tolerance(problem) for problem in problems] == [2e-3, 1e-2]


@pytest.mark.parametrize(("causal", "pairs"), [(False, 15), (True, 6)])
def test_flops_count_the_pairs_that_are_seen(causal, pairs):
    problem = kernwright.describe("attention", Q, KV, KV, causal=causal)
    assert problem.op.flops(problem) == 2 * 4 * pairs * 2 * (8 + 8)
