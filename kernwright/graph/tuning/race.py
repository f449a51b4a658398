"""Times two forms of a whole network against each other."""

import math
import statistics
import time
from typing import NamedTuple

import numpy as np

from kernwright.backends.device import Device
from kernwright.core.sampling import sample_input
from kernwright.graph.building import Loaded

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 41
_SAMPLE_SECONDS, _MOST_RUNS = 0.01, 50


class Race(NamedTuple):
    #: For one run of each. The second is the first times the median ratio, so a change of pace cannot reverse them.
    first: float
    second: float


def race(first: Loaded, second: Loaded, device: Device, seconds: float) -> Race:
    """They take turns for about this long, and in going first."""
    end, rng = time.monotonic() + seconds, np.random.default_rng(0)
    inputs, outputs = (first.program.plan.with_role(role) for role in ("input", "output"))
    arrays = [device.to_device(sample_input(own.spec, rng)) for own in inputs]
    arrays += [device.allocate(own.spec) for own in outputs]

    def sample(network: Loaded, runs: int) -> float:
        return device.stopwatch(lambda: network.executor.run(arrays), runs)

    runs = min(math.ceil(_SAMPLE_SECONDS / min(sample(first, 1), sample(second, 1))), _MOST_RUNS)
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < end):
        order = -1 if len(rounds) % 2 else 1
        rounds.append([sample(network, runs) for network in (first, second)[::order]][::order])
    typical = statistics.median(one for one, _ in rounds)
    return Race(typical, typical * statistics.median(other / one for one, other in rounds))
