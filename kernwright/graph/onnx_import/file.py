"""From a file to a Model."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from kernwright.core.errors import InvalidArgumentError, UnsupportedError
from kernwright.graph.onnx_import.model import Input, Model, Step
from kernwright.graph.onnx_import.tensors import element_type, read_tensor, text

_OWN_DOMAINS = ("", "ai.onnx")
#: Before it, arithmetic broadcast by other rules.
_OLDEST_OPSET = 7
#: Protobuf's own limit.
_LARGEST_FILE = 2**31


def read_model(path: Path) -> Model:
    proto = _parsed(path)
    opset = next((entry.version for entry in proto.opset_import if entry.domain in _OWN_DOMAINS), _OLDEST_OPSET)
    if opset < _OLDEST_OPSET:
        raise UnsupportedError(f"{path} has opset {opset}; the oldest that is supported is {_OLDEST_OPSET}")
    if proto.graph.sparse_initializer:
        raise UnsupportedError(f"{path} has sparse weights, which are not supported")
    try:
        return _model(path, opset, _inlined(proto).graph)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error}") from None


def _parsed(path: Path) -> Any:
    proto = onnx.ModelProto()
    try:
        if not path.is_file():
            raise InvalidArgumentError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        if path.stat().st_size >= _LARGEST_FILE:
            raise InvalidArgumentError(f"{path} is not an ONNX model: those are smaller than 2 GiB")
        proto.ParseFromString(path.read_bytes())
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except DecodeError:
        proto.Clear()
    # A file that is empty, or cut between two fields, parses without complaint.
    if not (proto.graph.output and proto.opset_import):
        raise InvalidArgumentError(f"{path} is not an ONNX model, or is truncated or damaged")
    return proto


def _inlined(proto: Any) -> Any:
    try:
        return onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InvalidArgumentError(f"its functions are not valid ({error})") from None


def _model(path: Path, opset: int, graph: Any) -> Model:
    stored = {text(tensor.name): tensor for tensor in graph.initializer}
    # Old exporters list every weight among the inputs.
    inputs = tuple(_input(entry) for entry in graph.input if text(entry.name) not in stored)
    outputs = tuple(text(entry.name) for entry in graph.output)
    nodes = _needed(list(graph.node), outputs, {*stored, *(entry.name for entry in inputs)})
    steps = tuple(_step(node, path.parent) for node in nodes)
    used = {*outputs, *(name for step in steps for name in step.inputs)}
    weights = {name: read_tensor(tensor, path.parent) for name, tensor in stored.items() if name in used}
    return Model(str(path), opset, inputs, outputs, weights, steps)


def _input(entry: Any) -> Input:
    tensor = entry.type.tensor_type
    dimensions = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else text(axis.dim_param) or "?"
        for axis in tensor.shape.dim
    )
    dtype = element_type(tensor.elem_type) if entry.type.HasField("tensor_type") else None
    return Input(text(entry.name), dtype, dimensions if tensor.HasField("shape") else None)


def _needed(nodes: list[Any], outputs: tuple[str, ...], given: set[str]) -> list[Any]:
    """The nodes that the outputs depend on, in the file's order if they can run in it."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, map(text, node.output)):
            if name in makers or name in given:
                raise InvalidArgumentError(f"the tensor {name!r} is defined twice")
            makers[name] = index
    needs: dict[int, list[int]] = {}
    waiting = list(outputs)
    while waiting:
        name = waiting.pop()
        if name not in makers and name not in given:
            raise InvalidArgumentError(f"the tensor {name!r} is used, but nothing defines it")
        if name in makers and makers[name] not in needs:
            node = nodes[makers[name]]
            reads = [*filter(None, map(text, node.input)), *(inner for inner in _captured(node) if inner in makers)]
            needs[makers[name]] = [makers[read] for read in reads if read in makers]
            waiting += reads
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return [nodes[index] for index in sorted(needs)]
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise InvalidArgumentError("its nodes form a cycle") from None


def _captured(node: Any) -> Iterator[str]:
    """What the branches of an If or the body of a Loop read."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from map(text, inner.input)
            yield from _captured(inner)


def _step(node: Any, folder: Path) -> Step:
    op = text(node.op_type) if node.domain in _OWN_DOMAINS else f"{text(node.domain)}.{text(node.op_type)}"
    inputs, outputs = tuple(map(text, node.input)), tuple(map(text, node.output))
    attributes = {text(attribute.name): _attribute(attribute, folder) for attribute in node.attribute}
    return Step(text(node.name) or next(filter(None, outputs)), op, inputs, outputs, attributes)


def _attribute(attribute: Any, folder: Path) -> Any:
    try:
        value = onnx.helper.get_attribute_value(attribute)
    except ValueError:
        raise InvalidArgumentError(f"the attribute {attribute.name!r} has no value") from None
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value, folder)
    return text(value) if isinstance(value, bytes) else value
