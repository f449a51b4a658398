"""Row kernels: several reductions over the same axes, with expressions before, between and after them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from kernwright.algorithms import features, knobs
from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.computation import Computation
from kernwright.algorithms.passes import Pass, passes_of
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index, unflattened
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.sweep import Sweep
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32, S32
from kernwright.core.expression import loads_of
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

_TEMPLATE = "ops/rows.jinja"
#: The values of a row that one work-item may hold in registers, and how many it should where it has the choice.
_MOST_HELD, _USUALLY_HELD = 112, 32
#: The same for a group. The largest GPUs have 65,536 registers in a compute unit, and a kernel needs some for itself.
_MOST_HELD_BY_GROUP = 52 << 10


@dataclass(frozen=True)
class Rows:
    """The geometry of a computation that reduces."""

    computation: Computation

    @cached_property
    def kept(self) -> dict[str, int]:
        return {axis: extent for axis, extent in self.computation.extents.items() if axis not in self.swept}

    @cached_property
    def swept(self) -> dict[str, int]:
        return {axis: extent for axis, extent in self.computation.extents.items() if axis in self.computation.reduced}

    @property
    def length(self) -> int:
        return math.prod(self.swept.values())

    @cached_property
    def along(self) -> str:
        """The axis that vectors lie along."""
        inner = innermost(self.computation.guide)
        return list(self.swept)[-1] if inner in self.swept else inner

    @property
    def by_rows(self) -> bool:
        """Whether the lanes of a vector belong to one row."""
        return self.along in self.swept

    @property
    def is_woven(self) -> bool:
        """Whether a row lies in pieces, with those of other rows between them."""
        order = list(self.computation.extents)
        return self.by_rows and len(self.swept) > 1 and order[order.index(self.along) - 1] in self.kept

    @property
    def nbytes(self) -> int:
        """Of one row of the largest operand."""
        return self.length * self.computation.guide.itemsize

    @property
    def shares_sectors(self) -> bool:
        """Whether a GPU cannot fetch the pieces of a row without parts of its neighbours."""
        return self.is_woven and self.swept[self.along] * self.computation.guide.itemsize % knobs.SECTOR != 0

    @cached_property
    def varying(self) -> list[str]:
        """The operands and outputs that differ along a row."""
        return [key for key, view in self.computation.views.items() if self.swept.keys() & view.axes.keys()]

    @cached_property
    def passes(self) -> list[Pass]:
        return passes_of(self.computation.results, self.varying, self.length)

    @cached_property
    def reread(self) -> list[str]:
        """The operands that more than one pass needs."""
        return [name for name in self.varying if sum(name in own.reads for own in self.passes) > 1]

    def widths(self, device: DeviceInfo) -> tuple[list[int], int]:
        """The legal vector widths, and the usual one."""
        guide = self.computation.guide
        extent = guide.extents[self.along]
        widths = self.computation.vector_widths(device, extent)
        usual = min(knobs.preferred_width(device, guide, self.along), widths[-1])
        return widths, usual // 2 if self.by_rows and usual > extent else usual

    def tiles(self, width: int) -> Grid:
        return Grid(self.kept) if self.by_rows else Grid(self.kept, {self.along: width}, (self.along,))

    def steps(self, width: int) -> int:
        """The vectors of one row, which a team shares out."""
        return ceil_div(self.length, width if self.by_rows else 1)

    def unrolls(self) -> list[int]:
        """Beyond 8, unrolling serves only to keep a row in registers."""
        counts = (1, 2, 4, 8, 16, 32) if self.reread else (1, 2, 4, 8)
        return [count for count in counts if count < 2 * self.length]

    def context(self, config: Config) -> dict[str, Any]:
        lanes = Lanes(self.along, config["vector_width"])
        sweep = Sweep(self.swept, lanes, config["unroll"], config.get("slices", 1))
        return {
            "computation": self.computation,
            "passes": self.passes,
            "varying": self.varying,
            "resident": self.reread if sweep.is_resident else [],
            "sweep": sweep,
            "row_lanes": Lanes(self.along, 1 if self.by_rows else lanes.width),
            "slice": Index(),
            "lookahead": None,
            "loads_of": loads_of,
        }


class Alone(Tiled):
    """A work-item walks the whole of a row."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        widths, width = self._rows.widths(device)
        space = {"vector_width": widths, "unroll": [count for count in self._rows.unrolls() if count <= 8]}
        return Space(space, {"vector_width": width, "unroll": 8 if knobs.lockstep(device) else 4})

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        rows, width, views = self._rows, config["vector_width"], self._rows.computation.views
        # Staging copies whole rows of one input and one output.
        stageable = rows.by_rows and all(
            key in views and views[key].itemsize <= WORD and rows.kept.keys() <= views[key].axes.keys()
            for key in ("x", OUTPUT)
        )
        independent = tuple(rows.kept) if stageable else ()
        return Tiling(_TEMPLATE, views, rows.tiles(width), width, rows.context(config), independent)


class _Lookahead(NamedTuple):
    """A team has the cache fetch the row of an operand that lies `tiles` further on."""

    operand: str
    tiles: int
    rows: Rows
    slices: int

    def points(self, slice: Index) -> list[Point]:
        """An element in each of the lines that one work-item asks for."""
        length, step = self.rows.length, knobs.LINE // self.rows.computation.guide.itemsize
        return [unflattened(slice * step + first, self.rows.swept) for first in range(0, length, step * self.slices)]


class Teams(Algorithm):
    """`slices` work-items share each row, and combine their parts by sub-group shuffles or through local memory.

    Where so few rows fit a compute unit that memory idles while they are worked on, there is the knob `lookahead`.
    """

    name = "teams"

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        rows = self._rows
        sizes = [size for size in (32, 64, 128, 256, 512, 1024) if size <= device.max_local_size]
        if not knobs.lockstep(device) or not sizes or rows.length < 4 or rows.computation.has_pairs:
            return None
        folds = [fold for own in rows.passes for fold in own.folds]

        def allows(config: Config) -> bool:
            size, slices, lanes, unroll = (config[name] for name in ("local_size", "slices", "vector_width", "unroll"))
            steps = rows.steps(lanes)
            held = min(unroll, ceil_div(steps, slices)) * lanes * max(len(rows.reread), 1)
            return bool(
                slices <= size
                and slices * unroll < 2 * steps
                and (unroll <= 8 or (held <= _MOST_HELD and slices * unroll >= steps))
                and size * held <= _MOST_HELD_BY_GROUP
                and (size < 1024 or slices >= 128)
                and (size == sizes[0] or size // slices < 2 * rows.tiles(lanes).items)
                and len(folds) * size * (1 if rows.by_rows else lanes) * WORD <= device.local_memory
            )

        space = {
            "vector_width": [size for size in rows.widths(device)[0] if size <= 8],
            "unroll": rows.unrolls(),
            "slices": [2**power for power in range(1, sizes[-1].bit_length())],
            "local_size": sizes,
        }
        guess = self._guess(device)
        if device.has(Feature.PTX_MMA) and self._streamed() and 16 << 10 <= rows.nbytes <= 128 << 10:
            # Wider values keep memory busy for longer, and longer rows would only push each other out of the cache.
            pays = rows.computation.guide.itemsize == 2 and rows.nbytes <= 96 << 10
            space["lookahead"], guess["lookahead"] = [0, 1], int(pays)
        if not rows.by_rows or any(fold.start.dtype != F32 for fold in folds):
            return Space(space, guess, allows)
        # One round of shuffles is within each sub-group, and one more among their results.
        return features.with_subgroups(
            Space(space, guess, allows),
            device,
            lambda own, size: own["local_size"] % size == 0 and own["slices"] <= size**2,
        )

    def _streamed(self) -> str | None:
        """An operand that several passes need, and whose rows each lie in one piece."""
        rows = self._rows
        whole = (name for name in rows.reread if rows.computation.views[name].axes == rows.computation.guide.axes)
        return next(whole, None) if rows.by_rows and not rows.is_woven else None

    def _guess(self, device: DeviceInfo) -> Config:
        rows = self._rows
        width = min(rows.widths(device)[1], 8)
        steps, tiles = rows.steps(width), rows.tiles(width).items
        # Enough work-items to fill the device, and along a row enough to read whole lines of it.
        wanted = max(knobs.enough_items(device) // tiles, min(32, steps // 4) if rows.by_rows else 2, 2)
        slices = min(1 << (min(wanted, max(steps // 2, 2)).bit_length() - 1), 256)
        unroll = min(8, ceil_div(steps, slices))
        if rows.reread:
            # A row that stays in registers is read from memory once. Failing that, few rows at a time stay in cache.
            each = max(_USUALLY_HELD // (width * len(rows.reread)), 1)
            slices = min(max(slices, _power_of_two(ceil_div(steps, each))), 1024 if rows.by_rows else 128)
            fits = rows.length * len(rows.reread) <= _MOST_HELD_BY_GROUP and steps <= 512 * rows.unrolls()[-1]
            if slices == 1024 <= device.max_local_size and fits:
                # Half as many work-items take half the steps to combine, and may leave room for a second group.
                slices, each = 512, ceil_div(steps, 512)
            unroll = (
                _power_of_two(ceil_div(steps, slices))
                if steps <= each * slices
                else min(each, 8 if rows.by_rows else 4)
            )
        size = max(slices, 128) if rows.by_rows else min(max(4 * slices, 128), 512)
        return {"vector_width": width, "unroll": unroll, "slices": slices, "local_size": size}

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        rows, size, slices = self._rows, config["local_size"], config["slices"]
        context, width = rows.context(config), config["vector_width"]
        # A barrier cannot stand in a branch, so a short last tile gets no code of its own.
        grid = replace(rows.tiles(width), exact=())
        teams = size // slices
        # Neighbouring work-items read neighbouring memory.
        apart = 1 if rows.by_rows else teams
        folds = [fold for own in rows.passes for fold in own.folds]
        warp = device.subgroup_size if "subgroups" in config else 0
        context.update(grid=grid, tile_template=_TEMPLATE, teams=teams, apart=apart, warp=warp)
        if config.get("lookahead") and (operand := self._streamed()):
            context["lookahead"] = _Lookahead(operand, device.cores * teams, rows, slices)
        views = dict(rows.computation.views)
        for fold in folds:
            spec = TensorSpec(
                (size, context["row_lanes"].width), max(fold.start.dtype, S32, key=lambda own: own.itemsize)
            )
            name = f"{fold.name}_parts"
            views[name] = replace(View.of(name, spec, ("item", "lane")), local=True)
        items = ceil_div(grid.items, teams) * size
        kernel = KernelSpec(problem.op.name, "macros/teams.jinja", views, items, size, width, context, cooperative=True)
        return Plan(
            buffers_of(problem), (render(replace(kernel, name=rows.computation.name, subgroups=bool(warp)), device),)
        )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def one_launch(rows: Rows, device: DeviceInfo) -> Sequence[Algorithm]:
    """The algorithms that take one launch, the most promising first."""
    alone, teams, (_, width) = Alone(rows), Teams(rows), rows.widths(device)
    staged = Staged(alone, {"vector_width": 1})
    crowded = 2 * rows.tiles(width).items >= knobs.enough_items(device)
    if rows.length <= 8 or (crowded and not device.has(Feature.FAST_LOCAL_MEMORY)):
        return alone, staged, teams
    if not rows.by_rows:
        return (alone, teams) if crowded and not rows.reread else (teams, alone)
    odd = width * rows.computation.guide.itemsize < 16 and rows.length <= 100
    return (staged, teams, alone) if crowded and odd else (teams, staged, alone)
