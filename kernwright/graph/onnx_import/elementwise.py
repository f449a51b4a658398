"""Operators that work element by element. Each is a formula of its inputs."""

import math
from functools import partial, reduce
from typing import Literal

import numpy as np

from kernwright.core.dtypes import BOOL, F16, F32, DType
from kernwright.core.expression import CONSTANT, Expr, apply, cast, constant, select
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder, Formula
from kernwright.graph.onnx_import.converters import converts
from kernwright.graph.onnx_import.tensors import element_type

#: These have a function of the same name.
_FUNCTIONS = """Abs Neg Sign Exp Expm1 Log Log1p Sqrt Erf Floor Ceil Round Sin Cos Tan Sinh Cosh Tanh Asin Acos
    Atan Asinh Acosh Atanh Softplus Sigmoid HardSwish Not IsNaN Add Mul Div And Or Xor Less Equal PRelu""".split()  # noqa: SIM905


def _subtract(a: Expr, b: Expr) -> Expr:
    """Later passes know a shift by a number as a sum."""
    return a + -b.value if b.function == CONSTANT and b.dtype == F32 else a - b


def _clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    if x.dtype == F32:
        return apply("clamp", x, -math.inf if low is None else low, math.inf if high is None else high)
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def _power(x: Expr, exponent: Expr) -> Expr:
    """The general function is slow, and on some drivers imprecise."""
    if x.dtype != F32 and exponent.dtype == F32:
        return cast(_power(cast(x, F32), exponent), x.dtype)
    if exponent.function == CONSTANT and x.dtype == F32:
        # A root of -0 or of minus infinity is not the power, which is that of their size.
        base = select(apply("equal", x, 0) | apply("equal", x, -math.inf), abs(x), x)
        forms = {1: x, 2: x * x, 3: x * x * x, -1: 1 / x, 0.5: apply("sqrt", base), -0.5: apply("rsqrt", base)}
        return forms.get(exponent.value) or apply("pow", x, constant(exponent.value))
    return apply("pow", x, cast(exponent, x.dtype))


_FORMULAS: dict[str, Formula] = {
    **{name: partial(apply, name.lower()) for name in _FUNCTIONS},
    **{f"Bitwise{name}": partial(apply, name.lower()) for name in ("And", "Or", "Xor", "Not")},
    "Sub": _subtract,
    "Pow": _power,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: _clamp(x, 0, None),
    "Softsign": lambda x: x / (abs(x) + 1),
    "Mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "Greater": lambda a, b: a > b,
    "LessOrEqual": lambda a, b: (a < b) | apply("equal", a, b),
    "GreaterOrEqual": lambda a, b: (a > b) | apply("equal", a, b),
    "Where": select,
    "Sum": lambda *terms: reduce(Expr.__add__, terms),
    "Mean": lambda *terms: reduce(Expr.__add__, terms) / len(terms),
    "Max": lambda *terms: reduce(partial(apply, "max"), terms),
    "Min": lambda *terms: reduce(partial(apply, "min"), terms),
}


@converts(*_FORMULAS)
def _formula(build: Builder, *inputs: Value) -> Value:
    return build.map(_FORMULAS[build.step.op], *inputs)


def converted(build: Builder, x: Value, dtype: DType) -> Value:
    """Rounding to f16 is kept even where the tensor is then fused away: the model may rely on it."""
    if x.dtype == dtype:
        return x
    if x.is_constant:
        single = x.collapsed()
        return build.fold(single.shape, dtype, lambda: single.data.astype(dtype)).expanded(x.shape)
    return build.map(lambda x: apply("round_to_half", cast(x, F32)) if dtype == F16 else cast(x, dtype), x, dtype=dtype)


@converts("Cast")
def _cast(build: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(build, x, element_type(to))


@converts("CastLike")
def _cast_like(build: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(build, x, like.dtype)


@converts("Mod")
def _mod(build: Builder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return build.map(partial(apply, "fmod" if fmod else "mod"), a, b)


@converts("BitShift")
def _bit_shift(build: Builder, a: Value, b: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return build.map(partial(apply, f"shift_{direction.lower()}"), a, b)


@converts("IsInf")
def _is_inf(build: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    wanted = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    if not wanted:
        return build.expand(build.constant(False, BOOL), x.shape)
    return build.map(lambda x: reduce(Expr.__or__, [apply("equal", x, end) for end in wanted]), x)


@converts("Clip")
def _clip(build: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    given = low if min is None else min, high if max is None else max
    # Before opset 11 the bounds are float32 attributes, whatever the tensor's type.
    kind = F32 if x.dtype.kind == "f" else x.dtype
    bounds = [build.reshape(own, ()) if isinstance(own, Value) else build.constant(own, kind) for own in given]
    return build.map(_clamp, x, *bounds)


@converts("LeakyRelu")
def _leaky_relu(build: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return build.map(lambda x: apply("prelu", x, alpha), x)


@converts("ThresholdedRelu")
def _thresholded_relu(build: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return build.map(lambda x: select(x > alpha, x, 0), x)


@converts("Shrink")
def _shrink(build: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    def shrunk(x: Expr) -> Expr:
        real = cast(x, F32)
        return cast(select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)), x.dtype)

    return build.map(shrunk, x)


@converts("HardSigmoid")
def _hard_sigmoid(build: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    # In two steps, so that the first can be folded into the weights before it.
    return build.map(lambda x: _clamp(x, 0, 1), build.map(lambda x: x * alpha + beta, x))


@converts("Swish")
def _swish(build: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return build.map(lambda x: apply("silu", x) if alpha == 1 else x * apply("sigmoid", x * alpha), x)


@converts("Gelu")
def _gelu(build: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return build.map(partial(apply, "gelu" if approximate == "none" else "gelu_tanh"), x)


@converts("Elu")
def _elu(build: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return build.map(lambda x: select(x < 0, apply("expm1", x) * alpha, x), x)


@converts("Selu")
def _selu(build: Builder, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return build.map(lambda x: select(x < 0, apply("expm1", x) * alpha, x) * gamma, x)


@converts("Celu")
def _celu(build: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return build.map(lambda x: _clamp(x, 0, None) + _clamp(apply("expm1", x / alpha) * alpha, None, 0), x)
