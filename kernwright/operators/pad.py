"""Padding on any axis, with a constant or with the tensor's own values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import arranged, axis_names, ranked_view
from kernwright.algorithms.copying import movable_axes
from kernwright.algorithms.movement import EXAMPLE_TYPES, Movement, MoveOp
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Algorithm, Pick, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_movable, choice, integer, require, stored_bits
from kernwright.operators.common.axes import example_shape, per_axis

_MODES = ("constant", "reflect", "edge")


class Pad(MoveOp):
    """Adds elements before and after each axis."""

    name = "pad"
    usage = "--x 1x3x224x224 --before 0,0,3,3 --after 0,0,3,3 --mode reflect"
    tensors = ("x",)
    per_axis = ("before", "after")

    def problem(self, x: TensorSpec, *, before: Any, after: Any, mode: Any = "constant", value: Any = 0) -> Problem:
        check_movable("x", require("x", x))
        before, after = (
            tuple(integer(name, count, 0) for count in per_axis(name, counts, x.ndim))
            for name, counts in (("before", before), ("after", after))
        )
        mode, fill = choice("mode", mode, _MODES), stored_bits("value", value, x.dtype)
        output = TensorSpec(map(sum, zip(before, x.shape, after, strict=True)), x.dtype)
        if mode != "constant" and any(own == 0 < padded for own, padded in zip(x.shape, output.shape, strict=True)):
            raise invalid("mode", mode, f"'constant', since x {x.shape} is empty on an axis that is padded")
        params = {"before": before, "after": after, "mode": mode, "fill": fill if mode == "constant" else 0}
        return Problem(self, {"x": x}, output, params)

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        params = problem.params
        if bits.ndim == 0:
            return bits
        fill = {"constant_values": bits.dtype.type(params["fill"])} if params["mode"] == "constant" else {}
        return np.asarray(
            np.pad(bits, list(zip(params["before"], params["after"], strict=True)), params["mode"], **fill)
        )

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        if problem.params["mode"] == "constant":
            return super().algorithms(problem, device)
        return [Folded(self.movement(problem))]

    def movement(self, problem: Problem) -> Movement:
        before = _margins(problem)
        source = ranked_view("x", problem.first_input).as_bits(problem.params["fill"])
        views = arranged({"x": source, OUTPUT: ranked_view(OUTPUT, problem.output).as_bits()}, OUTPUT, before)

        def in_source(at: Point) -> Point:
            return {axis: position - before.get(axis, 0) for axis, position in at.items()}

        return Movement(views["x"], views[OUTPUT], movable_axes(views[OUTPUT]), {}, in_source)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [problem.params["mode"]]

    def example(self, pick: Pick) -> dict[str, Any]:
        shape = example_shape(pick)
        before, after = ([pick((0, 0, 0, 1, 2, 4)) for _ in shape] for _ in range(2))
        x = TensorSpec(shape, pick(EXAMPLE_TYPES))
        return {"x": x, "before": before, "after": after, "mode": pick(_MODES), "value": pick((0, 7))}


def _margins(problem: Problem) -> dict[str, int]:
    """The axes that are padded, with the number of elements before each."""
    sides = zip(axis_names(problem.output.ndim), problem.params["before"], problem.params["after"], strict=True)
    return {axis: before for axis, before, after in sides if before or after}


class Folded(Tiled):
    """Positions outside are folded back into the tensor. Tiles clear of the inner axis's ends keep their vectors."""

    def __init__(self, movement: Movement) -> None:
        self._movement = movement

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        target, along = self._movement.target, self._movement.inner
        widths = knobs.vector_widths(device, target.axes[along].extent)
        return Space({"vector_width": widths}, {"vector_width": max(4, knobs.preferred_width(device, target, along))})

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        movement, before = self._movement, _margins(problem)
        lanes, extents = Lanes(movement.inner, config["vector_width"]), movement.source.extents

        def inside(start: Index) -> tuple[str, Index] | None:
            """The test that a tile lies wholly within x, and its position in x when it does."""
            margin, step = before[lanes.axis], lanes.width
            low, high = (
                max(start.low, -(-margin // step) * step),
                min(start.high, (margin + extents[lanes.axis]) // step * step - step),
            )
            if low > high or not start.terms:
                return None
            return f"{start} >= {low} && {start} <= {high}", Index.variable(str(start), low, high, step) - margin

        context = {"lanes": lanes, "before": before, "mode": problem.params["mode"], "inside": inside}
        grid = Grid(movement.target.extents, {lanes.axis: lanes.width}, (lanes.axis,))
        return Tiling("ops/pad.jinja", {"x": movement.source, OUTPUT: movement.target}, grid, lanes.width, context)
