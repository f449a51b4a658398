"""Resizing in which an output is a weighted sum of a window of pixels: cubic, or with antialiasing."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, S32, HostArray
from kernwright.core.plan import Buffer, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.images import axes_of

#: Tables hold integers. This one stands for the largest weight.
_LARGEST_ENTRY = 2**30
_NO_WEIGHT = 1e-9


class Curve(NamedTuple):
    """The weight of a pixel by its distance, which is 0 from `reach` on."""

    reach: int
    weight: Callable[[HostArray], HostArray]


TRIANGLE = Curve(1, lambda distance: np.maximum(1 - distance, 0))


def cubic_curve(a: float) -> Curve:
    """Keys's cubic convolution, whose slope at a distance of 1 is `a`."""

    def weight(distance: HostArray) -> HostArray:
        near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
        return np.asarray(np.where(distance < 1, near, a * (distance - 1) * np.maximum(2 - distance, 0) ** 2))

    return Curve(2, weight)


class Filter(NamedTuple):
    """For each output along one axis, the first pixel of its window, and a row of weights. Windows lie inside x."""

    first: HostArray
    weights: HostArray

    @staticmethod
    def of(at: HostArray, size: int, curve: Curve, stretch: float, exclude_outside: bool) -> "Filter":
        """The weight of a pixel outside goes to the pixel at the edge, unless it is excluded."""
        reach = curve.reach * stretch
        pixels = np.floor(at - reach)[:, None] + 1 + np.arange(math.ceil(2 * reach))
        weights, inside = curve.weight(np.abs(pixels - at[:, None]) / stretch), np.clip(pixels, 0, size - 1)
        if exclude_outside:
            kept = np.where(pixels == inside, weights, 0)
            weights = np.where(np.abs(kept.sum(1, keepdims=True)) > _NO_WEIGHT, kept, weights)
        taps = min(pixels.shape[1], size)
        first = np.minimum(inside[:, 0], size - taps).astype(int)
        folded = np.zeros((len(at), taps))
        np.add.at(folded, (np.arange(len(at))[:, None], inside.astype(int) - first[:, None]), weights)
        return Filter(first, folded / folded.sum(1, keepdims=True))

    @property
    def taps(self) -> int:
        return int(self.weights.shape[1])

    @property
    def unit(self) -> float:
        """The weight that an entry of 1 in the table stands for."""
        return float(2.0 ** math.ceil(math.log2(np.abs(self.weights).max())) / _LARGEST_ENTRY)

    def applied(self, values: HostArray) -> HostArray:
        """Filters along the last axis."""
        return np.asarray(sum(values[..., self.first + tap] * self.weights[:, tap] for tap in range(self.taps)))

    def table(self, name: str) -> Buffer:
        entries = np.vstack([self.first, np.rint(self.weights.T / self.unit)]).astype(np.int32)
        return Buffer(name, "table", TensorSpec(entries.shape, S32), tuple(entries.ravel().tolist()))


class FilterTiles(Algorithm):
    """A work-item makes a vector in each of `channels` planes, or as many vectors of one pixel, from the same weights.

    "separable" filters the height into f32 scratch, and then the width. "direct" takes the whole window at once.
    """

    def __init__(self, filters: Mapping[str, Filter], separable: bool) -> None:
        self.name = "separable" if separable else "direct"
        self._filters, self._passes = filters, ("h", "w") if separable else ("hw",)

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        loop_steps = self._filters["h"].taps * (self._filters["w"].taps + 2) + 1
        if len(self._passes) == 1 and 0 < device.max_loop_steps < loop_steps:
            return None
        target, along = View.of(OUTPUT, problem.output, axes_of(problem)), axes_of(problem)[-1]
        width = knobs.preferred_width(device, target, along)
        if along == "w" and knobs.lockstep(device):
            # Each lane loads its own pixels, so neighbouring work-items should be close together in x.
            width = min(width, 4 // target.itemsize)
        vectors = problem.output.size // width
        channels = knobs.affordable(device, 4 if along == "w" else 1, vectors)
        space = {
            "vector_width": knobs.vector_widths(device, target.axes[along].extent),
            "channels": [count for count in (1, 2, 3, 4, 8) if count <= target.axes["c"].extent],
            "local_size": knobs.local_sizes(device),
        }
        size = knobs.preferred_local_size(device, vectors // channels)
        guess = {"vector_width": width, "channels": channels, "local_size": size}
        return Space(space, guess, lambda config: config["channels"] * config["vector_width"] <= 32)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, axes = Steps(problem, device), axes_of(problem)
        source, output = View.of("x", problem.first_input, axes), View.of(OUTPUT, problem.output, axes)
        for filtered in self._passes:
            partial = filtered == "h"
            extents = {**source.extents, "h": output.axes["h"].extent}
            target = steps.temporary("filtered_rows", extents, F32) if partial else output
            tables = {axis: self._filters[axis].table(f"{axis}_table") for axis in filtered}
            steps.buffers += tables.values()
            steps.run("rows" * partial, self._tiling(source, target, tables, config), config["local_size"])
            source = target
        return steps.plan()

    def _tiling(self, source: View, target: View, tables: Mapping[str, Buffer], config: Config) -> Tiling:
        lanes = Lanes(list(target.axes)[-1], config["vector_width"])
        apart = lanes.width if lanes.axis == "c" else 1
        views = {table.name: View.of(table.name, table.spec, ("field", axis)) for axis, table in tables.items()}
        context = {
            "lanes": lanes,
            "channels": range(0, config["channels"] * apart, apart),
            "filters": {axis: self._filters[axis] for axis in tables},
        }
        grid = Grid(target.extents, {lanes.axis: lanes.width, "c": config["channels"] * apart}, (lanes.axis,))
        return Tiling("ops/resize_filter.jinja", {"x": source, OUTPUT: target, **views}, grid, lanes.width, context)
