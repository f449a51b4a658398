"""Times new variants of many layers in the same runs of a network, each in turn with the layer's best so far.

Only the ratio of two neighbouring times counts. So a device that slows down, as a hot phone does, picks no winner.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kernwright.core.problem import Problem
from kernwright.graph.tuning.layer import Contender, TunedLayer
from kernwright.graph.tuning.workbench import Workbench
from kernwright.tuner.finals import sure_gain

#: The turns that each variant gets in three stages. One goes on only if its ratio is under the stage's bound.
_STAGES = ((1, 1.5), (2, 1.01), (7, 1.0))
_FIRST_RUNS = 5
_SMALLEST_WIN = 0.015

Ratios = dict[Contender, list[float]]


class Contest:
    def __init__(self, bench: Workbench, layers: Iterable[TunedLayer]) -> None:
        self._bench, self._layers = bench, {layer.problem: layer for layer in layers}
        #: How many times as long as at first the layers took lately, and at worst.
        self.pace = self.slowest_pace = 1.0

    def time_newcomers(self, newcomers: Mapping[Problem, Contender]) -> None:
        """Installs and times the first variants of some layers, beside the layers that already have a time."""
        if not newcomers:
            return
        timed = [layer for layer in self._layers.values() if layer.best]
        for problem, own in newcomers.items():
            self._bench.install(problem, own.executor, own.binaries)
        self._bench.expect(self._bench.run({}, newcomers))
        yardsticks = sorted(timed, key=lambda layer: -layer.seconds)[:_FIRST_RUNS]
        wanted = [*newcomers, *(layer.problem for layer in yardsticks)]
        runs = [self._bench.run({}, wanted) for _ in range(_FIRST_RUNS)]
        self._note_pace([run[layer.problem] / layer.seconds for run in runs for layer in yardsticks])
        for problem, own in newcomers.items():
            own.seconds = statistics.median(run[problem] for run in runs) / self.pace
            layer = self._layers[problem]
            layer.first, layer.best = layer.first or own, own

    def hold(self, challengers: Mapping[Problem, Sequence[Contender]], deadline: float) -> Ratios:
        """Gives each challenger its time, and puts those that surely win in place. Past the deadline, none does."""
        before = {own: self._layers[problem].seconds for problem, some in challengers.items() for own in some}
        ratios: Ratios = defaultdict(list)
        left = challengers
        for stage, (turns, bound) in enumerate(_STAGES):
            latest = self._take_turns(left, turns) if not stage or time.monotonic() < deadline else {}
            for own, new in latest.items():
                # The ratios that got a variant to the last stage were picked for being low.
                ratios[own] = new if stage == len(_STAGES) - 1 else ratios[own] + new
                own.seconds = before[own] * statistics.median(ratios[own])
            ahead = {
                problem: [own for own in some if own in latest and own.seconds < bound * before[own]]
                for problem, some in left.items()
            }
            left = {problem: some for problem, some in ahead.items() if some}
        for problem, some in left.items():
            sure = [own for own in some if sure_gain([1 / ratio - 1 for ratio in ratios[own]]) > _SMALLEST_WIN]
            if sure:
                self.promote(problem, min(sure, key=lambda own: own.seconds))
        return ratios

    def promote(self, problem: Problem, winner: Contender) -> None:
        self._layers[problem].best = winner
        self._bench.install(problem, winner.executor, winner.binaries)

    def _take_turns(self, challengers: Mapping[Problem, Sequence[Contender]], turns: int) -> Ratios:
        """The best so far runs before and after each turn of the challengers."""
        ratios: Ratios = defaultdict(list)
        if not challengers:
            return ratios
        holders = [self._bench.run({}, challengers)]
        for _ in range(turns):
            met = {}
            for position in range(max(map(len, challengers.values()))):
                swaps = {problem: some[position] for problem, some in challengers.items() if position < len(some)}
                seconds = self._bench.run({problem: own.executor for problem, own in swaps.items()}, swaps)
                met.update({own: (problem, seconds[problem]) for problem, own in swaps.items()})
            holders.append(self._bench.run({}, challengers))
            for own, (problem, took) in met.items():
                ratios[own].append(took / statistics.geometric_mean(run[problem] for run in holders[-2:]))
        self._note_pace([run[problem] / self._layers[problem].seconds for run in holders for problem in challengers])
        return ratios

    def _note_pace(self, ratios: Sequence[float]) -> None:
        if len(ratios) >= _FIRST_RUNS:
            self.pace = statistics.median(ratios)
            self.slowest_pace = max(self.slowest_pace, self.pace)
