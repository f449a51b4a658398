"""Follows a device's speed through a search. A phone slows down as it heats, and later trials would all seem worse."""

import statistics
import time
from dataclasses import replace

from kernwright.tuner.measure.runner import Measurement

_INTERVAL_SECONDS = 3.0
#: The least interval in runs of the yardstick, so that timing a long one takes little of the budget.
_INTERVAL_RUNS = 300
#: A smaller change is taken for noise.
_LEAST_CHANGE = 1.08


class Pace:
    """One config, the yardstick, is timed again now and then. Other times are scaled by how it has changed."""

    def __init__(self) -> None:
        self._first, self._ratios = 1.0, [1.0, 1.0]
        self._next = time.monotonic() + _INTERVAL_SECONDS

    @property
    def slowdown(self) -> float:
        """It takes two readings to move it."""
        ratio = statistics.median(self._ratios[-3:])
        return ratio if max(ratio, 1 / ratio) > _LEAST_CHANGE else 1.0

    def take_turn(self, first: float) -> bool:
        """Whether it is time to measure the yardstick, which took `first` seconds in its trial."""
        if (now := time.monotonic()) < self._next:
            return False
        self._first, self._next = first, now + max(_INTERVAL_SECONDS, _INTERVAL_RUNS * first)
        return True

    def note(self, again: Measurement) -> None:
        if again.samples:
            self._ratios.append(statistics.median(again.samples) / self._first)

    def corrected(self, measured: Measurement) -> Measurement:
        return replace(measured, samples=tuple(sample / self.slowdown for sample in measured.samples))
