"""Runs a model one layer at a time, to time its layers or to see their results."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kernwright.backends.device import Device
from kernwright.core.dtypes import HostArray
from kernwright.graph.building import Loaded
from kernwright.graph.ir import Tensor
from kernwright.graph.linking import Layer
from kernwright.graph.model import Model

_SAMPLE_SECONDS, _LONGEST_BATCH, _SAMPLES = 2e-3, 100, 5


def layer_seconds(model: Model, inputs: Mapping[str, Any]) -> list[tuple[Layer, float]]:
    """Each layer is timed by itself, on the values that it meets in a run."""
    with _bound(model, inputs) as ((program, _, executor), _):
        return [(layer, _seconds(executor.part(layer.launches), model.device)) for layer in program.layers]


def layer_results(
    model: Model, inputs: Mapping[str, Any], replacements: Mapping[str, HostArray] | None = None
) -> Iterator[tuple[Layer, Tensor, HostArray]]:
    """The tensors that each layer computes, read before their memory is used again.

    Later layers read `replacements` in place of the tensors of those names, where the sizes are the same.
    """
    with _bound(model, inputs) as ((program, _, executor), buffers):
        for layer in program.layers:
            executor.part(layer.launches)()
            for tensor, place in layer.step.results.items():
                storage = model.device.view(buffers[program.holders[place.storage]], place.storage.spec, 0)
                memory = storage.get()
                yield layer, tensor, place.map.take(memory.reshape(-1)).reshape(tensor.shape)
                if replacements and tensor.name in replacements and replacements[tensor.name].size == tensor.size:
                    changed = memory.copy()
                    changed.put(place.map.take(np.arange(memory.size)), replacements[tensor.name])
                    storage.set(changed)


@contextmanager
def _bound(model: Model, inputs: Mapping[str, Any]) -> Iterator[tuple[Loaded, dict[str, Any]]]:
    """Holds the model's executor, bound to these inputs, and gives its buffers by name."""
    instance, arrays = model._prepared(inputs)
    program, _, executor = loaded = instance.layer_by_layer()
    with executor.lock:
        executor.bind(arrays)
        ends = (buffer.name for buffer in program.plan.with_role("input", "output"))
        try:
            yield loaded, {**executor.own, **dict(zip(ends, arrays, strict=True))}
        finally:
            model.device.finish()


def _seconds(start: Callable[[], None], device: Device) -> float:
    start()
    runs = min(int(_SAMPLE_SECONDS / max(device.stopwatch(start), 1e-9)) + 1, _LONGEST_BATCH)
    return statistics.median(device.stopwatch(start, runs) for _ in range(_SAMPLES))
