"""A network that is ready to run."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kernwright import ops
from kernwright.api.tuning import checked_seed
from kernwright.backends.device import Device, host_array
from kernwright.backends.discovery import device_of, get_device, is_device_array
from kernwright.core.errors import InvalidArgumentError, TuningError, invalid
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.graph.building import Loaded
from kernwright.graph.instances import Case, Instance, Instances
from kernwright.graph.ir import Length
from kernwright.graph.network import Options
from kernwright.graph.onnx_import import OnnxSource, Shapes, UndecidedError
from kernwright.tuner.budget import Budget

if TYPE_CHECKING:
    from kernwright.tuner.session import TuneResult


class LayerSummary(NamedTuple):
    #: That of the model's node which the layer is built around.
    name: str
    config_id: str
    #: Where its variant comes from, such as "tuned" or "default".
    origin: str
    launches: int


class Model:
    """What `load_onnx` returns. Several threads may call `run`.

    Its properties are those for the shapes that it was loaded for, or for its first run if those were left open.
    """

    def __init__(self, source: OnnxSource, shapes: Shapes | None, options: Options, device: Device) -> None:
        self.device = device
        self._source, self._instances = source, Instances(source, options, device)
        self._first_case: Case | None = None
        with contextlib.suppress(UndecidedError):
            self._first_case = self._instances.get(Case(source.shapes(shapes), {}), device).case
        self._given_shapes = shapes

    @property
    def _first(self) -> Instance:
        return self._instances.get(self._first_case or Case(self._source.shapes(self._given_shapes), {}), self.device)

    @property
    def _loaded(self) -> Loaded:
        return self._first.loaded

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """The spec of each input, by name and in the model's order."""
        return dict(self._first.inputs)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """As `inputs`. A length that depends on the data is given at its greatest."""
        return {name: self._first.outputs[name] for name in self._source.outputs}

    @property
    def layout(self) -> str:
        """How images lie in memory between the layers. Inputs and outputs are always as the model has them."""
        return self._loaded.program.layout

    @property
    def layers(self) -> list[LayerSummary]:
        """The fused layers, in the order in which they run."""
        return [
            LayerSummary(layer.step.name, layer.step.problem.config_id, layer.choice.origin, len(layer.launches))
            for layer in self._loaded.program.layers
        ]

    def __repr__(self) -> str:
        if self._first_case is None:
            return f"<Model on {self.device.name}, to be compiled for its inputs>"
        return f"<Model of {len(self.layers)} layers in {self.layout} on {self.device.name}>"

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order. If an input is a device array so are they, and the call only enqueues.

        New sizes of dynamic dimensions are compiled when they are first met. An output whose length depends on the data
        makes the call wait for that length.
        """
        instance, arrays = self._prepared(inputs)
        instance.run(arrays)
        made = dict(zip(instance.outputs, arrays[len(inputs) :], strict=True))
        if not any(map(is_device_array, inputs.values())):
            made = {name: array.get() for name, array in made.items()}
        lengths = instance.network.graph.lengths
        return [_cut(made, name, lengths[name]) if name in lengths else made[name] for name in self._source.outputs]

    def tune(
        self, seconds: float | None = None, trials: int | None = None, seed: int = 0, retune: bool = False
    ) -> "list[TuneResult]":
        """Picks the layout and tunes each distinct layer, for all the shapes that the model has been compiled for.

        From then on this model, and later loads, run the winners. `seconds` are for the whole network, and `trials` for
        each layer, earlier runs included. With neither, each search ends when it stops improving. It returns the
        results of the layers that the time reached.
        """
        from kernwright.graph.tuning.session import tune_networks

        budget, seed = Budget(trials, seconds), checked_seed(seed)
        networks = list(dict.fromkeys([self._first.network, *self._instances.networks()]))
        try:
            tuned = list(tune_networks(networks, self.device, budget, seed, retune))
        finally:
            self._instances.reload()
        outcomes = [own for own in dict(item for network in tuned for item in network.outcomes.items()).values() if own]
        if failures := [str(outcome) for outcome in outcomes if isinstance(outcome, TuningError)]:
            raise TuningError("\n".join([f"{len(failures)} layers failed; the others are tuned", *failures]))
        return [outcome for outcome in outcomes if not isinstance(outcome, TuningError)]

    def _prepared(self, inputs: Any) -> tuple[Instance, list[Any]]:
        """The instance for these inputs, and its arrays: the inputs on the device, and new ones for the outputs."""
        given = self._checked(inputs)
        device = next((device_of(name, own) for name, own in given.items() if is_device_array(own)), self.device)
        settings = {name: _on_host(given[name]) for name in self._source.settings}
        instance = self._instances.get(Case({name: own.shape for name, own in given.items()}, settings), device)
        self._first_case = self._first_case or instance.case
        arrays = [_on_device(name, given[name], spec, device) for name, spec in instance.inputs.items()]
        return instance, [*arrays, *map(device.allocate_result, instance.outputs.values())]

    def _checked(self, inputs: Any) -> dict[str, Any]:
        """As arrays, in the model's order."""
        declared = self._source.inputs
        if not isinstance(inputs, Mapping):
            raise invalid("inputs", f"a {type(inputs).__name__}", f"a dict with the keys {list(declared)}")
        if inputs.keys() != declared.keys():
            raise InvalidArgumentError(f"the inputs are named {list(inputs)}; expected {list(declared)}")
        arrays = {}
        for name, entry in declared.items():
            array = inputs[name] if is_device_array(inputs[name]) else host_array(f"the input {name!r}", inputs[name])
            entry.check(array)
            arrays[name] = array
        return arrays


def _on_host(array: Any) -> Any:
    return array.get() if is_device_array(array) else array.copy()


def _on_device(name: str, array: Any, spec: TensorSpec, device: Device) -> Any:
    """A contiguous, aligned device array."""
    if not is_device_array(array):
        return device.to_device(array)
    if array.queue is not device.queue and not device.holds(array):
        raise InvalidArgumentError(f"the input {name!r} is on another device or context than the others")
    if array.strides != tuple(stride * spec.itemsize for stride in spec.strides) or array.offset % MAX_ALIGNMENT:
        return ops.transpose(array, axes=tuple(range(spec.ndim)))
    if spec.size and not device.contains(array, range(spec.nbytes)):
        raise InvalidArgumentError(f"the input {name!r} reaches beyond its buffer")
    return array


def _cut(arrays: Mapping[str, Any], name: str, length: Length) -> Any:
    array, count = arrays[name], _on_host(arrays[length.output]).item()
    stops = [count if axis == length.axis else extent for axis, extent in enumerate(array.shape)]
    if is_device_array(array):
        return ops.slice(array, starts=(0,) * len(stops), stops=tuple(stops))
    return array[tuple(map(slice, stops))].copy()


def load_onnx(
    source: Any = None,
    shapes: Shapes | None = None,
    dtype: Any = None,
    device: Device | str | int | None = None,
    *,
    layout: str | None = None,
    arithmetic: str = "f32",
    outputs: Sequence[str] | None = None,
    custom_ops: Mapping[str, Any] | None = None,
    keep_f32: Collection[str] = (),
    path: Any = None,
) -> Model:
    """Reads an ONNX model from a path, bytes or an `onnx.ModelProto`, and builds the best known kernels for it.

    `shapes` gives inputs with dynamic dimensions their first shape, by name. `dtype="f16"` converts all but the inputs,
    the outputs and the layers named in `keep_f32`. `arithmetic="f16"` lets products of halves be computed in halves.
    `layout` fixes the memory order between the layers, which tuning otherwise picks. `outputs` names tensors to return
    in place of the model's own. `custom_ops` maps "Type" or "domain::Type" to a `custom_op` that computes such nodes.
    `path` is another name for `source`.
    """
    if source is not None and path is not None:
        raise InvalidArgumentError("load_onnx takes source or path, not both")
    options = Options.checked(dtype, layout, arithmetic, keep_f32)
    return Model(
        OnnxSource(path if source is None else source, outputs, custom_ops), shapes, options, get_device(device)
    )
