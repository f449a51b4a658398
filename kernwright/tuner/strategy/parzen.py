"""Proposals from Optuna's tree-structured Parzen estimator (TPE). The only module that imports Optuna."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import optuna

from .space import Candidates

# TPE's cost grows with its study, so a long search starts a new one from the results that still matter.
_STUDY_LIMIT = 300
# Categories suit knobs better than ranges do, until there are too many to try and each proposal gets slow.
_CATEGORY_LIMIT = 64


class Parzen:
    """An in-memory study over the knobs' levels. It knows nothing of which combinations are legal."""

    def __init__(self, space: Candidates, seed: int) -> None:
        self._space = space
        self._sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1)
        self._distributions = {str(position): _distribution(knob.size) for position, knob in enumerate(space.knobs)}
        self._start_study()

    def propose(self, times: Mapping[int, float]) -> list[int]:
        """A level for each knob, given times by config. Failures are infinite, as TPE ignores failed trials."""
        if len(self._study.get_trials(deepcopy=False)) > _STUDY_LIMIT:
            self._start_study()
        self._study.add_trials(self._trial(index, time) for index, time in times.items() if index not in self._added)
        self._added.update(times)
        with _quiet():
            trial = self._study.ask(self._distributions)
            # What gets measured is the nearest untried legal config, and it comes back as a trial of its own.
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        levels = trial.params
        return [levels[name] for name in self._distributions]

    def _start_study(self) -> None:
        with _quiet():
            self._study = optuna.create_study(sampler=self._sampler, direction="minimize")
        self._added: set[int] = set()

    def _trial(self, index: int, time: float) -> optuna.trial.FrozenTrial:
        levels = dict(zip(self._distributions, self._space.levels(index), strict=True))
        return optuna.trial.create_trial(params=levels, distributions=self._distributions, value=time)


def _distribution(levels: int) -> optuna.distributions.BaseDistribution:
    if levels > _CATEGORY_LIMIT:
        return optuna.distributions.IntDistribution(0, levels - 1)
    return optuna.distributions.CategoricalDistribution(range(levels))


@contextmanager
def _quiet() -> Iterator[None]:
    """Optuna's verbosity is global and belongs to the user, who may be running studies too."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
