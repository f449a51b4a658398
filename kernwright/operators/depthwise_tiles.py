"""Depthwise convolution in tiles, and the best guesses for them."""

from collections.abc import Sequence
from dataclasses import replace

from kernwright.algorithms import features, knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import SCALAR, Lanes
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, S32, DType
from kernwright.core.epilogue import INPUT_ZERO, RESULT, WEIGHT_ZERO, Epilogue
from kernwright.core.expression import cast, load, substituted
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.operators.common.images import (
    Image,
    axes_of,
)
from kernwright.operators.common.windows import Window
from kernwright.operators.depthwise_dots import DepthwiseDots

#: The most results in a row of a GPU's tile.
_LONGEST_WHOLE_ROW = 32


def multiplier_of(problem: Problem) -> int:
    layout = problem.params["layout"]
    return Image.of(problem.output, layout).c // max(Image.of(problem.first_input, layout).c, 1)


def weight_axes_of(problem: Problem) -> str:
    return "c_hw" if problem.params["layout"] == "NCHW" else "_hwc"


def _views(problem: Problem) -> Views:
    axes = axes_of(problem)
    views = {
        "x": View.of("x", problem.inputs["x"], axes),
        "weights": View.of("weights", problem.inputs["weights"], weight_axes_of(problem)),
    }
    for name, zero_point in zip(views, problem.params.get("zero_points", ()), strict=False):
        views[name] = replace(views[name], zero_point=zero_point, fill=zero_point % 256)
    return {**views, **output_views(problem, axes)}


def depthwise_algorithms(problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
    tiles, output = DepthwiseTiles(), Image.of(problem.output, problem.params["layout"])
    width = knobs.aligned_width(_views(problem)[OUTPUT], "w")
    staged = Staged(tiles, {**_staged_guess(problem, device, width), "lookahead": 1})
    narrow = output.w <= 16 or width < (4 if output.w <= _LONGEST_WHOLE_ROW else 2)
    return (staged, tiles) if narrow and knobs.is_large(device, problem.output) else (tiles, staged)


def _staged_guess(problem: Problem, device: DeviceInfo, width: int) -> Config:
    """A work-item that takes whole rows tests no edges, and reads no value of them twice."""
    output, window = Image.of(problem.output, problem.params["layout"]), Window.of(problem)
    if output.w > _LONGEST_WHOLE_ROW and width > 1:
        return {"vector_width": width, "columns": 4, "rows": 2}
    if output.w > _LONGEST_WHOLE_ROW:
        # In rows of odd length, tall tiles of four columns read few values twice, and spread over the memory's banks.
        return {"vector_width": 4, "columns": 1, "rows": min(ceil_div(output.h, 4), 9), "local_size": 256}
    if output.w <= 16 and window.taps <= 9:
        return {"vector_width": width, "columns": ceil_div(output.w, width), "rows": 2 if output.w > 8 else 4}
    # Narrow types leave less time for each result, so they share reads between rows. But work-items that lie an even
    # number of words apart meet in the banks of local memory.
    is_even = Image.of(problem.first_input, problem.params["layout"]).w % 2 == 0
    stays_low = problem.output.itemsize == 4 or (is_even and window.stride[0] > 1)
    rows = 1 if stays_low else 2 if is_even or window.taps <= 9 else 4
    rows, width = min(rows, max(device.beliefs.sums // output.w, 1)), min(device.max_vector_width, 8)
    planes = max(110 // ceil_div(output.h, rows), 1)  # Their tiles nearly fill a group of 128.
    return {"vector_width": width, "columns": ceil_div(output.w, width), "rows": rows, "planes": planes}


def integer_depthwise_algorithms(weight_axes: str) -> Sequence[Algorithm]:
    return DepthwiseDots(weight_axes), IntegerDepthwise(weight_axes)


class DepthwiseTiles(Tiled):
    """`rows` by `columns` vectors. Vectors run along w in NCHW and along c in NHWC."""

    # Larger kernels are loops. Tiles are limited by the code that they unroll to, and by registers.
    _MOST_UNROLLED_TAPS = 81
    _MOST_PRODUCTS = 600
    _MOST_HALF_TAPS = 25

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        if (plain := super().space(problem, device)) is None:
            return None
        views, is_short = _views(problem), Window.of(problem).taps <= self._MOST_HALF_TAPS
        # In NCHW the weights are read one at a time, and so never as a texel.
        names = ("x",) if problem.params["layout"] == "NCHW" else ("x", "weights")
        textured = features.with_texture(plain, device, [views[name] for name in names])
        in_half = problem.allows_half and is_short and knobs.lockstep(device)
        return features.with_half(textured, device, problem.epilogue) if in_half else textured

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        layout, window = problem.params["layout"], Window.of(problem)
        output, planar, lockstep = Image.of(problem.output, layout), layout == "NCHW", knobs.lockstep(device)
        widths = knobs.vector_widths(device, output.w if planar else output.c // multiplier_of(problem))
        width = knobs.preferred_width(device, _views(problem)[OUTPUT], "w" if planar else "c")
        if window.taps > self._MOST_UNROLLED_TAPS:
            return Space({"vector_width": widths, "rows": [1], "columns": [1]}, {"vector_width": width})

        def allows(config: Config) -> bool:
            vectors, lanes = config["rows"] * config["columns"], config["vector_width"]
            return (
                vectors * window.taps <= self._MOST_PRODUCTS
                and (not planar or knobs.columns_fit(config["columns"], lanes, output.w))
                and (
                    not lockstep
                    or vectors == 1
                    or (vectors * lanes <= 128 and config["columns"] * lanes <= _LONGEST_WHOLE_ROW)
                )
            )

        space = {
            "vector_width": widths,
            "rows": knobs.tile_sizes(ceil_div(output.h, _row_step(window)), 14),
            "columns": knobs.column_counts(output.w, widths, 16) if planar else knobs.tile_sizes(output.w, 7),
        }
        width = min(width, widths[-1])
        return Space(space, self._guess(problem, device, width), allows)

    def _guess(self, problem: Problem, device: DeviceInfo, width: int) -> Config:
        output, planar = Image.of(problem.output, problem.params["layout"]), problem.params["layout"] == "NCHW"
        vectors = knobs.affordable(device, 8, problem.output.size // width)
        if knobs.lockstep(device) and planar:
            rows, columns = (vectors, 1) if width * problem.output.itemsize < 16 else (min(vectors, 4), 1)
        elif knobs.lockstep(device):
            # Each lane has weights of its own, and they cost more registers than wider loads save.
            width = min(width, 4 if Window.of(problem).taps <= 9 else 2)
            rows, columns = _pixels_of_tile(problem, knobs.affordable(device, 16, problem.output.size // width))
        elif planar:
            columns = ceil_div(output.w, width)
            rows, columns = (max(2, min(8, 28 // columns)), columns) if columns <= 16 else (2, 4)
        else:
            rows, columns = 2, 4
        return {"vector_width": width, "rows": 7 if rows >= 7 and output.h % 7 == 0 else rows, "columns": columns}

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        layout, window, multiplier = problem.params["layout"], Window.of(problem), multiplier_of(problem)
        output, planar = Image.of(problem.output, layout), layout == "NCHW"
        width, row_step = config["vector_width"], _row_step(window)
        column_step = width if planar else 1
        extents = {
            **output._asdict(),
            "c": output.c // multiplier,
            "repeat": multiplier,
            "phase": min(row_step, output.h),
        }
        order = ("n", "c", "repeat", "h", "phase", "w") if planar else ("n", "h", "phase", "w", "c", "repeat")
        tile = {"h": config["rows"] * row_step, "w": config["columns"] * column_step, "c": 1 if planar else width}
        lanes = Lanes("w" if planar else "c", width)
        rows, columns = range(0, tile["h"], row_step), range(0, tile["w"], column_step)
        context = {
            "window": window,
            "multiplier": multiplier,
            "rows": rows,
            "columns": columns,
            "input_rows": window.inputs(rows, 0),
            "input_columns": window.inputs(range(tile["w"]), 1),
            "x_lanes": lanes.every(window.stride[1]) if planar else lanes,
            "y_lanes": lanes if planar else lanes.every(multiplier),
            "weight_lanes": SCALAR if planar else lanes.every(multiplier),
        }
        template = "ops/depthwise.jinja" if window.taps <= self._MOST_UNROLLED_TAPS else "ops/depthwise_loop.jinja"
        grid = Grid({axis: extents[axis] for axis in order}, tile, (lanes.axis,))
        views = _views(problem)
        views.update({name: features.as_configured(views[name], config) for name in ("x", "weights")})
        return Tiling(template, views, grid, width, context, ("n", "c") if planar and multiplier == 1 else ())


class IntegerDepthwise(Algorithm):
    """The same tiles, on weights from which their zero points have been taken, once if they are constant.

    With `floats` the sums are made in f32, which is exact for a short window, and is what a CPU multiplies fastest.
    """

    name = "direct"
    _MOST_FLOAT_TAPS = 2**24 // 255**2

    def __init__(self, weight_axes: str) -> None:
        self._weight_axes = weight_axes

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        if (tiles := DepthwiseTiles().space(problem, device)) is None:
            return None
        floats = [0, 1] if Window.of(problem).taps <= self._MOST_FLOAT_TAPS else [0]
        preferred = {**tiles.preferred, "floats": int(not knobs.lockstep(device))}
        if not knobs.lockstep(device) and problem.params["layout"] == "NHWC":
            # Each input is converted once for each tile that reads it, so tiles should overlap little.
            preferred["columns"] = 7
        return Space({**tiles.knobs, "floats": floats}, preferred, tiles.allows)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, tiling = Steps(problem, device), DepthwiseTiles().tiling(problem, config)
        dtype, views = F32 if config["floats"] else S32, dict(tiling.views)
        views["x"] = replace(views["x"], zero=views.get(INPUT_ZERO), as_float=dtype == F32)
        views["weights"] = self._centred(steps, views.get(WEIGHT_ZERO), dtype)
        [expression] = substituted([problem.epilogue.expression], {RESULT: cast(load(RESULT, dtype), S32)})
        steps.run("", replace(tiling, views=views), config["local_size"], Epilogue(expression))
        return steps.plan()

    def _centred(self, steps: Steps, zero: View | None, dtype: DType) -> View:
        weights = View.of("weights", steps.problem.inputs["weights"], self._weight_axes)
        axes = {name: weights.axes[name].extent for name in ("chw" if self._weight_axes == "c_hw" else "hwc")}
        varies = zero is not None and not steps.is_constant(zero)
        centred = steps.temporary("centred_weights", axes, dtype, None if varies else weights)
        value = load(RESULT, S32) - load(WEIGHT_ZERO, S32) if zero else load(RESULT, S32)
        views = {"x": weights, OUTPUT: centred, **({WEIGHT_ZERO: zero} if zero else {})}
        steps.run("centre", Tiling("ops/convert.jinja", views, Grid(axes), 1), epilogue=Epilogue(cast(value, dtype)))
        return centred


def _pixels_of_tile(problem: Problem, pixels: int) -> tuple[int, int]:
    """The rows and columns of a GPU's tile in NHWC. The largest kind is cut to fit the image's width."""
    if pixels < 16:
        return max(pixels // 4, min(pixels, 2)), min(ceil_div(pixels, 2), 4)
    width = Image.of(problem.output, "NHWC").w
    if Window.of(problem).stride[1] > 1 and width != 7:
        return 2 if problem.output.itemsize == 4 else 4, 4
    counts = [count for count in knobs.tile_sizes(width, 7) if count >= 4] or [4]
    columns = min(counts, key=lambda count: round_up(width, count))
    return 2 if columns == 7 < width else 4, columns


def _row_step(window: Window) -> int:
    """Rows of a dilated convolution share input only with rows a whole dilation away, so a tile takes those."""
    return window.dilation[0] if window.stride[0] == 1 and window.kernel[0] > 1 else 1
