"""Depthwise convolution, in floating point and quantized."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, QUANTIZED, S32, HostArray
from kernwright.core.epilogue import Addend, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.problem import Algorithm, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import arithmetic_params, check_dtype, check_shape, choice, require
from kernwright.operators.common.images import (
    EDGES,
    Image,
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
from kernwright.operators.depthwise_tiles import (
    depthwise_algorithms,
    integer_depthwise_algorithms,
    multiplier_of,
    weight_axes_of,
)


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
        multiplier = multiplier_of(problem)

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
            return integer_depthwise_algorithms(weight_axes_of(problem))
        dots = [DepthwiseDots(weight_axes_of(problem))] * (problem.first_input.dtype in QUANTIZED)
        return [*dots, *depthwise_algorithms(problem, device)]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [*Window.of(problem).tags(), activations.activation_tag(problem.epilogue.activation)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["layout"], Window.of(problem).tags(), multiplier_of(problem)]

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
