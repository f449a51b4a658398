"""How long a whole model takes to run."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.sampling import sample_input
from kernwright.graph.model import Model

_SECONDS, _MOST_RUNS = 0.5, 100


class Latency(NamedTuple):
    #: The median of the runs.
    seconds: float
    runs: int


def sample_inputs(model: Model) -> dict[str, HostArray]:
    rng = np.random.default_rng(0)
    return {name: sample_input(spec, rng) for name, spec in model.inputs.items()}


def measure_latency(model: Model, inputs: Mapping[str, HostArray]) -> Latency:
    """From the call to the end of the device's work, with the inputs already there. The model has run before."""
    on_device = {name: model.device.to_device(array) for name, array in inputs.items()}
    samples: list[float] = []
    while sum(samples) < _SECONDS and len(samples) < _MOST_RUNS:
        samples.append(model.device.stopwatch(lambda: model.run(on_device)))
    return Latency(statistics.median(samples), len(samples))
