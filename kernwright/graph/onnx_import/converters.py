"""The table of ONNX's operators. A converter's signature says what it supports, so that is known without any shapes.

After the builder come the node's inputs, and then its attributes, by their ONNX names. An input marked `Fixed` must be
a constant, and arrives as an array. An attribute marked with a `Literal` may have only those values. What was an
attribute in old opsets and is an input now arrives through the same parameter.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from kernwright.core.errors import invalid
from kernwright.graph.ir import Value

Fixed = Annotated[Any, "known at load"]


class Padded(NamedTuple):
    """A tensor of which only the first `length` entries along an axis are real. That is known at run time."""

    value: Value
    axis: int
    length: Value


class Quantized(NamedTuple):
    """The real numbers `(values - zero) * scale`. The other two broadcast to the shape of the values."""

    values: Value
    scale: Value
    zero: Value | None = None

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.map.size == 1 and (self.zero is None or self.zero.map.size == 1)


Converter = Callable[..., Value | Padded | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}
#: Their results are constants whatever the values of their inputs are.
OF_SHAPE = ("Shape", "Size")

_Converter = TypeVar("_Converter", bound=Converter)


def converts(*ops: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


@lru_cache(maxsize=512)
def parameters_of(converter: Converter) -> dict[str, inspect.Parameter]:
    """Without the builder."""
    return dict(list(inspect.signature(converter).parameters.items())[1:])


def integers(values: Any) -> list[int]:
    """An attribute or a constant input as a list, which is empty if it was left out."""
    return [] if values is None else [operator.index(value) for value in np.ravel(values)]


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise invalid("the axis", axis, f"one of a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Any, rank: int) -> list[int]:
    found = [checked_axis(axis, rank) for axis in integers(axes)]
    if len(set(found)) < len(found):
        raise invalid("axes", integers(axes), "no axis twice")
    return found
