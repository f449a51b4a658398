"""Between integers and the real numbers that they stand for.

Every quantized operator is converted as its float form between a dequantization and a quantization. The builder
remembers what each float tensor was dequantized from, and whatever can work on those integers does.
"""

from typing import Any

import numpy as np

from kernwright.core.dtypes import F32, QUANTIZED, S32, DType
from kernwright.core.epilogue import INPUT_ZERO
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.expression import CONSTANT, Expr, apply, cast
from kernwright.core.saturation import saturated
from kernwright.graph.ir import Call, Concat, Node, Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Quantized
from kernwright.graph.onnx_import.elementwise import converted
from kernwright.operators import ALL_OPERATORS
from kernwright.operators.integer_sampling import IntegerSampling


def checked_scale(scale: Value) -> Value:
    if scale.dtype.kind != "f":
        raise invalid("the type of a scale", scale.dtype.name, "float32 or float16")
    if scale.is_constant and (wrong := (data := scale.collapsed().data)[~(np.isfinite(data) & (data > 0))]).size:
        raise invalid(f"the scale {scale.tensor.name!r}", wrong[0].item(), "a finite number above zero")
    return scale


def per_tensor(build: Builder, values: Value, scale: Value, zero: Value | None = None) -> Quantized:
    return Quantized(values, build.reshape(checked_scale(scale), ()), zero and build.reshape(zero, ()))


def _marked(x: Expr) -> Expr:
    """A scale or a zero point. One that is a number is marked, so that it stays out of the kernel's text."""
    return apply("parameter", x) if x.function == CONSTANT else x


def real(x: Expr) -> Expr:
    return cast(_marked(x), F32)


def real_value(values: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
    return (cast(values, F32) if zero is None else cast(values, F32) - real(zero)) * real(scale)


def dequantize(build: Builder, x: Quantized, dtype: DType | None = None) -> Value:
    """The result has the type of the scale, unless `dtype` names another."""
    y = build.map(real_value, *filter(None, x), dtype=x.scale.dtype if dtype is None else dtype)
    if y.shape != x.values.shape:
        raise invalid("the shape of a scale", x.scale.shape, f"one that fits the tensor's, {x.values.shape}")
    if y.map.is_dense and y.map.size == y.tensor.size > 0:
        build.dequantized[y.tensor] = Quantized(
            x.values, x.scale.expanded(y.shape), x.zero and x.zero.expanded(y.shape)
        )
    return y


def source_of(build: Builder, x: Value) -> Quantized | None:
    """What a view was dequantized from. Its scale and zero point have extent 1 along the axes where they repeat."""
    if (whole := build.dequantized.get(x.tensor)) is None:
        return None
    values, scale, zero = (part and part.seen_through(x.map) for part in whole)
    if values is None or scale is None or (whole.zero and zero is None):
        return None
    return Quantized(values, scale.collapsed(), zero and zero.collapsed())


def sampled(build: Builder, op: str, x: Value, **params: Any) -> Value:
    """A call of `pool2d` or `resize`. A linear one reads the 8-bit values, if `x` has them or was made from them."""
    integer, source = ALL_OPERATORS[f"integer_{op}"], source_of(build, x)
    assert isinstance(integer, IntegerSampling)
    if x.dtype in QUANTIZED and integer.takes(params):
        y = build.call(integer, {"x": x, INPUT_ZERO: build.constant([0], S32)}, **params)
        return converted(build, y, x.dtype)
    if not source or source.values.dtype not in QUANTIZED or not source.is_per_tensor or not integer.takes(params):
        return build.call(op, {"x": x}, **params)
    zero = converted(build, build.reshape(source.zero or build.constant(0, S32), [1]), S32)
    y = build.call(integer, {"x": source.values, INPUT_ZERO: zero}, **params)
    return dequantize(build, Quantized(y, source.scale), x.dtype)


def quantize(build: Builder, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise UnsupportedError(f"only integers of 8 and 16 bits can be made by quantizing, and not {dtype.name}")
    source, offset = source_of(build, x), zero or build.constant(0, dtype)
    if source and source.values.dtype == dtype and _are_equal(source.scale, scale) and _are_equal(source.zero, zero):
        return source.values
    if source and source.values.dtype in (S32, F32) and source.zero is None:
        # Sums and means are multiplied once, by the ratio of the scales, as QLinearConv defines it.
        ratio = build.map(lambda a, b: apply("exact_div", a, b), source.scale, scale, dtype=F32)
        inputs = source.values, ratio, offset
        return build.map(lambda sums, ratio, zero: saturated(real_value(sums, ratio), _marked(zero)), *inputs)
    if scale.map.size == offset.map.size == 1 and (chosen := _quantized_first(build, x, scale, zero, dtype)):
        return chosen

    def formula(x: Expr, scale: Expr, zero: Expr) -> Expr:
        return saturated(apply("exact_div", cast(x, F32), real(scale)), _marked(zero))

    return build.map(formula, x, scale, offset)


def _are_equal(one: Value | None, other: Value | None) -> bool:
    """A missing zero point is 0."""
    if not all(own is None or own.is_constant for own in (one, other)):
        return bool(one and other and one.map.size == other.map.size == 1 and one.reshaped(()) == other.reshaped(()))
    return bool(np.all((one.data if one else 0) == (other.data if other else 0)))


def _quantized_first(build: Builder, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value | None:
    """A node that only chooses among its inputs' values gives the same result on quantized ones."""
    node = build.writer(x) if dtype in QUANTIZED and not x.is_constant else None
    inputs = _chosen_among(node) if node else {}
    if node is None or not any(value.tensor in build.dequantized for value in inputs.values()):
        return None
    scale, zero = build.reshape(scale, ()), zero and build.reshape(zero, ())
    inputs = {name: quantize(build, value, scale, zero, dtype) for name, value in inputs.items()}
    if isinstance(node, Concat):
        return build.view(build.concat(list(inputs.values()), node.axis), x.map)
    assert isinstance(node, Call)
    return build.view(build.call(node.op, {**node.inputs, **inputs}, **node.params), x.map)


def _chosen_among(node: Node) -> dict[str, Value]:
    if isinstance(node, Concat):
        return dict(node.inputs)
    if not isinstance(node, Call) or not node.op.built_in:
        return {}
    form = node.op.name, node.params.get("kind") or node.params.get("mode")
    return {"x": node.inputs["x"]} if form in (("pool2d", "max"), ("resize", "nearest"), ("gather", None)) else {}
