"""Checks arguments and brings each to its one normal form, so that equal calls get equal config ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernwright.core.dtypes import F16, DType, unsigned
from kernwright.core.errors import invalid
from kernwright.core.tensor import TensorSpec

Pair = tuple[int, int]
#: top, bottom, left, right
Margins = tuple[int, int, int, int]

LARGEST_INTEGER = 2**24
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def plain(value: Any) -> Any:
    """Turns lists and NumPy values into tuples and Python's own numbers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def _is_integer(value: Any, lowest: int) -> bool:
    return type(value) is int and lowest <= value <= LARGEST_INTEGER


def integer(argument: str, value: Any, lowest: int = 1) -> int:
    value = plain(value)
    if not _is_integer(value, lowest):
        raise invalid(argument, value, f"a whole number from {lowest} to 2**24")
    return int(value)


def real(argument: str, value: Any) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= _LARGEST_FLOAT:
        raise invalid(argument, value, "a finite number within the range of float32")
    return float(value)


def not_negative(argument: str, value: Any) -> float:
    if real(argument, value) < 0:
        raise invalid(argument, value, "a number that is not negative")
    return real(argument, value)


def arithmetic_params(arithmetic: Any, dtype: DType) -> dict[str, str]:
    """Empty unless half arithmetic can make a difference, so that other calls are the same problem without it."""
    return {"arithmetic": "f16"} if choice("arithmetic", arithmetic, ("f32", "f16")) == "f16" and dtype == F16 else {}


def flag(argument: str, value: Any) -> bool:
    value = plain(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise invalid(argument, value, "True or False")
    return bool(value)


def choice(argument: str, value: Any, names: Sequence[str]) -> str:
    for name in names:
        if isinstance(value, str) and value.lower() == name.lower():
            return name
    raise invalid(argument, value, "one of " + ", ".join(map(repr, names)))


def pair(argument: str, value: Any) -> Pair:
    value = plain(value)
    both = value if isinstance(value, tuple) else (value, value)
    if len(both) != 2 or not all(_is_integer(part, 1) for part in both):
        raise invalid(argument, value, "a whole number from 1 to 2**24, or (height, width) of them")
    return both[0], both[1]


def margins(argument: str, value: Any, also: str = "") -> Margins:
    value = plain(value)
    sides = value if isinstance(value, tuple) else (value, value)
    if len(sides) == 2:
        paired = all(isinstance(side, tuple) and len(side) == 2 for side in sides)
        sides = (*sides[0], *sides[1]) if paired else (sides[0], sides[0], sides[1], sides[1])
    if len(sides) != 4 or not all(_is_integer(side, 0) for side in sides):
        forms = "(height, width), (top, bottom, left, right) or ((top, bottom), (left, right))"
        raise invalid(argument, value, f"{also}a whole number from 0 to 2**24, or of them {forms}")
    return sides[0], sides[1], sides[2], sides[3]


def stored_bits(argument: str, value: Any, dtype: DType) -> int:
    """A number as a tensor's type stores it."""
    value = plain(value)
    if not isinstance(value, int | float | complex):
        raise invalid(argument, value, "a number")
    try:
        with np.errstate(all="raise", under="ignore"):
            stored = np.array([value], dtype)
        if dtype.kind in "iub" and stored[0].item() != value:
            raise ValueError
    except (ValueError, TypeError, OverflowError, FloatingPointError):
        raise invalid(argument, value, f"a value that {dtype.name} can hold") from None
    return int(stored.view(unsigned(dtype.itemsize))[0])


def require(argument: str, spec: TensorSpec | None) -> TensorSpec:
    if spec is None:
        raise invalid(argument, None, "a tensor")
    return spec


def check_dtype(argument: str, spec: TensorSpec, allowed: Sequence[DType]) -> None:
    if spec.dtype not in allowed:
        names = dict.fromkeys(dtype.name for dtype in allowed)
        raise invalid(f"the dtype of {argument}", spec.dtype.name, " or ".join(names))


def check_shape(argument: str, spec: TensorSpec, shape: tuple[int, ...], meaning: str) -> None:
    if spec.shape != shape:
        raise invalid(f"the shape of {argument}", spec.shape, f"{shape}, {meaning}")


def check_movable(argument: str, spec: TensorSpec) -> None:
    if spec.itemsize not in (1, 2, 4, 8) or spec.dtype.hasobject or spec.dtype.kind in "SU":
        raise invalid(f"the dtype of {argument}", spec.dtype.name, "a numeric type of 1, 2, 4 or 8 bytes")


def pair_tag(prefix: str, values: Sequence[int]) -> str:
    """s2 for (2, 2), s2x1 for (2, 1)."""
    return prefix + "x".join(map(str, values[:1] if len(set(values)) == 1 else values))
