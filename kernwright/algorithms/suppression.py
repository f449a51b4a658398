"""The algorithms of non_max_suppression. Each selects boxes by image and class, and a last launch packs the rows."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.scan import Scan, usual_scan
from kernwright.algorithms.sorting import Sort, keyed_view, local_view, power_of_two, record_context, usual_sort
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, S32, U32, DType, unsigned
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

#: The output that holds the number of selected rows.
COUNT = "selected"
_NAME = "non_max_suppression"
_BITS = 8 * WORD


class _Suppression(Algorithm):
    def __init__(self, problem: Problem) -> None:
        scores, params = problem.inputs["scores"], problem.params
        self._rows = {"batch": scores.shape[0], "kind": scores.shape[1]}
        self._length, self._most = scores.shape[2], params["max_boxes"]
        self._views = {
            "boxes": View.of("boxes", problem.inputs["boxes"], ("batch", "n", "side")),
            "values": keyed_view(View.of("scores", scores, ("batch", "kind", "n"))),
        }
        self._context = {
            **record_context(2),
            "dtype": scores.dtype,
            "largest": True,
            "floor_key": _floor_key(params["score_threshold"], scores.dtype),
            "threshold_parts": _threshold_parts(params["iou_threshold"]),
            "center": params["center"],
            "length": self._length,
            "most": self._most,
        }

    @abstractmethod
    def selection(self, device: DeviceInfo, config: Config, views: Views) -> tuple[list[Buffer], list[Launch]]:
        """Fills the views `chosen` and `counts`. Gives its own scratch buffers, and the launches."""

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        views = dict(self._views)
        scratch = [
            self._scratch(views, "kept", F32, slot=self._most, side=4),
            self._scratch(views, "chosen", S32, slot=self._most),
            self._scratch(views, "counts", S32),
        ]
        own, launches = self.selection(device, config, views)
        rows, views["ends"] = math.prod(self._rows.values()), views["counts"]
        if rows > 1:
            scratch.append(self._scratch(views, "ends", S32))
            line = TensorSpec((1, rows, 1), S32)
            counts, ends = (View.of(name, line, ("outer", "n", "inner")) for name in ("counts", "ends"))
            more, sums = usual_scan(Scan(f"{_NAME}_ends", counts, ends), device)
            scratch, launches = scratch + more, launches + sums
        views[OUTPUT] = View.of(OUTPUT, problem.output, ("row", "column"))
        views[COUNT] = View.of(COUNT, problem.more_outputs[COUNT], ["row"])
        pack = Tiling("ops/suppression_rows.jinja", views, Grid({**self._rows, "slot": self._most}), 1, self._context)
        return Plan(buffers_of(problem, *scratch, *own), (*launches, pack.launch(f"{_NAME}_rows", device, None)))

    def _scratch(self, views: Views, name: str, dtype: DType, **axes: int) -> Buffer:
        """A buffer with these axes for each image and class. Its view is added to `views`."""
        extents = {**self._rows, **axes}
        buffer = Buffer(name, "scratch", TensorSpec(extents.values(), dtype))
        views[name] = View.of(name, buffer.spec, list(extents))
        return buffer


class SerialSuppression(_Suppression):
    """A work-item puts the candidates of one class in a heap, and takes only as many from it as it needs."""

    name = "serial"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        if 0 < device.max_loop_steps < self._length * (self._most + 2 * self._length.bit_length() + 8):
            return None
        size = knobs.preferred_local_size(device, math.prod(self._rows.values()))
        return Space({"local_size": knobs.local_sizes(device)}, {"local_size": size})

    def selection(self, device: DeviceInfo, config: Config, views: Views) -> tuple[list[Buffer], list[Launch]]:
        heap = self._scratch(views, "heap", S32, slot=self._length, word=2)
        tiling = Tiling("ops/suppression_serial.jinja", views, Grid(self._rows), 4, self._context)
        return [heap], [tiling.launch(_NAME, device, config["local_size"])]


class GroupSuppression(_Suppression):
    """Sorts the candidates. A work-group then takes those of one class a tile at a time, one for each work-item."""

    name = "groups"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        def allows(config: Config) -> bool:
            size = config["local_size"]
            fits = size * (size // _BITS + 6) * WORD <= device.local_memory
            return fits and not 0 < device.max_loop_steps < self._tile_steps(self._length, config)

        sizes = [size for size in (32, 64, 128, 256) if size <= min(device.max_local_size, max(2 * self._length, 32))]
        preferred = {"local_size": min(power_of_two(self._length), 256 if self._most > 512 else 128), "unroll": 8}
        return Space({"local_size": sizes, "unroll": [4, 8, 16]}, preferred, allows)

    def selection(self, device: DeviceInfo, config: Config, views: Views) -> tuple[list[Buffer], list[Launch]]:
        size, length, grid = config["local_size"], self._length, Grid(self._rows)
        sort = Sort(_NAME, self._rows, length, length, "sorting/values.jinja", self._views, self._context)
        scratch, launches, records = usual_sort(replace(sort, contiguous=innermost(views["values"]) == "n"), device)
        own = {
            **views,
            "records": records,
            "tile": local_view("tile", TensorSpec((size, 4), F32), "slot", "side"),
            "tile_indices": local_view("tile_indices", TensorSpec(size, S32), "slot"),
            "beaten": local_view("beaten", TensorSpec((size, size // _BITS), U32), "slot", "word"),
            # It has a word for every work-item to clear. PoCL miscompiles a branch there that only some of them take.
            "dropped": local_view("dropped", TensorSpec(size, U32), "word"),
        }
        spans = self._spans(device, config)
        if len(spans) > 1:
            scratch.append(self._scratch(own, "so_far", S32, part=len(spans) - 1))
        for part, span in enumerate(spans):
            context: dict[str, Any] = {**self._context, **config, "grid": grid, "span": span, "part": part}
            name = f"{_NAME}{part or ''}"
            spec = KernelSpec(name, "ops/suppression_groups.jinja", own, grid.items * size, size, 4, context)
            launches.append(render(replace(spec, cooperative=True), device))
        return scratch, launches

    def _tile_steps(self, first: int, config: Config) -> int:
        """The most loop steps that a work-item takes for the tile that starts at `first`."""
        size = config["local_size"]
        sweeps = ceil_div(min(first, self._most), size) + 1
        return int(sweeps * (size // config["unroll"] + 2) + size + size // _BITS + 2)

    def _spans(self, device: DeviceInfo, config: Config) -> list[range]:
        """The candidates, in as many parts as keep the loops over one within the device's limit."""
        starts, steps = [0], 1
        for first in range(0, self._length if device.max_loop_steps else 0, config["local_size"]):
            steps += (own := self._tile_steps(first, config))
            if steps > device.max_loop_steps and first:
                starts, steps = [*starts, first], own + 1
        return list(map(range, starts, [*starts[1:], self._length]))


def _floor_key(threshold: float | None, dtype: DType) -> int | None:
    """The sorting key of the largest score that is not above the threshold."""
    if threshold is None:
        return None
    with np.errstate(over="ignore"):
        nearest = np.array(threshold, dtype)
    size = int(np.abs(nearest).view(unsigned(dtype.itemsize)))
    return (-size if nearest < 0 else size) - (float(nearest) > threshold)


def _threshold_parts(threshold: float) -> tuple[float, float]:
    """The largest ratio that does not round to more than the threshold, as its first 12 bits and the rest.

    A GPU's division may be off by a few bits. Multiplying by these instead decides a ratio of small whole numbers,
    which may equal the threshold, as a correctly rounded division would.
    """
    high = math.floor(threshold * 4096) / 4096
    return high, threshold - high + (float(np.spacing(np.float32(threshold))) / 2 if threshold else 0)
