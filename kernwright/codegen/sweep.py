"""How a work-item walks the axes that it reduces, alone or as one of a team. macros/sweep.jinja writes the loops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.index import Index, unflattened

# A loop is cut into nested ones of at most this many steps. Each has a sum of its own, so that the rounding error
# grows with the logarithm of the length.
_MOST_STEPS = 32


class Segment(NamedTuple):
    """A part of a row whose vectors have one width. The vectors are numbered through all of its axes."""

    #: Tells its variables from those of another segment.
    suffix: str
    #: The number of vectors along each axis, slowest first.
    counts: Mapping[str, int]
    lanes: Lanes
    #: Where it starts on the last axis.
    start: int = 0

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.counts.values())

    def point(self, vector: Index) -> Point:
        point, last = unflattened(vector, self.counts), list(self.counts)[-1]
        return {**point, last: point[last] * (self.lanes.width if self.lanes.axis == last else 1) + self.start}


@dataclass(frozen=True)
class Sweep:
    """In each step the `slices` of a team take neighbouring vectors. `unroll` steps make the body of a loop."""

    extents: Mapping[str, int]
    lanes: Lanes
    unroll: int
    slices: int = 1

    @property
    def segments(self) -> list[Segment]:
        """Whole vectors, and then one by one the elements that are left at the end of the last axis."""
        axis, width = self.lanes.axis, self.lanes.width
        if axis not in self.extents:
            return [Segment("", self.extents, self.lanes)]
        whole, rest = divmod(self.extents[axis], width)
        vectors = Segment("", {**self.extents, axis: whole}, self.lanes)
        tail = Segment("_tail", {**self.extents, axis: rest}, Lanes(axis, 1), whole * width)
        return [segment for segment in (vectors, tail) if segment.count]

    @property
    def is_resident(self) -> bool:
        """Whether a work-item's share of the row is so short that it can stay in registers between passes."""
        return all(segment.count <= self.unroll * self.slices for segment in self.segments)

    def loop_step(self, steps: int) -> int:
        """How many of these steps one turn of the outermost loop takes."""
        block = self.unroll
        while steps > block * _MOST_STEPS:
            block *= _MOST_STEPS
        return block
