"""From a OnnxGraph to a Graph, or to one error that lists everything in the way."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

from kernwright.core.dtypes import FLOATS
from kernwright.core.errors import InvalidArgumentError, UnsupportedError
from kernwright.graph.ir import Graph, Node, Value
from kernwright.graph.onnx_import import arithmetic, constants, layers, movement  # noqa: F401  They fill the table.
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import CONVERTERS, Fixed
from kernwright.graph.onnx_import.inputs import input_shapes
from kernwright.graph.onnx_import.model import OnnxGraph, OnnxNode

_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "ConvInteger", "MatMulInteger", "MatMulNBits")
#: Their results are constants whatever their inputs are.
_OF_SHAPE = ("Shape", "Size")
_NAMES_SHOWN = 5


def convert(model: OnnxGraph, shapes: Any) -> Graph:
    conversion = _Conversion(model)
    try:
        known, unknown_shape = input_shapes(model.inputs, shapes), None
    except InvalidArgumentError as error:
        # What no shape would cure is reported first.
        known, unknown_shape = {}, error
    for entry in model.inputs:
        if entry.dtype is None or entry.dtype not in FLOATS:
            kind = "not a tensor" if entry.dtype is None else f"of type {entry.dtype.name}"
            conversion.obstacles.setdefault(f"an input is {kind}; expected float32 or float16", []).append(entry.name)
        elif entry.name in known:
            conversion.values[entry.name] = Value(entry.name, known[entry.name], entry.dtype)
    conversion.add_all(model)
    if conversion.obstacles:
        raise UnsupportedError(_report(model, conversion.obstacles))
    if unknown_shape:
        raise unknown_shape
    inputs = tuple(conversion.values[entry.name] for entry in model.inputs)
    outputs = {name: conversion.values[name] for name in model.outputs}
    return Graph(inputs, outputs, _live(conversion.builder.nodes, outputs))


class _Conversion:
    """Goes on past an obstacle. The steps that follow one have no shapes, and get the checks that need none."""

    def __init__(self, model: OnnxGraph) -> None:
        self.builder = Builder(model)
        self.values: dict[str, Value] = {}
        #: The names of the nodes that have each fault.
        self.obstacles: dict[str, list[str]] = {}
        #: The tensors that are certainly not constants.
        self._varying = {entry.name for entry in model.inputs}
        self._used = set(_reads(model))

    def add_all(self, model: OnnxGraph) -> None:
        self.values.update({name: Value(name, data.shape, data.dtype, data) for name, data in model.weights.items()})
        for step in model.steps:
            (self._add_if if step.op == "If" else self._add)(step)

    def _add_if(self, step: OnnxNode) -> None:
        """PyTorch's old exporter branches on shapes, as when it squeezes an axis. Only the branch taken is kept."""
        name = step.inputs[0] if step.inputs else ""
        condition = self.values[name].data if name in self.values else None
        branch = step.attributes.get("then_branch" if condition is None or condition.all() else "else_branch")
        if not (
            name and isinstance(branch, OnnxGraph) and not branch.inputs and len(branch.outputs) == len(step.outputs)
        ):
            self._blame(step, ["it needs a condition, and two branches with its number of outputs"])
        elif name in self._varying:
            self._blame(step, ["its condition must be a constant, or follow from shapes and constants"])
            self._varying.update(filter(None, step.outputs))
        elif condition is not None:
            outside, varying = dict(self.values), set(self._varying)
            self.add_all(branch)
            ends = list(zip(step.outputs, branch.outputs, strict=True))
            self.values = outside | {outer: self.values[inner] for outer, inner in ends if inner in self.values}
            self._varying = varying | {outer for outer, inner in ends if outer and inner in self._varying}

    def _blame(self, step: OnnxNode, faults: list[str]) -> None:
        for fault in faults:
            self.obstacles.setdefault(f"{_printable(step.op)}: {fault}", []).append(step.name)

    def _add(self, step: OnnxNode) -> None:
        faults = list(self._faults(step))
        if not faults and all(name in self.values for name in step.inputs if name):
            try:
                self._convert(step)
            except InvalidArgumentError as error:
                faults.append(str(error))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                # An attribute or a constant may be of any type and length.
                faults.append(f"its inputs and attributes are not valid ({error})")
        self._blame(step, faults)
        varies = step.op not in _OF_SHAPE and not self._varying.isdisjoint(step.inputs)
        for name in filter(None, step.outputs):
            if self.values[name].data is None if name in self.values else varies:
                self._varying.add(name)

    def _faults(self, step: OnnxNode) -> Iterator[str]:
        if step.op not in CONVERTERS:
            quantized = any(mark in step.op for mark in _QUANTIZED)
            yield "quantized networks are not yet supported" if quantized else "the operator is not supported"
            return
        parameters = _parameters(step.op)
        for name, value in step.attributes.items():
            if name not in parameters:
                yield f"the attribute {name!r} is not supported"
            elif get_origin(allowed := parameters[name].annotation) is Literal and not (
                isinstance(value, str | int) and value in get_args(allowed)
            ):
                yield f"{name}={value!r:.40} is not supported, only {' or '.join(map(repr, get_args(allowed)))}"
        for name, parameter in zip(step.inputs, parameters.values(), strict=False):
            if parameter.annotation is Fixed and name in self._varying:
                yield f"its input {parameter.name!r} must be a constant, or follow from shapes and constants"
        if step.op != "Split" and self._used.intersection(step.outputs[1:]):
            yield "only its first output is supported"
        if step.op == "Conv" and layers.spatial_rank(step, self.values) > 2:
            yield "only 1-D and 2-D convolutions are supported"

    def _convert(self, step: OnnxNode) -> None:
        arguments: list[Any] = [self.values[name] if name else None for name in step.inputs]
        for index, (value, parameter) in enumerate(zip(arguments, _parameters(step.op).values(), strict=False)):
            if value is not None and parameter.annotation is Fixed:
                arguments[index] = value.data
        self.builder.begin(step)
        results = CONVERTERS[step.op](self.builder, *arguments, **step.attributes)
        for name, value in zip(step.outputs, [results] if isinstance(results, Value) else results, strict=False):
            self.values[name] = self.builder.named(value, name)


def _reads(model: OnnxGraph) -> Iterator[str]:
    yield from model.outputs
    for step in model.steps:
        yield from filter(None, step.inputs)
        for branch in step.attributes.values():
            if isinstance(branch, OnnxGraph):
                yield from _reads(branch)


@cache
def _parameters(op: str) -> dict[str, inspect.Parameter]:
    """Without the builder."""
    return dict(list(inspect.signature(CONVERTERS[op]).parameters.items())[1:])


def _live(nodes: Mapping[Value, Node], outputs: Mapping[str, Value]) -> tuple[Node, ...]:
    """Drops what was needed only for its shape."""
    needed = set(outputs.values())
    for node in reversed(list(nodes.values())):
        if node.output in needed:
            needed.update(node.inputs.values())
    return tuple(node for node in nodes.values() if node.output in needed)


def _printable(text: str) -> str:
    return repr(text)[1:-1][:80]


def _report(model: OnnxGraph, obstacles: Mapping[str, list[str]]) -> str:
    lines = [f"{model.name} has parts that Kernwright cannot run:"]
    for fault, names in obstacles.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {fault} (at {', '.join(map(_printable, names[:_NAMES_SHOWN]))}{more})")
    return "\n".join(lines)
