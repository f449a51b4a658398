"""Matrices cut into panels, so that a matrix product reads each operand in one straight run."""

from typing import Any

import numpy as np

from kernwright.algorithms.movement import EXAMPLE_TYPES, Movement, MoveOp, panel_movement
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.view import View
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_movable, require
from kernwright.operators.common.images import EDGES


def batch_axes(rank: int) -> list[str]:
    """Names for the axes ahead of a matrix, counted from the matrix so that broadcast operands agree on them."""
    return [f"batch{position}" for position in reversed(range(rank - 2))]


class _PanelOp(MoveOp):
    #: The matrix's axes: "i" is cut into panels, and "k" runs along them.
    _axes: str

    def _panel_size(self, itemsize: int) -> int:
        raise NotImplementedError

    def _problem(self, matrix: TensorSpec) -> Problem:
        (name,) = self.tensors
        if require(name, matrix).ndim < 2:
            raise invalid(f"the shape of {name}", matrix.shape, "a matrix, with or without leading batch axes")
        check_movable(name, matrix)
        extents, size = dict(zip(self._axes, matrix.shape[-2:], strict=True)), self._panel_size(matrix.itemsize)
        output = TensorSpec((*matrix.shape[:-2], ceil_div(extents["i"], size), extents["k"] * size), matrix.dtype)
        return Problem(self, {name: matrix}, output)

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        rows, size = bits if self._axes == "ik" else bits.swapaxes(-1, -2), self._panel_size(bits.itemsize)
        panels = np.zeros(problem.output.shape, bits.dtype)
        for lane in range(size):
            taken = rows[..., lane::size, :]
            panels[..., : taken.shape[-2], lane::size] = taken
        return panels

    def movement(self, problem: Problem) -> Movement:
        spec, batches = problem.first_input, batch_axes(problem.output.ndim)
        matrix = View.of(self.tensors[0], spec, [*batches, *self._axes])
        panels = View.of(OUTPUT, problem.output, [*batches, "panel", "k"])
        return panel_movement(
            matrix, "i", panels.split("k", k=matrix.axes["k"].extent, lane=self._panel_size(spec.itemsize))
        )

    def example(self, pick: Pick) -> dict[str, Any]:
        return {
            self.tensors[0]: TensorSpec((*pick(((), (), (2,), (2, 3))), pick(EDGES), pick(EDGES)), pick(EXAMPLE_TYPES))
        }


class Interleave4x4(_PanelOp):
    """Interleaves each four rows of a matrix, element by element."""

    name = "interleave4x4"
    usage = "--a 1024x1024"
    tensors = ("a",)
    _axes = "ik"

    def problem(self, a: TensorSpec) -> Problem:
        return self._problem(a)

    def _panel_size(self, itemsize: int) -> int:
        return 4


class Transpose1xW(_PanelOp):
    """Transposes a matrix in pieces of 16 bytes."""

    name = "transpose1xw"
    usage = "--b 1024x1024"
    tensors = ("b",)
    _axes = "ki"

    def problem(self, b: TensorSpec) -> Problem:
        return self._problem(b)

    def _panel_size(self, itemsize: int) -> int:
        return 16 // itemsize
