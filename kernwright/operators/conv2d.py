"""Convolution, as a product whose left or right operand is the image itself: no im2col buffer is ever made."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import features, knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.integers import integer_algorithms
from kernwright.algorithms.matmul.method import ByMethod
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.matmul.units import matrix_units
from kernwright.algorithms.movement import Movement
from kernwright.codegen.access import Point
from kernwright.codegen.view import View, merge_where_possible
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, QUANTIZED, HostArray
from kernwright.core.epilogue import INPUT_ZERO, WEIGHT_ZERO, Addend, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Pick, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import arithmetic_params, check_dtype, check_shape, integer, require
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
from kernwright.operators.common.windows import Window
from kernwright.operators.depthwise_tiles import DepthwiseTiles, depthwise_algorithms, integer_depthwise_algorithms
from kernwright.operators.paired_pixels import PairedPixels, has_few_channels
from kernwright.operators.winograd import winograd_algorithms


class Conv2d(ProductOp):
    """Convolves an image with filters that span the channels of their group."""

    name = "conv2d"
    usage = "--x 1x64x56x56 --weights 64x64x3x3 --bias 64 --padding 1 --activation relu --constant weights"
    tensors: tuple[str, ...] = ("x", "weights", "bias", "residual")
    in_place: tuple[str, ...] = ("residual",)
    packable: tuple[str, ...] = ("weights",)
    takes_epilogue = rereads = is_product = True
    addend, wide_inputs = "residual", ("bias",)

    def problem(
        self,
        x: TensorSpec,
        weights: TensorSpec,
        bias: TensorSpec | None = None,
        residual: TensorSpec | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        activation: Any = None,
        input_quant: Any = None,
        weight_quant: Any = None,
        output_quant: Any = None,
        rounding: Any = "tflite",
        layout: Any = "NCHW",
        arithmetic: Any = "f32",
    ) -> Problem:
        problem = self._shaped(x, weights, bias, stride, padding, dilation, groups, layout)
        params = {**problem.params, **arithmetic_params(arithmetic, x.dtype)}
        quants = {"input_quant": input_quant, "weight_quant": weight_quant, "output_quant": output_quant}
        activation = activations.parse_activation(activation)
        if x.dtype in QUANTIZED:
            if residual is not None:
                raise invalid("residual", residual.shape, f"None, since x is {x.dtype.name}")
            return self.quantized(problem, quants, activation, rounding)
        check_dtype("weights", weights, [x.dtype])
        refuse_quants("x", x, quants, rounding)
        inputs, addends = dict(problem.inputs), []
        if bias is not None:
            check_dtype("bias", bias, [x.dtype, F32])
            addends.append(Addend("bias", axis=channel_axis(params["layout"])))
        if residual is not None:
            check_shape("residual", residual, problem.output.shape, "the shape of the output")
            check_dtype("residual", residual, [x.dtype])
            inputs["residual"] = residual
            addends.append(Addend("residual"))
        return Problem(self, inputs, problem.output, params, Epilogue.of(addends=addends, activation=activation))

    def _shaped(self, x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, *params: Any) -> Problem:
        stride, padding, dilation, groups, layout = params
        image, layout = checked_image(x, layout)
        check_dtype("x", x, (*FLOATS, *QUANTIZED))
        groups = integer("groups", groups)
        filters = _checked_filters(require("weights", weights), image, groups, layout)
        window = Window.checked(image, (filters.h, filters.w), stride, dilation, padding)
        output = window.output(image, filters.n).spec(layout, x.dtype, x.ndim)
        inputs = {"x": x, "weights": weights}
        if bias is not None:
            check_shape("bias", bias, (filters.n,), "one value for each output channel")
            inputs["bias"] = bias
        return Problem(self, inputs, output, {"layout": layout, "groups": groups, **window._asdict()})

    def depth(self, problem: Problem) -> int:
        return Window.of(problem).taps * _filters(problem).c

    def channel_axes(self, problem: Problem) -> tuple[int, int]:
        return -4, channel_axis(problem.params["layout"])

    def plain_reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        layout, groups = problem.params["layout"], problem.params["groups"]
        x, output = to_nchw(inputs["x"], layout), Image.of(problem.output, layout)
        filters = to_nchw(inputs["weights"], layout).astype(np.float64)
        filters = filters.reshape(groups, output.c // groups, *filters.shape[1:])

        def compute(images: slice) -> HostArray:
            values = x[images].astype(np.float64)
            sums = np.zeros((len(values), groups, output.c // groups, output.h * output.w))
            for row, column, met in Window.of(problem).shifted_views(values, output):
                taps, met = (
                    filters[..., row, column],
                    met.reshape(len(values), groups, filters.shape[2], sums.shape[-1]),
                )
                sums += taps * met if filters.shape[2] == 1 else np.ascontiguousarray(taps) @ met
            return sums.reshape(len(values), *output[1:])

        return by_images(problem, compute, inputs, threads=filters.shape[2] == 1)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        planar = problem.params["layout"] == "NCHW"
        if _filters(problem).c == 1 and problem.params["groups"] > 1:
            if is_integer(problem):
                return integer_depthwise_algorithms("c_hw" if planar else "chw_")
            return depthwise_algorithms(problem, device) if planar else [_DepthwiseByPixel()]
        by_channel = _product(problem)
        units, paired = matrix_units().items(), {}
        if not planar and has_few_channels(problem):
            paired = {f"paired_{name}": PairedPixels(method, Window.of(problem)) for name, method in units}
        if is_integer(problem):
            return integer_algorithms(by_channel, device, "bias", planar, paired)
        natural, weights = (by_channel.transposed(), "left") if planar else (by_channel, "right")
        direct = ByMethod("direct", RegisterTiles(), natural)
        packed = ByMethod("packed", RegisterTiles(("right",), pad=True), by_channel)
        winograd = winograd_algorithms(device)
        blocks = [
            *(ByMethod(name, method, by_channel) for name, method in paired.items()),
            *(ByMethod(name, method, natural) for name, method in units),
            ByMethod("blocks", LocalBlocks((weights,)), natural),
        ]
        # In NCHW a GPU wants its vectors along the pixels, as does a CPU where they are one long axis.
        pixels = natural.columns[natural.column_axis]
        along_pixels = planar and (knobs.lockstep(device) or (_is_pointwise(problem) and pixels >= 64))
        plain = [*blocks, *([direct, packed] if along_pixels else [packed, direct])]
        return [*winograd, *plain] if _repays_transforms(problem, device) else [*plain, *winograd]

    def tags(self, problem: Problem) -> Sequence[str]:
        groups = [f"g{problem.params['groups']}"] * (problem.params["groups"] > 1)
        activation = activations.activation_tag(problem.epilogue.activation)
        return [f"o{_filters(problem).n}", *Window.of(problem).tags(), *groups, activation]

    def kinship(self, problem: Problem) -> Any:
        shape = [*Window.of(problem).tags(), _filters(problem).c == 1]
        return [problem.first_input.dtype.name, problem.params["layout"], shape, problem.constants]

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = self._float_example(pick)
        if pick((True, True, True, False)):
            return {**arguments, "residual": pick((None, self.problem(**arguments).output))}
        names = "input_quant", "weight_quant", "output_quant"
        return {**self._in_bytes(arguments, pick), **self.example_quants(pick, names, arguments["weights"].shape[0])}

    def _in_bytes(self, arguments: Mapping[str, Any], pick: Pick) -> dict[str, Any]:
        kept = ("stride", "padding", "dilation", "groups", "layout")
        return {**self.example_tensors(arguments, pick), **{name: arguments[name] for name in kept}}

    def _float_example(self, pick: Pick) -> dict[str, Any]:
        dtype, kernel = pick(FLOATS), pick(((3, 3), (3, 3), (3, 3), (1, 1), (1, 1), (2, 5)))
        plain = pick((True, False))
        groups = 1 if plain else pick((1, 2, 3, 8))
        inputs, outputs = (pick(EDGES[6:] if plain else EDGES[:8]) for _ in "io")
        image = Image(pick((1, 2)), groups * inputs, pick(EDGES[:9]), pick(EDGES[:12]))
        arguments = example_image(pick, dtype, image)
        arguments.update(
            weights=Image(groups * outputs, inputs, *kernel).spec(arguments["layout"], dtype),
            bias=pick((None, TensorSpec(groups * outputs, dtype))),
            stride=1 if plain else pick((1, 2, (1, 3))),
            dilation=1 if plain else pick((1, 1, 2)),
            padding=pick((1, 0, (0, 1, 2, 0), "same")) if image.h >= 5 and image.w >= 9 else "same",
            groups=groups,
            activation=pick(activations.EXAMPLES),
            arithmetic=pick(("f32", "f16")),
        )
        return arguments


class IntegerConv2d(Conv2d):
    """The exact int32 convolution of an 8-bit image, with zero points that are tensors."""

    name = "integer_conv2d"
    tensors = ("x", "weights", "bias", INPUT_ZERO, WEIGHT_ZERO)
    packable = tensors[1:]
    in_place, addend = (), ""

    def problem(  # type: ignore[override]
        self,
        x: TensorSpec,
        weights: TensorSpec,
        bias: TensorSpec | None = None,
        input_zero: TensorSpec | None = None,
        weight_zero: TensorSpec | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        layout: Any = "NCHW",
    ) -> Problem:
        shapes = self._shaped(x, weights, bias, stride, padding, dilation, groups, layout)
        return self.with_zero_tensors(shapes, input_zero, weight_zero)

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = self._float_example(pick)
        return {**self._in_bytes(arguments, pick), **self.example_zeros(pick, arguments["weights"].shape[0])}


def _checked_filters(weights: TensorSpec, image: Image, groups: int, layout: str) -> Image:
    """The weights' extents, with the output channels as `n`."""
    if image.c % groups:
        raise invalid("groups", groups, f"a divisor of the {image.c} channels of x")
    filters = Image.of(weights, layout) if weights.ndim == 4 else None
    if filters is None or filters.c * groups != image.c or filters.n % groups or min(filters.h, filters.w) < 1:
        form = f"(O, {image.c // groups}, kh, kw)" if layout == "NCHW" else f"(O, kh, kw, {image.c // groups})"
        whole = f", with O a multiple of the {groups} groups" * (groups > 1)
        raise invalid("the shape of weights", weights.shape, f"{form} for {layout} and {image.c} input channels{whole}")
    return filters


def _filters(problem: Problem) -> Image:
    return Image.of(problem.inputs["weights"], problem.params["layout"])


def _is_pointwise(problem: Problem) -> bool:
    window = Window.of(problem)
    return window.kernel == window.stride == (1, 1) and not any(window.padding)


def _repays_transforms(problem: Problem, device: DeviceInfo) -> bool:
    """Winograd needs channels to spread the cost of its data transforms over, and pixels for its larger weights."""
    filters, output = _filters(problem), Image.of(problem.output, problem.params["layout"])
    pixels = output.n * output.h * output.w
    enough = pixels >= (2048 if knobs.lockstep(device) else 128)
    return min(filters.n, filters.c) >= 64 and enough and (bool(problem.constants) or pixels >= 8 * filters.n)


def _product(problem: Problem) -> Product:
    """Pixels by output channels."""
    axes, window, groups, filters = axes_of(problem), Window.of(problem), problem.params["groups"], _filters(problem)
    channels = {"o": filters.n // groups}
    weights = (
        View.of("weights", problem.inputs["weights"], axes).renamed(h="ky", w="kx").split("n", g=groups, **channels)
    )
    views = {
        "x": View.of("x", problem.first_input, axes).split("c", g=groups, c=filters.c),
        **{name: view.split("c", g=groups, **channels) for name, view in output_views(problem, axes).items()},
    }
    depth = {"ky": filters.h, "kx": filters.w, "c": filters.c}
    if window.taps == 1:
        depth, weights = {"c": filters.c}, replace(weights, axes={name: weights.axes[name] for name in "goc"})

    def in_image(at: Point) -> Point:
        row = at["h"] * window.stride[0] + at.get("ky", 0) * window.dilation[0] - window.padding[0]
        column = at["w"] * window.stride[1] + at.get("kx", 0) * window.dilation[1] - window.padding[2]
        return {"n": at["n"], "g": at["g"], "c": at["c"], "h": row, "w": column}

    # A 1x1 convolution is a plain matrix product, in which pixels are one axis as far as memory allows.
    merged = _is_pointwise(problem) and (
        merge_where_possible(views, "nhw", "w") or merge_where_possible(views, "hw", "w")
    )
    outputs = dict(merged or views)
    image = Operand(outputs.pop("x")) if merged else Operand(outputs.pop("x"), in_image)
    pixels = {name: extent for name, extent in outputs["y"].extents.items() if name in "nhw"}
    operands = image, Operand(weights)
    return Product({"g": groups}, pixels, channels, depth, *operands, outputs, problem.epilogue, problem.allows_half)


class _DepthwiseByPixel(Algorithm):
    """The depthwise tiles for NHWC, after a copy that makes the weights' channels contiguous as well."""

    name = "direct"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        return DepthwiseTiles().space(problem, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, filters = Steps(problem, device), _filters(problem)
        weights = View.of("weights", problem.inputs["weights"], "chw_")
        by_pixel = steps.temporary(
            "weights_by_pixel", {"h": filters.h, "w": filters.w, "c": filters.n}, weights.dtype, weights
        )
        steps.move(Movement(weights.as_bits(), by_pixel.as_bits(), by_pixel.extents, {}))
        tiling, by_pixel = DepthwiseTiles().tiling(problem, config), features.as_configured(by_pixel, config, "weights")
        steps.run(
            "", replace(tiling, views={**tiling.views, "weights": by_pixel}), config["local_size"], problem.epilogue
        )
        return steps.plan()
