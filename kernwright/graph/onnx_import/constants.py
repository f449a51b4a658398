"""Operators that are computed at load only: exporters use them for arithmetic on shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernwright.core.errors import invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, checked_axes, converts, integers

_ROUNDINGS: dict[str, Callable[..., Any]] = {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Not": np.invert}
_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
}


@converts("Constant")
def _constant(
    build: Builder,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    forms = (value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")
    given = [(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise invalid("the number of its values", len(given), "1")
    return build.constant(*given[0])


@converts("Shape")
def _shape(build: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return build.constant(x.shape[start:end], np.int64)


@converts("Size")
def _size(build: Builder, x: Value) -> Value:
    return build.constant(math.prod(x.shape), np.int64)


@converts("ConstantOfShape")
def _constant_of_shape(build: Builder, shape: Fixed, *, value: Any = None) -> Value:
    fill = np.float32(0) if value is None else value.reshape(())
    return build.fold(integers(shape), fill.dtype, lambda: np.full(integers(shape), fill))


@converts("Range")
def _range(build: Builder, start: Fixed, limit: Fixed, delta: Fixed) -> Value:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return build.fold([count], start.dtype, lambda: start.item() + np.arange(count) * delta.item())


@converts(*_ROUNDINGS)
def _rounding(build: Builder, x: Fixed) -> Value:
    return build.fold(x.shape, x.dtype, lambda: _ROUNDINGS[build.step.op](x))


@converts(*_TESTS)
def _test(build: Builder, a: Fixed, b: Fixed) -> Value:
    return build.fold(np.broadcast_shapes(a.shape, b.shape), np.bool_, lambda: _TESTS[build.step.op](a, b))


@converts("Mod")
def _mod(build: Builder, a: Fixed, b: Fixed, *, fmod: int = 0) -> Value:
    return build.fold(np.broadcast_shapes(a.shape, b.shape), a.dtype, lambda: (np.fmod if fmod else np.mod)(a, b))


@converts("Where")
def _where(build: Builder, condition: Fixed, a: Fixed, b: Fixed) -> Value:
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    return build.fold(shape, a.dtype, lambda: np.where(condition, a, b))


@converts("Tile")
def _tile(build: Builder, x: Fixed, repeats: Fixed) -> Value:
    shape = [extent * count for extent, count in zip(x.shape, integers(repeats), strict=True)]
    # An empty result must not be reached by way of a huge one.
    return build.fold(shape, x.dtype, lambda: np.tile(x, integers(repeats)) if all(shape) else np.empty(shape))


@converts("ReduceProd")
def _reduce_prod(
    build: Builder, x: Fixed, axes: Fixed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    over = tuple(checked_axes(axes, x.ndim) or ([] if noop_with_empty_axes else range(x.ndim)))
    shape = [1 if axis in over else extent for axis, extent in enumerate(x.shape)]
    return build.fold(shape, x.dtype, lambda: x.prod(over, keepdims=bool(keepdims)))
