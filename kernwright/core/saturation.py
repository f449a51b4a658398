"""ONNX's rounding to a narrow integer: as an expression, and as a pattern that kernels have a short form for."""

from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import F32
from kernwright.core.expression import CAST, Expr, apply, cast, constant


class Saturation(NamedTuple):
    """`steps` is a float that counts steps of the scale. The others have the result's type, of 8 or 16 bits."""

    steps: Expr
    zero: Expr
    low: Expr
    high: Expr

    @property
    def expression(self) -> Expr:
        zero, low, high = (cast(whole, F32) for whole in self[1:])
        return cast(apply("clamp", apply("round", self.steps) + zero, low, high), self.zero.dtype)

    @staticmethod
    def of(node: Expr) -> "Saturation | None":
        """The reverse of `expression`."""
        if node.function != CAST or node.dtype.kind not in "iu" or node.dtype.itemsize > 2:
            return None
        if (clamp := node.operands[0]).function != "clamp" or clamp.operands[0].function != "add":
            return None
        parts = (*clamp.operands[0].operands, *clamp.operands[1:])
        if [part.function for part in parts] != ["round", CAST, CAST, CAST]:
            return None
        found = Saturation(*(part.operands[0] for part in parts))
        return found if all(whole.dtype == node.dtype for whole in found[1:]) else None


def saturated(steps: Expr, zero: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    """Ties go to even, and then the zero point is added. The bounds are those of its type, unless they are given."""
    limits = np.iinfo(zero.dtype)
    lowest, highest = constant(limits.min, zero.dtype), constant(limits.max, zero.dtype)
    return Saturation(steps, zero, low or lowest, high or highest).expression
