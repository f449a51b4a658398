"""A whole search in one call, for measurements made one at a time."""

from collections.abc import Callable, Iterable
from numbers import Integral

from .policy import Search
from .space import ConfigT, distinct


def search(
    configs: Iterable[ConfigT], measure: Callable[[ConfigT], float | None], *, trials: int, seed: int = 0
) -> ConfigT | None:
    """Measures at most `trials` distinct configs and returns the fastest, or None if none worked.

    `measure` returns a time, or None, NaN or infinity for a failure. A space that fits the budget is swept in
    order. The same seed and the same times give the same sequence of measurements.
    """
    _check_trials(trials)
    members = distinct(list(configs))
    chooser = Search(members, seed)
    order = range(len(members)) if len(members) <= trials else (chooser.ask() for _ in range(trials))
    for index in order:
        assert index is not None, "the space is larger than the budget"
        chooser.tell(index, measure(members[index]))
    best = chooser.best
    return None if best is None else members[best]


def _check_trials(trials: object) -> None:
    if isinstance(trials, bool) or not isinstance(trials, Integral) or int(trials) < 0:
        raise ValueError(f"trials must be a non-negative integer, not {trials!r}")
