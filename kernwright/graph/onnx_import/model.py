"""An ONNX model as plain data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.errors import invalid


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An ONNX node. An optional input or output that is left out has the name ""."""

    name: str
    #: With its domain in front, unless that is ONNX's own.
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: A tensor is an array, and a subgraph an OnnxGraph.
    attributes: Mapping[str, Any]

    @property
    def branches(self) -> list["OnnxGraph"]:
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]

    def key_in(self, custom: Collection[str]) -> str | None:
        domain, _, kind = self.op.rpartition(".")
        return custom_key(domain, kind, custom)


def custom_key(domain: str, kind: str, custom: Collection[str]) -> str | None:
    """The most specific of the user's keys that means a type of node."""
    return next((key for key in (f"{domain or 'ai.onnx'}::{kind}", f"{domain}::{kind}", kind) if key in custom), None)


@dataclass(frozen=True)
class Input:
    name: str
    #: None for what is not a tensor.
    dtype: DType | None
    #: A dynamic dimension is its symbol, or "?". None if not even the rank is given.
    dimensions: tuple[int | str, ...] | None

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.dimensions is None or self.dimensions == shape:
            return True
        pairs = zip(self.dimensions, shape, strict=False)
        return len(shape) == len(self.dimensions) and all(isinstance(own, str) or own == size for own, size in pairs)

    def check(self, array: Any) -> None:
        if not self.allows(array.shape):
            expected = f"{self.dimensions}, as the model declares"
            raise invalid(f"the shape of the input {self.name!r}", array.shape, expected)
        if self.dtype is not None and array.dtype != self.dtype:
            raise invalid(f"the dtype of the input {self.name!r}", array.dtype.name, self.dtype.name)


@dataclass(frozen=True)
class OnnxGraph:
    """Holds only the steps and weights that the outputs depend on, in an order in which they can run."""

    name: str
    opset: int
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, HostArray]
    steps: tuple[OnnxNode, ...]
