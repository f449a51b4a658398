"""Operators that combine the elements along some axes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from kernwright.core.dtypes import F32
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, cast, select
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, checked_axes, checked_axis, converts
from kernwright.operators.common.formulas import log_softmax, softmax

_sum = partial(apply, "reduce_sum")


def _in_floats(formula: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: cast(formula(cast(x, F32)), x.dtype)


def _log_sum_exp(x: Expr) -> Expr:
    """An infinite maximum is not subtracted, since that would make NaN of an infinite result."""
    top = apply("reduce_max", x)
    top = select(abs(top) < math.inf, top, 0)
    return apply("log", _sum(apply("exp", x - top))) + top


_REDUCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "ReduceSum": _sum,
    "ReduceProd": partial(apply, "reduce_prod"),
    "ReduceMax": partial(apply, "reduce_max"),
    "ReduceMin": partial(apply, "reduce_min"),
    "ReduceL1": lambda x: _sum(abs(x)),
    "ReduceSumSquare": lambda x: _sum(x * x),
    "ReduceL2": _in_floats(lambda x: apply("sqrt", _sum(x * x))),
    "ReduceLogSum": _in_floats(lambda x: apply("log", _sum(x))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


@converts("ReduceMean", *_REDUCTIONS)
def _reduce(build: Builder, x: Value, axes: Fixed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    over = checked_axes(axes, len(x.shape)) or range(0 if noop_with_empty_axes else len(x.shape))

    def mean(x: Expr) -> Expr:
        return apply("mean", x) if x.dtype == F32 else _sum(x) / math.prod(shape[axis] for axis in over)

    shape = x.shape
    return build.reduce(_REDUCTIONS.get(build.step.op, mean), x, axes=over, keepdims=keepdims)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(build: Builder, x: Value) -> Value:
    function = "reduce_max" if build.step.op == "GlobalMaxPool" else "mean"
    return build.reduce(partial(apply, function), x, axes=range(2, len(x.shape)))


def positions(build: Builder, shape: tuple[int, ...], axis: int, dtype: type = np.int32) -> Value:
    """0, 1, 2... along one axis, in a shape that broadcasts."""
    along = [extent if own == axis else 1 for own, extent in enumerate(shape)]
    return build.fold(along, dtype, lambda: np.arange(shape[axis]).reshape(along))


def _position_of(extreme: str, last: bool, x: Expr, position: Expr) -> Expr:
    """As in NumPy, NaN is the extreme."""
    found = apply("equal", x, apply(extreme, x))
    found = found | apply("isnan", x) if x.dtype == F32 else found
    return apply("reduce_max" if last else "reduce_min", select(found, position, 0 if last else 2**31 - 1))


@converts("ArgMax", "ArgMin")
def _arg_extreme(build: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = checked_axis(axis, len(x.shape))
    if not x.shape[axis]:
        raise invalid("the shape of the input", x.shape, f"at least one element along axis {axis}")
    extreme = "reduce_max" if build.step.op == "ArgMax" else "reduce_min"

    def formula(x: Expr, position: Expr) -> Expr:
        return cast(_position_of(extreme, bool(select_last_index), x, position), np.dtype(np.int64))

    return build.reduce(formula, x, positions(build, x.shape, axis), axes=[axis], keepdims=keepdims, exact=True)


def _hardmax(x: Expr, position: Expr) -> Expr:
    return cast(apply("equal", position, _position_of("reduce_max", False, x, position)), F32)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(build: Builder, x: Value, *, axis: int | None = None) -> Value:
    # Before opset 13, all the axes from `axis` on are taken as one.
    merged = build.opset < 13
    axis = checked_axis((1 if merged else -1) if axis is None else axis, len(x.shape))
    rows = build.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if merged else x
    if build.step.op == "Hardmax":
        y = build.map(_hardmax, rows, positions(build, rows.shape, axis), axes=[axis], exact=True)
    else:
        y = build.map(softmax if build.step.op == "Softmax" else log_softmax, rows, axes=[axis])
    return build.reshape(y, x.shape)


def _as_rows(build: Builder, x: Value, axis: int) -> Value:
    return build.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


@converts("CumSum")
def _cumsum(build: Builder, x: Value, axis: Fixed, *, exclusive: int = 0, reverse: int = 0) -> Value:
    rows = _as_rows(build, x, checked_axis(axis.item(), len(x.shape)))
    return build.reshape(build.call("cumsum", {"x": rows}, exclusive=bool(exclusive), reverse=bool(reverse)), x.shape)


@converts("TopK")
def _top_k(build: Builder, x: Value, k: Fixed, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    axis, count = checked_axis(axis, len(x.shape)), np.asarray(k).item()
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if 0 in shape:
        return [build.constant(np.empty(shape, dtype)) for dtype in (x.dtype, np.int64)]
    found = build.calls("top_k", {"x": _as_rows(build, x, axis)}, k=count, largest=bool(largest))
    return [build.reshape(own, shape) for own in found]
