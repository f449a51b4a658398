"""Stored values as text for people."""

from collections.abc import Mapping
from typing import Any

NOT_MEASURED = "not measured"


def printable(value: object) -> str:
    """Imported text may hold control characters, which a terminal would obey and which no image can hold."""
    return "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in str(value))


def knobs_text(config: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{name}={value}" for name, value in config.items()))


def gain_text(gain: float | None) -> str:
    return "-" if gain is None else f"{gain:.2f}x"


def rate_text(rate: float, unit: str) -> str:
    scale, prefix = (1e12, "T") if rate >= 1e12 else (1e9, "G") if rate >= 1e9 else (1e6, "M")
    return f"{rate / scale:.{2 if rate < 10 * scale else 1}f} {prefix}{unit}/s"


def share_text(rate: float, ceiling: float | None, unit: str) -> str:
    if ceiling is None:
        return f"{rate_text(rate, unit)}; the device's limit is {NOT_MEASURED}"
    return f"{rate_text(rate, unit)}, {rate / ceiling:.0%} of the measured {rate_text(ceiling, unit)}"


def count_text(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
