"""Gives every input of a model a definite shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.graph.onnx_import.model import Input
from kernwright.operators.common.arguments import plain


class UndecidedError(InvalidArgumentError):
    """Nothing is wrong with the model, but its shapes are not known until it is given its inputs."""


def input_shapes(inputs: Sequence[Input], shapes: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping | None):
        raise invalid("shapes", shapes, "a mapping from the names of inputs to their shapes")
    by_name = {entry.name: entry for entry in inputs}
    given = {}
    symbols: dict[int | str, int] = {}
    for name, shape in (shapes or {}).items():
        if name not in by_name:
            raise invalid("a name in shapes", name, f"one of the model's inputs: {', '.join(map(repr, by_name))}")
        given[name] = _checked(by_name[name], plain(shape))
        symbols |= dict(zip(by_name[name].dimensions or (), given[name], strict=False))
    symbols.pop("?", None)
    return {entry.name: given[entry.name] if entry.name in given else _implied(entry, symbols) for entry in inputs}


def _checked(entry: Input, shape: Any) -> tuple[int, ...]:
    argument = f"the shape given for the input {entry.name!r}"
    if not isinstance(shape, tuple) or not all(type(extent) is int and extent >= 0 for extent in shape):
        raise invalid(argument, shape, "a tuple of positive whole numbers, or zeros")
    if not entry.allows(shape):
        raise invalid(argument, shape, f"{entry.dimensions}, as the model declares: only dynamic dimensions can be set")
    return shape


def _implied(entry: Input, symbols: Mapping[int | str, int]) -> tuple[int, ...]:
    """A symbol that was set for one input holds for the others."""
    shape = [
        extent if isinstance(extent, int) else symbols.get(extent, None if axis else 1)
        for axis, extent in enumerate(entry.dimensions or ())
    ]
    if entry.dimensions is None or None in shape:
        declared = "no declared shape" if entry.dimensions is None else f"the dynamic shape {entry.dimensions}"
        raise UndecidedError(f"the input {entry.name!r} has {declared}; set it with shapes, or with --shape")
    return tuple(extent for extent in shape if extent is not None)
