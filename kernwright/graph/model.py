"""A network that is ready to run."""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernwright import ops
from kernwright.api.tuning import AUTOTUNER, checked_seed
from kernwright.backends.device import Device, host_array
from kernwright.backends.discovery import device_of, get_device, is_device_array
from kernwright.core.errors import InvalidArgumentError, TuningError, invalid
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.graph.building import Loaded
from kernwright.graph.network import Network, Shapes
from kernwright.graph.passes.layouts import remembered
from kernwright.tuner.budget import Budget

if TYPE_CHECKING:
    from kernwright.tuner.session import TuneResult

_QUEUES_KEPT = 4


class Model:
    """What `load_onnx` returns. Several threads may call `run`."""

    def __init__(self, network: Network, device: Device) -> None:
        self.device = device
        #: The spec of each input and output, by name and in the model's order.
        self.inputs = {value.name: TensorSpec(value.shape, value.dtype) for value in network.graph.inputs}
        self.outputs = {name: TensorSpec(value.shape, value.dtype) for name, value in network.graph.outputs.items()}
        self._network = network
        self._strides = {
            name: tuple(stride * spec.itemsize for stride in spec.strides) for name, spec in self.inputs.items()
        }
        self._lock = threading.Lock()
        if tuner := AUTOTUNER.get():
            for problem in dict.fromkeys(step.problem for step in remembered(network.schedules, device.info).steps):
                tuner.ensure_tuned(problem, device)
        self._loaded = Loaded.on(device, network.program(device.info))
        self._on_other_queues: dict[Device, Loaded] = {}

    @property
    def layout(self) -> str:
        """How images lie in memory between the layers. Inputs and outputs are always as the model has them."""
        return self._loaded.program.layout

    def __repr__(self) -> str:
        return f"<Model of {len(self._loaded.program.layers)} layers in {self.layout} on {self.device.name}>"

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order. If an input is a device array so are they, and the call only enqueues."""
        self._check_names(inputs)
        holder = next((device_of(name, array) for name, array in inputs.items() if is_device_array(array)), None)
        device = holder or self.device
        arrays = self._arrays(inputs, device)
        (self._loaded if device is self.device else self._loaded_on(device)).executor.run(arrays)
        results = arrays[len(inputs) :]
        return results if holder else [result.get() for result in results]

    def tune(
        self, seconds: float | None = None, trials: int | None = None, seed: int = 0, retune: bool = False
    ) -> "list[TuneResult]":
        """Picks the layout and tunes each distinct layer. From then on this model, and later loads, run the winners.

        `seconds` are for the whole network, and `trials` for each layer, earlier runs included. With neither, each
        search ends when it stops improving. It returns the results of the layers that the time reached.
        """
        from kernwright.graph.tuning import faster_layout
        from kernwright.tuner.measure.runner import LocalRunner
        from kernwright.tuner.workload import tune_workload

        budget = Budget(trials, seconds)
        seed = checked_seed(seed)
        problems = [step.problem for step in faster_layout(self._network, self.device, budget).steps]
        with LocalRunner(self.device) as runner:
            outcomes = [outcome for _, outcome in tune_workload(problems, runner, budget, seed, retune) if outcome]
        self._loaded, self._on_other_queues = Loaded.on(self.device, self._network.program(self.device.info)), {}
        if failures := [str(outcome) for outcome in outcomes if isinstance(outcome, TuningError)]:
            raise TuningError("\n".join([f"{len(failures)} layers failed; the others are tuned", *failures]))
        return [outcome for outcome in outcomes if not isinstance(outcome, TuningError)]

    def _check_names(self, inputs: Any) -> None:
        if not isinstance(inputs, Mapping):
            raise invalid("inputs", f"a {type(inputs).__name__}", f"a dict with the keys {list(self.inputs)}")
        if inputs.keys() != self.inputs.keys():
            raise InvalidArgumentError(f"the inputs are named {list(inputs)}; expected {list(self.inputs)}")

    def _arrays(self, inputs: Mapping[str, Any], device: Device) -> list[Any]:
        """The inputs on the device, and new arrays for the outputs."""
        given = [self._input(name, inputs[name], device) for name in self.inputs]
        return [*given, *map(device.allocate_result, self.outputs.values())]

    def _input(self, name: str, array: Any, device: Device) -> Any:
        """A contiguous, aligned device array."""
        on_device = is_device_array(array)
        if not on_device:
            array = host_array(f"the input {name!r}", array)
        spec = self.inputs[name]
        if array.shape != spec.shape:
            raise invalid(f"the shape of the input {name!r}", array.shape, f"{spec.shape}, as the model was loaded for")
        if array.dtype != spec.dtype:
            raise invalid(f"the dtype of the input {name!r}", array.dtype.name, spec.dtype.name)
        if not on_device:
            return device.to_device(array)
        if array.queue is not device.queue and not device.holds(array):
            raise InvalidArgumentError(f"the input {name!r} is on another device or context than the others")
        if array.strides != self._strides[name] or array.offset % MAX_ALIGNMENT:
            return ops.transpose(array, axes=tuple(range(spec.ndim)))
        if spec.size and not device.contains(array, range(spec.nbytes)):
            raise InvalidArgumentError(f"the input {name!r} reaches beyond its buffer")
        return array

    def _loaded_on(self, device: Device) -> Loaded:
        """Arrays on a queue of the caller's get a copy of the network that works on that queue."""
        with self._lock:
            known = self._on_other_queues
            known[device] = (
                known.pop(device) if device in known else Loaded.on(device, self._network.program(device.info))
            )
            if len(known) > _QUEUES_KEPT:
                del known[next(iter(known))]
            return known[device]


def load_onnx(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    dtype: Any = None,
    device: Device | str | int | None = None,
    *,
    layout: str | None = None,
) -> Model:
    """Reads an ONNX model, and builds the best known kernels for it.

    `shapes` gives inputs with dynamic dimensions their shape, by name. `dtype="f16"` converts all but the inputs and
    outputs. `layout` fixes the memory order between the layers, which tuning otherwise picks.
    """
    return Model(Network.read(path, shapes, dtype, layout), get_device(device))
