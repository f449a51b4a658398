"""What happens to a result on its way to memory. It is data: the output accessor turns it into code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Activation:
    """`kind` is clamp, leaky_relu, sigmoid, silu or hardswish. A clamp's missing bound is None."""

    kind: str
    low: float | None = None
    high: float | None = None
    slope: float | None = None


@dataclass(frozen=True)
class Addend:
    """An input that is scaled and added to the result.

    It lies along the output axis at position `axis`, as a bias does, or else broadcasts by NumPy's rule.
    """

    name: str
    scale: float = 1.0
    axis: int | None = None


@dataclass(frozen=True)
class Requantization:
    """Takes an int32 sum to 8 bits: a Q31 multiplier and a shift, for the tensor or per position along `axis`."""

    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    axis: int
    zero_point: int
    low: int
    high: int


@dataclass(frozen=True)
class Epilogue:
    """The steps, in the order in which they apply."""

    scale: float = 1.0
    addends: tuple[Addend, ...] = ()
    activation: Activation | None = None
    requantization: Requantization | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Epilogue":
        activation, steps = data["activation"], data["requantization"]
        if steps:
            steps = Requantization(**{**steps, **{name: tuple(steps[name]) for name in ("multipliers", "shifts")}})
        addends = tuple(Addend(**addend) for addend in data["addends"])
        return cls(data["scale"], addends, activation and Activation(**activation), steps)
