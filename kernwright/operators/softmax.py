"""Softmax along one axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.rows import Rows
from kernwright.core.dtypes import FLOATS, HostArray
from kernwright.core.expression import load
from kernwright.core.problem import Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, require
from kernwright.operators.common.axes import checked_axis, example_shape
from kernwright.operators.common.formulas import Formula, FormulaOp, softmax


class Softmax(FormulaOp):
    """Turns the values along an axis into probabilities."""

    name = "softmax"
    usage = "--x 1x1000"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, axis: Any = -1) -> Problem:
        check_dtype("x", require("x", x), FLOATS)
        return Problem(self, {"x": x}, TensorSpec(x.shape, x.dtype), {"axis": checked_axis("axis", axis, x.ndim)})

    def formula(self, problem: Problem) -> Formula:
        return Formula([softmax(load("x"))], problem.output.shape, (problem.params["axis"],))

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"axis{problem.params['axis']}"]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, Rows(self.computation(problem)).by_rows]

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
