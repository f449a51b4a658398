"""Transposed convolution, as a product for each kind of output phase: no zeros are inserted, and none is multiplied."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.batch_lanes import BatchLanes
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.cooperative import CooperativeMatrices
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.series import ProductSeries
from kernwright.algorithms.matmul.tensor_cores import TensorCores
from kernwright.codegen.access import Point
from kernwright.codegen.view import Axis, View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, HostArray
from kernwright.core.epilogue import Addend, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.problem import Algorithm, Op, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import (
    Pair,
    arithmetic_params,
    check_dtype,
    check_shape,
    integer,
    margins,
    pair,
    plain,
    require,
)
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
from kernwright.operators.common.phases import Phases, Run, phases_along
from kernwright.operators.common.windows import Window


class ConvTranspose2d(Op):
    """Spreads each pixel over the output through filters, as the gradient of a convolution does."""

    name = "conv_transpose2d"
    usage = "--x 1x128x28x28 --weights 128x64x4x4 --bias 64 --stride 2 --padding 1 --constant weights"
    tensors = ("x", "weights", "bias")
    packable = ("weights",)
    takes_epilogue = rereads = is_product = True
    wide_inputs = ("bias",)

    def problem(
        self,
        x: TensorSpec,
        weights: TensorSpec,
        bias: TensorSpec | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        activation: Any = None,
        layout: Any = "NCHW",
        arithmetic: Any = "f32",
    ) -> Problem:
        image, layout = checked_image(x, layout)
        check_dtype("x", x, FLOATS)
        check_dtype("weights", require("weights", weights), [x.dtype])
        groups = integer("groups", groups)
        filters = _checked_filters(weights, image, groups, layout)
        kernel = filters.h, filters.w
        window = Window(kernel, pair("stride", stride), pair("dilation", dilation), margins("padding", padding))
        if 0 in (image.h, image.w):
            raise invalid("the shape of x", x.shape, "a height and width of at least 1")
        extra = _checked_output_padding(output_padding, window)
        output = Image(image.n, filters.c * groups, *_checked_size(image, window, extra))
        inputs, addends = {"x": x, "weights": weights}, []
        if bias is not None:
            check_shape("bias", bias, (output.c,), "one value for each output channel")
            check_dtype("bias", bias, [x.dtype, F32])
            inputs["bias"] = bias
            addends.append(Addend("bias", axis=channel_axis(layout)))
        epilogue = Epilogue.of(addends=addends, activation=activations.parse_activation(activation))
        params = {"layout": layout, "groups": groups, **window._asdict(), "output_padding": extra}
        params.update(arithmetic_params(arithmetic, x.dtype))
        return Problem(self, inputs, output.spec(layout, x.dtype, x.ndim), params, epilogue)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        layout, groups, window = problem.params["layout"], problem.params["groups"], Window.of(problem)
        x, output = to_nchw(inputs["x"], layout), Image.of(problem.output, layout)
        filters = to_nchw(inputs["weights"], layout).astype(np.float64)
        filters = filters.reshape(groups, len(filters) // groups, *filters.shape[1:]).swapaxes(1, 2)
        (top, bottom, left, right), (height, width) = window.padding, x.shape[2:]

        def compute(images: slice) -> HostArray:
            count = len(x[images])
            values = x[images].astype(np.float64).reshape(count, groups, filters.shape[2], height * width)
            sums = np.zeros((count, output.c, top + output.h + bottom, left + output.w + right))
            for row, column in np.ndindex(window.kernel):
                met = sums[..., row * window.dilation[0] :: window.stride[0], :]
                met = met[..., column * window.dilation[1] :: window.stride[1]][..., :height, :width]
                met += (np.ascontiguousarray(filters[..., row, column]) @ values).reshape(met.shape)
            return sums[..., top : top + output.h, left : left + output.w]

        return by_images(problem, compute, inputs, threads=False)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        layout, window, filters = problem.params["layout"], Window.of(problem), _filters(problem)
        planar, output = layout == "NCHW", Image.of(problem.output, layout)
        kinds = itertools.product(phases_along(window, 0, output.h), phases_along(window, 1, output.w))
        by_channel = [_product(problem, {"h": rows, "w": columns}) for rows, columns in kinds]
        natural = [product.transposed() for product in by_channel] if planar else by_channel
        direct = ProductSeries("direct", RegisterTiles(), natural)
        packed = ProductSeries("packed", RegisterTiles(("right",), pad=True), by_channel)
        # In NCHW a GPU wants its vectors along the pixels, as does a CPU where the channels are too few to fill one.
        along_pixels = planar and (knobs.lockstep(device) or filters.c < device.native_vector_width)
        general = [
            ProductSeries("tensor_cores", TensorCores(), natural),
            ProductSeries("matrices", CooperativeMatrices(), natural),
            ProductSeries("blocks", LocalBlocks(("left" if planar else "right",)), natural),
            *([direct, packed] if along_pixels else [packed, direct]),
        ]
        if not 1 < problem.params["groups"] == filters.n:
            return general
        depthwise = ProductSeries("depthwise", BatchLanes("w" if planar else "g", "h"), by_channel)
        return [depthwise, direct] if filters.c < 8 else [*general, depthwise]

    def tags(self, problem: Problem) -> Sequence[str]:
        groups = problem.params["groups"]
        activation = activations.activation_tag(problem.epilogue.activation)
        return [f"o{_filters(problem).c * groups}", *Window.of(problem).tags(), f"g{groups}" * (groups > 1), activation]

    def kinship(self, problem: Problem) -> Any:
        shape = [*Window.of(problem).tags(), _filters(problem).n == problem.params["groups"]]
        return [problem.first_input.dtype.name, problem.params["layout"], shape, problem.constants]

    def flops(self, problem: Problem) -> int:
        return 2 * Window.of(problem).taps * _filters(problem).c * problem.first_input.size

    def example(self, pick: Pick) -> dict[str, Any]:
        usual = (
            ((2, 2), 2, 0),
            ((4, 4), 2, 1),
            ((4, 4), 2, 1),
            ((3, 3), 2, 1),
            ((3, 3), 1, 1),
            ((1, 8), (1, 4), (0, 2)),
        )
        kernel, stride, padding = pick((*usual, ((1, 2), (2, 1), 0), ((2, 5), (1, 3), (0, 1, 2, 0))))
        dtype, groups = pick(FLOATS), pick((1, 1, 1, 2, 3, 8))
        inputs, outputs = (pick(EDGES[4:] if groups == 1 else (1, 1, 1, 2, 3, 8)) for _ in "io")
        image = Image(pick((1, 2)), groups * inputs, pick(EDGES[:8]), pick(EDGES[:11]))
        arguments = example_image(pick, dtype, image)
        return {
            **arguments,
            "weights": Image(image.c, outputs, *kernel).spec(arguments["layout"], dtype),
            "bias": pick((None, TensorSpec(groups * outputs, pick((dtype, F32))))),
            "stride": stride,
            "padding": padding,
            "output_padding": tuple(pick((0, 0, by - 1)) for by in pair("stride", stride)),
            "dilation": pick((1, 1, 1, 2, (1, 3))),
            "groups": groups,
            "activation": pick(activations.EXAMPLES),
            "arithmetic": pick(("f32", "f16")),
        }


def _checked_filters(weights: TensorSpec, image: Image, groups: int, layout: str) -> Image:
    """The weights' extents, with the input channels as `n` and the output channels of one group as `c`."""
    if image.c % groups:
        raise invalid("groups", groups, f"a divisor of the {image.c} channels of x")
    filters = Image.of(weights, layout) if weights.ndim == 4 else None
    if filters is None or filters.n != image.c or min(filters.h, filters.w) < 1:
        form = f"({image.c}, O/groups, kh, kw)" if layout == "NCHW" else f"({image.c}, kh, kw, O/groups)"
        raise invalid("the shape of weights", weights.shape, f"{form} for {layout} and {image.c} input channels")
    return filters


def _checked_output_padding(value: Any, window: Window) -> Pair:
    value = plain(value)
    both = value if isinstance(value, tuple) else (value, value)
    limits = tuple(map(max, window.stride, window.dilation))
    if len(both) != 2 or not all(type(own) is int and 0 <= own < end for own, end in zip(both, limits, strict=True)):
        meaning = f"a whole number, or (height, width) of them, from 0 to below max(stride, dilation), {limits}"
        raise invalid("output_padding", value, meaning)
    return both[0], both[1]


def _checked_size(image: Image, window: Window, extra: Pair) -> Pair:
    height, width = ((image[2 + axis] - 1) * window.stride[axis] + window.span(axis) + extra[axis] for axis in (0, 1))
    top, bottom, left, right = window.padding
    if top + bottom >= height or left + right >= width:
        raise invalid("padding", window.padding, f"less in all than the unpadded size of the output, {(height, width)}")
    return height - top - bottom, width - left - right


def _filters(problem: Problem) -> Image:
    return Image.of(problem.inputs["weights"], problem.params["layout"])


def _product(problem: Problem, phases: Mapping[str, Phases]) -> Product:
    """Pixels by output channels, for some phases along "h" and some along "w"."""
    axes, groups, filters = axes_of(problem), problem.params["groups"], _filters(problem)
    inputs, channels = {"c": filters.n // groups}, {"o": filters.c}
    x = View.of("x", problem.first_input, axes).split("c", g=groups, **inputs)
    weights = View.of("weights", problem.inputs["weights"], axes).renamed(c="o").split("n", g=groups, **inputs)
    outputs = {name: view.split("c", g=groups, **channels) for name, view in output_views(problem, axes).items()}
    pixels, batches, columns, depth = {"n": x.axes["n"].extent}, {"g": groups}, dict[str, int](), dict[str, int]()
    runs: dict[str, dict[str, Run]] = {}
    for axis, own in phases.items():
        repeats = {f"{axis}_phase{level or ''}": run for level, run in enumerate(own.repeats)}
        taps = {f"{axis}_tap": own.taps} if own.taps.extent != 1 else {}
        on_output = {**repeats, axis: own.outputs}
        runs[axis], pixels[axis] = {**on_output, **taps}, own.outputs.extent
        depth.update({name: run.extent for name, run in taps.items()})
        for name, run in repeats.items():
            # Phases that read the same pixels are just more columns, which share the loads of those pixels.
            (batches if run.step.input else columns)[name] = run.extent
        weights = _sliced(weights, axis, own, {**repeats, **taps}, "tap")
        outputs = {name: _sliced(view, axis, own, on_output, "output") for name, view in outputs.items()}
        if abs(x.axes[axis].stride) == 1 and any(run.step.input for run in own.repeats):
            # A product expects a run of pixels to be aligned in every batch if it is in the first.
            x = replace(x, alignment=x.itemsize)

    def in_image(at: Point) -> Point:
        def position(axis: str) -> Any:
            return sum((at[name] * run.step.input for name, run in runs[axis].items()), phases[axis].start.input)

        return {"n": at["n"], "g": at["g"], "c": at["c"], "h": position("h"), "w": position("w")}

    depth = {"c": 0} if 0 in depth.values() else {**depth, **inputs}
    operands = Operand(x, in_image), Operand(weights)
    columns = {**columns, **channels}
    return Product(batches, pixels, columns, depth, *operands, outputs, problem.epilogue, problem.allows_half)


def _sliced(view: View, axis: str, phases: Phases, runs: Mapping[str, Run], field: str) -> View:
    """Puts the runs in the place of an axis. `field` says which of a position's numbers counts along it."""
    if axis not in view.axes:
        return view
    stride = view.axes[axis].stride
    axes = {name: own for name, own in view.axes.items() if name != axis}
    axes.update({name: Axis(run.extent, stride * getattr(run.step, field)) for name, run in runs.items()})
    skipped = stride * getattr(phases.start, field)
    alignment = math.gcd(view.alignment, skipped * view.itemsize)
    return replace(view, axes=axes, start=view.start + skipped, alignment=alignment)
