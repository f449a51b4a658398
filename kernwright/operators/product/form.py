"""A sum of products by named axes: y[batches, rows, columns] = Σ left[batches, rows, depth] * right[batches, depth, columns]."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernwright.codegen.access import Offset, Point
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.buffers import buffers_of
from kernwright.operators.movement import Movement, offsets, same_point
from kernwright.operators.panels import panel_movement
from kernwright.operators.tiling import aliased_inputs

Axes = Mapping[str, int]


@dataclass(frozen=True)
class Operand:
    view: View
    #: From the product's axes to the view's. It is affine, apart from finding a panel.
    at: Callable[[Point], Point] = same_point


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

    @property
    def row_axis(self) -> str:
        return list(self.rows)[-1]

    @property
    def column_axis(self) -> str:
        return list(self.columns)[-1]

    @property
    def depth_axis(self) -> str:
        return list(self.depth)[-1]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batches, M, N and K."""
        batches, m, n, k = (math.prod(axes.values()) for axes in (self.batches, self.rows, self.columns, self.depth))
        return batches, m, n, k

    @property
    def views(self) -> Views:
        return {"left": self.left.view, "right": self.right.view, **self.outputs}

    @property
    def corner(self) -> dict[str, Offset]:
        return dict.fromkeys([*self.batches, *self.rows, *self.columns, *self.depth], 0)

    def offset(self, operand: Operand, point: Point) -> Point:
        """How far a step along the product's axes moves in an operand."""
        return offsets(operand.at, [{**self.corner, **point}], self.corner)[0]

    def points(self, operand: Operand, axis: str, positions: Sequence[int], depth: int) -> list[list[Point]]:
        """The offsets in an operand of some positions along an axis, for each of the next steps along the depth."""
        return [[self.offset(operand, {axis: at, self.depth_axis: k}) for at in positions] for k in range(depth)]


class Steps:
    """Collects the buffers and launches of a plan that takes several."""

    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        self.problem, self.device = problem, device
        self.aliased = aliased_inputs(problem)
        self.buffers: list[Buffer] = []
        self.launches: list[Launch] = []

    def plan(self) -> Plan:
        return Plan(buffers_of(self.problem, *self.buffers), tuple(self.launches))

    def temporary(self, name: str, axes: Axes, dtype: object, once: bool = False) -> View:
        spec = TensorSpec(axes.values(), dtype)
        self.buffers.append(Buffer(name, "prepared" if once else "scratch", spec))
        return View.of(name, spec, list(axes))

    def move(self, name: str, movement: Movement) -> None:
        """Adds a copy, with its untuned config: it is a small part of the whole."""
        config = movement.space(self.device).nearest()
        assert config is not None
        tiling = movement.tiling(config["vector_width"], config["run"], config["repeat"])
        once = movement.source.name in self.problem.constants
        self.launches.append(tiling.launch(name, self.device, None, once=once))

    def packed(self, product: Product, operand: Operand, cut: str, size: int) -> Operand:
        """Copies an operand whose axes are the product's own into panels of `size` along `cut`, each one straight run."""
        view = operand.view
        outer = {name: extent for name, extent in view.extents.items() if name != cut and name not in product.depth}
        extent = {**product.rows, **product.columns}[cut]
        axes = {**outer, "panel": ceil_div(extent, size), **product.depth, "lane": size}
        panels = self.temporary(f"{view.name}_panels", axes, view.dtype, once=view.name in self.problem.constants)
        self.move(f"{self.problem.op.name}_pack_{view.name}", panel_movement(view, cut, panels))

        def in_panels(at: Point) -> Point:
            return {**at, "panel": at[cut] // size, "lane": at[cut] % size}

        return Operand(panels, in_panels)
