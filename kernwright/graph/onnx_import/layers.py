"""Convolution, products, pooling, normalisation and reductions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kernwright.core.dtypes import F32
from kernwright.core.errors import invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.arithmetic import binary, unary
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, checked_axes, checked_axis, converts, integers
from kernwright.graph.onnx_import.model import OnnxNode

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def spatial_rank(step: OnnxNode, values: Mapping[str, Value]) -> int:
    """The axes of a Conv's window, as far as that can be told without the shape of its input."""
    if len(step.inputs) > 1 and step.inputs[1] in values:
        return len(values[step.inputs[1]].shape) - 2
    kernel = step.attributes.get("kernel_shape")
    return len(kernel) if isinstance(kernel, list) else 0


def _planar(build: Builder, x: Value) -> Value:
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
    auto_pad: _AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise invalid("kernel_shape", kernel_shape, f"that of the weights, {weights.shape[2:]}")
    axes = _axes(x, weights.shape[2:], auto_pad, pads, strides, dilations)
    inputs = {"x": _planar(build, x), "weights": _planar(build, weights), "bias": bias}
    y = build.call("conv2d", inputs, groups=group, **_window(*[_Axis(), *axes][-2:]))
    return build.reshape(y, (*y.shape[:2], *y.shape[-len(axes) :]))


@converts("MaxPool", "AveragePool")
def _pool(
    build: Builder,
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: _AutoPad = "NOTSET",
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
        return build.call("pool2d", {"x": x}, kernel=tuple(kernel_shape), **_window(*axes), **params)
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
    y = build.call("pool2d", {"x": image}, kernel=(axis.kernel, 1), **_window(axis, _Axis()), **params)
    return build.reshape(y, (*before, y.shape[2], *after))


@converts("Gemm")
def _gemm(
    build: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    vector = len(a.shape) == 1 and not transA
    inputs = {"a": build.reshape(a, (1, *a.shape)) if vector else a, "b": b, "c": c if beta else None}
    y = build.call("gemm", inputs, alpha=alpha, beta=beta or 1.0, trans_a=bool(transA), trans_b=bool(transB))
    return build.reshape(y, y.shape[1:]) if vector else y


@converts("MatMul")
def _matmul(build: Builder, a: Value, b: Value) -> Value:
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    if len(b.shape) == 1:
        b = build.reshape(b, (*b.shape, 1))
    # A batch of products with one matrix is a single taller product.
    if len(b.shape) == 2:
        y = build.call("gemm", {"a": build.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), "b": b})
        return build.reshape(y, (*a.shape[:-1], *columns))
    y = build.call("gemm", {"a": a if rows else build.reshape(a, (1, *a.shape)), "b": b})
    return build.reshape(y, (*y.shape[:-2], *rows, *columns))


@converts("BatchNormalization")
def _batch_normalization(
    build: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Value:
    given = {"mean": mean, "var": var, "gamma": gamma, "beta": beta}
    inputs = {name: value if value.dtype == x.dtype else build.cast(value, F32) for name, value in given.items()}
    return build.reshape(build.call("batch_norm", {"x": _planar(build, x), **inputs}, epsilon=epsilon), x.shape)


@converts("LRN")
def _lrn(build: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    y = build.call("lrn", {"x": _planar(build, x)}, size=size, alpha=alpha, beta=beta, kappa=bias)
    return build.reshape(y, x.shape)


def _largest(build: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Keeps the axes, with extent 1."""
    if len(x.shape) == 4 and sorted(axes) == [2, 3]:
        return build.call("pool2d", {"x": x}, kernel=x.shape[2:], kind="max")
    for axis in axes:
        x = _pool_along(build, x, axis, _Axis(x.shape[axis]), kind="max")
    return x


def _mean(build: Builder, x: Value, axes: Sequence[int]) -> Value:
    return build.call("reduce_mean", {"x": x}, axes=tuple(sorted(axes)), keepdims=True) if axes else x


def _sum(build: Builder, x: Value, axes: Sequence[int]) -> Value:
    return unary(build, _mean(build, x, axes), scale=float(math.prod(x.shape[axis] for axis in axes)))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(build: Builder, x: Value) -> Value:
    return (_largest if build.step.op == "GlobalMaxPool" else _mean)(build, x, range(2, len(x.shape)))


@converts("ReduceMean", "ReduceSum", "ReduceMax")
def _reduce(build: Builder, x: Value, axes: Fixed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    over = checked_axes(axes, len(x.shape)) or range(0 if noop_with_empty_axes else len(x.shape))
    if any(x.shape[axis] == 0 for axis in over):
        raise invalid("the shape of the input", x.shape, "at least one element to reduce")
    y = {"ReduceMean": _mean, "ReduceSum": _sum, "ReduceMax": _largest}[build.step.op](build, x, over)
    return y if keepdims else build.reshape(y, [extent for axis, extent in enumerate(x.shape) if axis not in over])


@converts("Softmax", "LogSoftmax")
def _softmax(build: Builder, x: Value, *, axis: int | None = None) -> Value:
    # Before opset 13, all the axes from `axis` on are taken as one.
    merged = build.opset < 13
    axis = checked_axis((1 if merged else -1) if axis is None else axis, len(x.shape))
    rows = build.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if merged else x
    if build.step.op == "Softmax":
        return build.reshape(build.call("softmax", {"x": rows}, axis=axis), x.shape)
    # The logarithm of a softmax would be infinite wherever that underflows.
    shifted = binary(build, "sub", rows, _largest(build, rows, [axis]))
    total = _sum(build, unary(build, shifted, "exp"), [axis])
    return build.reshape(binary(build, "sub", shifted, unary(build, total, "log")), x.shape)
