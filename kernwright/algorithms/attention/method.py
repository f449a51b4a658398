"""What the attention algorithms share: the grid of tiles, and the split of the keys into parts."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernwright.algorithms import knobs
from kernwright.algorithms.attention.form import Form
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

#: Wider values are cut into tiles, each of which computes the scores again, since their sums would not fit registers.
_MOST_COLUMNS = 128
_SHORTEST_PART = 32
_LARGEST_SCRATCH = 64 << 20


class Tile(NamedTuple):
    """The rows and the columns of the output that a work-item or a group takes, and the keys in one of its steps."""

    rows: int
    columns: int
    keys: int

    def count(self, form: Form) -> int:
        return math.prod(form.batches.values()) * ceil_div(form.rows, self.rows) * ceil_div(form.columns, self.columns)


@dataclass(frozen=True)
class Work:
    """The tiles of one launch. Each passes over one part of the keys."""

    form: Form
    tile: Tile
    #: The keys in one part: a whole number of steps.
    span: int

    @property
    def parts(self) -> int:
        return max(1, ceil_div(self.form.keys, self.span))

    @property
    def grid(self) -> Grid:
        extents = {**self.form.batches, "part": self.parts, "row": self.form.rows, "e": self.form.columns}
        return Grid(extents, {"row": self.tile.rows, "e": self.tile.columns})

    def first_key(self, end: int) -> Index:
        """The variable `first`, which holds the first key of one of the steps before `end`."""
        return Index.variable("first", 0, end - self.tile.keys, self.tile.keys)

    def by_items(self, template: str, device: DeviceInfo, width: int, local_size: int, context: Config) -> Launch:
        """A tile for each work-item."""
        tiling = Tiling(template, self.form.views, self.grid, width, self._context(device, context))
        return tiling.launch("attention", device, local_size)

    def by_groups(
        self, template: str, device: DeviceInfo, width: int, local_size: int, context: Config, local: Views
    ) -> Launch:
        """A tile for each work-group."""
        views, items = {**self.form.views, **local}, self.grid.items * local_size
        context = self._context(device, context)
        spec = KernelSpec("attention", template, views, items, local_size, width, context, cooperative=True)
        return render(replace(spec, subgroups="subgroups" in context), device)

    def _context(self, device: DeviceInfo, own: Config) -> Config:
        return {**own, "work": self, "form": self.form, "lockstep": knobs.lockstep(device), "round_up": round_up}


class Method(Algorithm):
    """An algorithm with the knob `splits`. Above 1, each part of the keys gives a result of its own, with its highest
    score and its total weight, and a second kernel joins them in a fixed order."""

    @abstractmethod
    def tile_space(self, form: Form, device: DeviceInfo) -> Space | None:
        """The knobs other than `splits`."""

    @abstractmethod
    def tile(self, form: Form, config: Config) -> Tile: ...

    @abstractmethod
    def preferred_splits(self, form: Form, device: DeviceInfo, tile: Tile) -> int: ...

    @abstractmethod
    def launch(self, work: Work, device: DeviceInfo, config: Config) -> Launch: ...

    def loop_steps(self, form: Form, config: Config) -> int:
        """At least as many steps as one work-item's loops take for one block of keys."""
        return 1

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        form = Form.of(problem)
        tiles = self.tile_space(form, device)
        if tiles is None or (guess := tiles.nearest()) is None:
            return None

        def allows(config: Config) -> bool:
            if not tiles.allows(config):
                return False
            blocks = ceil_div(form.keys, self.tile(form, config).keys)
            steps = ceil_div(blocks, config["splits"]) * self.loop_steps(form, config)
            # The rest of the limit is for the loops before and after those over the keys.
            return config["splits"] <= max(blocks, 1) and not 0 < 0.9 * device.max_loop_steps < steps

        most = min(form.keys // _SHORTEST_PART, _LARGEST_SCRATCH // (4 * problem.output.size))
        splits = [2**power for power in range(9) if 2**power <= max(most, 1)]
        preferred = max(1, self.preferred_splits(form, device, self.tile(form, guess)))
        every = {**tiles.knobs, "splits": splits}
        return replace(tiles, knobs=every, preferred={**guess, "splits": preferred}, allows=allows)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        form = Form.of(problem)
        tile = self.tile(form, config)
        work = Work(form, tile, round_up(max(1, ceil_div(form.keys, config["splits"])), tile.keys))
        if work.parts == 1:
            return Plan(buffers_of(problem), (self.launch(work, device, config),))
        rows = {**form.batches, "part": work.parts, "i": problem.output.shape[2], "h": form.sharing}
        shapes = {"part_results": {**rows, "e": form.columns}, "part_highest": rows, "part_totals": rows}
        scratch = [Buffer(name, "scratch", TensorSpec(shape.values())) for name, shape in shapes.items()]
        views = {own.name: View.of(own.name, own.spec, list(shapes[own.name])) for own in scratch}
        in_parts = replace(form, views={**form.views, **views, OUTPUT: views["part_results"]})
        first = self.launch(replace(work, form=in_parts), device, config)
        return Plan(buffers_of(problem, *scratch), (first, _join(work, views, device)))


def _join(work: Work, parts: Views, device: DeviceInfo) -> Launch:
    output = work.form.views[OUTPUT]
    width = min(device.native_vector_width, knobs.vector_widths(device, work.form.columns)[-1])
    context = {"parts": work.parts, "width": width, "lockstep": knobs.lockstep(device)}
    grid = Grid(output.extents, {"e": width})
    tiling = Tiling("attention/join.jinja", {**parts, OUTPUT: output}, grid, width, context)
    return tiling.launch("attention_join", device, None)


def column_tile(form: Form, multiple: int) -> int:
    """The columns of one tile, where the sums stay in registers."""
    return round_up(ceil_div(form.columns, ceil_div(form.columns, _MOST_COLUMNS)), multiple)
