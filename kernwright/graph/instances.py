"""A model is compiled for each set of shapes that it meets. The results are kept, and share their weights."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from kernwright.api.tuning import AUTOTUNER
from kernwright.backends.device import Device
from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import TensorSpec
from kernwright.graph.building import Loaded
from kernwright.graph.network import Network, Options
from kernwright.graph.onnx_import import OnnxSource
from kernwright.graph.passes.blocks import steps_to_tune
from kernwright.graph.passes.layouts import remembered

#: The least recently used instances go when there are more, or when their activations take this share of the memory.
_MOST_INSTANCES, _SHARE_OF_MEMORY = 256, 0.25
_QUEUES_KEPT = 4


class Case(NamedTuple):
    """What a model is compiled for."""

    shapes: Mapping[str, tuple[int, ...]]
    settings: Mapping[str, HostArray]

    @property
    def key(self) -> Hashable:
        return *self.shapes.values(), *(array.tobytes() for array in self.settings.values())


class Instance:
    """A network that is loaded on one device."""

    def __init__(self, case: Case, network: Network, device: Device, shared: dict[Any, Any]) -> None:
        self.case, self.network, self.device = case, network, device
        self.inputs = {tensor.name: TensorSpec(tensor.shape, tensor.dtype) for tensor in network.graph.inputs}
        #: The counts of the outputs whose length depends on the data come last.
        self.outputs = {name: value.spec for name, value in network.graph.outputs.items()}
        self.loaded = Loaded.on(device, network.program(device.info), shared)
        self.activation_bytes = sum(own.spec.nbytes for own in self.loaded.program.plan.with_role("scratch"))


class Instances:
    def __init__(self, source: OnnxSource, options: Options, device: Device) -> None:
        self._source, self._options, self._device = source, options, device
        self._lock = threading.Lock()
        #: From the least to the most recently used. Arrays on a queue of the caller's have a device of their own.
        self._kept: dict[tuple[Device, Hashable], Instance] = {}
        self._weights: dict[Device, dict[Any, Any]] = {}

    def get(self, case: Case, device: Device) -> Instance:
        key = device, case.key
        with self._lock:
            instance = self._kept.pop(key) if key in self._kept else self._compiled(case, device)
            self._kept[key] = instance
            return instance

    def networks(self) -> list[Network]:
        with self._lock:
            return list(dict.fromkeys(instance.network for instance in self._kept.values()))

    def reload(self) -> None:
        """With the variants that the tuning database now favours."""
        with self._lock:
            self._weights = {self._device: {}}
            self._kept = {
                key: Instance(old.case, old.network, self._device, self._weights[self._device])
                for key, old in self._kept.items()
                if old.device is self._device
            }

    def _compiled(self, case: Case, device: Device) -> Instance:
        elsewhere = (own.network for (_, key), own in self._kept.items() if key == case.key)
        network = next(elsewhere, None) or Network(self._source.graph(*case), self._options)
        if tuner := AUTOTUNER.get():
            steps = steps_to_tune(remembered(network.schedules, device.info), device.info)
            for problem in dict.fromkeys(step.problem for step in steps):
                tuner.ensure_tuned(problem, device)
        self._make_room(device)
        return Instance(case, network, device, self._weights.setdefault(device, {}))

    def _make_room(self, device: Device) -> None:
        room = _SHARE_OF_MEMORY * device.info.memory
        while len(self._kept) >= _MOST_INSTANCES or sum(own.activation_bytes for own in self._kept.values()) > room:
            del self._kept[next(iter(self._kept))]
        others = list(dict.fromkeys(own for own, _ in reversed(self._kept) if own not in (self._device, device)))
        kept = {self._device, device, *others[: _QUEUES_KEPT - 1]}
        self._kept = {key: instance for key, instance in self._kept.items() if instance.device in kept}
        self._weights = {own: weights for own, weights in self._weights.items() if own in kept}
