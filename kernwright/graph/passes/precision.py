"""Chooses the float type that each tensor is stored in. Kernels compute in f32 whatever that is.

In f16, products take halves, and so they and the operators that lead to them write halves. All else stays f32: what
goes from one expression to another, what a softmax or a comparison reads, masks, and weights that f16 cannot hold.
"""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from kernwright.api.describing import signature_of
from kernwright.core.dtypes import F16, F32, FLOATS, DType, HostArray
from kernwright.core.errors import invalid
from kernwright.core.expression import CONSTANT, nodes_of, reduces
from kernwright.graph.computes import copy_node
from kernwright.graph.index_map import IndexMap
from kernwright.graph.ir import Call, Compute, Graph, Node, Tensor, Value

#: Their error grows with the size of their operand, so its relative precision is not enough.
_AMPLIFYING = ("exp", "sin", "cos", "tan")
_HALF = np.finfo(F16)


def with_precision(graph: Graph, dtype: DType | None, keep_f32: Collection[str], arithmetic: str) -> Graph:
    """`dtype` replaces the model's own float types. The graph's inputs and outputs keep theirs."""
    return _Converter(graph, _Needs(graph, dtype, _layers_named(graph, keep_f32)), arithmetic).graph()


def _layers_named(graph: Graph, patterns: Collection[str]) -> set[Node]:
    found: set[Node] = set()
    for pattern in patterns:
        exact = [node for node in graph.nodes if pattern in node.names]
        if not (nodes := exact or [node for node in graph.nodes if fnmatchcase(node.name, pattern)]):
            raise invalid(
                "a layer to keep in f32", pattern, "the name of one of the model's layers, or a pattern with *"
            )
        found.update(nodes)
    return found


def _reached_from(graph: Graph, kept: set[Node]) -> set[Tensor]:
    """What the kept layers write, and what is made of that up to the next product or reduction."""
    reached: set[Tensor] = set()
    for node in graph.nodes:
        is_product = isinstance(node, Call) and node.op.is_product
        passed_on = (
            [node.inputs[name].tensor for name in node.operands]
            if isinstance(node, Call) and is_product
            else node.reads
        )
        if node in kept:
            reached.update(node.writes)
        elif not reached.isdisjoint(passed_on):
            ends = [reduces([own]) for own in node.results] if isinstance(node, Compute) else [False] * len(node.writes)
            reached.update(tensor for tensor, is_end in zip(node.writes, ends, strict=True) if not is_end)
    return reached


def _typed_inputs(node: Node) -> dict[str, Value]:
    """The float inputs that must all have the type that the node runs in."""
    if isinstance(node, Compute):
        return {}
    inputs = node.arguments if isinstance(node, Call) else node.inputs
    free = node.op.wide_inputs if isinstance(node, Call) else ()
    return {name: value for name, value in inputs.items() if value.dtype in FLOATS and name not in free}


def _stores_any_type(node: Node) -> bool:
    return isinstance(node, Compute) or (isinstance(node, Call) and node.op.takes_epilogue)


def _is_custom(node: Node) -> bool:
    return isinstance(node, Call) and not node.op.built_in


def _fits_in_half(data: HostArray) -> bool:
    """Not too large, and not so small that most of its values would be subnormal."""
    if data.dtype == F16:
        return True
    largest = max(float(data.max(initial=0)), -float(data.min(initial=0)))
    return largest == 0 or 8 * float(_HALF.tiny) <= largest <= float(_HALF.max)


class _Needs:
    """What the readers of each tensor need, worked out from the last node back."""

    def __init__(self, graph: Graph, dtype: DType | None, kept: set[Node]) -> None:
        self._dtype, self._kept = dtype, kept
        #: These may be beyond the range of f16.
        self._large = _reached_from(graph, kept)
        results = [value.tensor for value in graph.outputs.values()]
        self.half = {tensor for tensor in results if tensor.dtype == F16}
        self.wide = {tensor for tensor in results if tensor.dtype == F32}
        #: The type that a node runs in. The others follow their inputs.
        self.types: dict[Node, DType] = {}
        for node in reversed(graph.nodes):
            if isinstance(node, Compute):
                self.wide.update(node.reads if node in kept or self._needs_precise_inputs(node) else ())
            elif not _is_custom(node):
                self._add(node)

    def allows_half(self, tensor: Tensor) -> bool:
        return (self._dtype or tensor.dtype) == F16 and tensor not in self._large

    def _needs_precise_inputs(self, node: Compute) -> bool:
        decides = any(result.dtype != F32 for result in node.results)
        return decides or any(step.function in _AMPLIFYING for step in nodes_of(node.results))

    def _add(self, node: Node) -> None:
        tensors = [value.tensor for value in _typed_inputs(node).values()]
        if isinstance(node, Call):
            self.wide.update(value.tensor for name, value in node.arguments.items() if name in node.op.wide_inputs)
        if (dtype := self._type_of(node, tensors)) is not None:
            self.types[node] = dtype
            (self.half if dtype == F16 else self.wide).update(tensors)

    def _type_of(self, node: Node, inputs: list[Tensor]) -> DType | None:
        if node in self._kept or not all(map(self.allows_half, inputs)):
            return F32
        if not all(_fits_in_half(tensor.data) for tensor in inputs if tensor.data is not None):
            return F32
        if isinstance(node, Call) and node.op.is_product:
            return F16
        decides = any(tensor.dtype not in FLOATS for tensor in node.writes)
        if decides or (not _stores_any_type(node) and not self.wide.isdisjoint(node.writes)):
            return F32
        return None if self.half.isdisjoint(node.writes) else F16


class _Converter:
    def __init__(self, graph: Graph, needs: _Needs, arithmetic: str) -> None:
        self._graph, self._needs, self._arithmetic = graph, needs, arithmetic
        self._nodes: list[Node] = []
        #: Each old tensor as it is first stored, and as it is in each type.
        self._stored: dict[Tensor, Tensor] = {}
        self._converted: dict[tuple[Tensor, DType], Tensor] = {}

    def graph(self) -> Graph:
        for node in self._graph.nodes:
            self._nodes.append(self._node(node))
        outputs = {name: self._value(value, name, value.dtype) for name, value in self._graph.outputs.items()}
        return replace(self._graph, outputs=outputs, nodes=tuple(self._nodes))

    def _node(self, node: Node) -> Node:
        typed = _typed_inputs(node)
        given = {self._stored.get(value.tensor, value).dtype for value in typed.values() if not value.is_constant}
        dtype = self._needs.types.get(node, F32 if F32 in given else F16)
        inputs = {
            name: self._value(value, node.name, self._input_type(node, name, dtype, name in typed))
            for name, value in node.inputs.items()
        }
        for tensor in node.writes:
            is_free = tensor.dtype in FLOATS and not _is_custom(node)
            self._stored[tensor] = replace(tensor, dtype=self._output_type(node, tensor, dtype)) if is_free else tensor
        outputs = tuple(Value(self._stored[value.tensor], value.map) for value in node.outputs)
        if isinstance(node, Call) and node.op.built_in and "arithmetic" in signature_of(node.op).parameters:
            node = replace(node, params={**node.params, "arithmetic": self._arithmetic})
        return replace(node, inputs=inputs, outputs=outputs)

    def _input_type(self, node: Node, name: str, dtype: DType, is_typed: bool) -> DType | None:
        """None for an input that is taken as it comes."""
        value = node.inputs[name]
        if _is_custom(node) or value.dtype not in FLOATS:
            return value.dtype
        if is_typed:
            return dtype
        return F32 if dtype == F32 and isinstance(node, Call) and name in node.arguments else None

    def _output_type(self, node: Node, tensor: Tensor, dtype: DType) -> DType:
        needs = self._needs
        if not _stores_any_type(node):
            return dtype
        if tensor in needs.wide or not needs.allows_half(tensor):
            return F32
        if tensor in needs.half:
            return F16
        return dtype if isinstance(node, Call) and not _adds_large_constants(node) else F32

    def _value(self, value: Value, reader: str, dtype: DType | None) -> Value:
        tensor = self._stored.get(value.tensor, value.tensor)
        if dtype is None or dtype == tensor.dtype:
            return Value(tensor, value.map)
        if (tensor, dtype) not in self._converted:
            self._converted[tensor, dtype] = self._cast(tensor, reader, dtype)
        return Value(self._converted[tensor, dtype], value.map)

    def _cast(self, tensor: Tensor, reader: str, dtype: DType) -> Tensor:
        if tensor.data is not None:
            return Value.constant(tensor.name, tensor.data, dtype).tensor
        target = Value.new(tensor.name, tensor.shape, dtype)
        if tensor.size:
            self._nodes.append(copy_node(reader, Value(tensor, IndexMap.dense(tensor.shape)), target))
            return target.tensor
        return Value.constant(tensor.name, np.empty(tensor.shape, dtype)).tensor


def _adds_large_constants(call: Call) -> bool:
    numbers = [abs(step.value) for step in nodes_of([call.epilogue]) if step.function == CONSTANT]
    arrays = [
        value.tensor.data for name, value in call.inputs.items() if name in (*call.operands, *call.op.wide_inputs)
    ]
    numbers += [float(np.abs(array).max(initial=0)) for array in arrays if array is not None]
    return any(float(_HALF.max) < number < np.inf for number in numbers)
