"""Operators whose results follow from shapes and constants."""

import math
from typing import Any

import numpy as np

from kernwright.core.errors import invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, converts, integers
from kernwright.graph.onnx_import.tensors import element_type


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
    return build.expand(build.constant(fill), integers(shape))


@converts("Range")
def _range(build: Builder, start: Fixed, limit: Fixed, delta: Fixed) -> Value:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return build.fold([count], start.dtype, lambda: start.item() + np.arange(count) * delta.item())


@converts("EyeLike")
def _eye_like(build: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return build.fold(x.shape, x.dtype if dtype is None else element_type(dtype), lambda: np.eye(rows, columns, k))
