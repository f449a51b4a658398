"""Short forms of rounding to a narrow integer, which is most of the instructions of many a quantized layer."""

from functools import partial

import numpy as np

from kernwright.codegen.definitions import raw
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32, S32
from kernwright.core.expression import CAST, Expr, apply, cast, rewritten, select
from kernwright.core.saturation import Saturation, saturated

#: A float of this size has no bits for a fraction.
_LARGE = 1.5 * 2**23


def with_short_roundings(root: Expr, device: DeviceInfo) -> Expr:
    if device.has(Feature.PTX_MMA):
        [root] = rewritten([root], _kept_as_float)
    return rewritten([root], partial(_clamped_first, by_comparisons=not device.has(Feature.LOCKSTEP)))[0]


def before_saturation(root: Expr) -> Expr | None:
    """The int32 that gives an 8-bit result when it is clamped to that range, which PTX does while it packs bytes."""
    if saturation := Saturation.of(root):
        steps = saturation.steps if root == saturated(saturation.steps, saturation.zero) else _clamped(saturation)
        # The zero point comes after the rounding, or an odd one would send ties the other way.
        return Expr("ptx_nearest_int", S32, (_plus_large(steps) - (_LARGE - cast(saturation.zero, F32)),))
    if root.function != CAST or (raised := root.operands[0]).function != "max" or raised.dtype != S32:
        return None
    if (capped := raised.operands[0]).function != "min":
        return None
    whole, limits = capped.operands[0], np.iinfo(root.dtype)
    return whole if raised == apply("max", apply("min", whole, limits.max), limits.min) else None


def _clamped_first(node: Expr, by_comparisons: bool) -> Expr | None:
    """Clamping first leaves a small number, which one step both rounds and converts."""
    if not (saturation := Saturation.of(node)):
        return None
    whole = Expr("raw_nearest_int", S32, (_clamped(saturation, by_comparisons),))
    return Expr("raw_in_range", node.dtype, (whole + cast(saturation.zero, S32),))


def _kept_as_float(node: Expr) -> Expr | None:
    """A value that is dequantized at once, as before a residual sum, need never be an integer."""
    if node.function != "sub" or node.dtype != F32 or node.operands[0].function != CAST:
        return None
    saturation = Saturation.of(node.operands[0].operands[0])
    if not saturation or node.operands[1] != cast(saturation.zero, F32):
        return None
    return _plus_large(_clamped(saturation)) - _LARGE


def _clamped(saturation: Saturation, by_comparisons: bool = False) -> Expr:
    """A CPU has single instructions for a choice by a comparison, and a GPU for fmin and fmax."""
    zero = cast(saturation.zero, S32)
    x, low, high = saturation.steps, *(cast(cast(bound, S32) - zero, F32) for bound in saturation[2:])
    x = select(low < x, x, low) if by_comparisons else raw("fmax", x, low)
    return select(x < high, x, high) if by_comparisons else raw("fmin", x, high)


def _plus_large(x: Expr) -> Expr:
    """In PTX, since a compiler would fuse the sum with a product before it, and so leave out that one's rounding."""
    return Expr("ptx_plus_large", F32, (x,))
