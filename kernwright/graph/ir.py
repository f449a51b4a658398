"""A network with every shape known, in the terms of Kernwright's own operators."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernwright.core.dtypes import DType, HostArray


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Its shape is in the model's own order, so an image is NCHW whatever its memory order will be."""

    #: The model's name for it. It is for messages and tables, and never enters generated code.
    name: str
    shape: tuple[int, ...]
    dtype: DType
    #: The values of a constant.
    data: HostArray | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One call of a registered operator, with images in NCHW, or else one of two steps that may need no kernel.

    "reshape" takes `x`, and gives its values in C order the output's shape. "concat" takes any number of inputs, in
    order, and the parameter `axis`.
    """

    name: str
    op: str
    #: By the operator's argument names.
    inputs: Mapping[str, Value]
    output: Value
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """The nodes are in an order in which they can run. An output may also be an input or a constant."""

    inputs: tuple[Value, ...]
    #: By the model's names for them, in its order.
    outputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
