"""Finds the first k records of each row, in order. top_k, scatter and non_max_suppression are built on it.

A record is a vector of ints: the key in x, the element's position in y, and in z the low word of a 64-bit key.
Positions settle ties, so no two records are equal. One launch sorts chunks of each row into runs of at most k records,
and further launches merge the runs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kernwright.algorithms import knobs
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.lookup import looked_up
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import S32
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import Buffer, Launch
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

#: The key of padding, and of elements that are left out. They sort last.
LAST_KEY = 2**31 - 1
#: Leaves room for padding within an int.
LONGEST_ROW = 2**30
#: So few records stay in registers, in order, and need no heap.
_MOST_IN_REGISTERS = 8
_STORED = "sorting/stored.jinja"


@dataclass(frozen=True)
class Sort:
    """What to sort, and where the result goes."""

    name: str
    rows: Mapping[str, int]
    length: int
    k: int
    #: A template whose macro `make_record(at, position)` declares the `record` of an element.
    source: str
    views: Views
    context: Mapping[str, Any] = field(default_factory=dict)
    #: A template whose macro `emit(at, rank, record)` takes each result. The default fills the last scratch buffer.
    sink: str = _STORED
    #: The ints in a record.
    words: int = 2
    #: The elements of a row lie closer together than the rows do.
    contiguous: bool = True

    @property
    def row_count(self) -> int:
        return math.prod(self.rows.values())

    def grid(self, axis: str, count: int) -> Grid:
        return Grid({**self.rows, axis: count} if self.contiguous else {axis: count, **self.rows})

    def records(self, buffer: Buffer) -> View:
        return View.of(buffer.name, buffer.spec, [*self.rows, "slot", "word"])


class Runs(NamedTuple):
    """The sorted runs of a row, end to end. Only the last may be shorter than `length`."""

    length: int
    total: int

    @property
    def number(self) -> int:
        return ceil_div(self.total, self.length)

    def merged(self, ways: int, k: int) -> "Runs":
        whole, rest = divmod(self.total, ways * self.length)
        length = min(k, ways * self.length)
        return Runs(length, whole * length + min(rest, length))


class Sorter(ABC):
    """A way to make the first runs, of `chunk` elements each. Each merge then joins `ways` runs."""

    name: str

    def __init__(self, sort: Sort) -> None:
        self.sort = sort

    @abstractmethod
    def chunk_space(self, device: DeviceInfo) -> Space: ...

    @abstractmethod
    def first_launch(self, views: Views, context: dict[str, Any], device: DeviceInfo, config: Config) -> Launch: ...

    def space(self, device: DeviceInfo) -> Space | None:
        chunks = self.chunk_space(device)
        if (guess := chunks.nearest()) is None:
            return None

        def allows(config: Config) -> bool:
            return chunks.allows(config) and config["ways"] <= max(2, power_of_two(self._runs(config).number))

        # A launch costs a GPU more than a wider merge does.
        count, most = self._runs(guess).number, 16 if knobs.lockstep(device) else 4
        passes = max(1, math.ceil(math.log(count, most)))
        ways = max(2, power_of_two(math.ceil(count ** (1 / passes))))
        return Space({**chunks.knobs, "ways": [2, 4, 8, 16]}, {**guess, "ways": min(ways, most)}, allows)

    def launches(self, device: DeviceInfo, config: Config) -> tuple[list[Buffer], list[Launch]]:
        """The scratch buffers, and the launches."""
        sort, stages = self.sort, [self._runs(config)]
        while stages[-1].number > 1:
            stages.append(stages[-1].merged(config["ways"], sort.k))
        stored = stages if sort.sink == _STORED else stages[:-1]
        # Stages take turns in two buffers.
        scratch = [
            Buffer(f"runs{turn}", "scratch", TensorSpec((*sort.rows.values(), runs.total, sort.words), S32))
            for turn, runs in enumerate(stored[:2])
        ]
        launches = []
        for number, runs in enumerate(stages):
            views = {**sort.views, **({"later": sort.records(scratch[number % 2])} if number < len(stored) else {})}
            sink = _STORED if number < len(stored) else sort.sink
            context = {**sort.context, **record_context(sort.words), "sort": sort, "runs": runs, "sink": sink}
            if number == 0:
                launches.append(self.first_launch(views, context, device, config))
                continue
            given = stages[number - 1]
            views["earlier"] = sort.records(scratch[(number - 1) % 2])
            context.update(given=given, ways=min(config["ways"], given.number))
            tiling = Tiling("sorting/merge.jinja", views, Grid({**sort.rows, "slot": given.total}), 4, context)
            launches.append(tiling.launch(f"{sort.name}_merge{number}", device, None))
        return scratch if len(stored) % 2 == 0 else scratch[::-1], launches

    def _runs(self, config: Config) -> Runs:
        length = min(self.sort.k, config["chunk"])
        return Runs(length, length * ceil_div(self.sort.length, config["chunk"]))


class HeapSorter(Sorter):
    """A work-item passes over its chunk, and keeps the best so far in a heap, or in registers if they are few."""

    name = "heap"

    def chunk_space(self, device: DeviceInfo) -> Space:
        sort, lockstep = self.sort, knobs.lockstep(device)

        def allows(config: Config) -> bool:
            chunk, kept = config["chunk"], min(sort.k, config["chunk"])
            steps = chunk + 1 if kept <= _MOST_IN_REGISTERS else (chunk + 2 * kept) * (kept.bit_length() + 3)
            # A CPU holds the private arrays of a whole group on one stack.
            fits = kept <= 128 if lockstep else kept <= 16 or 0 < kept * config["local_size"] <= 8192
            return fits and not 0 < device.max_loop_steps < steps

        if lockstep:
            wanted = max(sort.row_count * sort.length // knobs.enough_items(device), 32)
        else:
            wanted = max(sort.row_count * sort.length // (2 * device.cores), 4096)
        chunks = [*(2**power for power in range(3, 21) if 2**power < sort.length), sort.length]
        chunk = min(power_of_two(wanted), sort.length, (32 if lockstep else 8192) if sort.k > 128 else LONGEST_ROW)
        size = knobs.preferred_local_size(device, sort.row_count * ceil_div(sort.length, chunk))
        preferred = {"chunk": chunk, "local_size": size if lockstep or sort.k <= 512 else 1}
        return Space({"chunk": chunks, "local_size": knobs.local_sizes(device)}, preferred, allows)

    def first_launch(self, views: Views, context: dict[str, Any], device: DeviceInfo, config: Config) -> Launch:
        runs = context["runs"]
        context.update(chunk=config["chunk"], interleaved=knobs.lockstep(device) and self.sort.contiguous)
        template = "sorting/insertion.jinja" if runs.length <= _MOST_IN_REGISTERS else "sorting/heap.jinja"
        tiling = Tiling(template, views, self.sort.grid("run", runs.number), 4, context)
        return tiling.launch(f"{self.sort.name}_runs", device, config["local_size"])


class BitonicSorter(Sorter):
    """A work-group sorts its chunk in local memory. Once runs hold k records, each merge drops the worse half."""

    name = "bitonic"

    def chunk_space(self, device: DeviceInfo) -> Space:
        sort = self.sort
        most = min(device.local_memory // (sort.words * WORD), max(power_of_two(sort.length), 64))
        chunks = [2**power for power in range(6, 13) if 2**power <= most and knobs.lockstep(device)]
        sizes = [size for size in (32, 64, 128, 256, 512) if size <= device.max_local_size]
        chunk = power_of_two(sort.length) if sort.length <= 2048 else 1024 if sort.k <= 128 else 2048
        return Space(
            {"chunk": chunks, "local_size": sizes},
            {"chunk": chunk, "local_size": min(max(chunk // 2, 32), 256)},
            lambda config: 2 * config["local_size"] <= config["chunk"] <= 32 * config["local_size"],
        )

    def first_launch(self, views: Views, context: dict[str, Any], device: DeviceInfo, config: Config) -> Launch:
        sort, runs, chunk, size = self.sort, context["runs"], config["chunk"], config["local_size"]
        grid = sort.grid("run", runs.number)
        views["held"] = local_view("held", TensorSpec((chunk, sort.words), S32), "slot", "word")
        context.update(grid=grid, chunk=chunk, kept=power_of_two(runs.length))
        spec = KernelSpec(f"{sort.name}_runs", "sorting/bitonic.jinja", views, grid.items * size, size, 4, context)
        return render(replace(spec, cooperative=True), device)


def sorters(sort: Sort, device: DeviceInfo) -> tuple[Sorter, ...]:
    """The most promising first."""
    heap, bitonic = HeapSorter(sort), BitonicSorter(sort)
    crowded = sort.k <= _MOST_IN_REGISTERS and 4 * sort.row_count >= knobs.enough_items(device)
    alone = sort.length <= 32 or crowded or not device.has(Feature.FAST_LOCAL_MEMORY)
    return (heap, bitonic) if alone else (bitonic, heap)


def usual_sort(sort: Sort, device: DeviceInfo) -> tuple[list[Buffer], list[Launch], View]:
    """Sorts in the default way. Gives the scratch buffers, the launches, and the view of the sorted records."""
    for sorter in sorters(sort, device):
        if (space := sorter.space(device)) and (config := space.nearest()):
            scratch, launches = sorter.launches(device, config)
            return scratch, launches, sort.records(scratch[-1])
    raise UnsupportedError(f"{device.name} has no way to sort rows of {sort.length} elements")


def record_context(words: int) -> dict[str, Any]:
    """What sorting/records.jinja needs."""
    return {"words": words, "last_key": LAST_KEY, "looked_up": looked_up}


def keyed_view(view: View) -> View:
    """As sorting/values.jinja reads it. Floats are ordered by their bits, so no device flushes the small ones."""
    return view.as_bits() if view.dtype.kind == "f" else replace(view, exact=view.itemsize == 8)


def local_view(name: str, spec: TensorSpec, *axes: str) -> View:
    return replace(View.of(name, spec, axes), local=True)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
