"""From a graph to problems over places in memory. What only rearranges a tensor becomes a view where it can."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernwright.api.describing import signature_of
from kernwright.core.errors import InvalidArgumentError
from kernwright.core.problem import OUTPUT, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.graph.ir import Graph, Node, Value
from kernwright.graph.passes.places import Place, Storage
from kernwright.operators import REGISTRY

_CHANNELS_LAST = (0, 2, 3, 1)
#: These treat all axes alike, so they are given their tensors in memory order, where those are dense.
_ANY_ORDER = ("elementwise", "cast", "pad", "softmax", "reduce_mean")
#: An image of so few channels is read one element at a time in either layout, so a copy would gain nothing.
_FEW_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Step:
    """One problem of a network."""

    name: str
    problem: Problem
    #: By the problem's names for its tensors.
    places: Mapping[str, Place]
    #: The node that it computes, and where the result is, in the model's order of axes. A copy has neither.
    node: Node | None = None
    result: Place | None = None


@dataclass(frozen=True)
class Schedule:
    layout: str
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    steps: tuple[Step, ...]


def lower(graph: Graph, layout: str) -> Schedule:
    return _Lowering(graph, layout).schedule()


def takes_layout(node: Node) -> bool:
    return node.op in REGISTRY and "layout" in signature_of(REGISTRY[node.op]).parameters


class _Lowering:
    def __init__(self, graph: Graph, layout: str) -> None:
        self._graph, self._layout = graph, layout
        self._channels_last = _images(graph) if layout == "NHWC" else set()
        self._places: dict[Value, Place] = {}
        #: Where a later concat, or the caller, would like to find a value.
        self._wishes: dict[Value, Place] = {}
        self._weights: dict[tuple[Value, tuple[int, ...]], Place] = {}
        self._copies: set[tuple[Place, Place]] = set()
        self._reordered: dict[Value, Place] = {}
        self._steps: list[Step] = []

    def schedule(self) -> Schedule:
        graph = self._graph
        inputs = tuple(Storage("input", TensorSpec(value.shape, value.dtype)) for value in graph.inputs)
        outputs = tuple(Storage("output", TensorSpec(value.shape, value.dtype)) for value in graph.outputs.values())
        self._places.update(zip(graph.inputs, map(Place.of, inputs), strict=True))
        for value, storage in zip(graph.outputs.values(), outputs, strict=True):
            self._wish(value, Place.of(storage))
        for node in reversed(graph.nodes):
            self._pass_wish_back(node)
        for node in graph.nodes:
            self._places[node.output] = self._lowered(node)
        for (name, value), storage in zip(graph.outputs.items(), outputs, strict=True):
            self._copy(name, self._place(value), Place.of(storage))
        return Schedule(self._layout, inputs, outputs, tuple(self._steps))

    def _order(self, value: Value) -> tuple[int, ...]:
        return _CHANNELS_LAST if value in self._channels_last else tuple(range(len(value.shape)))

    def _wish(self, value: Value, place: Place | None) -> None:
        """A kernel that stored across its own layout would lose more than a copy costs."""
        if place is not None and place.lies_in(self._order(value)):
            self._wishes.setdefault(value, place)

    def _home(self, value: Value) -> Place:
        return self._wishes.get(value) or Place.fresh(value.shape, value.dtype, self._order(value))

    def _pass_wish_back(self, node: Node) -> None:
        if node.op == "reshape" and node.output in self._wishes:
            self._wish(node.inputs["x"], self._wishes[node.output].reshaped(node.inputs["x"].shape))
        elif node.op == "concat":
            whole = self._wishes.get(node.output) or self._side_by_side(node) or self._home(node.output)
            self._wishes[node.output] = whole
            for value, part in _parts(node, whole):
                self._wish(value, part)

    def _side_by_side(self, node: Node) -> Place | None:
        """The place of a concat whose parts a later one has already put next to each other, as in a dense block."""
        first, *others = (self._wishes.get(value) for value in node.inputs.values())
        if first is None:
            return None
        axis, strides = node.params["axis"], list(first.strides)
        if others and others[0] is not None and first.shape[axis] == 1:
            strides[axis] = others[0].offset - first.offset
        whole = first.seen_as(node.output.shape, strides)
        fits = strides[axis] > 0 and all(self._wishes.get(value) == part for value, part in _parts(node, whole))
        return whole if fits else None

    def _place(self, value: Value, order: Sequence[int] | None = None) -> Place:
        """With its axes in this order, after broadcasting has added any. A constant is stored that way."""
        order = tuple(range(len(value.shape)) if order is None else order)
        if value.data is None:
            return self._places[value].widened(len(order)).permuted(order)
        if (value, order) not in self._weights:
            data = value.data.reshape((1,) * (len(order) - len(value.shape)) + value.shape).transpose(order)
            storage = Storage("weights", TensorSpec(data.shape, value.dtype), np.asarray(data, value.dtype, order="C"))
            self._weights[value, order] = Place.of(storage)
        return self._weights[value, order]

    def _lowered(self, node: Node) -> Place:
        if node.op == "reshape":
            return self._reshaped(node)
        if node.op == "transpose":
            return self._place(node.inputs["x"]).permuted(node.params["axes"])
        if node.op == "slice":
            return _sliced(self._place(node.inputs["x"]), node.params)
        whole = self._home(node.output)
        if node.op == "concat":
            for value, part in _parts(node, whole):
                self._copy(node.name, self._place(value), part)
        else:
            self._compute(node, whole)
        return whole

    def _reshaped(self, node: Node) -> Place:
        source, output = self._place(node.inputs["x"]), node.output
        if view := source.reshaped(output.shape):
            return view
        target = self._home(output)
        if not target.reshaped(source.shape):
            target = Place.fresh(output.shape, output.dtype, range(len(output.shape)))
        self._copy(node.name, source, target.reshaped(source.shape) or target)
        return target

    def _copy(self, name: str, source: Place, target: Place) -> None:
        if source == target or 0 in source.shape or (source, target) in self._copies:
            return
        self._copies.add((source, target))
        places = {"x": source.permuted(source.order).widened(1), OUTPUT: target.permuted(target.order).widened(1)}
        axes = tuple(map(source.order.index, target.order)) or (0,)
        self._steps.append(Step(name, _problem("transpose", places, {"axes": axes}), places))

    def _compute(self, node: Node, result: Place) -> None:
        params, order = dict(node.params), None
        if takes_layout(node):
            order = self._order(node.output)
            params["layout"] = "NHWC" if order == _CHANNELS_LAST else "NCHW"
            places = {name: self._image(node, value, order) for name, value in node.inputs.items()}
        else:
            if node.op in _ANY_ORDER and self._order(node.output) == _CHANNELS_LAST:
                order, params = _CHANNELS_LAST, _for_channels_last(node)
            places = {name: self._place(value, order) for name, value in node.inputs.items()}
        places[OUTPUT] = result if order is None else result.permuted(order)
        try:
            self._steps.append(Step(node.name, _problem(node.op, places, params), places, node, result))
        except InvalidArgumentError as error:
            raise type(error)(f"the layer {node.name!r} ({node.op}): {error}") from None

    def _image(self, node: Node, value: Value, order: Sequence[int]) -> Place:
        """A convolution reads each element many times, so for it an image in the wrong order is copied first."""
        if len(value.shape) != len(order):
            return self._place(value)
        if node.op != "conv2d" or value.data is not None or value.shape[1] <= _FEW_CHANNELS:
            return self._place(value, order)
        place = self._place(value)
        if not place.lies_in(order):
            target = self._reordered.setdefault(value, Place.fresh(value.shape, value.dtype, order))
            self._copy(node.name, place, target)
            place = target
        return place.permuted(order)


def _images(graph: Graph) -> set[Value]:
    """The tensors that follow the layout: those of rank 4 from the first operator on images onward."""
    reached, images = set[Value](), set[Value]()
    for node in graph.nodes:
        if takes_layout(node) or not reached.isdisjoint(node.inputs.values()):
            reached.add(node.output)
            if len(node.output.shape) == 4 and node.op != "gemm":
                images.add(node.output)
    return images


def _problem(operator: str, places: Mapping[str, Place], params: Mapping[str, Any]) -> Problem:
    op = REGISTRY[operator]
    problem = op.problem(**{name: place.spec for name, place in places.items() if name != OUTPUT}, **params)
    output = places[OUTPUT].spec
    assert (problem.output.shape, problem.output.dtype) == (output.shape, output.dtype), (problem, output)
    constants = (name for name in op.packable if name in problem.inputs and places[name].storage.role == "weights")
    return replace(problem, output=output, constants=tuple(constants))


def _parts(concat: Node, whole: Place) -> list[tuple[Value, Place]]:
    axis, values = concat.params["axis"], list(concat.inputs.values())
    edges = itertools.pairwise(itertools.accumulate((value.shape[axis] for value in values), initial=0))
    return [(value, whole.cut(axis, range(*edge))) for value, edge in zip(values, edges, strict=True)]


def _sliced(place: Place, params: Mapping[str, Any]) -> Place:
    for axis, bounds in enumerate(zip(params["starts"], params["stops"], params["steps"], strict=True)):
        place = place.cut(axis, range(place.shape[axis])[slice(*bounds)])
    return place


def _for_channels_last(node: Node) -> dict[str, Any]:
    params = dict(node.params)
    if node.op == "softmax":
        params["axis"] = _CHANNELS_LAST.index(params.get("axis", -1) % 4)
    elif node.op == "reduce_mean":
        params["axes"] = tuple(sorted(_CHANNELS_LAST.index(axis % 4) for axis in params["axes"]))
    elif node.op == "pad":
        params.update({side: tuple(params[side][axis] for axis in _CHANNELS_LAST) for side in ("before", "after")})
    return params
