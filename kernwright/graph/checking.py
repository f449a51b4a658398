"""Compares a model's outputs and layers with onnxruntime's."""

from collections.abc import Collection, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import F16, QUANTIZED, HostArray
from kernwright.core.errors import KernwrightError
from kernwright.graph.inspection import layer_results
from kernwright.graph.model import Model
from kernwright.graph.passes.quantization import is_quantized

# As shares of a tensor's range. Rounding to f16 after every layer adds up over a network.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2
# A near tie that is rounded the other way moves a value by a whole step, and a fused layer may round several times.
_QUANTIZED_TOLERANCE = 5e-2


class Verdict(NamedTuple):
    tolerance: float
    #: By the outputs' names, as shares of their ranges.
    errors: dict[str, float]
    #: The name and the error of the first layer beyond the tolerance.
    first_layer: tuple[str, float] | None
    #: Outputs that were judged as layers. Over a whole run they may drift further, since rounded ties multiply.
    drifting: Collection[str] = ()

    @property
    def in_halves(self) -> bool:
        return self.tolerance == _HALF_TOLERANCE

    @property
    def wrong_outputs(self) -> dict[str, float]:
        beyond = ((name, error) for name, error in self.errors.items() if error > self.tolerance)
        return {name: error for name, error in beyond if name not in self.drifting or error == np.inf}

    @property
    def agrees(self) -> bool:
        return self.first_layer is None and not self.wrong_outputs


def tolerance_of(model: Model) -> float:
    problems = [layer.step.problem for layer in model._loaded.program.layers]
    if _is_quantized(model):
        return _QUANTIZED_TOLERANCE
    halves = any(spec.dtype == F16 for problem in problems for spec in (*problem.inputs.values(), problem.output))
    return _HALF_TOLERANCE if halves else _TOLERANCE


def _is_quantized(model: Model) -> bool:
    """Whether it rounds values to a scale's steps as it runs. Quantized weights alone are as exact as any others."""
    nodes = (layer.step.node for layer in model._loaded.program.layers)
    return any(is_quantized(node) for node in nodes if node)


def named_outputs(model: Model, inputs: Mapping[str, HostArray]) -> dict[str, HostArray]:
    return dict(zip(model._source.outputs, model.run(inputs), strict=True))


def check(model: Model, path: Path, inputs: Mapping[str, HostArray]) -> Verdict:
    names = {tensor.name for layer in model._loaded.program.layers for tensor in layer.step.results}
    quantized, tolerance = _is_quantized(model), tolerance_of(model)
    expected = reference(path, inputs, names | set(model.outputs))
    # Ties that were rounded the other way multiply from layer to layer, so each starts from onnxruntime's values.
    results = layer_results(model, inputs, expected if quantized else None)
    # Indices within may differ on a near tie without harm, and a length that depends on the data is padded here.
    layers = [
        (tensor.name, layer.step.name, error_of(got, expected[tensor.name]))
        for layer, tensor, got in results
        if tensor.name in expected and got.size == expected[tensor.name].size
        if got.dtype.kind == "f" or (quantized and got.dtype in QUANTIZED and got.size > 1)
    ]
    errors = {name: error_of(got, expected[name]) for name, got in named_outputs(model, inputs).items()}
    first = next(((layer, error) for _, layer, error in layers if error > tolerance), None)
    return Verdict(tolerance, errors, first, {name for name, *_ in layers if quantized and name in errors})


def reference(path: Path, inputs: Mapping[str, HostArray], inner: Collection[str] = ()) -> dict[str, HostArray]:
    """onnxruntime's values of the outputs, and of those `inner` tensors that the model has."""
    if find_spec("onnxruntime") is None:
        raise KernwrightError("checking a model needs onnxruntime: pip install onnxruntime")
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        proto = onnx.load(path, format="protobuf")
        if any("quantize" in node.op_type.lower() for node in proto.graph.node):
            # The kernels that it would put in place of these round float inputs to 8 bits, or saturate.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        _ask_for_full_accuracy(proto.graph.node)
        made = {name for node in proto.graph.node for name in node.output if name and name in inner}
        more = sorted(made - {output.name for output in proto.graph.output})
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in more)
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
        values = session.run(None, dict(inputs))
    except Exception as error:  # Its errors have no base class of their own.
        raise KernwrightError(f"onnxruntime cannot run {path}: {error}") from None
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def _ask_for_full_accuracy(nodes: Iterable[Any]) -> None:
    """A MatMulNBits may allow its input to be rounded to 8 bits, which onnxruntime then does and we do not."""
    for attribute in (own for node in nodes if node.op_type == "MatMulNBits" for own in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0


def error_of(got: HostArray, expected: HostArray) -> float:
    """The largest difference, as a share of the expected range, zero included. What is not finite must match."""
    got, expected = got.astype(np.float64).reshape(-1), expected.astype(np.float64).reshape(-1)
    finite = np.isfinite(expected)
    if got.size != expected.size or not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    got, expected = got[finite], expected[finite]
    extent = expected.max(initial=0) - expected.min(initial=0)
    return float(np.abs(got - expected).max(initial=0) / (extent or 1)) if np.isfinite(got).all() else np.inf
