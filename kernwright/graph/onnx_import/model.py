"""An ONNX model as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernwright.core.dtypes import DType, HostArray


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An ONNX node. An optional input or output that is left out has the name ""."""

    name: str
    #: With its domain in front, unless that is ONNX's own.
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: A tensor is an array, and a subgraph a OnnxGraph.
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Input:
    name: str
    #: None for what is not a tensor.
    dtype: DType | None
    #: A dynamic dimension is its symbol, or "?". None if not even the rank is given.
    dimensions: tuple[int | str, ...] | None


@dataclass(frozen=True)
class OnnxGraph:
    """Holds only the steps and weights that the outputs depend on, in an order in which they can run."""

    name: str
    opset: int
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, HostArray]
    steps: tuple[OnnxNode, ...]
