"""Finds activations in the arithmetic that exporters spell them with. One function is quicker, and says what it is."""

import math

from kernwright.core.dtypes import F32
from kernwright.core.expression import CONSTANT, Expr, apply

_GATED = ("silu", "hardswish", "gelu")


def as_activation(node: Expr) -> Expr | None:
    """A rule for `rewritten`: x * gate(x), however the factors are scaled and ordered."""
    if node.dtype != F32 or node.function not in ("mul", "div"):
        return None
    factor, inner, shift = _linear(node)
    if inner.function in _GATED and _near(factor, 1) and not shift:
        return inner
    for own, gate in (node.operands, node.operands[::-1]) if node.function == "mul" else ():
        for scale, x, offset in ((1.0, own, 0.0), _linear(own, steps=1)):
            if not offset and (found := _gated(x, gate)):
                result, factor = apply(found[0], x), scale * found[1]
                return result if _near(factor, 1) else result * factor
    return None


def _gated(x: Expr, gate: Expr) -> tuple[str, float] | None:
    """The activation of which x * gate is a multiple, and the factor."""
    outer, function, lift = _linear(gate)
    if not function.operands:
        return None
    slope, argument, shift = _linear(function.operands[0], stop=x)
    if argument is not x:
        return None
    if function.function == "sigmoid" and (slope, shift, lift) == (1, 0, 0):
        return "silu", outer
    if function.function == "erf" and _near(slope, math.sqrt(0.5)) and not shift and lift == outer:
        return "gelu", 2 * outer
    bounds = [bound.value for bound in function.operands[1:] if bound.function == CONSTANT]
    if function.function == "clamp" and len(bounds) == 2 and not lift and not bounds[0] and slope > 0:
        return ("hardswish", outer * bounds[1]) if _near(shift, 3 * slope) and _near(bounds[1], 6 * slope) else None
    return None


def _linear(node: Expr, stop: Expr | None = None, steps: int = 4) -> tuple[float, Expr, float]:
    """The node as scale * inner + shift."""
    if node is stop or not steps or node.function not in ("add", "mul", "div"):
        return 1.0, node, 0.0
    other, number = node.operands
    if other.function == CONSTANT and node.function != "div":
        other, number = number, other
    if number.function != CONSTANT or not 0 < abs(number.value) < math.inf:
        return 1.0, node, 0.0
    scale, inner, shift = _linear(other, stop, steps - 1)
    if node.function == "add":
        return scale, inner, shift + number.value
    factor = number.value if node.function == "mul" else 1 / number.value
    return scale * factor, inner, shift * factor


def _near(value: float, wanted: float) -> bool:
    """Models hold 1/6 as a float32."""
    return math.isclose(value, wanted, rel_tol=2e-7)
