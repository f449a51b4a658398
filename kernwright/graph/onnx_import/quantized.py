"""QuantizeLinear and DequantizeLinear in all their forms."""

from typing import Literal

import numpy as np

from kernwright.codegen.dialect import ceil_div
from kernwright.core.dtypes import F32, QUANTIZED, U8, HostArray
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.expression import Expr, apply, constant, select
from kernwright.core.saturation import saturated
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, Quantized, checked_axis, converts
from kernwright.graph.onnx_import.elementwise import converted
from kernwright.graph.onnx_import.indexing import gather
from kernwright.graph.onnx_import.scaling import checked_scale, dequantize, quantize, real_value
from kernwright.graph.onnx_import.tensors import element_type
from kernwright.operators.common.quantization import packed

#: The integers that NumPy lacks, and the types that hold their values.
_NARROW = {"int4": np.dtype("i1"), "uint4": U8, "int2": np.dtype("i1"), "uint2": U8}


def spread(build: Builder, part: Value, shape: tuple[int, ...], axis: int, block: int = 0) -> Value:
    """A scale or a zero point, in a shape that broadcasts to its tensor's."""
    if part.map.size == 1:
        return build.reshape(part, ())
    axis = checked_axis(axis, len(shape))
    wanted = (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :]) if block > 0 else (shape[axis],)
    if part.shape != wanted:
        raise invalid(
            f"the shape of {part.tensor.name!r}", part.shape, f"one value, or {wanted} for a tensor of {shape}"
        )
    if block <= 0:
        return build.reshape(part, (*wanted, *[1] * (len(shape) - axis - 1)))
    before, after, block = wanted[: axis + 1], wanted[axis + 1 :], min(block, shape[axis])
    repeated = build.reshape(part, (*before, 1, *after)).expanded((*before, block, *after))
    return build.slice(build.reshape(repeated, (*shape[:axis], before[-1] * block, *after)), {axis: range(shape[axis])})


def widened(build: Builder, x: Value) -> Value:
    if x.dtype.kind not in "iu" and x.dtype.name not in _NARROW:
        raise UnsupportedError(f"only integers can be dequantized, and not {x.dtype.name}")
    return converted(build, x, _NARROW.get(x.dtype.name, x.dtype))


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(
    build: Builder,
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Value:
    dtype = y_zero_point.dtype if y_zero_point else element_type(output_dtype) if output_dtype else U8
    scale = spread(build, checked_scale(y_scale), x.shape, axis, block_size)
    return quantize(build, x, scale, y_zero_point and spread(build, y_zero_point, x.shape, axis, block_size), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype, given = element_type(output_dtype) if output_dtype else x_scale.dtype, Quantized(x, x_scale, x_zero_point)
    # The scale of a block has the sign of its largest weight, and is zero if they all are.
    scale = spread(build, finite_scale(x_scale) if block_size else checked_scale(x_scale), x.shape, axis, block_size)
    zero = x_zero_point and spread(build, widened(build, x_zero_point), x.shape, axis, block_size)
    if not _can_stay_packed(given, axis, block_size):
        return dequantize(build, Quantized(widened(build, x), scale, zero), dtype)
    y = build.deferred(real_value, widened(build, x), scale, *filter(None, [zero]), dtype=dtype)
    by_column = Quantized(x.permuted((1, 0)), x_scale.permuted((1, 0)), x_zero_point and x_zero_point.permuted((1, 0)))
    build.blocked[y.tensor] = block_size, by_column
    return y


def finite_scale(scale: Value) -> Value:
    if scale.is_constant and (wrong := (data := scale.collapsed().data)[~np.isfinite(data)]).size:
        raise invalid(f"the scale {scale.tensor.name!r}", wrong[0].item(), "a finite number")
    return scale


def _can_stay_packed(x: Quantized, axis: int, block: int) -> bool:
    """Whether it is a constant matrix whose blocks `gemm_nbits` takes."""
    is_matrix = all(part.is_constant and len(part.shape) == 2 and part.map.size for part in filter(None, x))
    fits = x.values.dtype in QUANTIZED or x.values.dtype.name in ("int4", "uint4")
    return is_matrix and fits and axis in (0, -2) and block >= 16 and not block & (block - 1)


@converts("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(
    build: Builder,
    data: Fixed,
    indices: Value,
    scales: Value,
    zero_points: Fixed = None,
    *,
    bits: Literal[4, 8] = 4,
    block_size: int = 128,
    gather_axis: Literal[0] = 0,
    quantize_axis: Literal[1, -1] = 1,
) -> Value:
    """Rows of a table that stays packed. Bytes are packed already, and have their zero in the middle by default."""
    if data.ndim != 2 or data.dtype.name not in ("uint8", "int4", "uint4"):
        raise UnsupportedError("only matrices of uint8, int4 and uint4 are supported")
    is_packed, middle = data.dtype == U8, 8 * (data.dtype.name == "int4")
    bits, width = (bits, data.shape[1] * 8 // bits) if is_packed else (4, data.shape[1])

    def rows_of(table: HostArray, count: int) -> Value:
        stored = build.constant(table if is_packed else packed((table.astype(np.int8) + middle).astype(U8), 4))
        rows = gather(build, stored, indices)
        halves = build.reshape(rows, (*rows.shape, 1)), build.constant(range(0, 8, bits), U8)
        values = build.map(lambda byte, shift: apply("shift_right", byte, shift) & (2**bits - 1), *halves)
        whole = build.reshape(values, (*indices.shape, rows.shape[-1] * 8 // bits))
        return build.slice(whole, {len(indices.shape): range(count)})

    values = rows_of(data, width)
    scale = spread(build, gather(build, finite_scale(scales), indices), values.shape, -1, block_size)
    if zero_points is None:
        zero = build.constant(2 ** (bits - 1) if is_packed else middle, U8)
    else:
        zero = spread(build, rows_of(zero_points, scales.shape[-1]), values.shape, -1, block_size)
    return dequantize(build, Quantized(values, scale, zero))


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(build: Builder, x: Value) -> tuple[Value, Value, Value]:
    def end(reduction: str, function: str) -> Value:
        """The range includes 0."""
        axes = range(len(x.shape))
        return build.reduce(lambda x: apply(function, apply(reduction, x), 0), x, axes=axes, keepdims=False)

    def scale_of(low: Expr, high: Expr) -> Expr:
        return select(low < high, apply("exact_div", high - low, 255), 1)

    low, high = end("reduce_min", "min"), end("reduce_max", "max")
    scale = build.map(scale_of, low, high, dtype=F32)
    zero = build.map(lambda low, scale: saturated(apply("exact_div", -low, scale), constant(0, U8)), low, scale)
    return quantize(build, x, scale, zero, U8), scale, zero
