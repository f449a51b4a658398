"""Integer expressions that know their range and what they are a multiple of.

That is enough to prove an access aligned, and to leave out every bounds test that cannot fail.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Variable:
    """A name, or an expression in parentheses, whose value lies from `low` to `high`."""

    text: str
    low: int
    high: int
    multiple: int = 1


@dataclass(frozen=True)
class Index:
    """A sum of variables with constant factors, and a constant."""

    terms: tuple[tuple[Variable, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: "Index | int") -> "Index":
        return value if isinstance(value, Index) else Index((), value)

    @staticmethod
    def variable(text: str, low: int, high: int, multiple: int = 1) -> "Index":
        """A variable, or the constant if it has only one value."""
        return Index((), low) if low == high else Index(((Variable(text, low, high, multiple), 1),))

    @property
    def low(self) -> int:
        return self.constant + sum(factor * (var.low if factor > 0 else var.high) for var, factor in self.terms)

    @property
    def high(self) -> int:
        return self.constant + sum(factor * (var.high if factor > 0 else var.low) for var, factor in self.terms)

    @property
    def multiple(self) -> int:
        """The largest number known to divide the value; 0 if the value is 0."""
        return math.gcd(self.constant, *(factor * var.multiple for var, factor in self.terms))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        factors = dict(self.terms)
        for var, factor in other.terms:
            factors[var] = factors.get(var, 0) + factor
        return Index(tuple(term for term in factors.items() if term[1]), self.constant + other.constant)

    __radd__ = __add__

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, scale: int) -> "Index":
        if scale == 0:
            return Index()
        return Index(tuple((var, factor * scale) for var, factor in self.terms), self.constant * scale)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Index":
        """For values that are never negative, where C's division and Python's agree."""
        whole = self._rounded_down(divisor)
        if all(factor % divisor == 0 for _, factor in whole.terms):
            return Index(tuple((var, factor // divisor) for var, factor in whole.terms), whole.constant // divisor)
        step = 1 if whole.multiple % divisor else whole.multiple // divisor
        return Index.variable(f"({whole.operand} / {divisor})", self.low // divisor, self.high // divisor, step)

    def __mod__(self, divisor: int) -> "Index":
        if self.low // divisor == self.high // divisor:
            return self - self.low // divisor * divisor
        whole = self._rounded_down(divisor)
        step = math.gcd(whole.multiple, divisor)
        return Index.variable(f"({whole.operand} % {divisor})", 0, divisor - step, step) + (self - whole)

    def _rounded_down(self, divisor: int) -> "Index":
        """Drops the terms that cannot carry into the quotient, so that neighbouring values share one division."""
        terms = sorted(self.terms, key=lambda term: abs(term[1]) * term[0].multiple)
        for count in reversed(range(len(terms) + 1)):
            coarse = Index(tuple(term for term in self.terms if term not in terms[:count]))
            step = math.gcd(coarse.multiple, divisor)
            fine = Index(tuple(terms[:count]), self.constant % step)
            if fine.low >= 0 and fine.high < step:
                break
        return coarse + (self.constant - fine.constant)

    def within(self, extent: int) -> tuple[str, ...] | None:
        """The tests that put the value in `range(extent)`, or None if it never is.

        Limits are rounded to the values that can occur, so lanes that leave the range together get the same test.
        """
        low, high = self.low, self.high
        if high < 0 or low >= extent or extent == 0:
            return None
        if low >= 0 and high < extent:
            return ()
        varying = Index(self.terms)
        step = varying.multiple
        first, end = (-((self.constant - limit) // step) * step for limit in (0, extent))
        if first >= end:
            return None
        return (*([f"{varying} >= {first}"] if low < 0 else []), *([f"{varying} < {end}"] if high >= extent else []))

    @property
    def operand(self) -> str:
        """The text, in parentheses if an operator next to it could split it."""
        simple = not self.terms or (len(self.terms) == 1 and self.terms[0][1] == 1 and self.constant == 0)
        return str(self) if simple else f"({self})"

    def __str__(self) -> str:
        parts = [(var.text if abs(by) == 1 else f"{var.text} * {abs(by)}", by < 0) for var, by in self.terms]
        if self.constant or not parts:
            parts.append((str(abs(self.constant)), self.constant < 0))
        (first, negative), *others = parts
        return "-" * negative + first + "".join(f" {'-' if minus else '+'} {text}" for text, minus in others)


def unflattened(position: Index, axes: Mapping[str, int]) -> dict[str, Index]:
    """Coordinates on axes taken as one. Past their end the slowest overflows, which its bounds test finds."""
    coordinates, inner = {}, math.prod(axes.values())
    for at, (name, extent) in enumerate(axes.items()):
        inner //= extent
        coordinates[name] = position // inner % extent if at else position // inner
    return coordinates
