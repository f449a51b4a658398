"""The search itself: several sources take turns to nominate candidates, and the surrogate picks among them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .space import Candidates, Config, Indices
from .surrogate import Surrogate

if TYPE_CHECKING:
    from .parzen import Parzen

# Configs drawn at random before the surrogate is trusted.
_OPENING = 6
# Every family gets this many tries early, however small it is. One try says too little about an algorithm.
_FAMILY_TRIES = 3
# After the opening, whose turn it is repeats with this period. The turns not listed go to the whole space.
_PERIOD = 10
_WALK_TURNS = (3, 7)
_FAMILY_TURN = 5
# Optuna's proposals earn little (docs/search.md), so they get one turn in two periods.
_PARZEN_PERIOD = 2 * _PERIOD
# These bound the cost of a step, whatever the size of the space and of the history.
_MODEL_RESULTS = 128
_MODEL_PENDING = 64
_RANDOM_CANDIDATES = 800
_NEAR_CANDIDATES = 300
_SHORTLIST = 200
_WALK_ORIGINS = 10
# Hardware tends to favour powers of two. The preference fades as results come in and can speak for themselves.
_IRREGULAR_PENALTY = 2.0
# So does a doubt, each unit of which counts as this many irregular values.
_DOUBT_WEIGHT = 4.0


class Search:
    """Picks configs to measure, by their index in `configs`. Any number of them may be pending at once."""

    def __init__(self, configs: Sequence[Config], seed: int = 0, doubts: Sequence[float] | None = None) -> None:
        """`doubts` says for each config by how many doublings it is believed slower. A doubted one comes later."""
        self._space = Candidates(configs)
        self._doubts = _DOUBT_WEIGHT * np.array(np.zeros(len(configs)) if doubts is None else doubts, float)
        self._handicaps = self._space.irregularity + self._doubts
        self._surrogate = Surrogate(self._space)
        self._parzen: Parzen | None = None
        self._random = np.random.default_rng(seed % 2**64)
        self._families = self._space.families()
        self._untried = np.ones(self._space.size, dtype=bool)
        self._pending: list[int] = []
        self._times: dict[int, float] = {}
        self._shortlist: Indices = np.zeros(0, dtype=np.intp)
        self._turn = 0
        self._learned_at = 0

    def ask(self) -> int | None:
        """The next config to measure: never one already asked, reserved or told. None when none is left."""
        if not self._untried.any():
            return None
        self._turn += 1
        index = self._choose() if self._can_model() else self._draw()
        self.reserve(index)
        return index

    def reserve(self, index: int) -> None:
        """Notes that the caller picked this config itself and will tell its result."""
        if not 0 <= index < self._space.size:
            raise IndexError(f"config {index} is outside a space of {self._space.size}")
        if self._untried[index]:
            self._untried[index] = False
            self._pending.append(index)

    def tell(self, index: int, seconds: float | None) -> None:
        """Takes a config's time, asked for or not. None, NaN and infinity mean that it failed."""
        self.reserve(index)
        if index not in self._times:
            self._pending.remove(index)
        self._times[index] = float(seconds) if seconds is not None and math.isfinite(seconds) else math.inf

    @property
    def best(self) -> int | None:
        """The fastest config told so far, or None if none has worked."""
        working = (index for index, time in self._times.items() if time < math.inf)
        return min(working, key=self._times.__getitem__, default=None)

    def _can_model(self) -> bool:
        tried = len(self._times) + len(self._pending)
        return bool(self._space.knobs) and tried >= _OPENING and len(set(self._times.values())) > 2

    def _draw(self) -> int:
        """A random config, from a family that is still owed a try if there is one."""
        family, tries = self._least_tried_family()
        candidates = family if tries < _FAMILY_TRIES else np.flatnonzero(self._untried)
        candidates = self._sample(candidates, _RANDOM_CANDIDATES)
        return int(candidates[np.argmax(self._random.gumbel(-self._handicaps[candidates]))])

    def _choose(self) -> int:
        measured = self._results_to_model()
        times = np.array([self._times[index] for index in measured.tolist()])
        # Learning is the dearest part of a step, and one more result among many hardly moves the weights.
        if len(self._times) >= self._learned_at + min(1 + len(measured) // 30, 4):
            self._surrogate.learn(measured, times)
            self._learned_at = len(self._times)
        candidates = self._nominate(measured)
        pending = np.array(self._pending[-_MODEL_PENDING:], dtype=np.intp)
        promise = self._surrogate.promise(candidates, measured, times, pending)
        promise -= _IRREGULAR_PENALTY / len(self._times) * self._handicaps[candidates]
        ranked = candidates[np.argsort(-promise, kind="stable")]
        if len(ranked) > _NEAR_CANDIDATES:
            self._shortlist = ranked[:_SHORTLIST]
        return int(ranked[0])

    def _results_to_model(self) -> Indices:
        """Fastest first. From a long history: the fastest, the latest (lest their like be tried again) and a sample."""
        told = np.array(list(self._times), dtype=np.intp)
        order = np.argsort(list(self._times.values()), kind="stable")
        priority = self._random.random(len(told))
        priority[order[: _MODEL_RESULTS // 2]] = priority[-_MODEL_RESULTS // 4 :] = -1
        return told[order[np.sort(np.argsort(priority[order], kind="stable")[:_MODEL_RESULTS])]]

    def _nominate(self, measured: Indices) -> Indices:
        turn = self._turn % _PERIOD
        if self._turn % _PARZEN_PERIOD == _PARZEN_PERIOD - 1:
            return self._near_parzen_proposal(measured)
        # Even turns only, so that a space of many families cannot use up the budget on first tries.
        if turn % 2 == 0 or turn == _FAMILY_TURN:
            family, tries = self._least_tried_family()
            if len(family) and (tries < _FAMILY_TRIES or turn == _FAMILY_TURN):
                return self._sample(family, _NEAR_CANDIDATES)
        if turn in _WALK_TURNS and len(neighbours := self._neighbours_of_fastest(measured)):
            return self._prefer_new_values(neighbours)
        return self._wide_selection(int(measured[0]))

    def _least_tried_family(self) -> tuple[Indices, float]:
        """The untried members of the least tried family that has any, and its number of tries."""
        members, fewest = np.zeros(0, dtype=np.intp), math.inf
        for family in self._families:
            untried = self._untried[family]
            tries = len(family) - int(np.count_nonzero(untried))
            if tries < min(fewest, len(family)):
                members, fewest = family[untried], tries
        return members, fewest

    def _near_parzen_proposal(self, measured: Indices) -> Indices:
        """TPE often proposes a repeat or an illegal point. The untried configs nearest to it stand in."""
        if self._parzen is None:
            # Importing Optuna is slow, and most processes only run kernels that are already tuned.
            from .parzen import Parzen

            self._parzen = Parzen(self._space, int(self._random.integers(2**32)))
        levels = self._parzen.propose({index: self._times[index] for index in measured.tolist()})
        untried = np.flatnonzero(self._untried)
        differences = self._space.differences(levels)[untried]
        return self._sample(untried[differences == differences.min()], _NEAR_CANDIDATES)

    def _neighbours_of_fastest(self, measured: Indices) -> Indices:
        """A best-first walk: the untried configs one knob away from the fastest config that still has any."""
        for index in measured[:_WALK_ORIGINS].tolist():
            neighbours = np.flatnonzero(self._untried & (self._space.differences(self._space.levels(index)) <= 1))
            if len(neighbours):
                break
        return self._sample(neighbours, _NEAR_CANDIDATES)

    def _prefer_new_values(self, candidates: Indices) -> Indices:
        """On a plateau the surrogate grows sure of itself, and would never try the value next to a good one."""
        tried = np.flatnonzero(~self._untried)
        new = np.zeros(len(candidates), dtype=bool)
        for knob in self._space.knobs:
            new |= np.bincount(knob.levels[tried], minlength=knob.size)[knob.levels[candidates]] == 0
        return candidates[new] if new.any() else candidates

    def _wide_selection(self, fastest: int) -> Indices:
        """Stands for the whole space: the fastest's surroundings, a fresh sample, and the last runners-up."""
        untried = np.flatnonzero(self._untried)
        differences = self._space.differences(self._space.levels(fastest))[untried]
        near = [self._sample(untried[differences == knobs], _NEAR_CANDIDATES) for knobs in (1, 2)]
        runners_up = self._shortlist[self._untried[self._shortlist]]
        return np.unique(np.concatenate([*near, self._sample(untried, _RANDOM_CANDIDATES), runners_up]))

    def _sample(self, indices: Indices, count: int) -> Indices:
        if len(indices) <= count or not (doubts := self._doubts[indices]).any():
            return self._random.choice(indices, min(count, len(indices)), replace=False)
        chosen: Indices = indices[np.argpartition(self._random.gumbel(-doubts / 2), -count)[-count:]]
        return chosen
