"""The algorithms of a computation with no reduction."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.computation import Computation
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import unflattened
from kernwright.codegen.view import Views, merge_where_possible
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.problem import Problem
from kernwright.core.space import Config, Space


def pointwise_algorithms(computation: Computation) -> Sequence[Tiled]:
    return FlatElements(computation), ElementTiles(computation)


class ElementTiles(Tiled):
    """`columns` vectors along the output's contiguous axis, in each of `rows` steps of the axis next to it."""

    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._output = next(iter(computation.results))

    def arrangement(self) -> tuple[Views, str, str]:
        """The views, the axis that rows lie along (or "" for none), and the one that vectors do."""
        views, extents = self._computation.views, self._computation.extents
        down, along = ["", *extents][-2:]
        # Rows along an input's own contiguous axis turn its gathers into a transpose in registers.
        whole = (view for view in views.values() if view.extents == extents)
        return views, next((axis for axis in map(innermost, whole) if axis != along), down), along

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        views, down, along = self.arrangement()
        extents, lockstep = views[self._output].extents, knobs.lockstep(device)
        length, widths = extents[along], self._computation.vector_widths(device, extents[along])
        streams = {key: view for key, view in views.items() if view.extents == extents}
        width = min(max(knobs.preferred_width(device, view, along) for view in streams.values()), widths[-1])

        def allows(config: Config) -> bool:
            vectors, lanes = config["rows"] * config["columns"], config["vector_width"]
            small = vectors * lanes <= 64 and config["columns"] * lanes <= 32 if lockstep else vectors <= 16
            return small and knobs.columns_fit(config["columns"], lanes, length)

        space = {
            "vector_width": widths,
            "rows": [rows for rows in (1, 2, 4, 8) if rows <= extents.get(down, 1)],
            "columns": knobs.column_counts(length, widths, 4 if lockstep else 16),
        }
        if lockstep:
            loaded = width * sum(view.itemsize for key, view in streams.items() if key not in self._computation.results)
            vectors = knobs.affordable(
                device, min(8, ceil_div(32, max(loaded, 4))), math.prod(extents.values()) // width
            )
            rows, columns = (vectors, 1) if down else (1, vectors)
        else:
            whole = ceil_div(length, width)
            rows, columns = (max(1, 4 // whole), whole) if whole <= 8 else (1, 4)
        return Space(space, {"vector_width": width, "rows": rows, "columns": columns}, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        views, down, along = self.arrangement()
        width = config["vector_width"]
        tile = {down: config["rows"], along: config["columns"] * width}
        context = {
            "computation": self._computation,
            "lanes": Lanes(along, width),
            "vectors": [{down: row, along: at} for row in range(tile[down]) for at in range(0, tile[along], width)],
            "looked_up": self._lookups(),
        }
        return Tiling("ops/pointwise.jinja", views, Grid(views[self._output].extents, tile, (along,)), width, context)

    def _lookups(self) -> dict[str, Any]:
        return {}


class FlatElements(ElementTiles):
    """Vectors run through the whole tensor, and each lane looks up its own element of an operand that broadcasts.

    That keeps accesses wide where the rows between broadcasts are short or odd, as 7x7 planes are.
    """

    name = "flat"

    def arrangement(self) -> tuple[Views, str, str]:
        views, extents = self._computation.views, self._computation.extents
        whole = {name: view for name, view in views.items() if view.extents == extents}
        flat = merge_where_possible(whole, list(extents), "i")
        return {**views, **flat} if flat and len(flat) > 1 else {}, "", "i"

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        flat, (views, _, along) = self.arrangement()[0], super().arrangement()
        if not flat or device.has(Feature.UNALIGNED_VECTORS):
            return None
        if knobs.aligned_width(flat[self._output], "i") <= knobs.aligned_width(views[self._output], along):
            return None
        return super().tile_space(problem, device)

    def _lookups(self) -> dict[str, Any]:
        views, extents = self._computation.views, self._computation.extents
        return {name: partial(unflattened, axes=extents) for name, view in views.items() if view.extents != extents}
