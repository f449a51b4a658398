"""The products that take integers themselves: ONNX's, and those that onnxruntime's quantizer adds."""

from typing import Any, Literal

from kernwright.core.dtypes import F32
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Quantized, converts
from kernwright.graph.onnx_import.integer_products import conv_sums, matmul_sums
from kernwright.graph.onnx_import.quantized import dynamic_quantize_linear, finite_scale
from kernwright.graph.onnx_import.scaling import checked_scale, dequantize, quantize
from kernwright.graph.onnx_import.windows import AutoPad, convolved


def _scaled(
    build: Builder, sums: Value, x_scale: Value, weight_scale: Value, after: int = 0, alpha: float = 1
) -> Value:
    """Sums as f32. `after` counts the axes that follow their channels."""
    if x_scale.map.size != 1 or weight_scale.map.size not in (1, *sums.shape[-1 - after :][:1]):
        raise invalid("the shapes of the scales", (x_scale.shape, weight_scale.shape), "one, and one for each channel")
    channels = (weight_scale.map.size, *[1] * after) if weight_scale.map.size > 1 else ()
    scales = build.reshape(checked_scale(x_scale), ()), build.reshape(checked_scale(weight_scale), channels)
    scale = build.map(lambda x, weights: (x if alpha == 1 else x * alpha) * weights, *scales, dtype=F32)
    return dequantize(build, Quantized(sums, scale))


def requantized(build: Builder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    """Without a zero point, the result has the type of `like`."""
    scale = build.reshape(checked_scale(scale), ())
    return quantize(build, y, scale, zero and build.reshape(zero, ()), (zero or like).dtype)


@converts("MatMulInteger")
def _matmul_integer(
    build: Builder, a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    return matmul_sums(build, a, b, None, a_zero_point, b_zero_point)


@converts("QLinearMatMul")
def _qlinear_matmul(
    build: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    y = _scaled(build, matmul_sums(build, a, b, None, a_zero_point, b_zero_point), a_scale, b_scale)
    return requantized(build, y, y_scale, y_zero_point, a)


@converts("com.microsoft.QGemm")
def _qgemm(
    build: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (build.transpose(x, (1, 0)) if turned else x for x, turned in ((a, transA), (b, transB)))
    y = _scaled(build, matmul_sums(build, a, b, c, a_zero_point, b_zero_point), a_scale, b_scale, alpha=alpha)
    return requantized(build, y, y_scale, y_zero_point, a) if y_scale else y


@converts("com.microsoft.MatMulIntegerToFloat")
def _matmul_integer_to_float(
    build: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = _scaled(build, matmul_sums(build, a, b, None, a_zero_point, b_zero_point), a_scale, b_scale)
    return build.map(lambda y, *bias: sum(bias, y), y, *filter(None, [bias]), dtype=b_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    build: Builder, a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    values, scale, zero = dynamic_quantize_linear(build, a)
    return _matmul_integer_to_float(build, values, b, scale, b_scale, zero, b_zero_point, bias)


@converts("ConvInteger")
def _conv_integer(
    build: Builder,
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    def convolve(x: Value, w: Value, **params: Any) -> Value:
        return conv_sums(build, x, w, None, x_zero_point, w_zero_point, **params)

    return convolved(build, convolve, x, w, auto_pad, dilations, group, kernel_shape, pads, strides)


@converts("QLinearConv")
def _qlinear_conv(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    def convolve(x: Value, w: Value, **params: Any) -> Value:
        y = _scaled(build, conv_sums(build, x, w, bias, x_zero_point, w_zero_point, **params), x_scale, w_scale, 2)
        return requantized(build, y, y_scale, y_zero_point, x)

    return convolved(build, convolve, x, w, auto_pad, dilations, group, kernel_shape, pads, strides)


@converts("com.microsoft.MatMulNBits")
def _matmul_nbits(
    build: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[4, 8] = 4,
    accuracy_level: int = 0,
) -> Value:
    """`accuracy_level` only allows less precision than is used here."""
    if g_idx:
        raise UnsupportedError("its input 'g_idx', which reorders the depth, is not supported")
    if a.shape[-1:] != (K,):
        raise invalid("the shape of its first input", a.shape, f"K = {K} in its last axis")

    def by_column(x: Value) -> Value:
        return build.reshape(x, (N, x.map.size // N))

    across = block_size * bits // 8
    weights = build.reshape(b, (N, b.map.size // (N * across), across))
    zeros = zero_points and by_column(zero_points)
    inputs = {"weights": weights, "scales": by_column(finite_scale(scales)), "zero_points": zeros}
    return build.call("gemm_nbits", {"a": a, **inputs, "bias": bias}, bits=bits, block=block_size)
