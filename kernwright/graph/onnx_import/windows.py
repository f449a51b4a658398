"""Convolution and pooling."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kernwright.core.errors import UnsupportedError, invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Padded, converts, integers
from kernwright.graph.onnx_import.integer_products import integer_conv
from kernwright.graph.onnx_import.model import OnnxNode
from kernwright.graph.onnx_import.scaling import sampled

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def spatial_rank(step: OnnxNode, values: Mapping[str, Value | Padded]) -> int:
    """The axes of a Conv's window, as far as that can be told without the shape of its input."""
    if len(step.inputs) > 1 and isinstance(weights := values.get(step.inputs[1]), Value):
        return len(weights.shape) - 2
    kernel = step.attributes.get("kernel_shape")
    return len(kernel) if isinstance(kernel, list) else 0


def planar(build: Builder, x: Value) -> Value:
    """Views (N, C, ...) of any rank as an image. A signal becomes its one row."""
    if len(x.shape) < 2:
        raise invalid("the shape of the input", x.shape, "a batch axis and a channel axis")
    return build.reshape(x, (*x.shape[:2], math.prod(x.shape[2:-1]), math.prod(x.shape[2:][-1:])))


class _Axis(NamedTuple):
    """How a window moves along one axis. By default it leaves the axis as it is."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def same(self, size: int, lower: bool) -> "_Axis":
        total = max((size - 1) // self.stride * self.stride + (self.kernel - 1) * self.dilation + 1 - size, 0)
        return self._replace(before=(total + lower) // 2, after=(total + (not lower)) // 2)


def _axes(x: Value, kernel: Sequence[int], auto_pad: str, pads: Any, strides: Any, dilations: Any) -> list[_Axis]:
    rank = len(kernel)
    if rank == 0 or len(x.shape) != rank + 2:
        raise invalid("the shape of the input", x.shape, f"a batch, channels and the axes of the kernel {kernel}")
    strides, dilations = integers(strides) or [1] * rank, integers(dilations) or [1] * rank
    pads = (integers(pads) if auto_pad == "NOTSET" else []) or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or min(strides) < 1:
        raise invalid("strides, dilations and pads", (strides, dilations, pads), f"those of a {rank}-D window")
    axes = list(map(_Axis, kernel, strides, dilations, pads[:rank], pads[rank:]))
    if auto_pad.startswith("SAME"):
        return [axis.same(size, auto_pad == "SAME_LOWER") for axis, size in zip(axes, x.shape[2:], strict=True)]
    return axes


def _window(rows: _Axis, columns: _Axis) -> dict[str, tuple[int, ...]]:
    return {
        "stride": (rows.stride, columns.stride),
        "dilation": (rows.dilation, columns.dilation),
        "padding": (rows.before, rows.after, columns.before, columns.after),
    }


@converts("Conv")
def _conv(
    build: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    def convolve(x: Value, weights: Value, **params: Any) -> Value:
        exact = integer_conv(build, x, weights, bias, **params)
        return exact or build.call("conv2d", {"x": x, "weights": weights, "bias": bias}, **params)

    return convolved(build, convolve, x, weights, auto_pad, dilations, group, kernel_shape, pads, strides)


def convolved(build: Builder, convolve: Callable[..., Value], x: Value, weights: Value, *attributes: Any) -> Value:
    """Gives `convolve` two images and the parameters of `conv2d`, from Conv's attributes in alphabetical order."""
    auto_pad, dilations, group, kernel_shape, pads, strides = attributes
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise invalid("kernel_shape", kernel_shape, f"that of the weights, {weights.shape[2:]}")
    axes = _axes(x, weights.shape[2:], auto_pad, pads, strides, dilations)
    if len(axes) > 2:
        raise UnsupportedError("only 1-D and 2-D convolutions are supported")
    y = convolve(planar(build, x), planar(build, weights), groups=group, **_window(*[_Axis(), *axes][-2:]))
    return build.reshape(y, (*y.shape[:2], *y.shape[-len(axes) :]))


@converts("ConvTranspose")
def _conv_transpose(
    build: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise invalid("kernel_shape", kernel_shape, f"that of the weights, {weights.shape[2:]}")
    axes = _axes(x, weights.shape[2:], "NOTSET", pads if auto_pad == "NOTSET" else None, strides, dilations)
    extra = integers(output_padding) or [0] * len(axes)
    sizes = integers(output_shape)[-len(axes) :]
    if not sizes and auto_pad.startswith("SAME"):
        sizes = [size * axis.stride for size, axis in zip(x.shape[2:], axes, strict=True)]
    for index, size in enumerate(sizes):
        axis = axes[index]
        total = axis.stride * (x.shape[index + 2] - 1) + (axis.kernel - 1) * axis.dilation + 1 + extra[index] - size
        # An output longer than the kernel reaches is filled up at its end.
        extra[index], total = extra[index] - min(total, 0), max(total, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        axes[index] = axis._replace(before=before, after=total - before)
    inputs = {"x": planar(build, x), "weights": planar(build, weights), "bias": bias}
    window = _window(*[_Axis(), *axes][-2:])
    y = build.call("conv_transpose2d", inputs, groups=group, output_padding=(0, *extra)[-2:], **window)
    return build.reshape(y, (*y.shape[:2], *y.shape[-len(axes) :]))


@converts("MaxPool", "AveragePool")
def pool(
    build: Builder,
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    count_include_pad: Literal[0, 1] = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Value:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations)
    params = {
        "kind": "max" if build.step.op == "MaxPool" else "average",
        "ceil_mode": bool(ceil_mode) and not auto_pad.startswith("SAME"),
        "count_padding": bool(count_include_pad),
    }
    if len(axes) == 2:
        return sampled(build, "pool2d", x, kernel=tuple(kernel_shape), **_window(*axes), **params)
    # PyTorch spells its LRN with a 3-D pool.
    for index, axis in enumerate(axes, 2):
        x = _pool_along(build, x, index, axis, **params)
    return x


def _pool_along(build: Builder, x: Value, index: int, axis: _Axis, **params: Any) -> Value:
    """The maximum or the mean over a box can be taken one axis at a time."""
    if axis == _Axis():
        return x
    before, after = x.shape[:index], x.shape[index + 1 :]
    image = build.reshape(x, (1, math.prod(before), x.shape[index], math.prod(after)))
    y = sampled(build, "pool2d", image, kernel=(axis.kernel, 1), **_window(axis, _Axis()), **params)
    return build.reshape(y, (*before, y.shape[2], *after))
