"""Copies between two views of the same extents, whatever their strides."""

from collections.abc import Sequence

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import arranged, innermost
from kernwright.algorithms.movement import Movement, MoveOp
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Point
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import MAX_ALIGNMENT

# A movement needs an axis to repeat along.
_SPARE = "spare"


def movable_axes(target: View) -> dict[str, int]:
    return target.extents if len(target.axes) > 1 else {_SPARE: 1, **target.extents}


def plain_copy(source: View, target: View) -> Movement:
    views = arranged({"x": source.as_bits(), OUTPUT: target.as_bits()}, OUTPUT)
    return Movement(views["x"], views[OUTPUT], movable_axes(views[OUTPUT]), {})


class CopyOp(MoveOp):
    """An operator whose movement is a `plain_copy`."""

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return Crosswise(self.movement(problem)), *super().algorithms(problem, device)


class Crosswise(Tiled):
    """For a source that is contiguous along another axis than the target: a tile is transposed in registers.

    It has `rows` along the source's axis and `columns` along the target's. Neighbouring work-items take `patch` tiles
    along the target's axis and then step along the source's, so that both sides see runs of memory.
    """

    name = "crosswise"

    def __init__(self, movement: Movement) -> None:
        self._movement = movement
        self._down, self._along = innermost(movement.source), movement.inner

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        if self._down == self._along:
            return None
        movement, lockstep = self._movement, knobs.lockstep(device)
        height, length = movement.axes[self._down], movement.axes[self._along]

        def allows(config: Config) -> bool:
            elements, patch = config["rows"] * config["columns"], config["patch"]
            return bool(
                min(elements, 4, device.max_vector_width) <= 2 * config["vector_width"] <= 2 * elements
                and elements <= (64 if lockstep else 256)
                and (patch == 0 or (length % (patch * config["columns"]) == 0 and patch * config["columns"] < length))
            )

        space = {
            "vector_width": knobs.vector_widths(device, height * length),
            "rows": _sizes(height),
            "columns": _sizes(length),
            "patch": [0, 2, 8, 32] if lockstep else [0, 1, 4],
        }
        piece = MAX_ALIGNMENT // movement.target.itemsize if lockstep else 8
        rows, columns = (extent if extent < piece else piece for extent in (height, length))
        if lockstep and min(height, length) > piece:
            rows = knobs.aligned_width(movement.source, self._down)
            columns = knobs.aligned_width(movement.target, self._along)
        patch = (8 if rows > 1 else 2) if lockstep else 4
        preferred = {"vector_width": piece, "rows": rows, "columns": columns, "patch": patch}
        if not allows(preferred):
            # Without patches, neighbours may all read different rows: each should then use 32 bytes of its own.
            preferred.update(patch=0, rows=2 * rows if lockstep and length > 8 * columns else rows)
        return Space(space, preferred, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        movement, down, along = self._movement, self._down, self._along
        source, target, extents = movement.source, movement.target, dict(movement.axes)
        height, length = extents.pop(down), extents.pop(along)
        if config["patch"]:
            length, whole = config["patch"] * config["columns"], length
            extents["stripe"] = whole // length
            parts = {"stripe": extents["stripe"], along: length}
            source, target = source.split(along, **parts), target.split(along, **parts)
        tile = {down: config["rows"], along: config["columns"]}
        points: list[Point] = [{down: r, along: c} for r in range(tile[down]) for c in range(tile[along])]
        grid = Grid({**extents, down: height, along: length}, tile, (down, along))
        context = {"movement": movement, "sources": points, "targets": points}
        return Tiling("ops/move.jinja", {"x": source, OUTPUT: target}, grid, config["vector_width"], context)


def _sizes(extent: int) -> list[int]:
    """A short axis may be taken whole: its elements are then contiguous with those of the next row."""
    return sorted(size for size in {1, 2, 4, 8, 16, extent} if size <= min(extent, 16))
