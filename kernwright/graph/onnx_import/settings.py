"""Finds the inputs whose values decide shapes, such as the `k` of a TopK. A model is compiled for each value."""

import math
from collections.abc import Collection, Iterator

from kernwright.graph.onnx_import.converters import CONVERTERS, OF_SHAPE, Fixed, parameters_of
from kernwright.graph.onnx_import.model import Input, OnnxGraph, OnnxNode

#: A larger input is data. To compile for each value of it would be to compute the network on the host.
_MOST_VALUES = 16


def needed_by_value(model: OnnxGraph, custom: Collection[str]) -> set[str]:
    """The tensors whose values must be known to convert the model."""
    needed = set[str]()
    for step in reversed(list(_all_steps(model))):
        if step.op == "If":
            needed.update(step.inputs)
            for branch in step.branches:
                needed.update(
                    inner for outer, inner in zip(step.outputs, branch.outputs, strict=False) if outer in needed
                )
        elif step.op not in OF_SHAPE and not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
        elif step.op in CONVERTERS and step.op not in custom:
            pairs = zip(step.inputs, parameters_of(CONVERTERS[step.op]).values(), strict=False)
            needed.update(name for name, parameter in pairs if parameter.annotation is Fixed)
    return needed - {""}


def is_setting(entry: Input, needed: Collection[str]) -> bool:
    """A number or a short list of them."""
    if entry.name not in needed or entry.dimensions is None or len(entry.dimensions) > 1:
        return False
    extents = [extent for extent in entry.dimensions if isinstance(extent, int)]
    return len(extents) == len(entry.dimensions) and math.prod(extents) <= _MOST_VALUES


def _all_steps(model: OnnxGraph) -> Iterator[OnnxNode]:
    for step in model.steps:
        for branch in step.branches:
            yield from _all_steps(branch)
        yield step
