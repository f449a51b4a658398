"""Runs a model one layer at a time, to time its layers or to see their results."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.graph.linking import Layer
from kernwright.graph.model import Model

_SAMPLE_SECONDS, _LONGEST_BATCH, _SAMPLES = 2e-3, 100, 5


def layer_seconds(model: Model, inputs: Mapping[str, Any]) -> list[tuple[Layer, float]]:
    """Each layer is timed by itself, on the values that it meets in a run."""
    program, executor = model._loaded
    with _bound(model, inputs):
        return [(layer, _seconds(executor.part(layer.launches), model.device.finish)) for layer in program.layers]


def layer_results(model: Model, inputs: Mapping[str, Any]) -> Iterator[tuple[Layer, HostArray]]:
    """What each layer that is no mere copy computes, read before its memory is used again."""
    program, executor = model._loaded
    with _bound(model, inputs) as buffers:
        for layer in program.layers:
            executor.part(layer.launches)()
            if (place := layer.step.result) and 0 not in place.shape:
                spec = place.storage.spec
                memory = model.device.view(buffers[program.holders[place.storage]], spec, 0).get()
                strides = [stride * spec.itemsize for stride in place.strides]
                yield layer, np.ndarray(place.shape, spec.dtype, memory, place.start, strides)


@contextmanager
def _bound(model: Model, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Holds the model's executor, bound to these inputs, and gives its buffers by name."""
    program, executor = model._loaded
    arrays = model._arrays(inputs, model.device)
    with executor.lock:
        executor.bind(arrays)
        ends = (buffer.name for buffer in program.plan.with_role("input", "output"))
        try:
            yield {**executor.own, **dict(zip(ends, arrays, strict=True))}
        finally:
            model.device.finish()


def _seconds(start: Callable[[], None], finish: Callable[[], None]) -> float:
    def sample(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            start()
        finish()
        return (time.perf_counter() - began) / runs

    sample(1)
    runs = min(int(_SAMPLE_SECONDS / max(sample(1), 1e-9)) + 1, _LONGEST_BATCH)
    return statistics.median(sample(runs) for _ in range(_SAMPLES))
