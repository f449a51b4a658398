"""The final round: who takes part, and who wins."""

import statistics
from collections.abc import Sequence

from kernwright.core.records import Trial
from kernwright.core.space import Config
from kernwright.tuner.measure.runner import Measurement

_FINALISTS = 5
_CONTENTION = 1.2
# The least that a finalist runs: a check, two runs to size its batch, and three rounds.
_RUNS = 6
# The default stays unless it is beaten by this much, and by more than the noise.
_SMALLEST_WIN = 0.01


def finalists(ranked: Sequence[Trial], holders: Sequence[Config], seconds: float) -> list[Trial]:
    """The fastest, the `holders` (the default and the last winner), and as many close rivals as there is time for."""
    chosen = [trial for trial in ranked if trial is ranked[0] or trial.config in holders]
    for rival in ranked[1:_FINALISTS]:
        close = (rival.seconds or 0) < _CONTENTION * (ranked[0].seconds or 0)
        if close and rival not in chosen and running_time([*chosen, rival]) < seconds:
            chosen.append(rival)
    return chosen


def running_time(trials: Sequence[Trial]) -> float:
    return _RUNS * sum(trial.seconds or 0 for trial in trials)


def winner(results: Sequence[Measurement], default: int | None) -> tuple[int, float, float | None]:
    """The winner's position and time, and the default's time."""
    medians = [statistics.median(result.samples) for result in results]
    fastest = medians.index(min(medians))
    if default is None:
        return fastest, medians[fastest], None
    gains = [usual / tuned - 1 for usual, tuned in zip(results[default].samples, results[fastest].samples, strict=True)]
    won = fastest if sure_gain(gains) > _SMALLEST_WIN else default
    return won, medians[won], medians[default]


def sure_gain(gains: Sequence[float]) -> float:
    """Their median, or 0 if that is within about two standard errors of 0."""
    gain = statistics.median(gains)
    noise = 3.7 * statistics.median(abs(each - gain) for each in gains) / len(gains) ** 0.5
    return gain if abs(gain) > noise else 0.0
