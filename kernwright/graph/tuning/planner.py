"""Which config of which layer to try next: the one that is expected to save the network most time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from kernwright.core.space import Config
from kernwright.graph.passes.blocks import Block
from kernwright.graph.tuning.layer import TunedLayer
from kernwright.store.entries import StoredCeilings
from kernwright.store.similarity import Outline
from kernwright.tuner.budget import Budget
from kernwright.tuner.strategy.shared import Forecast, Options
from kernwright.tuner.strategy.space import Floats

#: The share of the network's time that a record is worth, and the share of a block's that its other form may save.
_RECORD_WORTH, _OTHER_FORM_GAIN = 0.002, 0.03
#: A layer with this share of the network's time is owed this many trials, however little they promise.
_NOTABLE_SHARE, _OWED_TRIALS = 0.015, 4
#: A layer that seems to be at its ceiling keeps this share of its stake, since the ceiling is only an estimate.
_LEAST_HEADROOM = 0.25
#: In doublings of an extent, over which the likeness of two layers falls by e.
_LIKENESS_RANGE = 3.0


class Planner:
    def __init__(
        self, layers: Sequence[TunedLayer], blocks: Sequence[Block], ceilings: StoredCeilings | None, seed: int
    ) -> None:
        self._layers, self._ceilings = layers, ceilings
        numbers = {layer.problem: layer for layer in layers}
        forms = (([block.fused], block.parts) for block in blocks if block.fused.problem in numbers)
        self._blocks = [[[numbers[step.problem] for step in form] for form in both] for both in forms]
        self._likeness = _likeness(layers)
        self._random = np.random.default_rng(seed % 2**64)
        self._forecasts: list[Forecast] = []
        self.refresh()

    def refresh(self) -> None:
        """Takes in the latest results."""
        self._seconds, self._goals = self._standings()
        self._headroom = self._headrooms()
        kinds: dict[Hashable, list[Options]] = defaultdict(list)
        for options in (own for layer in self._layers if layer.first for own in layer.options):
            kinds[options.kind].append(options)
        self._forecasts = [Forecast(own, self._likeness, self._goals, self._random) for own in kinds.values()]

    def next_job(self, budget: Budget, suits: Callable[[TunedLayer], bool]) -> tuple[TunedLayer, Config] | None:
        wanted = [layer for layer in self._layers if suits(layer)]
        opening = max((own for own in wanted if own.openings and _may_open(own, budget)), key=self._worth, default=None)
        stakes = np.zeros(len(self._layers))
        for layer in wanted:
            if not layer.openings and budget.wants_more(list(layer.trials.values()), layer.in_flight):
                stakes[layer.number] = self._stake(layer, budget)
        offers = ((*forecast.best(self._goals, stakes), forecast) for forecast in self._forecasts)
        value, position, forecast = max(offers, key=lambda offer: offer[0], default=(0.0, 0, None))
        if opening and self._worth(opening) >= value:
            return opening, opening.openings.popleft()
        if not forecast or not value:
            return None
        config, number, expected = forecast.take(position)
        self._goals[number] = min(self._goals[number], expected)
        self._layers[number].searched += 1
        return self._layers[number], dict(config)

    def _worth(self, layer: TunedLayer) -> float:
        """Of its next opening. Until a layer in use has been checked, it can get no record."""
        if layer.first:
            return float(self._seconds[layer.number] + _RECORD_WORTH * self._network_seconds)
        return float(_OTHER_FORM_GAIN * self._seconds[layer.number])

    def _stake(self, layer: TunedLayer, budget: Budget) -> float:
        seconds = self._seconds[layer.number]
        stake = seconds * self._headroom[layer.number] / math.sqrt(max(layer.job_seconds, 0.25) / 0.5)
        if seconds >= _NOTABLE_SHARE * self._network_seconds and layer.searched < _OWED_TRIALS:
            stake *= 2 * 100 ** budget.fraction_spent([])
        return float(stake)

    def _standings(self) -> tuple[Floats, Floats]:
        """The time that hangs on each layer, and the result that it has to beat to make the network faster.

        The slower form of a block has to make up its deficit first. One without a time stands for that of the other.
        """
        seconds = np.array([layer.count * layer.seconds if layer.best else 0.0 for layer in self._layers])
        self._network_seconds, deficits = float(seconds.sum()), defaultdict(list)
        for forms in self._blocks:
            totals = [sum(layer.seconds for layer in form) for form in forms]
            if (least := min(totals)) == math.inf:
                continue
            self._network_seconds -= sum(layer.seconds for form in forms for layer in form if layer.best) - least
            for form, total in zip(forms, totals, strict=True):
                for layer in form:
                    deficits[layer].append(min(math.log(total / least), 1.0))
                    seconds[layer.number] += 0 if layer.best else least
        goals = np.array([layer.goal for layer in self._layers])
        for layer, own in deficits.items():
            goals[layer.number] -= min(own) if len(own) >= layer.count else 0
        return seconds, goals

    def _headrooms(self) -> Floats:
        """The share of each layer's time that lies above its ceiling. The best layers show what the device can do."""
        problems, seconds = [own.problem for own in self._layers], np.array([own.seconds for own in self._layers])
        moved = np.array([problem.op.bytes_moved(problem) for problem in problems], float)
        flops = np.array([problem.op.flops(problem) for problem in problems], float)
        known = (self._ceilings.bandwidth, self._ceilings.flops) if self._ceilings else (1.0, 1.0)
        bandwidth, peak = (
            max(1.1 * (own / seconds).max(), rate) for own, rate in zip((moved, flops), known, strict=True)
        )
        headrooms: Floats = np.maximum(1 - np.maximum(moved / bandwidth, flops / peak) / seconds, _LEAST_HEADROOM)
        return headrooms


def _may_open(layer: TunedLayer, budget: Budget) -> bool:
    """A layer's first opening is needed for any result. The others count as trials."""
    if layer.first and layer.first.verified:
        return budget.wants_more(list(layer.trials.values()), layer.in_flight)
    return not layer.in_flight


def _likeness(layers: Sequence[TunedLayer]) -> Floats:
    known = [(layer.problem.family, Outline.of(layer.problem.to_json())) for layer in layers]
    likeness = np.eye(len(layers))
    for (row, (family, outline)), (column, (other_family, other)) in itertools.combinations(enumerate(known), 2):
        alike = math.exp(-outline.distance(other) / _LIKENESS_RANGE) * (1 if family == other_family else 0.5)
        likeness[row, column] = likeness[column, row] = alike
    return likeness
