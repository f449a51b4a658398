"""Softmax along one axis."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.arrangement import arranged, ranked_view
from kernwright.algorithms.reduction import Reduction, one_pass
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, HostArray
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, require
from kernwright.operators.common.axes import checked_axis, example_shape


class Softmax(Op):
    """Turns the values along an axis into probabilities."""

    name = "softmax"
    usage = "--x 1x1000"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, axis: Any = -1) -> Problem:
        check_dtype("x", require("x", x), FLOATS)
        return Problem(self, {"x": x}, TensorSpec(x.shape, x.dtype), {"axis": checked_axis("axis", axis, x.ndim)})

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        x, axis = inputs["x"].astype(np.float64), problem.params["axis"]
        with np.errstate(all="ignore"):
            powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
            return np.asarray(powers / powers.sum(axis, keepdims=True), np.float32)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return one_pass(_reduction(problem), device)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"axis{problem.params['axis']}"]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, _reduction(problem).by_rows]

    def flops(self, problem: Problem) -> int:
        return 5 * problem.output.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        # So far below 0 that a kernel fails if it subtracts no maximum, or takes 0 for what lies outside.
        return {"x": random_array(problem.first_input, rng, -124, -120)}

    def example(self, pick: Pick) -> dict[str, Any]:
        shape = list(example_shape(pick))
        axis = pick((-1, pick(range(len(shape)))))
        if len(shape) <= 2:
            shape[axis] = pick((shape[axis], 100, 1000))
        return {"x": TensorSpec(shape, pick(FLOATS)), "axis": axis}


def _reduction(problem: Problem) -> Reduction:
    source = ranked_view("x", problem.first_input).filled(-math.inf)
    reduced = (list(source.axes)[problem.params["axis"]],)
    views = arranged({"x": source, OUTPUT: ranked_view(OUTPUT, problem.output)}, "x", reduced)
    return Reduction("ops/softmax.jinja", views, reduced)
