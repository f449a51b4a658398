"""Max and average pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import sampling_views
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, QUANTIZED, HostArray
from kernwright.core.errors import invalid
from kernwright.core.functions import limit
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, choice, flag, pair
from kernwright.operators.common.images import EDGES, Image, axes_of, by_images, checked_image, example_image, to_nchw
from kernwright.operators.common.windows import Window

_KINDS = ("max", "average")


class Pool2d(Op):
    """Takes the largest or the mean value of a window that slides over each channel."""

    name = "pool2d"
    usage = "--x 1x64x112x112 --kernel 3 --stride 2 --padding 1"
    tensors = ("x",)

    def problem(
        self,
        x: TensorSpec,
        *,
        kernel: Any,
        kind: Any = "max",
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
        count_padding: Any = False,
        layout: Any = "NCHW",
    ) -> Problem:
        image, layout = checked_image(x, layout)
        kind, ceil_mode = choice("kind", kind, _KINDS), flag("ceil_mode", ceil_mode)
        check_dtype("x", x, (*FLOATS, *QUANTIZED) if kind == "max" else FLOATS)
        window = Window.parsed(image, pair("kernel", kernel), stride, dilation, padding)
        sizes = [_output_size(window, image[2 + axis], axis, ceil_mode) for axis in (0, 1)]
        counted = flag("count_padding", count_padding) and kind == "average" and any(window.padding)
        params = {"layout": layout, "kind": kind, **window._asdict(), "count_padding": counted}
        return Problem(self, {"x": x}, Image(image.n, image.c, *sizes).spec(layout, x.dtype, x.ndim), params)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        params, window = problem.params, Window.of(problem)
        x, output = to_nchw(inputs["x"], params["layout"]), Image.of(problem.output, params["layout"])
        top, bottom, left, right = window.padding
        # With ceil_mode the last window may reach past the padding, by less than one stride.
        overhang = (
            0,
            window.stride[0] * (output.h > 1) + window.span(0),
            0,
            window.stride[1] * (output.w > 1) + window.span(1),
        )
        wide = window._replace(padding=(top, bottom + overhang[1], left, right + overhang[3]))

        def pooled(values: HostArray, window: Window, combine: np.ufunc, fill: float) -> HostArray:
            result = np.full_like(values, fill, shape=(*values.shape[:2], output.h, output.w))
            for _, _, met in window.shifted_views(values, output, fill):
                combine(result, met, out=result)
            return result

        if params["kind"] == "max":
            lowest = limit(x.dtype, lowest=True)
            return by_images(problem, lambda images: pooled(x[images].astype(np.float32), wide, np.maximum, lowest))
        if params["count_padding"]:
            ones = np.ones((1, 1, x.shape[2] + top + bottom, x.shape[3] + left + right))
            counts = pooled(ones, window._replace(padding=overhang), np.add, 0)
        else:
            counts = np.maximum(pooled(np.ones((1, 1, *x.shape[2:])), wide, np.add, 0), 1)
        return by_images(problem, lambda images: pooled(x[images].astype(np.float64), wide, np.add, 0) / counts)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        tiles, output = PoolTiles(), Image.of(problem.output, problem.params["layout"])
        staged = Staged(tiles, {"vector_width": 1, "columns": 1, "rows": 4})
        views = _views(problem)
        narrow = min(knobs.aligned_width(views[name], "w") for name in ("x", OUTPUT)) * problem.output.itemsize < 8
        large = problem.first_input.size > 16 * knobs.enough_items(device)
        return (staged, tiles) if narrow and large and output.w <= 32 else (tiles, staged)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [problem.params["kind"], *Window.of(problem).tags()]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["layout"], self.tags(problem)]

    def flops(self, problem: Problem) -> int:
        return Window.of(problem).taps * problem.output.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        # Mostly negative, so that padding which reads as 0 shows in a maximum, and an average does not cancel.
        ends = (-1, 0.25) if problem.output.dtype in FLOATS else (-128, 32)
        return {"x": random_array(problem.first_input, rng, *ends)}

    def example(self, pick: Pick) -> dict[str, Any]:
        kernel, dilation = pick(((3, 3), (3, 3), (2, 2), (1, 1), (2, 4), (9, 7))), pick((1, 1, 1, 2))
        image = Image(pick((1, 2)), pick(EDGES), pick(EDGES[:9]), pick(EDGES))
        fits = image.h >= dilation * kernel[0] and image.w >= dilation * kernel[1]
        kind = pick(_KINDS)
        return {
            **example_image(pick, pick((*FLOATS, *QUANTIZED) if kind == "max" else FLOATS), image),
            "kernel": kernel,
            "kind": kind,
            "stride": pick((2, 2, 1, (1, 3))),
            "padding": pick((1, 0, (0, 1, 2, 0), "same")) if fits else "same",
            "dilation": dilation,
            "ceil_mode": pick((False, True)),
            "count_padding": pick((False, True)),
        }


def _output_size(window: Window, size: int, axis: int, ceil_mode: bool) -> int:
    before, after = window.padding[2 * axis : 2 * axis + 2]
    room, stride = size + before + after - window.span(axis), window.stride[axis]
    steps = ceil_div(room, stride) if ceil_mode else room // stride
    if steps < 0 < size:
        spans, limit = (
            (window.span(0), window.span(1)),
            f"{'height' if axis == 0 else 'width'}, {size + before + after}",
        )
        raise invalid("the size of kernel, with dilation,", spans, f"at most the padded {limit}")
    # Rounding up never adds a window that starts beyond the image.
    return max(steps + (not ceil_mode or steps * stride < size + before), 0)


def _views(problem: Problem) -> Views:
    views = sampling_views(problem, axes_of(problem))
    if problem.params["kind"] == "average":
        return views
    x = views["x"]
    return {"x": replace(x, as_float=False).filled(limit(x.dtype, lowest=True)), OUTPUT: views[OUTPUT]}


class _Counted(NamedTuple):
    """The taps along one axis that count towards an average: those from `low` up to `high`, in the padded image."""

    taps: int
    stride: int
    dilation: int
    low: int
    high: int
    #: Every window counts all of its taps.
    always_whole: bool

    @staticmethod
    def of(problem: Problem, axis: int) -> "_Counted":
        window, layout = Window.of(problem), problem.params["layout"]
        size, outputs = (Image.of(spec, layout)[2 + axis] for spec in (problem.first_input, problem.output))
        before, after = window.padding[2 * axis : 2 * axis + 2]
        low, high = (0, before + size + after) if problem.params["count_padding"] else (before, before + size)
        whole = low == 0 and (outputs - 1) * window.stride[axis] + window.span(axis) <= high
        return _Counted(window.kernel[axis], window.stride[axis], window.dilation[axis], low, high, whole)


class PoolTiles(Tiled):
    """`rows` by `columns` vectors. Vectors run along w in NCHW and along c in NHWC."""

    _MOST_UNROLLED_TAPS = 49
    _MOST_STEPS = 300

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        window, target, along = Window.of(problem), _views(problem)[OUTPUT], axes_of(problem)[-1]
        output, planar, lockstep = Image(**target.extents), along == "w", knobs.lockstep(device)
        widths = knobs.vector_widths(device, target.extents[along])
        width = min(knobs.preferred_width(device, target, along), widths[-1])
        if window.taps > self._MOST_UNROLLED_TAPS:
            return Space({"vector_width": widths, "rows": [1], "columns": [1]}, {"vector_width": width})

        def allows(config: Config) -> bool:
            vectors, lanes = config["rows"] * config["columns"], config["vector_width"]
            return (
                vectors * window.taps <= self._MOST_STEPS
                and (not planar or knobs.columns_fit(config["columns"], lanes, output.w))
                and (not lockstep or (vectors * lanes <= 64 and config["columns"] * lanes <= 16))
            )

        space = {
            "vector_width": widths,
            "rows": knobs.tile_sizes(output.h, 8),
            "columns": knobs.column_counts(output.w, widths, 8) if planar else knobs.tile_sizes(output.w, 4),
        }
        if lockstep:
            wanted = 2 if width * target.itemsize >= 16 else 4
            rows, columns = knobs.affordable(device, wanted, problem.output.size // width), 1
        else:
            whole = ceil_div(output.w, width)
            rows, columns = (4, whole if whole <= 8 else 2) if planar else (2, 2)
        return Space(space, {"vector_width": width, "rows": rows, "columns": columns}, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        window, views = Window.of(problem), _views(problem)
        lanes = Lanes(axes_of(problem)[-1], config["vector_width"])
        planar = lanes.axis == "w"
        column_step = lanes.width if planar else 1
        tile = {"h": config["rows"], "w": config["columns"] * column_step, "c": 1 if planar else lanes.width}
        context = {
            "window": window,
            "average": problem.params["kind"] == "average",
            "counted": {axis: _Counted.of(problem, position) for position, axis in enumerate("hw")},
            "rows": range(tile["h"]),
            "columns": range(0, tile["w"], column_step),
            "tile_width": tile["w"],
            "lanes": lanes,
            "x_lanes": lanes.every(window.stride[1]) if planar else lanes,
            "unrolled": window.taps <= self._MOST_UNROLLED_TAPS,
        }
        grid = Grid(views[OUTPUT].extents, tile, (lanes.axis,))
        return Tiling("ops/pool.jinja", views, grid, lanes.width, context, ("n", "c") if planar else ())
