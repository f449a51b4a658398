"""Scaled dot-product attention."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from kernwright.algorithms.attention.blocks import Blocks
from kernwright.algorithms.attention.cooperative import CooperativeMatrices
from kernwright.algorithms.attention.registers import Direct, QueryLanes
from kernwright.algorithms.attention.tensor_cores import TensorCores
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import BOOL, F32, FLOATS, HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import arithmetic_params, check_dtype, flag, real, require

#: The reference holds about this many scores at a time.
_SCORES_AT_ONCE = 1 << 22


class Attention(Op):
    """Scaled dot-product attention: softmax(q @ k.T * scale + mask) @ v."""

    name = "attention"
    usage = "--q 1x12x197x64 --k 1x12x197x64 --v 1x12x197x64"
    tensors = ("q", "k", "v", "mask")
    is_product = True
    wide_inputs = ("mask",)
    broadcasts: ClassVar = {"mask": slice(None)}

    def problem(
        self,
        q: TensorSpec,
        k: TensorSpec,
        v: TensorSpec,
        mask: TensorSpec | None = None,
        *,
        scale: Any = None,
        causal: Any = False,
        arithmetic: Any = "f32",
    ) -> Problem:
        _check_operands(q, k, v)
        inputs = {"q": q, "k": k, "v": v}
        if mask is not None:
            _check_mask(mask, (*q.shape[:3], k.shape[2]))
            inputs["mask"] = mask
        params: dict[str, Any] = {
            "scale": 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else real("scale", scale),
            "causal": flag("causal", causal),
        }
        params.update(arithmetic_params(arithmetic, q.dtype))
        return Problem(self, inputs, TensorSpec((*q.shape[:3], v.shape[3]), q.dtype), params)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        q, k, v = (inputs[name] for name in "qkv")
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        mask = np.broadcast_to(inputs.get("mask", np.True_), (batch, heads, queries, keys))
        result, step = np.zeros(problem.output.shape, F32), max(1, _SCORES_AT_ONCE // max(keys, 1))
        for n, head in np.ndindex(batch, heads):
            own_k, own_v = (x[n, head * k.shape[1] // heads].astype(np.float64) for x in (k, v))
            for first in range(0, queries, step):
                at = (n, head, slice(first, first + step))
                with np.errstate(all="ignore"):
                    scores = q[at].astype(np.float64) @ own_k.T * problem.params["scale"]
                    # The sum is rounded to f32, where a very low mask swallows the score.
                    scores, seen = (scores, mask[at]) if mask.dtype == BOOL else ((scores + mask[at]).astype(F32), True)
                    if problem.params["causal"]:
                        seen = seen & np.tri(len(scores), keys, first, BOOL)
                    result[at] = _averages(scores, np.broadcast_to(seen, scores.shape), own_v)
        return result

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        lanes = QueryLanes()
        ungrouped = [lanes, Direct()] if lanes.suits(problem, device) else [Direct(), lanes]
        return [TensorCores(), *CooperativeMatrices.on(device), Blocks(), *ungrouped]

    def tags(self, problem: Problem) -> Sequence[str]:
        heads, (_, kv_heads, keys, _) = problem.output.shape[1], problem.inputs["k"].shape
        return [
            f"k{keys}",
            f"kv{kv_heads}" * (kv_heads != heads),
            "mask" * ("mask" in problem.inputs),
            "causal" * problem.params["causal"],
            "half" * ("arithmetic" in problem.params),
        ]

    def kinship(self, problem: Problem) -> Any:
        """The depths set the registers that a tile takes, and decoding wants other kernels than a whole text does."""
        q = problem.first_input
        return [q.dtype.name, q.shape[3], problem.output.shape[3], q.shape[2] < 16, problem.params.get("arithmetic")]

    def flops(self, problem: Problem) -> int:
        """Those of the two products, for the pairs of a query and a key that `causal` leaves."""
        (batch, heads, queries, depth), keys = problem.first_input.shape, problem.inputs["k"].shape[2]
        if problem.params["causal"]:
            keys = min(keys, queries)
        pairs = queries * keys - problem.params["causal"] * keys * (keys - 1) // 2
        return int(2 * batch * heads * pairs * (depth + problem.output.shape[3]))

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Scores get a deviation of 2. Flatter weights would hide a wrong score, and the rescaling of earlier sums."""
        specs = problem.inputs
        deviation = abs(problem.params["scale"]) * math.sqrt(specs["q"].shape[3]) / 3
        size = min(max(math.sqrt(2 / deviation), 1e-2), 1e2) if deviation else 1
        inputs = {name: random_array(specs[name], rng, -size, size) for name in "qk"}
        inputs["v"] = random_array(specs["v"], rng)
        if "mask" in specs:
            inputs["mask"] = _tuning_mask(specs["mask"], rng)
        return inputs

    def example(self, pick: Pick) -> dict[str, Any]:
        dtype, batch, kv_heads, sharing = pick(FLOATS), pick((1, 1, 2)), pick((1, 2)), pick((1, 1, 2, 3))
        queries, keys = pick((1, 2, 7, 16, 33, 49)), pick((1, 3, 16, 17, 49, 64, 70, 131))
        depth = pick((1, 5, 8, 16, 24, 32))
        scores = (batch, kv_heads * sharing, queries, keys)
        mask_shape = [pick((1, extent, extent)) for extent in scores][pick((0, 0, 1, 2, 3)) :]
        return {
            "q": TensorSpec((*scores[:3], depth), dtype),
            "k": TensorSpec((batch, kv_heads, keys, depth), dtype),
            "v": TensorSpec((batch, kv_heads, keys, pick((depth, depth, 3, 40))), dtype),
            "mask": pick((None, TensorSpec(mask_shape, BOOL), TensorSpec(mask_shape, pick((dtype, F32))))),
            "scale": pick((None, None, 0.5, -1.0)),
            "causal": pick((False, False, True)),
            "arithmetic": pick(("f32", "f32", "f16")),
        }


def _check_operands(q: TensorSpec, k: TensorSpec, v: TensorSpec) -> None:
    forms = {"q": "(N, heads, Lq, D)", "k": "(N, kv_heads, Lk, D)", "v": "(N, kv_heads, Lk, Dv)"}
    for (name, form), spec in zip(forms.items(), (q, k, v), strict=True):
        if require(name, spec).ndim != 4:
            raise invalid(f"the shape of {name}", spec.shape, f"four axes, {form}")
        check_dtype(name, spec, FLOATS if name == "q" else [q.dtype])
    (batch, heads, _, depth), kv_heads = q.shape, k.shape[1]
    if (k.shape[0], k.shape[3]) != (batch, depth):
        raise invalid("the shape of k", k.shape, f"({batch}, kv_heads, Lk, {depth}), to match q {q.shape}")
    if heads % kv_heads if kv_heads else heads:
        raise invalid("the shape of k", k.shape, f"a number of heads that divides the {heads} of q {q.shape}")
    if v.shape[:3] != k.shape[:3]:
        raise invalid("the shape of v", v.shape, f"({batch}, {kv_heads}, {k.shape[2]}, Dv), to match k {k.shape}")


def _check_mask(mask: TensorSpec, scores: tuple[int, ...]) -> None:
    check_dtype("mask", mask, [BOOL, *FLOATS])
    if mask.ndim > 4 or any(own not in (1, full) for own, full in zip(mask.shape[::-1], scores[::-1], strict=False)):
        raise invalid("the shape of mask", mask.shape, f"one that broadcasts to that of the scores, {scores}")


def _averages(scores: HostArray, seen: HostArray, values: HostArray) -> HostArray:
    """For each row of scores, the values that it sees, weighted by its softmax."""
    scores = np.where(seen, scores.astype(np.float64), -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min))
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
    if np.isfinite(values).all():
        return np.asarray(weights @ values)
    return np.array([row[own] @ values[own] for row, own in zip(weights, seen, strict=True)])


def _tuning_mask(spec: TensorSpec, rng: np.random.Generator) -> HostArray:
    """Hides a quarter of the keys, and, where there are several rows, all of the last one's."""
    seen = np.array(random_array(TensorSpec(spec.shape), rng) > -0.5)
    if seen.size > 1 and math.prod(spec.shape[:-1]) > 2:
        seen[(-1,) * (spec.ndim - 1)] = False
    seen.flat[:1] = True
    return seen if spec.dtype == BOOL else np.where(seen, random_array(spec, rng, -2, 2), -np.inf).astype(spec.dtype)
