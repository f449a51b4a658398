"""The functions that an expression may use, and what each means in NumPy. These meanings are the reference."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray


class Function(NamedTuple):
    evaluate: Callable[..., Any]
    #: NumPy's letters for the kinds of type that it takes: f, i, u and b. All of its operands have one type.
    kinds: str = "f"
    arity: int = 1
    #: It gives a bool, where the others give their operands' type.
    is_test: bool = False
    #: A few instructions, so that computing it again costs less than storing it.
    is_cheap: bool = False


def _divide(a: HostArray, b: HostArray) -> Any:
    """Integers are divided toward zero, as in C, and by zero give zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: HostArray, b: HostArray) -> Any:
    if a.dtype.kind == "f":
        # For one exponent of 0.5 NumPy takes the square root, which differs from the power at -0 and minus infinity.
        return np.power(np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), a), b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


def rescale(sums: HostArray, multipliers: HostArray, shifts: HostArray) -> HostArray:
    """TensorFlow Lite's product with a Q31 fraction and a power of two. A left shift saturates at 32 bits."""
    multipliers, shifts = multipliers.astype(np.int64), shifts.astype(np.int64)
    product = np.clip(sums.astype(np.int64) << np.maximum(shifts, 0), -(2**31), 2**31 - 1) * multipliers
    nudged = product + np.where(product >= 0, 2**30, 1 - 2**30)
    high, right = np.abs(nudged) >> 31, np.maximum(-shifts, 0)
    return np.asarray(np.sign(nudged) * ((high + (1 << right >> 1)) >> right))


def _erf(x: HostArray) -> HostArray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _sigmoid(x: HostArray) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: HostArray) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_NUMBERS, _ANY = "fiu", "fiub"
_AS_IN_NUMPY = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, _NUMBERS, 2, is_cheap=True),
    "sub": Function(np.subtract, _NUMBERS, 2, is_cheap=True),
    "mul": Function(np.multiply, _NUMBERS, 2, is_cheap=True),
    "div": Function(_divide, _NUMBERS, 2),
    # Rounded as IEEE 754 says, which no kernel language promises of its own division. Quantization's ties need it.
    "exact_div": Function(lambda a, b: a.astype(np.float32) / b.astype(np.float32), "f", 2),
    "rescale": Function(rescale, "i", 3),
    # Marks a number that is better read from a tensor than written into the kernel, such as a layer's scale.
    "parameter": Function(lambda x: x, _NUMBERS, is_cheap=True),
    # The remainder with the sign of the dividend, and with that of the divisor.
    "fmod": Function(np.fmod, _NUMBERS, 2),
    "mod": Function(np.mod, _NUMBERS, 2),
    "pow": Function(_power, _NUMBERS, 2),
    "max": Function(np.maximum, _ANY, 2, is_cheap=True),
    "min": Function(np.minimum, _ANY, 2, is_cheap=True),
    "neg": Function(np.negative, _NUMBERS, is_cheap=True),
    "abs": Function(np.abs, _NUMBERS, is_cheap=True),
    "sign": Function(np.sign, _NUMBERS, is_cheap=True),
    "less": Function(np.less, _ANY, 2, is_test=True, is_cheap=True),
    "equal": Function(np.equal, _ANY, 2, is_test=True, is_cheap=True),
    "isnan": Function(np.isnan, is_test=True, is_cheap=True),
    "and": Function(np.bitwise_and, "iub", 2, is_cheap=True),
    "or": Function(np.bitwise_or, "iub", 2, is_cheap=True),
    "xor": Function(np.bitwise_xor, "iub", 2, is_cheap=True),
    "not": Function(np.invert, "iub", is_cheap=True),
    "shift_left": Function(np.left_shift, "iu", 2, is_cheap=True),
    "shift_right": Function(np.right_shift, "iu", 2, is_cheap=True),
    "floor": Function(np.floor, is_cheap=True),
    "ceil": Function(np.ceil, is_cheap=True),
    "round": Function(np.rint, is_cheap=True),
    "round_to_half": Function(lambda x: x.astype(np.float16).astype(np.float64), is_cheap=True),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x)),
    **{name: Function(getattr(np, name)) for name in _AS_IN_NUMPY},
    **{f"a{name}": Function(getattr(np, f"arc{name}")) for name in _INVERSES},
    "erf": Function(_erf),
    "softplus": Function(lambda x: np.logaddexp(x, 0)),
    "clamp": Function(lambda x, low, high: np.minimum(np.maximum(x, low), high), "f", 3, is_cheap=True),
    "prelu": Function(lambda x, slope: np.where(x < 0, x * slope, x), _NUMBERS, 2, is_cheap=True),
    "sigmoid": Function(_sigmoid),
    "silu": Function(lambda x: x * _sigmoid(x)),
    "hardswish": Function(lambda x: x * (np.clip(x + 3, 0, 6) / 6), is_cheap=True),
    "gelu": Function(lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))),
    "gelu_tanh": Function(_gelu_tanh),
}


def _extreme(function: np.ufunc, lowest: bool) -> Callable[..., Any]:
    def reduce(x: HostArray, axes: tuple[int, ...]) -> Any:
        return function.reduce(x, axes, keepdims=True, initial=limit(x.dtype, lowest))

    return reduce


def limit(dtype: np.dtype[Any], lowest: bool) -> Any:
    """The lowest or the highest value of a type."""
    if dtype.kind == "f":
        return -math.inf if lowest else math.inf
    if dtype.kind == "b":
        return not lowest
    return int(np.iinfo(dtype).min if lowest else np.iinfo(dtype).max)


def _mean(x: HostArray, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


#: Each takes an array and the axes, and keeps those with extent 1.
REDUCTIONS: dict[str, Function] = {
    "reduce_sum": Function(lambda x, axes: x.sum(axes, x.dtype, keepdims=True), _NUMBERS),
    "reduce_prod": Function(lambda x, axes: x.prod(axes, x.dtype, keepdims=True), _NUMBERS),
    "reduce_max": Function(_extreme(np.maximum, lowest=True), _ANY),
    "reduce_min": Function(_extreme(np.minimum, lowest=False), _ANY),
    "mean": Function(_mean),
    # What rounding took from the mean. `x - mean - residue` stays precise where the mean dwarfs the deviations.
    "residue": Function(lambda x, axes: _mean(x - _mean(x, axes), axes)),
    "variance": Function(lambda x, axes: _mean(np.square(x - _mean(x, axes)), axes)),
}
