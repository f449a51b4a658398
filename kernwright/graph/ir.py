"""A network with every shape known. Nodes read and write views of tensors, so no node only rearranges one."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.epilogue import RESULT
from kernwright.core.expression import Expr, load, loads_of, reduces
from kernwright.core.problem import Op
from kernwright.core.tensor import TensorSpec
from kernwright.graph.index_map import IndexMap

_WORTH_SHARING = 2**16
_arrays: "weakref.WeakValueDictionary[Any, HostArray]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Tensor:
    """An input, a constant or a node's result. Its shape is the model's own, whatever its memory order will be."""

    #: The model's name for it. It is for messages and tables, and never enters generated code.
    name: str
    shape: tuple[int, ...]
    dtype: DType
    #: The values of a constant, in C order.
    data: HostArray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Value(NamedTuple):
    """A view of a tensor. The map gives positions among the tensor's elements in C order."""

    tensor: Tensor
    map: IndexMap

    @staticmethod
    def new(name: str, shape: Sequence[int], dtype: DType) -> "Value":
        return Value(Tensor(name, tuple(shape), dtype), IndexMap.dense(shape))

    @staticmethod
    def constant(name: str, data: Any, dtype: Any = None) -> "Value":
        array = shared_array(np.asarray(data, dtype, order="C"))
        return Value(Tensor(name, array.shape, array.dtype, array), IndexMap.dense(array.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.map.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    @property
    def data(self) -> HostArray:
        assert self.tensor.data is not None
        return self.map.take(self.tensor.data.reshape(-1))

    @property
    def inverse(self) -> IndexMap | None:
        """From the tensor's elements to the view's, if the view holds each of them once."""
        return self.map.inverse() if self.map.size == self.tensor.size else None

    def seen_through(self, view: IndexMap) -> "Value | None":
        found = self.map.seen_through(view)
        return found and Value(self.tensor, found)

    def reshaped(self, shape: Sequence[int]) -> "Value | None":
        return self.seen_through(IndexMap.dense(shape))

    def permuted(self, axes: Sequence[int]) -> "Value":
        return Value(self.tensor, self.map.permuted(axes))

    def expanded(self, shape: Sequence[int]) -> "Value":
        return Value(self.tensor, self.map.expanded(shape))

    def collapsed(self, axes: Sequence[int] | None = None) -> "Value":
        return Value(self.tensor, self.map.collapsed(axes))


@dataclass(frozen=True, eq=False)
class Node:
    #: The model's nodes that it computes. The first names the layer.
    names: tuple[str, ...]
    inputs: Mapping[str, Value]
    #: Each covers its tensor, which no other node writes.
    outputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(value.tensor for value in self.inputs.values()))

    @property
    def writes(self) -> list[Tensor]:
        return [value.tensor for value in self.outputs]


@dataclass(frozen=True, eq=False)
class Call(Node):
    """A call of an operator, with images in NCHW."""

    op: Op
    params: Mapping[str, Any]
    #: What is made of the operator's result before it is stored. Its operands are inputs of the output's shape.
    epilogue: Expr = load(RESULT)  # noqa: RUF009 (expressions are immutable)

    @property
    def operands(self) -> list[str]:
        return [name for name in loads_of([self.epilogue]) if name != RESULT]

    @property
    def arguments(self) -> dict[str, Value]:
        """The inputs that are the operator's own."""
        operands = self.operands
        return {name: value for name, value in self.inputs.items() if name not in operands}

    @property
    def has_epilogue(self) -> bool:
        return bool(self.epilogue.operands)


@dataclass(frozen=True, eq=False)
class Compute(Node):
    """An expression for each output, at every point of one shape. Its inputs and outputs are plain views of it.

    Reductions run over `axes`. An output that has one value for each row is a view that repeats along them.
    """

    results: tuple[Expr, ...]
    axes: tuple[int, ...] = ()
    #: It tests floats against their own maximum for equality, so they must be loaded and not computed anew each time.
    needs_stored_inputs: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    @property
    def size(self) -> int:
        return self.outputs[0].map.size

    @property
    def is_copy(self) -> bool:
        if len(self.inputs) != 1 or len(self.outputs) != 1 or self.results[0].operands:
            return False
        return next(iter(self.inputs.values())).dtype == self.outputs[0].dtype

    def __post_init__(self) -> None:
        assert reduces(self.results) == bool(self.axes)


@dataclass(frozen=True, eq=False)
class Concat(Node):
    """Joins its inputs in their order. Most often the nodes that make them write straight into its output."""

    axis: int


class Length(NamedTuple):
    """Only so many entries along an axis count, and the rest is padding."""

    axis: int
    #: The graph's output that holds the number.
    output: str


@dataclass(frozen=True)
class Graph:
    """The nodes are in an order in which they can run. An output may also be an input or a constant."""

    inputs: tuple[Tensor, ...]
    #: By the model's names for them, in its order. The counts of `lengths` come last.
    outputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
    #: For the outputs whose length depends on the data.
    lengths: Mapping[str, Length] = field(default_factory=dict)

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        """Less those that no output depends on."""
        needed, kept = {value.tensor for value in self.outputs.values()}, []
        for node in reversed(list(nodes)):
            if not needed.isdisjoint(node.writes):
                needed.difference_update(node.writes)
                needed.update(node.reads)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))

    def writers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.writes}

    def sole_readers(self) -> dict[Tensor, Node]:
        """For the tensors that one node reads, and that are no output."""
        readers: dict[Tensor, Node | None] = {value.tensor: None for value in self.outputs.values()}
        for node in self.nodes:
            readers.update({tensor: None if tensor in readers else node for tensor in node.reads})
        return {tensor: node for tensor, node in readers.items() if node}


def shared_array(array: HostArray) -> HostArray:
    """An equal array that is in use already, if any: a model planned for many shapes holds its weights once."""
    if array.nbytes < _WORTH_SHARING or array.dtype.hasobject:
        return array
    bits = array.reshape(-1).view(np.uint8)
    known = _arrays.setdefault((array.shape, array.dtype, bits[:: bits.size // 256 | 1].tobytes()), array)
    return known if known is array or np.array_equal(known.reshape(-1).view(np.uint8), bits) else array
