"""How alike two problems or two devices are, as a guide to whether one's winner will suit the other."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.tensor import dense_strides

# A view's best accesses have little to do with those of a dense tensor.
_VIEW_DISTANCE = 3.0


class Outline(NamedTuple):
    """What tells the problems of one family apart: the shapes of the first input and of the output."""

    source: Sequence[int]
    result: Sequence[int]
    dense: bool

    @classmethod
    def of(cls, problem: Mapping[str, Any]) -> "Outline":
        """From a problem's JSON."""
        specs = [*problem["inputs"], problem["output"]]
        dense = all(tuple(spec["strides"]) == dense_strides(spec["shape"]) for spec in specs)
        return cls(specs[0]["shape"], specs[-1]["shape"], dense)

    def distance(self, other: "Outline") -> float:
        """In doublings: twice the batch is 1 away, and twice the height and width are 2."""
        shapes = _shape_distance(self.source, other.source) + _shape_distance(self.result, other.result)
        return shapes / 2 + _VIEW_DISTANCE * (self.dense != other.dense)


def _shape_distance(one: Sequence[int], other: Sequence[int]) -> float:
    # Axes pair up from the last, so that a single image is a batch of one.
    pairs = list(itertools.zip_longest(reversed(one), reversed(other), fillvalue=1)) or [(1, 1)]
    # Rows that other vector widths divide are farther apart than their lengths say.
    widths = [math.gcd(row, 8) for row in pairs[0]]
    return sum(_doublings(*pair) for pair in pairs) + _doublings(*widths) / 2


def _doublings(one: int, other: int) -> float:
    return abs(math.log2(max(one, 1) / max(other, 1)))


def are_siblings(one: DeviceInfo, other: DeviceInfo) -> bool:
    traits = ("api", "kind", "vendor", "native_vector_width")
    return all(getattr(one, trait) == getattr(other, trait) for trait in traits)
