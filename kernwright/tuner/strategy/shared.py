"""One model of the trials of many layers, so that what is learnt on one guides the search of those like it.

It predicts the logarithm of a config's time over the time that its layer started with. Each algorithm of an operator
has a Gaussian process, whose prior mean is what the device's profile believes. The weight of those beliefs is itself
uncertain, so a few trials that contradict them set them aside for every layer.
"""

import math
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .space import Config, Floats, Indices

# The prior mean: for any change, for each doubling of a knob away from the guess, for doubt, for another algorithm
# than the default's, and for a config that won on a similar problem.
_CHANGE, _PER_STEP, _PER_DOUBT, _OTHER_ALGORITHM, _LOAN = 0.02, 0.04, 0.3, 0.15, -0.12
# Standard deviations: of the knobs' effect, of the default's and of another algorithm as a whole, of the two weights
# above, and of a measurement.
_KNOBS, _OWN_LEVEL, _OTHER_LEVEL, _STEP_WEIGHT, _DOUBT_WEIGHT, _NOISE = 0.25, 0.08, 0.4, 0.025, 0.2, 0.03
#: How fast the correlation of two configs falls with each doubling of a knob.
_DECAY = 0.2
#: The shares of an effect that all layers have in common, that like layers have, and that is one layer's own.
_COMMON, _ALIKE, _OWN = 0.3, 0.4, 0.3
#: All clear losses teach the same, and so does a failure.
WORST = 0.9
_MOST_RESULTS = 400
_NEAR, _RANDOM, _NEAR_OTHERS, _OTHERS, _SHORTLIST = 80, 60, 10, 6, 16


class Options:
    """The legal configs of one algorithm for one layer."""

    def __init__(
        self, layer: int, kind: Hashable, configs: Sequence[Config], doubts: Sequence[float], guess: Config, usual: bool
    ) -> None:
        """`kind` is equal for algorithms whose knobs mean the same. The `usual` algorithm is that of the default."""
        names = sorted({name for config in configs for name in config})
        self.layer, self.kind, self.configs = layer, (kind, *names), configs
        self._names = names
        self.places = np.array([[_place(config.get(name)) for name in names] for config in configs], np.float32)
        self.steps = self._distances(self.place_of(guess))
        self.doubts = np.array(doubts, np.float32)
        self.level = _OWN_LEVEL if usual else _OTHER_LEVEL
        self.prior = _CHANGE + _PER_STEP * self.steps + _PER_DOUBT * self.doubts + _OTHER_ALGORITHM * (not usual)
        self.untried = np.ones(len(configs), bool)
        self.results: dict[int, float] = {}

    def place_of(self, config: Config) -> Floats:
        return np.array([_place(config.get(name)) for name in self._names], np.float32)

    def index_of(self, config: Config) -> int:
        same = np.flatnonzero(self._distances(self.place_of(config)) == 0)
        return next(int(index) for index in same if self.configs[int(index)] == config)

    def lend(self, config: Config) -> None:
        self.prior[self.index_of(config)] = _LOAN

    def tell(self, config: Config, ratio: float | None) -> None:
        """`ratio` is None for a failure."""
        self.untried[index := self.index_of(config)] = False
        self.results[index] = min(math.log(ratio), WORST) if ratio else WORST

    def nominees(self, winners: Sequence[Floats], random: np.random.Generator) -> Indices:
        """Untried configs that are believed good, near this layer's best, near the `winners` of others, or random."""
        untried = np.flatnonzero(self.untried)
        orders = [(self.prior, _NEAR), *((self._distances(place), _NEAR_OTHERS) for place in winners)]
        if self.results:
            orders.append((self._distances(self.places[min(self.results, key=self.results.__getitem__)]), _NEAR))
        chosen = [untried[_least(order[untried], count)] for order, count in orders]
        return np.unique(np.concatenate([*chosen, random.choice(untried, min(_RANDOM, len(untried)), replace=False)]))

    def _distances(self, place: Floats) -> Floats:
        distances: Floats = np.minimum(np.abs(self.places - place), 2).sum(axis=1)
        return distances


class _Points(NamedTuple):
    layers: Indices
    places: Floats
    steps: Floats
    doubts: Floats
    levels: Floats
    prior: Floats

    @staticmethod
    def of(chosen: Sequence[tuple[Options, Indices]]) -> "_Points":
        parts = [
            (np.full(len(at), own.layer), own.places[at], own.steps[at], own.doubts[at], np.full(len(at), own.level))
            for own, at in chosen
        ]
        priors = np.concatenate([own.prior[at] for own, at in chosen])
        return _Points(*(np.concatenate(column) for column in zip(*parts, strict=True)), prior=priors)  # type: ignore[misc]

    def take(self, at: Indices) -> "_Points":
        return _Points(*(column[at] for column in self))  # type: ignore[arg-type]


class Forecast:
    """The most promising untried configs of one kind of algorithm, over all layers, and what is expected of each."""

    def __init__(
        self, options: Sequence[Options], likeness: Floats, goals: Floats, random: np.random.Generator
    ) -> None:
        """`likeness` is from 0 to 1 for each pair of layers. `goals` are the results that each layer has to beat."""
        self._likeness = likeness
        known, results = _results(options)
        fastest = known.places[np.argsort(results)[:_OTHERS]]
        nominees = [(own, own.nominees(list(fastest), random)) for own in options]
        points = _Points.of(nominees)
        root = np.linalg.cholesky(self._covariance(known, known) + _NOISE**2 * np.eye(len(results)))
        whiten = np.linalg.inv(root).astype(np.float32)
        explained = whiten @ self._covariance(known, points)
        means = points.prior + explained.T @ (whiten @ (results - known.prior))
        variances = self._variance(points) - (explained**2).sum(axis=0)

        gains = _expected_gain(goals[points.layers], means, variances)
        owners = np.repeat(np.arange(len(options)), [len(at) for _, at in nominees])
        members = (np.flatnonzero(owners == number) for number in range(len(options)))
        kept = np.concatenate([own[_least(-gains[own], _SHORTLIST)] for own in members])
        indices = np.concatenate([at for _, at in nominees])
        self._members = [(options[owners[at]], int(indices[at])) for at in kept]
        self._points, self._explained = points.take(kept), explained[:, kept]
        self._means, self._variances = means[kept], variances[kept]
        self._open = np.ones(len(kept), bool)

    def best(self, goals: Floats, stakes: Floats) -> tuple[float, int]:
        """The greatest expected gain times its layer's stake, and its position. It is 0 if nothing is on offer."""
        layers = self._points.layers
        values = _expected_gain(goals[layers], self._means, self._variances) * stakes[layers] * self._open
        return (float(values.max()), int(values.argmax())) if len(values) else (0.0, 0)

    def take(self, position: int) -> tuple[Config, int, float]:
        """The config, its layer and its expected result. Like configs then promise less, on every layer."""
        (options, index), point = self._members[position], self._points.take(np.array([position]))
        self._open[position] = options.untried[index] = False
        shared = self._covariance(point, self._points)[0] - self._explained[:, position] @ self._explained
        learnt = shared / math.sqrt(max(self._variances[position], 0) + _NOISE**2)
        self._explained = np.vstack([self._explained, learnt.astype(np.float32)])
        self._variances = self._variances - learnt**2
        return options.configs[index], options.layer, float(self._means[position])

    def _covariance(self, one: _Points, other: _Points) -> Floats:
        distances = np.zeros((len(one.layers), len(other.layers)), np.float32)
        for first, second in zip(one.places.T, other.places.T, strict=True):
            distances += np.minimum(np.abs(first[:, None] - second), 2)
        between = (_COMMON + _ALIKE * self._likeness + _OWN * np.eye(len(self._likeness))).astype(np.float32)
        effects = _KNOBS**2 * np.exp(-_DECAY * distances) + np.outer(one.levels, other.levels)
        effects += _STEP_WEIGHT**2 * np.outer(one.steps, other.steps)
        effects += _DOUBT_WEIGHT**2 * np.outer(one.doubts, other.doubts)
        covariance: Floats = (between[np.ix_(one.layers, other.layers)] * effects).astype(np.float32)
        return covariance

    def _variance(self, points: _Points) -> Floats:
        weights = (_STEP_WEIGHT * points.steps) ** 2 + (_DOUBT_WEIGHT * points.doubts) ** 2
        variance: Floats = _KNOBS**2 + points.levels**2 + weights
        return variance


def _results(options: Sequence[Options]) -> tuple[_Points, Floats]:
    """From a long history, each layer's fastest: it is near those that the search goes on."""
    most = max(_MOST_RESULTS // len(options), 4)
    if sum(len(own.results) for own in options) <= _MOST_RESULTS:
        most = _MOST_RESULTS
    chosen = [(own, np.array(_telling(own.results, most), np.intp)) for own in options]
    return _Points.of(chosen), np.array([own.results[at] for own, indices in chosen for at in indices], np.float32)


def _telling(results: dict[int, float], most: int) -> list[int]:
    """The fastest, and the latest, lest their like be tried again."""
    fastest = sorted(results, key=results.__getitem__)[: most // 2]
    return list(dict.fromkeys([*fastest, *reversed(results)]))[:most]


def _expected_gain(goals: Floats, means: Floats, variances: Floats) -> NDArray[np.float64]:
    """Expected improvement, with a softplus for the exact form. It is never quite 0."""
    deviations = np.sqrt(np.maximum(variances, 1e-5)).astype(np.float64)
    z = np.maximum((goals - means) / deviations, -25)
    gains: NDArray[np.float64] = deviations * np.logaddexp(0, 1.7 * z) / 1.7 * np.exp(-0.32 * np.minimum(z, 0) ** 2)
    return gains


def _least(values: Floats, count: int) -> Indices:
    return np.argpartition(values, count)[:count] if len(values) > count else np.arange(len(values))


def _place(value: object) -> float:
    """Where a knob's value lies on a line on which a doubling is one step. Names lie far apart."""
    if isinstance(value, int):
        return math.log2(value) if value > 0 else -1.0
    return -1.0 if value is None else 2.0 * zlib.crc32(str(value).encode()) % 1999
