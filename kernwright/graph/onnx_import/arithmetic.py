"""Operators that work element by element."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from kernwright.core.dtypes import FLOATS, HostArray
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, converts, integers


def _divide(a: HostArray, b: HostArray) -> Any:
    """Integers are divided toward zero, as in C."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ON_HOST: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "pow": np.float_power,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
}
_ACTIVATIONS = {"Relu": "relu", "Sigmoid": "sigmoid", "HardSwish": "hardswish"}


def unary(build: Builder, x: Value, function: str = "identity", **params: Any) -> Value:
    if (data := x.data) is not None and function in _ON_HOST and not params:
        return build.fold(x.shape, x.dtype, lambda: _ON_HOST[function](data))
    return build.call("elementwise", {"a": x}, function=function, **params)


def binary(build: Builder, function: str, a: Value, b: Value) -> Value:
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise invalid("the shapes of the inputs", (a.shape, b.shape), "shapes that broadcast") from None
    if a.data is not None and b.data is not None and function in _ON_HOST:
        return build.fold(shape, a.dtype, lambda: _ON_HOST[function](a.data, b.data))
    if function in ("add", "mul") and a.data is not None:
        a, b = b, a
    # With a single number there is no second tensor to read.
    if (number := _number(b)) is not None and a.dtype == b.dtype:
        forms = {"add": {"shift": number}, "sub": {"shift": -number}, "mul": {"scale": number}}
        if 1e-30 < abs(number) < 1e30:
            forms["div"] = {"scale": 1 / number}
        if function in forms:
            return build.reshape(unary(build, a, "identity", **forms[function]), shape)
    return build.call("elementwise", {"a": a, "b": b}, function=function)


def _number(value: Value) -> float | None:
    if value.data is None or value.data.size != 1 or value.dtype not in FLOATS:
        return None
    return float(value.data.item()) if np.isfinite(value.data).all() else None


@converts("Add", "Sub", "Mul", "Div")
def _binary(build: Builder, a: Value, b: Value) -> Value:
    return binary(build, build.step.op.lower(), a, b)


@converts("PRelu")
def _prelu(build: Builder, x: Value, slope: Value) -> Value:
    if build.opset < 7:
        raise UnsupportedError("it is supported from opset 7, before which its slope broadcast by another rule")
    return binary(build, "prelu", x, slope)


@converts("Pow")
def _pow(build: Builder, x: Value, exponent: Value) -> Value:
    return binary(build, "pow", x, build.cast(exponent, x.dtype) if x.dtype in FLOATS else exponent)


@converts("Sum", "Mean", "Max", "Min")
def _variadic(build: Builder, *inputs: Value) -> Value:
    function = {"Max": "max", "Min": "min"}.get(build.step.op, "add")
    result = reduce(lambda a, b: binary(build, function, a, b), inputs)
    return unary(build, result, scale=1 / len(inputs)) if build.step.op == "Mean" else result


@converts("Abs", "Neg", "Exp", "Log", "Sqrt", "Reciprocal", "Tanh", "Erf", "Softplus")
def _unary(build: Builder, x: Value) -> Value:
    return unary(build, x, build.step.op.lower())


@converts(*_ACTIVATIONS)
def _activation(build: Builder, x: Value) -> Value:
    return unary(build, x, activation=_ACTIVATIONS[build.step.op])


@converts("LeakyRelu")
def _leaky_relu(build: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return unary(build, x, activation=("leaky_relu", alpha))


@converts("HardSigmoid")
def _hard_sigmoid(build: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return unary(build, x, scale=alpha, shift=beta, activation=("clamp", 0.0, 1.0))


@converts("Clip")
def _clip(build: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    bounds = {
        function: bound if isinstance(bound, Value) else build.constant(bound, np.float32)
        for function, bound in (("max", min), ("min", max))
        if bound is not None
    }
    numbers = {function: bound.data.item() for function, bound in bounds.items() if bound.data is not None}
    low, high = numbers.get("max", -math.inf), numbers.get("min", math.inf)
    if bounds and x.data is None and len(numbers) == len(bounds) and low < high:
        return unary(build, x, activation=("clamp", low, high))
    for function, bound in bounds.items():
        x = binary(build, function, x, build.cast(bound, x.dtype))
    return x


@converts("Swish")
def _swish(build: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return unary(build, x, activation="silu")
    return binary(build, "mul", x, unary(build, x, scale=alpha, activation="sigmoid"))


@converts("Mish")
def _mish(build: Builder, x: Value) -> Value:
    return binary(build, "mul", x, unary(build, unary(build, x, "softplus"), "tanh"))


@converts("Elu")
def _elu(build: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    below = unary(build, unary(build, x, activation=("clamp", None, 0.0)), "exp", scale=alpha, shift=-alpha)
    return binary(build, "add", unary(build, x, activation="relu"), below)


@converts("Gelu")
def _gelu(build: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    if approximate == "none":
        inner, function = unary(build, x, scale=math.sqrt(0.5)), "erf"
    else:
        slope = math.sqrt(2 / math.pi)
        factor = unary(build, binary(build, "mul", x, x), scale=0.044715 * slope, shift=slope)
        inner, function = binary(build, "mul", x, factor), "tanh"
    return binary(build, "mul", x, unary(build, inner, function, scale=0.5, shift=0.5))


@converts("Expand")
def _expand(build: Builder, x: Value, shape: Fixed) -> Value:
    full = np.broadcast_shapes(x.shape, tuple(integers(shape)))
    if (data := x.data) is not None:
        return build.fold(full, x.dtype, lambda: np.broadcast_to(data, full))
    x = build.reshape(x, (1,) * (len(full) - len(x.shape)) + x.shape)
    spread = [1 if own == extent else extent for own, extent in zip(x.shape, full, strict=True)]
    return (
        x if x.shape == full else binary(build, "mul", x, build.fold(spread, x.dtype, lambda: np.ones(spread, x.dtype)))
    )
