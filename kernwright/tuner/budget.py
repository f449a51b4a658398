"""When a search ends."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from kernwright.core.errors import invalid
from kernwright.core.records import Trial

# Without a budget, the search ends after this many trials in a row that gain less than this.
_PATIENCE, _GAIN = 32, 1.01
# While nothing has worked it holds on for longer, but a kernel that never builds must not cost the whole space.
_MOST_FAILURES = 100


@dataclass(frozen=True)
class Budget:
    """`trials` counts earlier runs too. `seconds` count from when the budget is made."""

    trials: int | None = None
    seconds: float | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        trials, seconds = self.trials, self.seconds
        if trials is not None and (isinstance(trials, bool) or not isinstance(trials, Integral) or trials < 1):
            raise invalid("trials", trials, "a whole number of at least 1, or None")
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf
        ):
            raise invalid("seconds", seconds, "a positive number, or None")

    @property
    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else self.started + self.seconds - time.monotonic()

    def share(self, fraction: float, spare: float = 0.0) -> "Budget":
        """One that starts now, with this fraction of the time that is left, less `spare` seconds."""
        return Budget(self.trials, None if self.seconds is None else max(fraction * self.seconds_left - spare, 1e-3))

    def wants_more(self, done: Sequence[Trial], in_flight: int) -> bool:
        """By the count of trials alone. The caller knows how much time another needs."""
        if self.trials is not None:
            return len(done) + in_flight < self.trials
        if self.seconds is None and len(done) >= _MOST_FAILURES and all(trial.seconds is None for trial in done):
            return False
        return self.seconds is not None or _trials_since_gain(done) + in_flight < _PATIENCE

    def fraction_spent(self, done: Sequence[Trial]) -> float:
        by_time = 0.0 if self.seconds is None else 1 - self.seconds_left / self.seconds
        by_count = len(done) / self.trials if self.trials else 0.0
        if self.trials is None and self.seconds is None:
            by_count = len(done) / (len(done) + max(_PATIENCE - _trials_since_gain(done), 0))
        return min(1.0, max(by_time, by_count))


def _trials_since_gain(trials: Sequence[Trial]) -> int:
    """0 while every trial has failed: giving up then would leave nothing."""
    best, since = math.inf, 0
    for trial in trials:
        since += best < math.inf
        if trial.seconds is not None and trial.seconds * _GAIN < best:
            best, since = trial.seconds, 0
    return since
