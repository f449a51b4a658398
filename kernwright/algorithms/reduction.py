"""The algorithms of operators that reduce some axes, and either keep one value or spread it back over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.sweep import Sweep, pairwise_total
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec


@dataclass(frozen=True)
class Reduction:
    """A template for one tile, and views whose axes are in the order of x's memory."""

    template: str
    views: Views
    reduced: tuple[str, ...]
    #: What a sum is multiplied by.
    scale: float = 1.0
    #: Tells the kernels of one plan apart.
    suffix: str = ""

    @property
    def kept(self) -> dict[str, int]:
        return {axis: extent for axis, extent in self.views["x"].extents.items() if axis not in self.reduced}

    @property
    def swept(self) -> dict[str, int]:
        return {axis: extent for axis, extent in self.views["x"].extents.items() if axis in self.reduced}

    @property
    def along(self) -> str:
        """The axis that vectors lie along."""
        inner = innermost(self.views["x"])
        return list(self.swept)[-1] if inner in self.reduced else inner

    @property
    def by_rows(self) -> bool:
        """Whether the lanes of a vector belong to one result."""
        return self.along in self.reduced

    def widths(self, device: DeviceInfo) -> tuple[list[int], int]:
        """The legal vector widths, and the usual one."""
        widths = knobs.vector_widths(device, self.views["x"].extents[self.along])
        return widths, min(knobs.preferred_width(device, self.views["x"], self.along), widths[-1])

    def tiles(self, width: int) -> Grid:
        return Grid(self.kept) if self.by_rows else Grid(self.kept, {self.along: width}, (self.along,))

    def steps(self, width: int) -> int:
        """The vectors along the axis that a team shares out."""
        return ceil_div(list(self.swept.values())[-1], width if self.by_rows else 1)

    def context(self, config: Config) -> dict[str, Any]:
        lanes = Lanes(self.along, config["vector_width"])
        return {
            "sweep": Sweep(self.swept, lanes, config["unroll"], config.get("slices", 1)),
            "lanes": lanes,
            "results": Lanes(self.along, 1 if self.by_rows else lanes.width),
            "scale": self.scale,
            "pairwise_total": pairwise_total,
            "slice": Index(),
        }


def _unrolls(reduction: Reduction) -> list[int]:
    return [count for count in (1, 2, 4, 8) if count < 2 * reduction.steps(1)]


class Alone(Tiled):
    """A work-item walks the whole of the reduced axes."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        widths, width = self._reduction.widths(device)
        space = {"vector_width": widths, "unroll": _unrolls(self._reduction)}
        return Space(space, {"vector_width": width, "unroll": 8 if knobs.lockstep(device) else 4})

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        reduction, width = self._reduction, config["vector_width"]
        independent = tuple(reduction.kept) if reduction.by_rows else ()
        context = reduction.context(config)
        return Tiling(reduction.template, reduction.views, reduction.tiles(width), width, context, independent)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        name = problem.op.name + self._reduction.suffix
        return Plan(buffers_of(problem), (self.tiling(problem, config).launch(name, device, config["local_size"]),))


class Teams(Algorithm):
    """`slices` work-items share each result, and combine their parts through local memory."""

    name = "teams"

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        reduction = self._reduction
        sizes = [size for size in (32, 64, 128, 256, 512) if size <= device.max_local_size]
        if not device.has(Feature.FAST_LOCAL_MEMORY) or not sizes or reduction.steps(1) < 4:
            return None
        widths, width = reduction.widths(device)

        def allows(config: Config) -> bool:
            size, slices, lanes = config["local_size"], config["slices"], config["vector_width"]
            steps = reduction.steps(lanes)
            return bool(
                slices <= size
                and slices * config["unroll"] < 2 * steps
                and (size == sizes[0] or size // slices < 2 * reduction.tiles(lanes).items)
                and 2 * size * lanes * F32.itemsize <= device.local_memory
            )

        space = {
            "vector_width": [size for size in widths if size <= 8],
            "unroll": _unrolls(reduction),
            "slices": [2**power for power in range(1, sizes[-1].bit_length())],
            "local_size": sizes,
        }
        steps, tiles = reduction.steps(width), reduction.tiles(width).items
        # Enough work-items to fill the device, and along a row enough to read whole lines of it.
        wanted = max(knobs.enough_items(device) // tiles, min(32, steps // 4) if reduction.by_rows else 2, 2)
        slices = min(1 << (min(wanted, max(steps // 2, 2)).bit_length() - 1), 256)
        size = max(slices, 128) if reduction.by_rows else min(max(4 * slices, 128), 512)
        preferred = {"vector_width": width, "unroll": min(8, ceil_div(steps, slices)), "slices": slices}
        return Space(space, {**preferred, "local_size": size}, allows)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        reduction, size, slices = self._reduction, config["local_size"], config["slices"]
        context, width = reduction.context(config), config["vector_width"]
        # A barrier cannot stand in a branch, so a short last tile gets no code of its own.
        grid = replace(reduction.tiles(width), exact=())
        item, teams = Index.variable("item", 0, size - 1), size // slices
        # Neighbouring work-items read neighbouring memory.
        apart = 1 if reduction.by_rows else teams
        spec = TensorSpec((2, size, context["results"].width), F32)
        parts = replace(View.of("parts", spec, ("turn", "item", "lane")), local=True)
        context.update(grid=grid, tile_template=reduction.template, teams=teams, apart=apart)
        context.update(slice=item // apart % slices, team=item // slices if reduction.by_rows else item % teams)
        views, items = {**reduction.views, "parts": parts}, ceil_div(grid.items, teams) * size
        kernel = KernelSpec(
            problem.op.name + reduction.suffix,
            "macros/teams.jinja",
            views,
            items,
            size,
            width,
            context,
            cooperative=True,
        )
        return Plan(buffers_of(problem), (render(kernel, device),))


def one_pass(reduction: Reduction, device: DeviceInfo) -> Sequence[Algorithm]:
    """The algorithms that take one launch, the most promising first."""
    alone, teams, (_, width) = Alone(reduction), Teams(reduction), reduction.widths(device)
    staged, length = Staged(alone, {"vector_width": 1}), math.prod(reduction.swept.values())
    crowded = 2 * reduction.tiles(width).items >= knobs.enough_items(device)
    if not reduction.by_rows:
        return (alone, teams) if crowded or length <= 8 else (teams, alone)
    if length <= 8:
        return alone, staged, teams
    odd = width * reduction.views["x"].itemsize < 16 and length <= 100
    return (staged, teams, alone) if crowded and odd else (teams, staged, alone)


class TwoPasses(Algorithm):
    """For sums with few results: one launch sums each of `splits` parts of the longest axis, and a second adds them."""

    name = "split"

    _SHORTEST_PART, _MOST_SPLITS = 16, 2048

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._axis = max(reduction.swept, key=reduction.swept.__getitem__)

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        reduction = self._reduction
        length, tiles = reduction.swept[self._axis], reduction.tiles(reduction.widths(device)[1]).items
        divisors = [
            count
            for count in range(2, min(length // self._SHORTEST_PART, self._MOST_SPLITS) + 1)
            if length % count == 0
        ]
        if not divisors or tiles >= knobs.enough_items(device):
            return None
        # The largest divisor of each magnitude stands for the others.
        splits = list({count.bit_length(): count for count in divisors}.values())
        wanted = knobs.enough_items(device) // (tiles * (64 if knobs.lockstep(device) else 1))
        return Space({"splits": splits}, {"splits": max(2, min(wanted, math.isqrt(length)))})

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        reduction, axis, splits = self._reduction, self._axis, config["splits"]
        source = reduction.views["x"].split(axis, split=splits, **{axis: reduction.swept[axis] // splits})
        kept = {name: extent for name, extent in source.extents.items() if name not in reduction.reduced}
        scratch = Buffer("partial", "scratch", TensorSpec(kept.values(), F32))
        partial = View.of(scratch.name, scratch.spec, list(kept))
        first = Reduction(reduction.template, {"x": source, OUTPUT: partial}, reduction.reduced, suffix="_parts")
        last = replace(reduction, views={**reduction.views, "x": partial}, reduced=("split",))
        return Plan(buffers_of(problem, scratch), tuple(_usual_launch(problem, one, device) for one in (first, last)))


def _usual_launch(problem: Problem, reduction: Reduction, device: DeviceInfo) -> Launch:
    for algorithm in one_pass(reduction, device):
        space = None if isinstance(algorithm, Staged) else algorithm.space(problem, device)
        if space and (config := space.nearest()):
            return algorithm.plan(problem, device, config).launches[0]
    raise AssertionError("a work-item can always sum alone")
