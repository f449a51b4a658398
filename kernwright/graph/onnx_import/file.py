"""From a file, or a model in memory, to an OnnxGraph."""

import difflib
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from kernwright.core.errors import InvalidArgumentError, UnsupportedError, invalid
from kernwright.core.model_formats import why_not_onnx
from kernwright.graph.onnx_import.model import Input, OnnxGraph, OnnxNode, custom_key
from kernwright.graph.onnx_import.schema import schema
from kernwright.graph.onnx_import.tensors import element_type, read_tensor, text

_OWN_DOMAINS = ("", "ai.onnx")
#: The last opset whose node tests the converters were held to.
NEWEST_OPSET = 29
#: Protobuf's own limit.
_LARGEST_FILE = 2**31
#: The field that holds each type of attribute, where it is not named as the type is.
_FIELDS = {"float": "f", "int": "i", "string": "s", "tensor": "t", "graph": "g", "type_proto": "tp"}


def read_model(source: Any, outputs: Any = None, custom: Collection[str] = ()) -> OnnxGraph:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    name = str(path or "the model")
    proto = _parsed(name, _file_bytes(path) if path else _own_bytes(source))
    opset = next((entry.version for entry in proto.opset_import if entry.domain in _OWN_DOMAINS), 1)
    if opset > NEWEST_OPSET:
        warnings.warn(
            f"{name} has opset {opset}, and Kernwright knows those up to {NEWEST_OPSET}. Its operators get the meaning "
            "that they had then; `kernwright run --check` compares the results with onnxruntime's",
            stacklevel=2,
        )
    if proto.graph.sparse_initializer:
        raise UnsupportedError(f"{name} has sparse weights, which are not supported")
    wanted = None if outputs is None else _checked_outputs(outputs, proto.graph)
    try:
        return _model(_Origin(name, path, opset), _inlined(proto, custom).graph, set(), wanted)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name} cannot be read: {error}") from None


class _Origin(NamedTuple):
    name: str
    #: Weights in files of their own are found from it. A model in memory has none.
    path: Path | None
    opset: int


def _file_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InvalidArgumentError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        if path.stat().st_size >= _LARGEST_FILE:
            raise InvalidArgumentError(f"{path} is not an ONNX model: those are smaller than 2 GiB")
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None


def _own_bytes(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, Message) or source.DESCRIPTOR.name != "ModelProto":
        raise invalid("source", type(source), "the path of an .onnx file, its bytes, or an onnx.ModelProto")
    return bytes(source.SerializeToString())


def _parsed(name: str, data: bytes) -> Any:
    proto = schema().ModelProto()
    try:
        proto.ParseFromString(data)
    except DecodeError:
        proto.Clear()
    # A file that is empty, or cut between two fields, parses without complaint.
    if not (proto.graph.output and proto.opset_import):
        raise InvalidArgumentError(why_not_onnx(name, data))
    return proto


def _checked_outputs(outputs: Any, graph: Any) -> tuple[str, ...]:
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs) if isinstance(outputs, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise invalid("outputs", outputs, "the names of some of the model's tensors")
    known = [text(entry.name) for entry in (*graph.input, *graph.initializer)]
    known += [text(name) for node in graph.node for name in node.output if name]
    for name in names:
        if name not in known:
            alike = ", ".join(map(repr, difflib.get_close_matches(name, known, cutoff=0)))
            raise invalid("a name in outputs", name, f"a tensor of the model, such as {alike}")
    return names


def _inlined(proto: Any, custom: Collection[str]) -> Any:
    """A function that the user has an operator for stays a node."""
    for function in list(proto.functions):
        if custom_key(text(function.domain), text(function.name), custom):
            proto.functions.remove(function)
    if not proto.functions:
        return proto
    import onnx.inliner

    try:
        return onnx.inliner.inline_local_functions(onnx.ModelProto.FromString(proto.SerializeToString()))
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InvalidArgumentError(f"its functions are not valid ({error})") from None


def _model(origin: _Origin, graph: Any, outer: set[str], wanted: tuple[str, ...] | None = None) -> OnnxGraph:
    """A subgraph may also read the `outer` tensors, those of the graphs around it."""
    stored = {text(tensor.name): tensor for tensor in graph.initializer}
    # Old exporters list every weight among the inputs.
    inputs = tuple(_input(entry) for entry in graph.input if text(entry.name) not in stored)
    outputs = wanted or tuple(text(entry.name) for entry in graph.output)
    given = {*stored, *(entry.name for entry in inputs)}
    nodes = _needed(list(graph.node), outputs, given, outer)
    scope = outer | given | {text(name) for node in nodes for name in node.output}
    steps = tuple(_step(node, origin.path, lambda inner: _model(origin, inner, scope)) for node in nodes)
    used = {*outputs, *(name for node in nodes for name in (*map(text, node.input), *_captured(node)))}
    weights = {name: read_tensor(tensor, origin.path) for name, tensor in stored.items() if name in used}
    return OnnxGraph(origin.name, origin.opset, inputs, outputs, weights, steps)


def _input(entry: Any) -> Input:
    tensor = entry.type.tensor_type
    dimensions = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else text(axis.dim_param) or "?"
        for axis in tensor.shape.dim
    )
    dtype = element_type(tensor.elem_type) if entry.type.HasField("tensor_type") else None
    return Input(text(entry.name), dtype, dimensions if tensor.HasField("shape") else None)


def _needed(nodes: list[Any], outputs: tuple[str, ...], given: set[str], outer: set[str]) -> list[Any]:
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
        if name not in makers and name not in given and name not in outer:
            raise InvalidArgumentError(f"the tensor {name!r} is used, but nothing defines it")
        if name in makers and makers[name] not in needs:
            node = nodes[makers[name]]
            reads = [*filter(None, map(text, node.input)), *_captured(node)]
            needs[makers[name]] = [makers[read] for read in reads if read in makers]
            waiting += reads
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return [nodes[index] for index in sorted(needs)]
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise InvalidArgumentError("its nodes form a cycle") from None


def _captured(node: Any) -> Iterator[str]:
    """What the branches of an If or the body of a Loop read from outside."""
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        reads = [name for inner in graph.node for name in (*inner.input, *_captured(inner))]
        yield from (
            text(name) for name in (*reads, *(entry.name for entry in graph.output)) if name and name not in own
        )


def _step(node: Any, path: Path | None, subgraph: Callable[[Any], OnnxGraph]) -> OnnxNode:
    op = text(node.op_type) if node.domain in _OWN_DOMAINS else f"{text(node.domain)}.{text(node.op_type)}"
    inputs, outputs = tuple(map(text, node.input)), tuple(map(text, node.output))
    attributes = {text(attribute.name): _attribute(attribute, path, subgraph) for attribute in node.attribute}
    return OnnxNode(text(node.name) or next(filter(None, outputs)), op, inputs, outputs, attributes)


def _attribute(attribute: Any, path: Path | None, subgraph: Callable[[Any], OnnxGraph]) -> Any:
    if attribute.ref_attr_name:
        raise InvalidArgumentError(f"the attribute {attribute.name!r} has no value")
    kind = attribute.AttributeType.Name(attribute.type).lower()
    value = getattr(attribute, _FIELDS.get(kind, kind), None)
    if kind == "tensor":
        return read_tensor(value, path)
    if kind == "graph":
        return subgraph(value)
    if kind.endswith("s"):
        return [text(own) if isinstance(own, bytes) else own for own in value or ()]
    return text(value) if isinstance(value, bytes) else value
