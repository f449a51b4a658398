"""One kernel that packs any constant. Its shapes come from a table, so a network compiles it once for each type."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from kernwright.algorithms.movement import Movement, offsets
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Point
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.view import Axis, View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import S32
from kernwright.core.plan import Argument, Buffer, Launch
from kernwright.core.tensor import TensorSpec

#: The most axes of a movement, and the most axes of its source that it may run past the end of.
_AXES, _BOUNDS = 7, 2
_ITEMS, _LOCAL_SIZE = 1 << 14, 64
_LARGEST_SPAN = 1 << 28
#: Keeps a work-item within the loops that every driver allows.
_MOST_STEPS = 30_000


def general_packing(movement: Movement, device: DeviceInfo) -> tuple[Launch, Buffer] | None:
    """The launch and its table, unless the movement is beyond this kernel."""
    source, target, values = movement.source, movement.target, _table(movement)
    if values is None or source.fill or source.zero is not None or source.packs is not None:
        return None
    table = Buffer(f"{target.name}_shapes", "table", TensorSpec(len(values), S32), tuple(values))
    views = {
        "x": View("x", source.dtype, {"i": Axis(_LARGEST_SPAN, 1)}, source.itemsize, bits=True),
        "shapes": View.of("shapes", table.spec, "i"),
        "y": View("y", target.dtype, {"i": Axis(_LARGEST_SPAN, 1)}, target.itemsize, bits=True),
    }
    context = {"axes": _AXES, "span": _LARGEST_SPAN}
    tiling = Tiling("ops/pack.jinja", views, Grid({"item": _ITEMS}), 1, context)
    launch = tiling.launch(f"pack_{8 * source.itemsize}bit", device, min(_LOCAL_SIZE, device.max_local_size), once=True)
    names = {"x": source.name, "shapes": table.name, "y": target.name}
    return replace(launch, arguments=tuple(Argument(own.kind, names[own.buffer]) for own in launch.arguments)), table


def _table(movement: Movement) -> list[int] | None:
    """Rows of five numbers, which ops/pack.jinja describes."""
    axes = {name: extent for name, extent in {**movement.axes, **movement.blocks}.items() if extent > 1}
    corner = dict.fromkeys([*movement.axes, *movement.blocks], 0)
    source, target = (
        _Affine(view, at, axes, corner)
        for view, at in ((movement.source, movement.source_at), (movement.target, movement.target_at))
    )
    length = next(reversed(axes.values()), 1)
    runs = math.prod(axes.values()) // length
    fits = len(axes) <= _AXES and len(source.exceeded) <= _BOUNDS and not target.exceeded
    if not fits or not (source.is_small and target.is_small) or ceil_div(runs, _ITEMS) * (length + 2) > _MOST_STEPS:
        return None
    bounds = [*source.exceeded, *[""] * _BOUNDS][:_BOUNDS]
    limits = [movement.source.axes[name].extent if name else 1 for name in bounds]
    rows = [
        [runs, ceil_div(runs, _ITEMS), 0, *limits],
        [0, source.start, target.start, *(source.first.get(name, 0) for name in bounds)],
    ]
    for axis in reversed(axes):
        steps = source.steps[axis]
        rows.append([axes[axis], source.stride(axis), target.stride(axis), *(steps.get(name, 0) for name in bounds)])
    rows += [[1, 0, 0, *[0] * _BOUNDS]] * (_AXES - len(axes))
    return [value for row in rows for value in row]


class _Affine:
    """Where a movement's points lie in one of its views."""

    def __init__(self, view: View, at: Callable[[Point], Point], axes: Mapping[str, int], corner: Point) -> None:
        self._view = view
        self.first = self._numbers(at(corner))
        self.steps = {axis: self._numbers(offsets(at, [{**corner, axis: 1}], corner)[0]) for axis in axes}
        self.start = view.start + self._address(self.first)
        self.is_small = view.start + view.span < _LARGEST_SPAN and all(own.stride >= 0 for own in view.axes.values())
        #: The view's axes on which some point lies outside.
        self.exceeded = []
        for name, axis in view.axes.items():
            moves = [(extent - 1) * self.steps[own][name] for own, extent in axes.items()]
            lowest, highest = (self.first[name] + sum(end(move, 0) for move in moves) for end in (min, max))
            if lowest < 0 or highest >= axis.extent:
                self.exceeded.append(name)

    def stride(self, axis: str) -> int:
        return self._address(self.steps[axis])

    def _numbers(self, point: Point) -> dict[str, int]:
        return {name: Index.of(point.get(name, 0)).constant for name in self._view.axes}

    def _address(self, point: Mapping[str, int]) -> int:
        return sum(point[name] * axis.stride for name, axis in self._view.axes.items())
