"""A device that changes its pace picks no winner."""

import math
from types import SimpleNamespace

import pytest

from kernwright.graph.tuning.contest import Contest
from kernwright.graph.tuning.layer import Contender


class Bench:
    """An executor is the time that it takes at first, and each run is slower than the last by `drift`."""

    def __init__(self, drift):
        self.drift, self.pace, self.running = drift, 1.0, {}

    def install(self, problem, executor, binaries):
        self.running[problem] = executor

    def expect(self, seconds):
        pass

    def run(self, swaps, wanted):
        self.pace *= self.drift
        return {problem: self.pace * swaps.get(problem, self.running[problem]) for problem in wanted}


def contender(seconds):
    return Contender({}, None, None, seconds)


@pytest.mark.parametrize("drift", [0.9, 1.0, 1.1])
@pytest.mark.parametrize(("seconds", "wins"), [(0.95, True), (1.0, False), (1.05, False)])
def test_only_a_faster_variant_wins(drift, seconds, wins):
    layer = SimpleNamespace(problem="layer", first=None, best=None)
    contest, challenger = Contest(Bench(drift), [layer]), contender(seconds)
    contest.time_newcomers({"layer": contender(1.0)})
    layer.seconds = layer.best.seconds
    contest.hold({"layer": [challenger]}, math.inf)
    assert (layer.best is challenger) == wins
    assert challenger.seconds == pytest.approx(seconds * layer.first.seconds)
    assert (contest.slowest_pace > 1.2) == (drift > 1 and seconds <= 1)
