"""The mean over some axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.rows import Rows
from kernwright.core.dtypes import FLOATS, HostArray
from kernwright.core.errors import invalid
from kernwright.core.expression import apply, load
from kernwright.core.problem import OUTPUT, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, flag, require
from kernwright.operators.common.axes import checked_axes, example_shape
from kernwright.operators.common.formulas import Formula, FormulaOp


class ReduceMean(FormulaOp):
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

    def formula(self, problem: Problem) -> Formula:
        return Formula([apply("mean", load("x"))], problem.first_input.shape, problem.params["axes"])

    def seen(self, problem: Problem, name: str, spec: TensorSpec) -> TensorSpec:
        shape, strides = list(spec.shape), list(spec.strides)
        for axis in problem.params["axes"] if name == OUTPUT and not problem.params["keepdims"] else ():
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return TensorSpec(shape, spec.dtype, strides, spec.alignment)

    def tags(self, problem: Problem) -> Sequence[str]:
        return ["axes" + "".join(map(str, problem.params["axes"]))]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["axes"], Rows(self.computation(problem)).by_rows]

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
