"""Running sums along the axis n of views with the axes outer, n and inner.

A line that is longer than one chunk takes three steps: each chunk's total, the running sums of those totals, and then
each chunk's own sums, which start from them. That also keeps the chains of roundings short.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.sorting import local_view, power_of_two
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import WORD, Lane, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32, S32, DType
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import Buffer, Launch
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

#: The most additions in one chain, which bounds both the rounding error and a work-item's loop.
_MOST_STEPS = 256
#: A group combines its work-items' sums in segments of this many.
_SEGMENT = 16


@dataclass(frozen=True)
class Scan:
    name: str
    source: View
    target: View
    exclusive: bool = False
    reverse: bool = False

    @property
    def length(self) -> int:
        return self.source.extents["n"]

    @property
    def lines(self) -> int:
        return self.source.extents["outer"] * self.source.extents["inner"]

    @property
    def contiguous(self) -> bool:
        return innermost(self.source) == "n"

    @property
    def dtype(self) -> DType:
        """That of the sums."""
        return F32 if self.source.dtype.kind == "f" else S32 if self.source.itemsize < WORD else self.source.dtype


class Scanner(ABC):
    """A work-item adds `run` neighbouring elements at a time, `steps` times."""

    name: str

    def __init__(self, scan: Scan) -> None:
        self.scan = scan

    @abstractmethod
    def space(self, device: DeviceInfo) -> Space | None: ...

    @abstractmethod
    def team(self, config: Config) -> int:
        """The work-items that share a chunk."""

    @abstractmethod
    def launch(
        self, name: str, views: Views, context: dict[str, Any], device: DeviceInfo, config: Config
    ) -> Launch: ...

    def launches(self, device: DeviceInfo, config: Config) -> tuple[list[Buffer], list[Launch]]:
        """The scratch buffers, and the launches."""
        scan, team = self.scan, self.team(config)
        chunk = config["steps"] * config["run"] * team
        extents = {**scan.source.extents, "n": ceil_div(scan.length, chunk)}
        context = {"scan": scan, "team": team, "chunk": chunk, "run": config["run"], "extents": extents}
        context["lanes_of"] = lambda variable, width: [Lane(variable, width, at) for at in range(width)]

        def launch(name: str, **views: View) -> Launch:
            exact = {key: replace(view, exact=view.itemsize == 8) for key, view in views.items()}
            return self.launch(name, exact, context, device, config)

        if extents["n"] == 1:
            return [], [launch(scan.name, source=scan.source, target=scan.target)]
        spec = TensorSpec(extents.values(), scan.dtype)
        own = [Buffer(f"{scan.name}_{role}", "scratch", spec) for role in ("totals", "starts")]
        totals, starts = (View.of(buffer.name, spec, list(extents)) for buffer in own)
        scratch, between = usual_scan(Scan(f"{scan.name}_chunks", totals, starts, exclusive=True), device)
        first = launch(f"{scan.name}_reduce", source=scan.source, totals=totals)
        last = launch(scan.name, source=scan.source, starts=starts, target=scan.target)
        return [*own, *scratch], [first, *between, last]

    def _step_counts(self, each: int) -> list[int]:
        """Up to the first that covers a line, where a step takes at least `each` elements."""
        return [
            2**power for power in range(_MOST_STEPS.bit_length()) if 2**power < 2 * ceil_div(self.scan.length, each)
        ]


class SerialScanner(Scanner):
    """Each work-item has a chunk of its own, in `vector_width` neighbouring lines."""

    name = "serial"

    def space(self, device: DeviceInfo) -> Space:
        scan, source = self.scan, self.scan.source
        widths = [1] if source.itemsize == 8 else knobs.vector_widths(device, source.extents["inner"])
        width = min(knobs.preferred_width(device, source, "inner"), widths[-1], 4 if knobs.lockstep(device) else 16)
        run = min(8 if width == 1 else 4, power_of_two(scan.length))
        # One launch, unless the lines are long, and too few to fill the device.
        shared = scan.length * scan.lines // (width * knobs.enough_items(device))
        chunk = scan.length if scan.length <= 256 else max(shared, 64 if knobs.lockstep(device) else 2048)
        steps = min(power_of_two(ceil_div(min(chunk, scan.length), run)), _MOST_STEPS)
        items = ceil_div(scan.lines, width) * ceil_div(scan.length, steps * run)

        def allows(config: Config) -> bool:
            chunk = config["steps"] * config["run"]
            return bool(min(scan.length, 8) <= chunk < 2 * scan.length and config["run"] * config["vector_width"] <= 64)

        space = {
            "vector_width": widths,
            "run": [1, 2, 4, 8, 16],
            "steps": self._step_counts(1),
            "local_size": knobs.local_sizes(device),
        }
        size = knobs.preferred_local_size(device, items)
        return Space(space, {"vector_width": width, "run": run, "steps": steps, "local_size": size}, allows)

    def team(self, config: Config) -> int:
        return 1

    def launch(self, name: str, views: Views, context: dict[str, Any], device: DeviceInfo, config: Config) -> Launch:
        width = config["vector_width"]
        grid = Grid(context["extents"], {"inner": width}, ("inner",))
        context = {**context, "lanes": Lanes("inner", width)}
        widest = width if width > 1 else min(config["run"], device.max_vector_width)
        return Tiling("ops/scan.jinja", views, grid, widest, context).launch(name, device, config["local_size"])


class GroupScanner(Scanner):
    """A work-group shares a chunk of one line. At each step its work-items pass their sums on in local memory."""

    name = "groups"

    def space(self, device: DeviceInfo) -> Space | None:
        scan = self.scan
        sizes = [size for size in (32, 64, 128, 256) if size <= device.max_local_size]
        if not knobs.lockstep(device) or not sizes:
            return None
        run = 8 if scan.length > 1024 else 4 if scan.length > 128 else 1
        size = min(max(power_of_two(ceil_div(scan.length, run)), sizes[0]), sizes[-1])
        steps = power_of_two(ceil_div(scan.length, run * size))
        if steps > 16 and scan.lines < 2 * device.cores:
            steps = knobs.affordable(device, 16, scan.length * scan.lines // run)

        def allows(config: Config) -> bool:
            team, chunk = config["local_size"], config["steps"] * config["run"] * config["local_size"]
            return bool(chunk < 2 * scan.length or chunk == team == sizes[0])

        space = {"run": [1, 2, 4, 8, 16], "steps": self._step_counts(sizes[0]), "local_size": sizes}
        return Space(space, {"run": run, "steps": steps, "local_size": size}, allows)

    def team(self, config: Config) -> int:
        return int(config["local_size"])

    def launch(self, name: str, views: Views, context: dict[str, Any], device: DeviceInfo, config: Config) -> Launch:
        size, grid, dtype = config["local_size"], Grid(context["extents"]), self.scan.dtype
        for key, count in (("item_sums", size), ("segment_sums", size // _SEGMENT)):
            views[key] = replace(local_view(key, TensorSpec(count, dtype), "slot"), exact=dtype.itemsize == 8)
        context = {**context, "grid": grid, "lanes": Lanes("inner", 1), "segment": _SEGMENT}
        widest = min(config["run"], device.max_vector_width)
        spec = KernelSpec(name, "ops/scan.jinja", views, grid.items * size, size, widest, context, cooperative=True)
        return render(spec, device)


def scanners(scan: Scan, device: DeviceInfo) -> tuple[Scanner, ...]:
    """The most promising first."""
    serial, groups = SerialScanner(scan), GroupScanner(scan)
    together = device.has(Feature.FAST_LOCAL_MEMORY) and scan.length > 32 and (scan.contiguous or scan.lines < 8)
    return (groups, serial) if together else (serial, groups)


def usual_scan(scan: Scan, device: DeviceInfo) -> tuple[list[Buffer], list[Launch]]:
    for scanner in scanners(scan, device):
        if (space := scanner.space(device)) and (config := space.nearest()):
            return scanner.launches(device, config)
    raise UnsupportedError(f"{device.name} has no way to sum lines of {scan.length} elements")
