"""A model is compiled for each set of shapes that it meets. The results are kept, and share their weights."""

import itertools
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernwright.api.tuning import AUTOTUNER
from kernwright.backends.device import Device, DeviceArray
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import RefusedError
from kernwright.core.tensor import TensorSpec
from kernwright.graph.building import Loaded
from kernwright.graph.network import Network, Options
from kernwright.graph.onnx_import import OnnxSource
from kernwright.graph.passes.blocks import steps_to_tune
from kernwright.graph.passes.layouts import remembered
from kernwright.graph.refusals import refuse_culprits
from kernwright.runtime.per_device import PerDevice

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
        self._schedule, self._shared = remembered(network.schedules, device.info), shared
        self.loaded = Loaded.on(device, self._schedule, shared)
        self.activation_bytes = sum(own.spec.nbytes for own in self.loaded.program.plan.with_role("scratch"))

    def run(self, arrays: Sequence[DeviceArray]) -> None:
        """A layer that the driver has built, and then refuses to launch, gets another variant."""
        try:
            self.loaded.executor.run(arrays)
        except RefusedError as error:
            refuse_culprits(self.loaded.program, self.device, error)
            self.loaded = Loaded.on(self.device, self._schedule, self._shared)
            self.run(arrays)

    def layer_by_layer(self) -> Loaded:
        return self.loaded.layer_by_layer(self._shared)


@dataclass
class _OnDevice:
    #: From the least to the most recently used.
    instances: dict[Hashable, Instance] = field(default_factory=dict)
    weights: dict[Any, Any] = field(default_factory=dict)
    last_use: int = 0


class Instances:
    def __init__(self, source: OnnxSource, options: Options, device: Device) -> None:
        self._source, self._options, self._device = source, options, device
        self._lock = threading.Lock()
        #: Arrays on a queue of the caller's have a device of their own.
        self._kept: PerDevice[_OnDevice] = PerDevice()
        self._uses = itertools.count()

    def get(self, case: Case, device: Device) -> Instance:
        key = case.key
        with self._lock:
            kept = self._kept.get(device) or self._kept.setdefault(device, _OnDevice())
            kept.last_use = next(self._uses)
            instance = kept.instances.pop(key) if key in kept.instances else self._compiled(case, device)
            kept.instances[key] = instance
            return instance

    def networks(self) -> list[Network]:
        with self._lock:
            return list(dict.fromkeys(instance.network for instance in self._all()))

    def reload(self) -> None:
        """With the variants that the tuning database now favours."""
        with self._lock:
            new = _OnDevice()
            for key, old in self._kept[self._device].instances.items() if self._device in self._kept else ():
                new.instances[key] = Instance(old.case, old.network, self._device, new.weights)
            self._kept.clear()
            self._kept[self._device] = new

    def _all(self) -> list[Instance]:
        return [instance for kept in self._kept.values() for instance in kept.instances.values()]

    def _compiled(self, case: Case, device: Device) -> Instance:
        elsewhere = (own.network for own in self._all() if own.case.key == case.key)
        network = next(elsewhere, None) or Network(self._source.graph(*case), self._options)
        if tuner := AUTOTUNER.get():
            steps = steps_to_tune(remembered(network.schedules, device.info), device.info)
            for problem in dict.fromkeys(step.problem for step in steps):
                tuner.ensure_tuned(problem, device)
        self._make_room(device)
        return Instance(case, network, device, self._kept[device].weights)

    def _make_room(self, device: Device) -> None:
        by_age = sorted(self._kept, key=lambda own: self._kept[own].last_use)
        for idle in [own for own in by_age if own is not self._device][:-_QUEUES_KEPT]:
            del self._kept[idle]
        room = _SHARE_OF_MEMORY * device.info.memory
        while len(every := self._all()) >= _MOST_INSTANCES or sum(own.activation_bytes for own in every) > room:
            oldest = min((kept for kept in self._kept.values() if kept.instances), key=lambda kept: kept.last_use)
            del oldest.instances[next(iter(oldest.instances))]
