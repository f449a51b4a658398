"""Functions in terms of simpler ones, down to the few that every kernel language has.

GLSL leaves many of its own undefined somewhere, or allows them an error of 2**-11, so those are spelled out too.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import truediv

from kernwright.core.dtypes import F32, U32, unsigned
from kernwright.core.expression import CONSTANT, Expr, Operand, apply, cast, select

Definition = Callable[..., Expr]


def raw(function: str, *operands: Expr) -> Expr:
    """The language's own function or operator, for operands on which every language defines it."""
    return Expr(f"raw_{function}", operands[0].dtype, operands)


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def _polynomial(x: Expr, *factors: float) -> Expr:
    """By Horner's rule. The factors start with the constant."""
    result = x * factors[-1]
    for factor in reversed(factors[1:-1]):
        result = x * (factor + result)
    return factors[0] + result


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return select(x < 0, -size, size)


def _clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    """By comparisons, where the built-in function would turn a NaN into a bound. A NaN bound gives NaN too."""
    if _may_be_nan(low):
        x = apply("max", x, low)
    elif low.value != -math.inf:
        x = select(x < low, low, x)
    if _may_be_nan(high):
        x = apply("min", x, high)
    elif high.value != math.inf:
        x = select(high < x, high, x)
    return x


def _may_be_nan(x: Expr) -> bool:
    return x.function != CONSTANT or math.isnan(x.value)


def _lifted(x: Expr) -> tuple[Expr, Expr]:
    """x times a power of two that makes a subnormal number normal, and the exponent of that power.

    A shader's logarithm reads the exponent's bits, and is far off for a subnormal number.
    """
    subnormal = x < 2.0**-126
    return x * select(subnormal, 2.0**24, 1), select(subnormal, 24.0, 0.0)


def _log(x: Expr) -> Expr:
    normal, shift = _lifted(x)
    return raw("log", normal) - shift * math.log(2)


def _power(a: Expr, b: Expr) -> Expr:
    base = abs(a)
    normal, shift = _lifted(base)
    within = raw("pow", normal, b) * select(shift > 0, raw("exp2", -shift * b), 1)
    at_an_end = equal(base, 0) | equal(base, math.inf)
    size = select(at_an_end, apply("exp", b * select(base < 1, -math.inf, math.inf)), within)
    size = select(equal(b, 0) | equal(a, 1) | (equal(base, 1) & equal(abs(b), math.inf)), 1, size)
    whole, odd = equal(apply("floor", b), b), equal(b - 2 * apply("floor", 0.5 * b), 1)
    of_negative = select(whole | at_an_end, select(odd, -size, size), math.nan)
    negative = (a < 0) | (1 / a < 0)  # The second test finds -0.
    return select(apply("isnan", a) & ~equal(b, 0), a, select(negative, of_negative, size))


def _tanh(x: Expr, quotient: Definition = truediv) -> Expr:
    """Near 0 the closed form cancels, so the series stands in."""
    series = x * _polynomial(x * x, 1, -1 / 3, 2 / 15, -17 / 315)
    return select(x * x < 0.0625, series, 1 - quotient(2, apply("exp", 2 * x) + 1))


def _erfc_of_size(size: Expr, quotient: Definition) -> Expr:
    """The rational approximation of Hastings, which is off by 1.5e-7 at most."""
    t = quotient(1, 1 + 0.3275911 * size)
    factors = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
    return apply("exp", -(size * size)) * t * _polynomial(t, *factors)


def _erf(x: Expr, quotient: Definition = truediv) -> Expr:
    series = 2 / math.sqrt(math.pi) * x * _polynomial(x * x, 1, -1 / 3, 1 / 10, -1 / 42, 1 / 216)
    return select(x * x < 0.25, series, _with_sign_of(x, 1 - _erfc_of_size(abs(x), quotient)))


def _gelu(x: Expr, quotient: Definition = truediv) -> Expr:
    tail = 0.5 * _erfc_of_size(abs(x) * math.sqrt(0.5), quotient)
    return x * select(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Expr, quotient: Definition = truediv) -> Expr:
    """1 + tanh(u) is 2 * sigmoid(2 * u)."""
    return quotient(x, 1 + apply("exp", x * (x * x * 0.044715 + 1) * (-2 * math.sqrt(2 / math.pi))))


def _twice_atanh(t: Expr) -> Expr:
    """Its series, for t up to 1/3 in size."""
    return t * _polynomial(t * t, *(2 / odd for odd in range(1, 15, 2)))


def _softplus(x: Expr) -> Expr:
    small = apply("exp", -abs(x))
    return apply("max", x, 0) + _twice_atanh(small / (2 + small))


def _expm1(x: Expr) -> Expr:
    series = x * _polynomial(x, *(1 / math.factorial(order) for order in range(1, 8)))
    return select(abs(x) < 0.35, series, apply("exp", x) - 1)


def _sine(x: Expr, quarter_turns: float) -> Expr:
    """Takes off whole half turns, with pi in three parts so that their products with the count are exact."""
    count = apply("round", x * (1 / math.pi) + quarter_turns / 2)
    turns = count - quarter_turns / 2
    rest = x - turns * 3.140625 - turns * 9.67502593994140625e-4 - turns * 1.509957990978376e-7
    # Far beyond 1e5 the products are no longer exact. The result is then imprecise, but must stay between -1 and 1.
    rest = apply("clamp", rest, -2.0, 2.0)
    size = rest * _polynomial(rest * rest, *((-1) ** order / math.factorial(2 * order + 1) for order in range(7)))
    return select(equal(2 * apply("floor", 0.5 * count), count), size, -size)


def _atan(x: Expr) -> Expr:
    """The series, after the angle has been brought below pi / 8."""
    size = abs(x)
    steep, middle = size > 1 + math.sqrt(2), size > math.sqrt(2) - 1
    t = select(steep, -1 / size, select(middle, (size - 1) / (size + 1), size))
    series = t * _polynomial(t * t, *((-1) ** order / (2 * order + 1) for order in range(9)))
    return _with_sign_of(x, select(steep, math.pi / 2, select(middle, math.pi / 4, 0)) + series)


def _sinh(x: Expr) -> Expr:
    grown, root = apply("expm1", abs(x)), apply("exp", 0.5 * abs(x))
    return _with_sign_of(x, select(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), 0.5 * root * root))


def _asinh(x: Expr) -> Expr:
    near = apply("log1p", abs(x) + x * x / (1 + apply("sqrt", x * x + 1)))
    return _with_sign_of(x, select(abs(x) < 1e9, near, apply("log", abs(x)) + math.log(2)))


def _acosh(x: Expr) -> Expr:
    near = apply("log1p", (x - 1) + apply("sqrt", (x - 1) * (x + 1)))
    return select(x < 1, math.nan, select(x < 1e9, near, apply("log", x) + math.log(2)))


def _float_remainder(a: Expr, b: Expr) -> Expr:
    size = abs(a) - abs(b) * apply("floor", abs(a) / abs(b))
    size = select(size < 0, size + abs(b), select(size < abs(b), size, size - abs(b)))
    return select(abs(a) < abs(b), a, _with_sign_of(a, size))


def _modulo(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return select(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _exact_quotient(a: Expr, b: Expr) -> Expr:
    """A guess of 12 bits, plus what its remainder adds. Products of 12 bits are exact, fused with a sum or not."""
    reciprocal = 1 / b
    rough = a * reciprocal
    guess, upper = raw("shortened", rough), raw("shortened", b)
    remainder = (a - guess * upper) - guess * (b - upper)
    return select(abs(rough) + abs(a) + abs(b) < 1e38, guess + remainder * reciprocal, rough)


def _prelu(x: Expr, slope: Expr) -> Expr:
    return select(x < 0, x * slope, x)


OF_FLOATS: dict[str, Definition] = {
    "min": lambda a, b: -apply("max", -a, -b),
    "sign": lambda x: select(x < 0, -1, select(x > 0, 1, x)),
    "exact_div": _exact_quotient,
    "fmod": _float_remainder,
    "mod": _modulo,
    "pow": _power,
    "log": _log,
    "expm1": _expm1,
    "log1p": lambda x: select(abs(x) < 0.5, _twice_atanh(x / (2 + x)), apply("log", 1 + x)),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "asin": lambda x: apply("atan", x / apply("sqrt", (1 - x) * (1 + x))),
    "acos": lambda x: 2 * apply("atan", apply("sqrt", (1 - x) / (1 + x))),
    "atan": _atan,
    "sinh": _sinh,
    "cosh": lambda x: 0.5 * apply("exp", 0.5 * abs(x)) * apply("exp", 0.5 * abs(x)) + 0.5 * apply("exp", -abs(x)),
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: 0.5 * (apply("log1p", x) - apply("log1p", -x)),
    "erf": _erf,
    "softplus": _softplus,
    "clamp": _clamp,
    "prelu": _prelu,
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "silu": lambda x: x / (1 + apply("exp", -x)),
    "hardswish": lambda x: x * raw("clamp", x * (1 / 6) + 0.5, *(Expr(CONSTANT, F32, value=end) for end in (0.0, 1.0))),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def _native_quotient(a: Operand, b: Expr) -> Expr:
    """For a divisor of at least 1."""
    return a * Expr("ptx_reciprocal", F32, (b,))


#: For a device whose instructions are known to be right to a few bits in the last place. A full division and
#: exponential take so many more that a kernel of f16 values would no longer be bound by memory.
OF_FLOATS_BY_NATIVE_FUNCTIONS: dict[str, Definition] = {
    **OF_FLOATS,
    "exp": lambda x: Expr("ptx_power_of_two", F32, (x * math.log2(math.e),)),
    "sigmoid": lambda x: _native_quotient(1, 1 + apply("exp", -x)),
    "silu": lambda x: x * apply("sigmoid", x),
    **{name: partial(OF_FLOATS[name], quotient=_native_quotient) for name in ("tanh", "erf", "gelu", "gelu_tanh")},
}


def _divided(function: str, a: Expr, b: Expr) -> Expr:
    """On sizes alone, since GLSL does not define division for negative numbers. Nothing is divided by zero."""
    sizes = U32 if a.dtype.itemsize <= 4 else unsigned(8)

    def size(x: Expr) -> Expr:
        return select(x < 0, -cast(x, sizes), cast(x, sizes)) if x.dtype.kind == "i" else cast(x, sizes)

    result = raw(function, size(a), select(equal(b, 0), 1, size(b)))
    if a.dtype.kind == "i":
        result = select((a < 0) ^ (b < 0) if function == "div" else a < 0, -result, result)
    return select(equal(b, 0), 0, cast(result, a.dtype))


def _whole_power(a: Expr, b: Expr) -> Expr:
    """By squaring. Beyond 63 every power but those of 0, 1 and -1 has overflowed."""
    result, square = select(equal(b & 1, 0), 1, a), a
    for bit in (2, 4, 8, 16, 32):
        square *= square
        result *= select(equal(b & bit, 0), 1, square)
    return select(((b < 0) & ~equal(abs(a), 1)) | (equal(a, 0) & ~equal(b, 0)), 0, result)


def _shifted(function: str, x: Expr, count: Expr) -> Expr:
    """Shifting every bit out leaves 0, or -1 of a negative number that goes right."""
    bits = 8 * x.dtype.itemsize
    emptied = select(x < 0, ~(x & 0), 0) if function == "shift_right" else x & 0
    return select((count < bits) & ~(count < 0), raw(function, x, count & (bits - 1)), emptied)


OF_INTEGERS: dict[str, Definition] = {
    "div": lambda a, b: _divided("div", a, b),
    "fmod": lambda a, b: _divided("fmod", a, b),
    "mod": _modulo,
    "pow": _whole_power,
    "max": lambda a, b: select(a < b, b, a),
    "min": lambda a, b: select(b < a, b, a),
    "abs": lambda x: select(x < 0, -x, x),
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "not": lambda x: x ^ (True if x.dtype.kind == "b" else -1 if x.dtype.kind == "i" else 256**x.dtype.itemsize - 1),
    "shift_left": lambda x, count: _shifted("shift_left", x, count),
    "shift_right": lambda x, count: _shifted("shift_right", x, count),
    "prelu": _prelu,
}
