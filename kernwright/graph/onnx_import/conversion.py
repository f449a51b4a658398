"""From an OnnxGraph to a Graph, or to one error that lists everything in the way."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_args, get_origin

import numpy as np

from kernwright.core.dtypes import F16, F32, HostArray
from kernwright.core.errors import InvalidArgumentError, UnsupportedError
from kernwright.core.problem import Op
from kernwright.core.tensor import TensorSpec
from kernwright.graph.ir import Graph, Length, Value
from kernwright.graph.onnx_import import (  # noqa: F401  They fill the table.
    attention,
    constants,
    movement,
    norms,
    qlinear,
    recurrent,
    resampling,
    windows,
)
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import CONVERTERS, OF_SHAPE, Converter, Fixed, Padded, parameters_of
from kernwright.graph.onnx_import.custom import converter_for
from kernwright.graph.onnx_import.inputs import UndecidedError, input_shapes
from kernwright.graph.onnx_import.lengths import Extents, Operand, extents_after, with_lengths
from kernwright.graph.onnx_import.model import Input, OnnxGraph, OnnxNode
from kernwright.graph.onnx_import.settings import is_setting, needed_by_value

_FIRST_OPSET = 7
_NAMES_SHOWN = 5
_WAYS_OUT = (
    "Ways out: give a node's type a kernel of your own with custom_ops=, or stop before the node with outputs=, "
    "or --outputs, and do the rest in your program."
)

Values = dict[str, Value | Padded]


def settings_of(model: OnnxGraph, custom: Mapping[str, Op]) -> list[str]:
    """The inputs that `convert` needs the values of."""
    needed = needed_by_value(model, custom)
    return [entry.name for entry in model.inputs if is_setting(entry, needed)]


def convert(model: OnnxGraph, shapes: Any, settings: Mapping[str, HostArray], custom: Mapping[str, Op]) -> Graph:
    conversion = _Conversion(model, custom)
    try:
        known, undecided = input_shapes(model.inputs, shapes), None
    except InvalidArgumentError as error:
        # What no shape would cure is reported first.
        known, undecided = {}, error
    inputs = [conversion.add_input(entry, known.get(entry.name), settings.get(entry.name)) for entry in model.inputs]
    conversion.add_all(model)
    if conversion.obstacles:
        raise UnsupportedError(_report(model, conversion.obstacles))
    if undecided:
        raise undecided
    if missing := [name for name in settings_of(model, custom) if name not in settings]:
        raise UndecidedError(
            f"the values of the input {missing[0]!r} decide shapes, so the model is compiled when Model.run is given "
            "them; for anything else, make that input a constant of the model"
        )
    outputs, lengths = _outputs({name: conversion.values[name] for name in model.outputs})
    graph = Graph(tuple(value.tensor for value in inputs if value), outputs, (), lengths)
    return graph.with_nodes(conversion.builder.nodes)


def _outputs(results: Values) -> tuple[dict[str, Value], dict[str, Length]]:
    outputs = {name: own.value if isinstance(own, Padded) else own for name, own in results.items()}
    names, lengths = dict[Value, str](), {}
    for name, own in results.items():
        if isinstance(own, Padded):
            lengths[name] = Length(own.axis, names.setdefault(own.length, f"the length of {name}"))
    return outputs | {name: count for count, name in names.items()}, lengths


class _Conversion:
    """Goes on past an obstacle. The steps that follow one have no shapes, and get the checks that need none."""

    def __init__(self, model: OnnxGraph, custom: Mapping[str, Op]) -> None:
        self.builder = Builder(model)
        self.values: Values = {}
        #: The names of the nodes that have each fault.
        self.obstacles: dict[str, list[str]] = {}
        self._custom = {key: converter_for(op) for key, op in custom.items()}
        self._needed = needed_by_value(model, custom)
        #: As constants, what follows from settings and from padded shapes. They serve only where a constant is a must.
        self._settled: dict[str, Value | Extents] = {}
        #: The tensors that are certainly not constants.
        self._varying = set[str]()
        self._used = set(_reads(model))

    def add_input(self, entry: Input, shape: tuple[int, ...] | None, setting: HostArray | None) -> Value | None:
        if not is_setting(entry, self._needed):
            self._varying.add(entry.name)
        if entry.dtype is None or not (entry.dtype in (F16, F32) or entry.dtype.kind in "iub"):
            kind = "not a tensor" if entry.dtype is None else f"of type {entry.dtype.name}"
            fault = f"an input is {kind}; expected float32, float16, bool or an integer"
            self.obstacles.setdefault(fault, []).append(entry.name)
        elif shape is not None:
            value = self.values[entry.name] = Value.new(entry.name, TensorSpec(shape, entry.dtype).shape, entry.dtype)
            if setting is not None:
                self._settled[entry.name] = Value.constant(entry.name, setting, entry.dtype)
            if 0 in shape:
                self.values[entry.name] = Value.constant(entry.name, np.empty(shape, entry.dtype))
                self._varying.discard(entry.name)
            return value
        return None

    def add_all(self, model: OnnxGraph) -> None:
        self.values.update({name: Value.constant(name, data) for name, data in model.weights.items()})
        for step in model.steps:
            (self._add_if if step.op == "If" and step.key_in(self._custom) is None else self._add)(step)

    def _constant(self, name: str) -> Value | Extents | None:
        value = self._settled.get(name) or self.values.get(name)
        return value if isinstance(value, Extents) or (isinstance(value, Value) and value.is_constant) else None

    def _add_if(self, step: OnnxNode) -> None:
        """Exporters branch on shapes, as when they squeeze an axis. Only the branch taken is kept."""
        name = step.inputs[0] if step.inputs else ""
        condition = self._constant(name)
        is_false = isinstance(condition, Value) and not condition.data.all()
        branch = step.attributes.get("else_branch" if is_false else "then_branch")
        if not (
            name and isinstance(branch, OnnxGraph) and not branch.inputs and len(branch.outputs) == len(step.outputs)
        ):
            self._blame(step, ["it needs a condition, and two branches with its number of outputs"])
        elif name in self._varying or isinstance(condition, Extents):
            self._blame(step, ["its condition must be a constant, or follow from shapes and constants"])
            self._varying.update(filter(None, step.outputs))
        elif condition is not None:
            values, settled, varying = dict(self.values), dict(self._settled), set(self._varying)
            self.add_all(branch)
            ends = list(zip(step.outputs, branch.outputs, strict=True))
            self.values = values | {outer: self.values[inner] for outer, inner in ends if inner in self.values}
            self._settled = settled | {outer: self._settled[inner] for outer, inner in ends if inner in self._settled}
            self._varying = varying | {outer for outer, inner in ends if outer and inner in self._varying}

    def _blame(self, step: OnnxNode, faults: list[str]) -> None:
        for fault in faults:
            self.obstacles.setdefault(f"{_printable(step.op)}: {fault}", []).append(step.name)

    def _add(self, step: OnnxNode) -> None:
        key = step.key_in(self._custom)
        converter = CONVERTERS.get(step.op) if key is None else self._custom[key]
        faults = [] if key is not None else list(self._faults(step, converter))
        if converter and not faults and self._is_ready(step, converter):
            try:
                self._convert(step, converter)
                if not self._needed.isdisjoint(step.outputs):
                    self._settle(step, converter)
            except InvalidArgumentError as error:
                faults.append(str(error))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                # An attribute or a constant may be of any type and length.
                faults.append(f"its inputs and attributes are not valid ({error})")
        self._blame(step, faults)
        self._note_what_varies(step)

    def _is_ready(self, step: OnnxNode, converter: Converter) -> bool:
        fixed = [name for name, _ in _fixed_inputs(step, converter)]
        return all(name in self.values for name in step.inputs if name) and all(map(self._constant, fixed))

    def _note_what_varies(self, step: OnnxNode) -> None:
        varies = step.op not in OF_SHAPE and not self._varying.isdisjoint(step.inputs)
        # Until a setting has its value, what follows from it is not yet a constant.
        settled = all(name in self._varying or name not in self.values or self._constant(name) for name in step.inputs)
        for name in filter(None, step.outputs):
            if not self._constant(name) and (varies or (settled and name in self.values)):
                self._varying.add(name)

    def _faults(self, step: OnnxNode, converter: Converter | None) -> Iterator[str]:
        if converter is None:
            yield "the operator is not supported"
            return
        if step.op == "PRelu" and self.builder.opset < _FIRST_OPSET:
            yield f"it is supported from opset {_FIRST_OPSET}, before which its slope broadcast by another rule"
        parameters = parameters_of(converter)
        for name, value in step.attributes.items():
            if name not in parameters:
                yield f"the attribute {name!r} is not supported"
            elif get_origin(allowed := parameters[name].annotation) is Literal and not (
                isinstance(value, str | int) and value in get_args(allowed)
            ):
                yield f"{name}={value!r:.40} is not supported, only {' or '.join(map(repr, get_args(allowed)))}"
        for name, parameter in _fixed_inputs(step, converter):
            if name in self._varying:
                yield f"its input {parameter!r} must be a constant, or follow from shapes and constants"
        if converter.__annotations__["return"] is Value and self._used.intersection(step.outputs[1:]):
            yield "only its first output is supported"
        if step.op in ("Conv", "ConvTranspose") and windows.spatial_rank(step, self.values) > 2:
            yield "only 1-D and 2-D convolutions are supported"

    def _convert(self, step: OnnxNode, converter: Converter) -> None:
        fixed = {name for name, _ in _fixed_inputs(step, converter)}
        inputs: list[Operand] = [
            self._constant(name) if name in fixed else self.values.get(name) for name in step.inputs
        ]
        self.builder.begin(step)
        convert = partial(_converted, converter, self.builder)
        has_lengths = any(isinstance(value, Padded | Extents) for value in inputs)
        results = with_lengths(self.builder, inputs, convert) if has_lengths else convert(inputs)
        if self._used.intersection(step.outputs[len(results) :]):
            raise UnsupportedError(f"it has {len(step.outputs)} outputs, and its operator makes {len(results)}")
        for name, result in zip(step.outputs, results, strict=False):
            if name:
                self.values[name] = result
                self.builder.name(result.value if isinstance(result, Padded) else result, name)

    def _settle(self, step: OnnxNode, converter: Converter) -> None:
        inputs: list[Operand] = [self._settled.get(name) or self.values.get(name) for name in step.inputs]
        convert, results = partial(_converted, converter, self.builder), list[Value | Extents]()
        if any(isinstance(value, Padded | Extents) for value in inputs):
            results = extents_after(step, inputs, convert)
        elif not self._settled.keys().isdisjoint(step.inputs):
            results = [result for result in convert(inputs) if isinstance(result, Value)]
        self._settled.update(zip(step.outputs, results, strict=False))


def _converted(converter: Converter, build: Builder, inputs: Sequence[Any]) -> list[Value | Padded]:
    arguments = list(inputs)
    for index, (value, parameter) in enumerate(zip(inputs, parameters_of(converter).values(), strict=False)):
        if value is not None and parameter.annotation is Fixed:
            arguments[index] = value.data
    results = converter(build, *arguments, **build.step.attributes)
    return [results] if isinstance(results, Value | Padded) else list(results)


def _fixed_inputs(step: OnnxNode, converter: Converter) -> list[tuple[str, str]]:
    """The name of each in the model and in the operator."""
    pairs = zip(step.inputs, parameters_of(converter).values(), strict=False)
    return [(name, parameter.name) for name, parameter in pairs if name and parameter.annotation is Fixed]


def _reads(model: OnnxGraph) -> Iterator[str]:
    yield from model.outputs
    for step in model.steps:
        yield from filter(None, step.inputs)
        for branch in step.branches:
            yield from _reads(branch)


def _printable(text: str) -> str:
    return repr(text)[1:-1][:80]


def _report(model: OnnxGraph, obstacles: Mapping[str, list[str]]) -> str:
    lines = [f"{model.name} has parts that Kernwright cannot run:"]
    for fault, names in obstacles.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {fault} (at {', '.join(map(_printable, names[:_NAMES_SHOWN]))}{more})")
    return "\n".join([*lines, _WAYS_OUT])
