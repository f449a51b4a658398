"""The phases of a transposed convolution along one axis.

The outputs whose positions leave the same remainder by the stride are one phase. They all meet the same taps, and so
are an ordinary convolution with those taps alone. Phases that differ only in where they start are taken together.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kernwright.operators.common.windows import Window


class Position(NamedTuple):
    """A place in the output, the kernel and the input, or a step through all three."""

    output: int
    tap: int
    input: int

    def moved(self, step: "Position", times: int) -> "Position":
        return Position(*(own + times * by for own, by in zip(self, step, strict=True)))


class Run(NamedTuple):
    """An axis of a product."""

    extent: int
    step: Position


class Phases(NamedTuple):
    start: Position
    outputs: Run
    #: From the last tap to the first, which is forwards through the input.
    taps: Run
    #: From one phase to the next, slowest first.
    repeats: tuple[Run, ...] = ()


def phases_along(window: Window, axis: int, outputs: int) -> list[Phases]:
    """Covers each of the outputs once."""
    stride, dilation, padding = window.stride[axis], window.dilation[axis], window.padding[2 * axis]
    shared = math.gcd(stride, dilation)
    taps_of = defaultdict(list)
    for tap in range(window.kernel[axis]):
        taps_of[(tap * dilation - padding) % stride].append(tap)
    phases = []
    for first in range(min(stride, outputs)):
        taps = taps_of[first]
        start = Position(first, taps[-1], (first + padding - taps[-1] * dilation) // stride) if taps else None
        own_outputs = Run(len(range(first, outputs, stride)), Position(stride, 0, 1))
        own_taps = Run(len(taps), Position(0, -stride // shared, dilation // shared))
        phases.append(Phases(start or Position(first, 0, 0), own_outputs, own_taps))
    # Padding turns the order of the phases' taps round, which leaves two runs. Equal ones join in the second pass.
    return _joined(_joined(phases))


def _joined(phases: Sequence[Phases]) -> list[Phases]:
    """Joins those that are alike and whose starts are evenly spaced."""
    alike = defaultdict(list)
    for own in phases:
        alike[own.outputs, own.taps, own.repeats].append(own)
    joined = []
    for rest in alike.values():
        while rest:
            first, count = rest[0], 1
            step = rest[min(1, len(rest) - 1)].start.moved(first.start, -1)
            while count < len(rest) and rest[count].start == first.start.moved(step, count):
                count += 1
            joined.append(first._replace(repeats=(Run(count, step), *first.repeats)) if count > 1 else first)
            del rest[:count]
    return joined
