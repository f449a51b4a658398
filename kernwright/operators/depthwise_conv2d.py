"""Depthwise convolution, in floating point and quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import features, knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import SCALAR, Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, QUANTIZED, S32, DType, HostArray
from kernwright.core.epilogue import INPUT_ZERO, RESULT, WEIGHT_ZERO, Addend, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.expression import cast, load, substituted
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import arithmetic_params, check_dtype, check_shape, choice, require
from kernwright.operators.common.images import (
    EDGES,
    Image,
    axes_of,
    by_images,
    channel_axis,
    checked_image,
    example_image,
    to_nchw,
)
from kernwright.operators.common.integers import ProductOp, is_integer, refuse_quants
from kernwright.operators.common.quantization import ROUNDINGS, parse_quantization, requantization
from kernwright.operators.common.windows import Window
from kernwright.operators.depthwise_dots import DepthwiseDots


class DepthwiseConv2d(ProductOp):
    """Convolves each channel with filters of its own."""

    name = "depthwise_conv2d"
    usage = "--x 1x32x112x112 --weights 32x1x3x3 --bias 32 --padding 1 --activation relu6"
    tensors = ("x", "weights", "bias")

    def problem(
        self,
        x: TensorSpec,
        weights: TensorSpec,
        bias: TensorSpec | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        activation: Any = None,
        input_quant: Any = None,
        weight_quant: Any = None,
        output_quant: Any = None,
        rounding: Any = "tflite",
        layout: Any = "NCHW",
        arithmetic: Any = "f32",
    ) -> Problem:
        image, layout = checked_image(x, layout)
        check_dtype("x", x, (*FLOATS, *QUANTIZED))
        channels, kernel = _checked_weights(require("weights", weights), x, image, layout)
        window = Window.checked(image, kernel, stride, dilation, padding)
        inputs = {"x": x, "weights": weights}
        activation, addends, steps = activations.parse_activation(activation), [], None
        if bias is not None:
            check_shape("bias", bias, (channels,), "one value for each output channel")
            check_dtype("bias", bias, [S32] if x.dtype in QUANTIZED else [x.dtype, F32])
            inputs["bias"] = bias
            addends.append(Addend("bias", axis=channel_axis(layout)))

        params = {"layout": layout, **window._asdict(), **arithmetic_params(arithmetic, x.dtype)}
        quants = {"input_quant": input_quant, "weight_quant": weight_quant, "output_quant": output_quant}
        output = window.output(image, channels).spec(layout, x.dtype, x.ndim)
        if x.dtype not in QUANTIZED:
            refuse_quants("x", x, quants, rounding)
        elif choice("rounding", rounding, ROUNDINGS) != "tflite":
            # Unlike the other products it never gives bare sums, so all three are needed with either rounding.
            parse_quantization("output_quant", output_quant, x.dtype)
            return self.quantized(Problem(self, inputs, output, params), quants, activation, rounding)
        else:
            of_x = parse_quantization("input_quant", input_quant, x.dtype)
            of_weights = parse_quantization("weight_quant", weight_quant, weights.dtype, channels)
            of_y = parse_quantization("output_quant", output_quant, x.dtype)
            steps = requantization(of_x, of_weights, of_y, activation, x.dtype, channel_axis(layout))
            params["zero_points"] = (of_x.zero_point, of_weights.zero_point)
            self.check_depth(Problem(self, inputs, output, params), of_x.zero_point, of_weights.zero_point)
        epilogue = Epilogue.of(addends=addends, activation=None if steps else activation, requantization=steps)
        return Problem(self, inputs, output, params, epilogue)

    def depth(self, problem: Problem) -> int:
        return Window.of(problem).taps

    def channel_axes(self, problem: Problem) -> tuple[int, int]:
        return -4 if problem.params["layout"] == "NCHW" else -1, channel_axis(problem.params["layout"])

    def plain_reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        layout, steps = problem.params["layout"], problem.epilogue.requantization
        precise = np.int64 if steps else np.float64
        x_zero, weight_zero = problem.params.get("zero_points", (0, 0))
        x, output = to_nchw(inputs["x"], layout), Image.of(problem.output, layout)
        filters = inputs["weights"][:, 0] if layout == "NCHW" else inputs["weights"][0].transpose(2, 0, 1)
        filters = filters.astype(precise) - weight_zero
        multiplier = _multiplier(problem)

        def compute(images: slice) -> HostArray:
            values = x[images].astype(precise) - x_zero
            values = np.repeat(values, multiplier, axis=1) if multiplier > 1 else values
            sums = np.zeros_like(values, shape=(len(values), *output[1:]))
            for row, column, met in Window.of(problem).shifted_views(values, output):
                sums += met * filters[:, row, column, None, None]
            return sums

        return by_images(problem, compute, inputs)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        if is_integer(problem):
            return integer_depthwise_algorithms(_weight_axes(problem))
        dots = [DepthwiseDots(_weight_axes(problem))] * (problem.first_input.dtype in QUANTIZED)
        return [*dots, *depthwise_algorithms(problem, device)]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [*Window.of(problem).tags(), activations.activation_tag(problem.epilogue.activation)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["layout"], Window.of(problem).tags(), _multiplier(problem)]

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        steps = problem.epilogue.requantization
        if steps is None:
            return super().tuning_inputs(problem, rng)
        # Sums must mostly land inside the output's range: where it saturates, a wrong kernel looks right.
        scale = max(q31 * 2.0 ** (shift - 31) for q31, shift in zip(steps.multipliers, steps.shifts, strict=True))
        largest_sum = min(max(steps.high - steps.low, 1) / max(scale, 1e-9), 2**24)
        spread = max(1, round((largest_sum / Window.of(problem).taps ** 0.5) ** 0.5))
        x_zero, weight_zero = problem.params["zero_points"]
        around = {"x": (x_zero, spread), "weights": (weight_zero, spread), "bias": (0, min(largest_sum / 4, 2**14) + 1)}
        return {
            name: random_array(spec, rng, around[name][0] - around[name][1], around[name][0] + around[name][1])
            for name, spec in problem.inputs.items()
        }

    def example(self, pick: Pick) -> dict[str, Any]:
        dtype = pick((*FLOATS, *QUANTIZED))
        kernel = pick(((3, 3), (3, 3), (5, 5), (1, 1), (2, 4), (9, 10)))
        dilation, multiplier = pick((1, 1, 2, (3, 1))), pick((1, 1, 1, 2, 3))
        image = Image(pick((1, 2)), pick(EDGES), pick(EDGES[:9]), pick(EDGES))
        arguments = example_image(pick, dtype, image)
        channels = image.c * multiplier
        fits = image.h >= 3 * kernel[0] and image.w >= 2 * kernel[1]
        arguments.update(
            weights=TensorSpec(
                (channels, 1, *kernel) if arguments["layout"] == "NCHW" else (1, *kernel, channels), dtype
            ),
            bias=pick((None, TensorSpec(channels, self.input_dtype("bias", dtype)))),
            stride=pick((1, 1, 2, (1, 3))),
            dilation=dilation,
            padding=pick((1, 0, (0, 1, 2, 0), "same")) if fits else "same",
            activation=pick(activations.EXAMPLES if dtype in FLOATS else (None, "relu", "relu6")),
            arithmetic=pick(("f32", "f16")),
        )
        if dtype in QUANTIZED:
            scale = pick((0.02, 3.0, [0.01 * (1 + channel % 7) for channel in range(channels)]))
            arguments.update(
                input_quant=(0.5, pick((0, 100))), weight_quant=(scale, pick((0, 7))), output_quant=(0.25, 9)
            )
            arguments["rounding"] = pick(ROUNDINGS)
        return arguments


def _checked_weights(weights: TensorSpec, x: TensorSpec, image: Image, layout: str) -> tuple[int, tuple[int, int]]:
    """The number of output channels, and the kernel's size."""
    check_dtype("weights", weights, QUANTIZED if x.dtype in QUANTIZED else [x.dtype])
    shape = weights.shape
    if len(shape) == 4:
        channels, one, *kernel = shape if layout == "NCHW" else (shape[3], *shape[:3])
        whole = channels > 0 and channels % image.c == 0 if image.c else channels == 0
        if one == 1 and whole and min(kernel) > 0:
            return channels, (kernel[0], kernel[1])
    form = "(C*m, 1, kh, kw)" if layout == "NCHW" else "(1, kh, kw, C*m)"
    raise invalid("the shape of weights", shape, f"{form} for {layout}, where x has C = {image.c} channels")


def _multiplier(problem: Problem) -> int:
    layout = problem.params["layout"]
    return Image.of(problem.output, layout).c // max(Image.of(problem.first_input, layout).c, 1)


def _weight_axes(problem: Problem) -> str:
    return "c_hw" if problem.params["layout"] == "NCHW" else "_hwc"


def _views(problem: Problem) -> Views:
    axes = axes_of(problem)
    views = {
        "x": View.of("x", problem.inputs["x"], axes),
        "weights": View.of("weights", problem.inputs["weights"], _weight_axes(problem)),
    }
    for name, zero_point in zip(views, problem.params.get("zero_points", ()), strict=False):
        views[name] = replace(views[name], zero_point=zero_point, fill=zero_point % 256)
    return {**views, **output_views(problem, axes)}


def depthwise_algorithms(problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
    tiles = DepthwiseTiles()
    output = Image.of(problem.output, problem.params["layout"])
    width = knobs.aligned_width(_views(problem)[OUTPUT], "w")
    columns = ceil_div(output.w, width) if output.w <= 16 else 4
    guess = {"vector_width": width, "columns": columns, "rows": 2 if output.w > 8 else 4}
    if width == 1 and output.w > 16:
        # In rows of odd length, tall tiles of four columns read few values twice, and spread over the memory's banks.
        rows = min(ceil_div(output.h, 4), 9)
        guess = {"vector_width": 4, "columns": 1, "rows": rows, "local_size": 256}
    staged = Staged(tiles, guess)
    narrow = width * problem.output.itemsize < 8 or output.w <= 16
    return (staged, tiles) if narrow and knobs.is_large(device, problem.output) else (tiles, staged)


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
        widths = knobs.vector_widths(device, output.w if planar else output.c // _multiplier(problem))
        width = knobs.preferred_width(device, _views(problem)[OUTPUT], "w" if planar else "c")
        if window.taps > self._MOST_UNROLLED_TAPS:
            return Space({"vector_width": widths, "rows": [1], "columns": [1]}, {"vector_width": width})

        def allows(config: Config) -> bool:
            vectors, lanes = config["rows"] * config["columns"], config["vector_width"]
            return (
                vectors * window.taps <= self._MOST_PRODUCTS
                and (not planar or knobs.columns_fit(config["columns"], lanes, output.w))
                and (not lockstep or vectors == 1 or (vectors * lanes <= 128 and config["columns"] * lanes <= 32))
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
            vectors = knobs.affordable(device, 16, problem.output.size // width)
            rows, columns = (
                max(vectors // 4, min(vectors, 2)),
                7 if vectors == 16 and output.w == 7 else min(ceil_div(vectors, 2), 4),
            )
        elif planar:
            columns = ceil_div(output.w, width)
            rows, columns = (max(2, min(8, 28 // columns)), columns) if columns <= 16 else (2, 4)
        else:
            rows, columns = 2, 4
        return {"vector_width": width, "rows": 7 if rows >= 7 and output.h % 7 == 0 else rows, "columns": columns}

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        layout, window, multiplier = problem.params["layout"], Window.of(problem), _multiplier(problem)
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


def _row_step(window: Window) -> int:
    """Rows of a dilated convolution share input only with rows a whole dilation away, so a tile takes those."""
    return window.dilation[0] if window.stride[0] == 1 and window.kernel[0] > 1 else 1
