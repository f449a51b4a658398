"""A sum of products by named axes.

y[batches, rows, columns] is the sum over the depth of left[batches, rows, depth] * right[batches, depth, columns].
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.dot import Dot
from kernwright.algorithms.movement import offsets, same_point
from kernwright.codegen.access import Cursor, Host, Offset, Point
from kernwright.codegen.dialect import Dialect
from kernwright.codegen.index import Index
from kernwright.codegen.view import View, Views
from kernwright.core.dtypes import F32, S32, DType
from kernwright.core.epilogue import Epilogue

Axes = Mapping[str, int]


@dataclass(frozen=True)
class Operand:
    view: View
    #: From the product's axes to the view's. It is affine, apart from finding a panel.
    at: Callable[[Point], Point] = same_point
    #: Gives the elements of a view that is not in memory as such, by a cursor's `load`. Only `LocalBlocks` can use it.
    decoder: Callable[[Host, Point], Any] | None = None

    def cursor(self, host: Host, point: Point) -> Any:
        return self.decoder(host, point) if self.decoder else Cursor(host, self.view, point)


@dataclass(frozen=True)
class Product:
    """Each group of axes is slowest first. Tiles lie along the last of each, and vectors along the last column axis."""

    batches: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    left: Operand
    right: Operand
    #: The output and what its epilogue reads, by the product's axes.
    outputs: Views
    epilogue: Epilogue
    #: Products, and short runs of their sums, may be computed in half precision.
    allows_half: bool = False
    #: For 8-bit operands, whose elements are then words of four steps of the depth.
    dot: Dot | None = None

    @property
    def sum_type(self) -> DType:
        return S32 if self.dot else F32

    @property
    def row_axis(self) -> str:
        return list(self.rows)[-1]

    @property
    def column_axis(self) -> str:
        return list(self.columns)[-1]

    @property
    def depth_axis(self) -> str:
        return list(self.depth)[-1]

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batches, M, N and K."""
        batches, m, n, k = (math.prod(axes.values()) for axes in (self.batches, self.rows, self.columns, self.depth))
        return batches, m, n, k

    @property
    def unsplit_depth(self) -> int:
        return self.batches.get("split", 1) * self.sizes[3]

    @property
    def views(self) -> Views:
        return {"left": self.left.view, "right": self.right.view, **self.outputs}

    @property
    def corner(self) -> dict[str, Offset]:
        return dict.fromkeys([*self.batches, *self.rows, *self.columns, *self.depth], 0)

    def terms_along(self, axes: Sequence[str]) -> int:
        """The steps along some axes of the depth, taken as one."""
        return math.prod(self.depth[axis] for axis in axes)

    def step(self, dialect: Dialect, total: str, left: str, right: str, width: int) -> str:
        """The statement that adds one left element times a vector of right ones to a vector of sums."""
        return self.dot.add(dialect, total, left, right, width) if self.dot else f"{total} += {left} * {right};"

    def transposed(self) -> "Product":
        """The same sums, with rows and columns changing places."""
        dot = self.dot and Dot(self.dot.right_is_signed, self.dot.left_is_signed, self.dot.instruction)
        return replace(self, rows=self.columns, columns=self.rows, left=self.right, right=self.left, dot=dot)

    def with_views(self, left: View, right: View) -> "Product":
        return replace(self, left=replace(self.left, view=left), right=replace(self.right, view=right))

    def offset(self, operand: Operand, point: Point) -> Point:
        """How far a step along the product's axes moves in an operand."""
        return offsets(operand.at, [{**self.corner, **point}], self.corner)[0]

    def points(self, operand: Operand, axis: str, positions: Sequence[int], depth: int) -> list[list[Point]]:
        """The offsets in an operand of some positions along an axis, for each of the next steps along the depth."""
        return [[self.offset(operand, {axis: at, self.depth_axis: k}) for at in positions] for k in range(depth)]

    def view_axis(self, operand: Operand, axis: str) -> tuple[str, int]:
        """The axis of an operand's view that one of the product's moves along, and the elements that a step takes."""
        steps = self.offset(operand, {axis: 1}).items()
        name, step = next((name, step) for name, step in steps if step and name in operand.view.axes)
        assert isinstance(step, int)
        return name, abs(step * operand.view.axes[name].stride)

    def run_width(self, operand: Operand, axes: Axes) -> int:
        """The most elements along a group of axes, taken as one, that an aligned access can load from an operand."""
        axis = list(axes)[-1]
        name, stride = self.view_axis(operand, axis)
        if stride != 1:
            return 1
        # Whatever else moves along the same axis of the view, as a convolution's taps and padding do, shifts the run.
        others = (other for other, extent in self.depth.items() if other != axis and extent > 1)
        shifts = [operand.at(self.corner)[name], *(self.offset(operand, {other: 1}).get(name, 0) for other in others)]
        whole = operand.view.axes[name].extent, axes[axis]
        return math.gcd(
            knobs.aligned_width(operand.view, name), *whole, *(Index.of(shift).multiple for shift in shifts)
        )
