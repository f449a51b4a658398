"""onnxruntime's QLinear operators. Each is a float operator between a dequantization and a quantization."""

from typing import Any, Literal

from kernwright.core.errors import invalid
from kernwright.core.expression import apply, select
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import checked_axis, converts
from kernwright.graph.onnx_import.quantized_products import requantized
from kernwright.graph.onnx_import.scaling import dequantize, per_tensor
from kernwright.graph.onnx_import.windows import AutoPad, pool
from kernwright.operators.common.formulas import softmax


def _real(build: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(build, per_tensor(build, x, scale, zero))


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(
    build: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    c_scale: Value,
    c_zero_point: Value | None = None,
) -> Value:
    inputs = _real(build, a, a_scale, a_zero_point), _real(build, b, b_scale, b_zero_point)
    function = build.step.op.rpartition("QLinear")[2].lower()
    return requantized(build, build.map(lambda a, b: apply(function, a, b), *inputs), c_scale, c_zero_point, a)


@converts("com.microsoft.QLinearWhere")
def _where(build: Builder, condition: Value, *inputs: Value) -> Value:
    if len(inputs) != 8:
        raise invalid("the number of its inputs", len(inputs) + 1, "9")
    y = build.map(select, condition, _real(build, *inputs[:3]), _real(build, *inputs[3:6]))
    return requantized(build, y, inputs[6], inputs[7], inputs[0])


@converts("com.microsoft.QLinearConcat")
def _concat(build: Builder, y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    parts = [_real(build, *inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    y = build.concat(parts, checked_axis(axis, len(parts[0].shape)))
    return requantized(build, y, y_scale, y_zero_point, inputs[0])


@converts("com.microsoft.QLinearSigmoid")
def _sigmoid(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
) -> Value:
    y = build.map(lambda x: apply("sigmoid", x), _real(build, x, x_scale, x_zero_point))
    return requantized(build, y, y_scale, y_zero_point, x)


@converts("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    y = build.map(lambda x: apply("prelu", x, alpha), _real(build, x, x_scale, x_zero_point))
    return requantized(build, y, y_scale, y_zero_point, x)


@converts("com.microsoft.QLinearSoftmax")
def _softmax(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    axis = checked_axis(axis, len(x.shape))
    # Before opset 13, all the axes from `axis` on are taken as one.
    axes = range(axis, len(x.shape) if opset < 13 else axis + 1)
    y = build.map(softmax, _real(build, x, x_scale, x_zero_point), axes=axes)
    return requantized(build, y, y_scale, y_zero_point, x)


@converts("com.microsoft.QLinearGlobalAveragePool")
def _global_average_pool(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    *,
    channels_last: int = 0,
) -> Value:
    axes = range(1, len(x.shape) - 1) if channels_last else range(2, len(x.shape))
    y = build.reduce(lambda x: apply("mean", x), _real(build, x, x_scale, x_zero_point), axes=axes)
    return requantized(build, y, y_scale, y_zero_point, x)


@converts("com.microsoft.QLinearAveragePool")
def _average_pool(
    build: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    kernel_shape: Any,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    channels_last: Literal[0] = 0,
    count_include_pad: Literal[0, 1] = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "dilations": dilations, "pads": pads, "strides": strides}
    real = _real(build, x, x_scale, x_zero_point)
    y = pool(build, real, auto_pad=auto_pad, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)
    return requantized(build, y, y_scale, y_zero_point, x)
