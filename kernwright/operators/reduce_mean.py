"""The mean over some axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import arranged, ranked_view
from kernwright.algorithms.reduction import Reduction, TwoPasses, one_pass
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, flag, require
from kernwright.operators.common.axes import checked_axes, example_shape


class ReduceMean(Op):
    """Averages over some axes."""

    name = "reduce_mean"
    usage = "--x 1x1280x7x7 --axes 2,3"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, axes: Any, keepdims: Any = True) -> Problem:
        check_dtype("x", require("x", x), FLOATS)
        axes, keepdims = tuple(sorted(checked_axes("axes", axes, x.ndim))), flag("keepdims", keepdims)
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keepdims or axis not in axes]
        if x.size == 0 < math.prod(shape):
            raise invalid("axes", axes, f"axes on which x {x.shape} is not empty")
        return Problem(self, {"x": x}, TensorSpec(shape, x.dtype), {"axes": axes, "keepdims": keepdims})

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        with np.errstate(all="ignore"):
            sums = inputs["x"].sum(problem.params["axes"], np.float64, keepdims=problem.params["keepdims"])
            return np.asarray(sums / _count(problem), np.float32)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        reduction = _reduction(problem)
        whole, split = one_pass(reduction, device), TwoPasses(reduction)
        # A second launch pays once a few groups would have a long way to go while the other compute units idle.
        width = reduction.widths(device)[1]
        tiles = reduction.tiles(width).items
        groups = tiles // 4 if knobs.lockstep(device) and not reduction.by_rows else tiles
        length = _count(problem) // width if reduction.by_rows else 4 * _count(problem)
        return (split, *whole) if groups < device.compute_units and length > 2**14 else (*whole, split)

    def tags(self, problem: Problem) -> Sequence[str]:
        return ["axes" + "".join(map(str, problem.params["axes"]))]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["axes"], _reduction(problem).by_rows]

    def flops(self, problem: Problem) -> int:
        return problem.first_input.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        # Values around 0 show a missing term best, but a few means could all cancel to less than their rounding error.
        return {"x": random_array(problem.first_input, rng, -1 if problem.output.size >= 16 else -0.25, 1)}

    def example(self, pick: Pick) -> dict[str, Any]:
        shape = list(example_shape(pick))
        axes = [axis for axis in range(len(shape)) if pick((True, False))] or [-1]
        if len(shape) <= 3:
            shape[axes[-1]] = pick((shape[axes[-1]], 49, 196, 1031))
        return {"x": TensorSpec(shape, pick(FLOATS)), "axes": axes, "keepdims": pick((True, False))}


def _count(problem: Problem) -> int:
    return math.prod(problem.first_input.shape[axis] for axis in problem.params["axes"])


def _reduction(problem: Problem) -> Reduction:
    source, axes = ranked_view("x", problem.first_input), problem.params["axes"]
    names = [name for axis, name in enumerate(source.axes) if problem.params["keepdims"] or axis not in axes]
    views = arranged({"x": source, OUTPUT: View.of(OUTPUT, problem.output, names).broadcast()}, "x")
    reduced = tuple(axis for axis in views["x"].axes if axis not in views[OUTPUT].axes)
    if not reduced:
        views["x"], reduced = views["x"].bounded("single", 1), ("single",)
    return Reduction("ops/mean.jinja", views, reduced, 1 / max(_count(problem), 1))
