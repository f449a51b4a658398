"""A plain copy between any two views. It is not public: it serves kernels that cannot take views."""

from kernwright.algorithms.movement import Movement, MoveOp
from kernwright.codegen.view import View
from kernwright.core.dtypes import HostArray
from kernwright.core.problem import OUTPUT, Problem
from kernwright.core.tensor import TensorSpec


class Copy(MoveOp):
    name = "copy"
    tensors = ("x",)

    def problem(self, x: TensorSpec) -> Problem:
        return Problem(self, {"x": x}, TensorSpec(x.shape, x.dtype))

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        return bits

    def movement(self, problem: Problem) -> Movement:
        axes = [f"axis{position}" for position in range(max(problem.output.ndim, 2))]
        source, target = View.of("x", problem.first_input, axes), View.of(OUTPUT, problem.output, axes)
        return Movement(source.as_bits(), target.as_bits(), target.extents, {})
