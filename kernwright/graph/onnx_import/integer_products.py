"""Products of integers, and the float products that can be computed as those."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernwright.core.dtypes import F32, QUANTIZED, S32, U8
from kernwright.core.epilogue import INPUT_ZERO, WEIGHT_ZERO
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Quantized
from kernwright.graph.onnx_import.elementwise import converted
from kernwright.graph.onnx_import.scaling import dequantize, source_of
from kernwright.operators.common.integers import longest_depth
from kernwright.operators.common.quantization import packed

#: Gives the int32 sums, given the input, the weights, an int32 bias and the two zero points.
Sums = Callable[[Value, Value, Value | None, Value | None, Value | None], Value]


def _zero_points(build: Builder, input_zero: Value | None, weight_zero: Value | None) -> dict[str, Value]:
    """Weights that are symmetric need none, which saves the sums of the input."""
    if weight_zero and weight_zero.is_constant and not weight_zero.data.any():
        weight_zero = None
    given = ((name, own) for name, own in ((INPUT_ZERO, input_zero), (WEIGHT_ZERO, weight_zero)) if own)
    return {name: converted(build, build.reshape(own, [own.map.size]), S32) for name, own in given}


def matmul_sums(
    build: Builder, a: Value, b: Value, c: Value | None, a_zero: Value | None, b_zero: Value | None
) -> Value:
    """By NumPy's rules for the shapes."""
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    b = b if columns else build.reshape(b, (*b.shape, 1))
    is_one_product = len(b.shape) == 2
    left = build.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])) if is_one_product or not rows else a
    y = build.call("integer_gemm", {"a": left, "b": b, "c": c, **_zero_points(build, a_zero, b_zero)})
    return build.reshape(y, (*a.shape[:-1], *columns) if is_one_product else (*y.shape[:-2], *rows, *columns))


def conv_sums(
    build: Builder, x: Value, weights: Value, bias: Value | None, *zeros: Value | None, **params: Any
) -> Value:
    return build.call(
        "integer_conv2d", {"x": x, "weights": weights, "bias": bias, **_zero_points(build, *zeros)}, **params
    )


def integer_matmul(build: Builder, a: Value, b: Value, bias: Value | None = None) -> Value | None:
    """None unless both operands are dequantized."""
    if len(b.shape) < 2 or not a.shape:
        return None
    return _product(build, partial(matmul_sums, build), a, b, bias, a.shape[-1], -1, ())


def integer_conv(build: Builder, x: Value, weights: Value, bias: Value | None, **params: Any) -> Value | None:
    """None unless both operands are dequantized."""
    return _product(
        build, partial(conv_sums, build, **params), x, weights, bias, math.prod(weights.shape[1:]), 0, (1, 1)
    )


def _product(
    build: Builder,
    sums: Sums,
    x: Value,
    weights: Value,
    bias: Value | None,
    depth: int,
    axis: int,
    after: tuple[int, ...],
) -> Value | None:
    """`axis` has the output's channels in the weights. `after` has a 1 for each axis after them in the output."""
    left, right = source_of(build, x), source_of(build, weights)
    if not left or not right or not _has_integer_form(left, right, depth, axis):
        return None
    scales = (build.reshape(own.scale, [own.scale.map.size]) for own in (left, right))
    scale = build.map(lambda a, b: a * b, *scales, dtype=F32)
    whole = bias and _whole_bias(build, bias, scale, weights.shape[axis], depth)
    total = sums(left.values, right.values, whole, left.zero, right.zero)
    y = dequantize(build, Quantized(total, build.reshape(scale, (*scale.shape, *after))), x.dtype)
    return (
        y if whole or not bias else build.map(lambda y, bias: y + bias, y, build.reshape(bias, (*bias.shape, *after)))
    )


def _has_integer_form(x: Quantized, weights: Quantized, depth: int, axis: int) -> bool:
    """A scale can be taken out of the sum only if it is the same all along the depth."""
    if x.values.dtype not in QUANTIZED or weights.values.dtype not in QUANTIZED:
        return False
    per_channel = all(own.map.size == own.shape[axis] for own in filter(None, weights[1:]))
    longest = longest_depth((x.values.dtype, None), (weights.values.dtype, None))
    return x.is_per_tensor and per_channel and depth <= longest


def _whole_bias(build: Builder, bias: Value, scale: Value, channels: int, depth: int) -> Value | None:
    """The int32 that a bias was dequantized from, if that was by the scale of the sums and it leaves room for them."""
    source = source_of(build, bias)
    if not source or source.values.dtype != S32 or bias.shape[-1:] != (channels,) or bias.map.size != channels:
        return None
    if not all(own.is_constant for own in (scale, *filter(None, source))) or (source.zero and source.zero.data.any()):
        return None
    # onnxruntime gives a channel whose weights are nearly zero a bias at the very end of int32.
    if np.abs(source.values.data.astype(np.int64)).max(initial=0) + depth * 255**2 >= 2**31:
        return None
    fits = np.allclose(source.scale.data.reshape(-1), scale.data, rtol=1e-6, atol=0)
    return build.reshape(source.values, [channels]) if fits else None


def packed_matmul(build: Builder, a: Value, b: Value) -> Value | None:
    """None unless `b` is a constant matrix that is dequantized by blocks. It then stays packed."""
    if b.tensor not in build.blocked or len(b.shape) != 2 or not b.map.is_dense or b.map.offset:
        return None
    block, (values, scales, zeros) = build.blocked[b.tensor]
    if b.shape != values.shape[::-1] or a.shape[-1:] != b.shape[:1]:
        return None
    bits, (n, blocks) = 4 if "4" in values.dtype.name else 8, scales.shape
    middle = 0 if values.dtype.name.startswith("u") else 2 ** (bits - 1)

    def unsigned(x: Value) -> Any:
        return (x.data.astype(np.int16) + middle).astype(U8)

    weights = np.pad(unsigned(values), ((0, 0), (0, blocks * block - b.shape[0]))).reshape(n, blocks, block)
    points = unsigned(zeros) if zeros else np.full((n, blocks), middle, U8)
    inputs = {
        "a": a,
        "weights": build.constant(packed(weights, bits)),
        "scales": scales,
        "zero_points": None if (points == 2 ** (bits - 1)).all() else build.constant(packed(points, bits)),
    }
    return build.call("gemm_nbits", inputs, bits=bits, block=block)
