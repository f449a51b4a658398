"""Algorithms in which each work-item computes one tile, and the staged form that any of them can take."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.features import fits_local_memory
from kernwright.algorithms.knobs import LINE, local_sizes, lockstep, preferred_local_size, slow_local_memory
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Coordinates, Grid
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.staging import contiguous_run, stage
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import MAX_ALIGNMENT


@dataclass(frozen=True)
class Tiling:
    """A template for one tile, which sees its position as `at`, and the grid of tiles."""

    template: str
    views: Views
    grid: Grid
    vector_width: int
    context: Mapping[str, Any] = field(default_factory=dict)
    #: Axes of the grid, and of "x" and "y" alike, along which no result depends on its neighbours. Slowest first.
    independent: tuple[str, ...] = ()

    def launch(
        self,
        name: str,
        device: DeviceInfo,
        local_size: int | None,
        epilogue: Epilogue | None = None,
        aliased: tuple[str, ...] = (),
        once: bool = False,
    ) -> Launch:
        """Without a local size, takes the usual one."""
        if local_size is None:
            local_size = min(preferred_local_size(device, self.grid.items), device.max_local_size)
        context = {**self.context, "grid": self.grid, "tile_template": self.template}
        spec = KernelSpec(
            name, "macros/direct.jinja", self.views, self.grid.items, local_size, self.vector_width, context
        )
        return render(replace(spec, epilogue=epilogue or Epilogue(), aliased=aliased, once=once), device)


def aliased_inputs(problem: Problem) -> tuple[str, ...]:
    return tuple(name for name in problem.op.in_place if name in problem.inputs)


class Tiled(Algorithm):
    """Portable: no barriers and no local memory."""

    name = "direct"

    @abstractmethod
    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        """The knobs of the tile. The local size is added to them."""

    @abstractmethod
    def tiling(self, problem: Problem, config: Config) -> Tiling: ...

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        tiles = self.tile_space(problem, device)
        if tiles is None or (guess := tiles.nearest()) is None:
            return None
        local_size = preferred_local_size(device, self.tiling(problem, guess).grid.items)
        every = {**tiles.knobs, "local_size": local_sizes(device)}
        return replace(tiles, knobs=every, preferred={**guess, "local_size": local_size})

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tiling = self.tiling(problem, config)
        launch = tiling.launch(problem.op.name, device, config["local_size"], problem.epilogue, aliased_inputs(problem))
        return Plan(buffers_of(problem), (launch,))


class Staged(Algorithm):
    """Runs another algorithm's tiles on a copy in local memory. A group takes `planes` steps of an independent axis.

    With `lookahead`, a group has the cache fetch the box of one that will start when it ends.
    """

    name = "staged"

    # A box smaller than this leaves too few loads in flight; a larger one leaves room for too few groups.
    _SMALLEST_BOX, _PREFERRED_BOX, _LARGEST_BOX = 4 << 10, 18 << 10, 40 << 10
    _MOST_ROUNDS = 10
    #: In bytes, for each compute unit. Three times as much pushes lines out of the cache before they are used.
    _LOOKAHEAD = 24 << 10

    def __init__(self, tiles: Tiled, preferred: Config | None = None) -> None:
        self._tiles, self._preferred = tiles, preferred or {}

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        tiles = self._tiles.tile_space(problem, device)
        if not lockstep(device) or tiles is None or (guess := tiles.nearest()) is None:
            return None
        sample = self._tiles.tiling(problem, guess)
        fits = all(fits_local_memory(device, sample.views[key].dtype) for key in ("x", OUTPUT) if key in sample.views)
        if not fits or not (counts := self._plane_counts(sample, device)):
            return None

        @cache
        def tiles_per_plane(*values: Any) -> int:
            config = dict(zip(tiles.knobs, values, strict=True))
            if not tiles.allows(config):
                return 0
            grid = self._tiles.tiling(problem, config).grid
            if any(grid.step(axis) > 1 for axis in sample.independent):
                return 0
            return grid.with_extents(dict.fromkeys(sample.independent, 1)).items

        def allows(config: Config) -> bool:
            items = config["planes"] * tiles_per_plane(*(config[name] for name in tiles.knobs))
            rounds = ceil_div(items, config["local_size"])
            busy = items >= 0.45 * rounds * config["local_size"]
            # Small tensors cannot fill even the smallest group.
            return 0 < rounds <= self._MOST_ROUNDS and (
                busy or (config["local_size"], counts) == (64, [config["planes"]])
            )

        sizes = [size for size in (64, 128, 256) if size <= device.max_local_size]
        planes = max(1, self._PREFERRED_BOX // _plane_bytes(sample))
        preferred = {**guess, "planes": planes, "local_size": 128, **self._preferred}
        every = {**tiles.knobs, "planes": counts, "local_size": sizes}
        if device.has(Feature.PTX_MMA):
            every["lookahead"] = [None, 1]
        return Space(every, preferred, allows, unlikely=slow_local_memory(device))

    def _plane_counts(self, tiling: Tiling, device: DeviceInfo) -> list[int]:
        """Divisors of the axis whose box fits, and of those the ones that can be copied in the widest pieces."""
        if not tiling.independent or not all(
            _planes_are_contiguous(tiling, tiling.views[key]) for key in ("x", OUTPUT)
        ):
            return []
        extent, size = tiling.grid.extents[tiling.independent[-1]], _plane_bytes(tiling)
        most = min(self._LARGEST_BOX, device.local_memory - 2 * MAX_ALIGNMENT) // size
        fitting = [count for count in range(1, min(extent, most) + 1) if extent % count == 0]
        runs = {
            count: [contiguous_run(tiling.views[key], _box(tiling, count))[1] for key in ("x", OUTPUT)]
            for count in fitting
        }
        piece = MAX_ALIGNMENT // tiling.views[OUTPUT].itemsize
        wide = [count for count in fitting if all(length % piece == 0 for length in runs[count])] or fitting
        return _thinned([count for count in wide if count * size >= self._SMALLEST_BOX] or wide[-1:])

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tiling, size = self._tiles.tiling(problem, config), config["local_size"]
        box = _box(tiling, config["planes"])
        boxes = Grid({axis: tiling.grid.extents[axis] for axis in box}, box)
        origin = boxes.coordinates("box_")
        widest = min(MAX_ALIGNMENT // tiling.views[OUTPUT].itemsize, device.max_vector_width)
        source, target = (stage(tiling.views[key], box, origin, widest) for key in ("x", OUTPUT))

        def shifted(inside: Coordinates) -> Coordinates:
            return {axis: at + origin.get(axis, 0) for axis, at in inside.items()}

        box_bytes = len(source.runs) * source.length * source.outer.itemsize
        context = {
            **tiling.context,
            "boxes_ahead": ceil_div(self._LOOKAHEAD * device.cores, box_bytes) if "lookahead" in config else 0,
            "cache_line": LINE // source.outer.itemsize,
            "tile_template": tiling.template,
            "grid": tiling.grid.with_extents(box),
            "boxes": boxes,
            "source": source,
            "target": target,
            "shifted": shifted,
        }
        views = {**tiling.views, "x": source.local, OUTPUT: target.local}
        spec = KernelSpec(
            problem.op.name, "macros/staged.jinja", views, boxes.items * size, size, tiling.vector_width, context
        )
        spec = replace(spec, epilogue=problem.epilogue, aliased=aliased_inputs(problem), cooperative=True)
        return Plan(buffers_of(problem), (render(spec, device),))


def _box(tiling: Tiling, planes: int) -> dict[str, int]:
    return {**dict.fromkeys(tiling.independent, 1), tiling.independent[-1]: planes}


def _plane_elements(tiling: Tiling, view: View) -> int:
    elements = 1
    for name, axis in view.axes.items():
        elements *= 1 if name in tiling.independent else axis.extent
    return elements


def _plane_bytes(tiling: Tiling) -> int:
    return sum(_plane_elements(tiling, tiling.views[key]) * tiling.views[key].itemsize for key in ("x", OUTPUT))


def _planes_are_contiguous(tiling: Tiling, view: View) -> bool:
    """Whether a box is at most a few runs, each of whole planes that follow one another."""
    axes, length = contiguous_run(view, _box(tiling, 1))
    axis = tiling.independent[-1]
    follows = axis in axes or view.axes[axis].extent == 1
    return follows and 0 < _plane_elements(tiling, view) <= 16 * length


def _thinned(counts: Sequence[int]) -> list[int]:
    """Keeps counts that are at least a third apart."""
    kept: list[int] = []
    for count in counts:
        if not kept or count >= 1.33 * kept[-1]:
            kept.append(count)
    return kept
