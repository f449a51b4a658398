"""Picks the layout to tune a network in, by running the whole network in both."""

import statistics
import time

import numpy as np

from kernwright.backends.device import Device, DeviceArray
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import DeviceError, UnsupportedError
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.graph.building import Loaded
from kernwright.graph.linking import link
from kernwright.graph.network import Network
from kernwright.graph.passes.layouts import remembered
from kernwright.graph.passes.lowering import Schedule
from kernwright.tuner.budget import Budget

# Building a layer, generously. The comparison is left out where it could take more than a third of the budget.
_BUILD_SECONDS = {"cpu": 0.3, "gpu": 0.1, "accelerator": 0.1}
_ROUNDS, _RUNS = 7, 3
# The layout in use stays unless it loses by more than noise would explain.
_SMALLEST_WIN = 1.03


def faster_layout(network: Network, device: Device, budget: Budget) -> Schedule:
    """Each layout runs with the best variants known. They take turns, so a change in the machine's speed hits both."""
    usual = remembered(network.schedules, device.info)
    others = [schedule for schedule in network.schedules.values() if schedule is not usual]
    layers = {step.problem for schedule in network.schedules.values() for step in schedule.steps}
    if not others or 3 * len(layers) * _BUILD_SECONDS[device.info.kind] > budget.seconds_left:
        return usual
    try:
        loaded = [Loaded.on(device, link(schedule, device.info)) for schedule in (usual, *others)]
        arrays = _sample_arrays(network, device)
        rounds = [[_seconds(each, arrays, device) for each in loaded] for _ in range(_ROUNDS)]
    except (UnsupportedError, DeviceError):  # There is no room for both.
        return usual
    return others[0] if statistics.median(own / other for own, other in rounds) > _SMALLEST_WIN else usual


def sample_input(spec: TensorSpec, rng: np.random.Generator) -> HostArray:
    """Wide integers are most often indices or masks, and 0 and 1 are valid as both."""
    if spec.dtype.kind in "iu" and spec.itemsize > 2:
        return rng.integers(0, 2, spec.shape, spec.dtype)
    return random_array(spec, rng)


def _sample_arrays(network: Network, device: Device) -> list[DeviceArray]:
    graph, rng = network.graph, np.random.default_rng(0)
    inputs = [device.to_device(sample_input(TensorSpec(value.shape, value.dtype), rng)) for value in graph.inputs]
    return [*inputs, *(device.empty(value.shape, value.dtype) for value in graph.outputs.values())]


def _seconds(loaded: Loaded, arrays: list[DeviceArray], device: Device) -> float:
    start = time.perf_counter()
    for _ in range(_RUNS):
        loaded.executor.run(arrays)
    device.finish()
    return time.perf_counter() - start
