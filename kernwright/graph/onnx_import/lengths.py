"""Follows a length that depends on the data, such as the number of boxes that were kept, through the nodes after it.

Such a tensor is held at its greatest length, with the true one beside it. A node may take it if it treats the entries
along that axis one by one. Where the axis goes is found by converting the node again with one entry more.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernwright.core.errors import KernwrightError, UnsupportedError
from kernwright.core.expression import apply, cast, select
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import CONVERTERS, OF_SHAPE, Padded, checked_axes, integers
from kernwright.graph.onnx_import.elementwise import converted
from kernwright.graph.onnx_import.model import OnnxNode
from kernwright.graph.onnx_import.reductions import positions

#: Wherever these keep an axis at its length, they keep its entries apart and in their order.
_ENTRY_BY_ENTRY = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice", "Expand"),
    *("Gather", "GatherND", "GatherElements", "ArgMax", "ArgMin", "OneHot", "ConstantOfShape"),
    *(f"{domain}{op}Linear" for domain in ("", "com.microsoft.") for op in ("Quantize", "Dequantize")),
    *(f"com.microsoft.QLinear{op}" for op in ("Add", "Mul", "Where", "Concat", "Sigmoid", "LeakyRelu")),
)
_ON_SHAPES = ("Identity", "Cast", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape")
_RESHAPES = ("Reshape", "Flatten")


class Extents(NamedTuple):
    """What follows from the shape of a padded tensor: at its greatest length, and with one entry more."""

    value: Value
    longer: Value
    length: Value
    #: That length, as a number.
    greatest: int


Operand = Value | Padded | Extents | None
Converting = Callable[[Sequence[Value | None]], Sequence[Value | Padded]]


def extents_after(step: OnnxNode, inputs: Sequence[Operand], convert: Converting) -> list[Value | Extents]:
    """For nodes that take a shape apart or put one together. What the length does not change is a constant."""
    padded = any(isinstance(x, Padded) for x in inputs)
    if step.op not in (OF_SHAPE if padded else _ON_SHAPES):
        return []
    length, results, longer = _at_both_lengths(inputs, convert)
    if not all(value.is_constant for value in (*results, *longer)):
        return []
    source = next(x for x in inputs if isinstance(x, Padded | Extents))
    greatest = source.value.shape[source.axis] if isinstance(source, Padded) else source.greatest
    return [
        own if np.array_equal(own.data, other.data) else Extents(own, other, length, greatest)
        for own, other in zip(results, longer, strict=True)
    ]


def with_lengths(build: Builder, inputs: Sequence[Operand], convert: Converting) -> Sequence[Value | Padded]:
    step, first, *rest = build.step, *inputs
    if isinstance(first, Padded):
        if step.op == "Shape":
            return [_shape_of(build, first)]
        if step.op == "NonMaxSuppression" and isinstance(scores := rest[0], Padded) and scores.axis == 2:
            return convert([first.value, _lowest_past_the_end(build, scores), *_with_threshold(build, rest[1:])])
        if step.op == "Slice" and (count := _leading_entries(first, rest)) is not None:
            [y] = convert([first.value, *map(_greatest, rest)])
            assert isinstance(y, Value)
            return [Padded(y, first.axis, build.map(lambda length: apply("min", length, count), first.length))]
        if rest and (indices := _greatest(rest[0])) and _picks_entries(step, first, indices):
            indices = _from_the_start(build, indices, first.length)
            if not isinstance(rest[0], Padded):
                return convert([first.value, indices])
            inputs = [first.value, rest[0]._replace(value=indices)]
    if not _works_by_entry(step, inputs):
        raise _unsupported()
    length, results, longer = _at_both_lengths(inputs, convert)
    return [_following(step, inputs, length, *pair) for pair in zip(results, longer, strict=True)]


def _at_both_lengths(inputs: Sequence[Operand], convert: Converting) -> tuple[Value, list[Value], list[Value]]:
    length, *others = {x.length for x in inputs if isinstance(x, Padded | Extents)}
    if others:
        raise _unsupported()
    results = convert(list(map(_greatest, inputs)))
    try:
        longer = convert(list(map(_longer, inputs)))
    except KernwrightError:
        raise _unsupported() from None
    return length, [y for y in results if isinstance(y, Value)], [y for y in longer if isinstance(y, Value)]


def _greatest(x: Operand) -> Value | None:
    return x.value if isinstance(x, Padded | Extents) else x


def _longer(x: Operand) -> Value | None:
    if isinstance(x, Padded):
        return Value.new("", _one_more(x.value.shape, x.axis), x.value.dtype)
    return x.longer if isinstance(x, Extents) else x


def _one_more(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return tuple(extent + (own == axis) for own, extent in enumerate(shape))


def _works_by_entry(step: OnnxNode, inputs: Sequence[Operand]) -> bool:
    if step.op == "Slice":
        steps = inputs[4:]
        return not any(isinstance(x, Extents) for x in inputs) and all(min(_numbers(x), default=1) > 0 for x in steps)
    elementwise = step.op in CONVERTERS and CONVERTERS[step.op].__module__ == converted.__module__
    return elementwise or step.op.startswith("Reduce") or step.op in _ENTRY_BY_ENTRY


def _following(step: OnnxNode, inputs: Sequence[Operand], length: Value, y: Value, longer: Value) -> Padded:
    axis = next((axis for axis in range(len(y.shape)) if _one_more(y.shape, axis) == longer.shape), None)
    if axis is None:
        raise _unsupported()
    padded = [x.value.shape[: x.axis + 1] for x in inputs if isinstance(x, Padded)]
    # An extent such as the length plus one grows by one too, but is not the length.
    if y.shape[axis] not in [leading[-1] for leading in padded] + [
        x.greatest for x in inputs if isinstance(x, Extents)
    ]:
        raise _unsupported()
    if step.op in _RESHAPES and [math.prod(leading) for leading in padded] != [math.prod(y.shape[: axis + 1])]:
        raise _unsupported()
    return Padded(y, axis, length)


def _numbers(x: Operand) -> list[int]:
    return integers(x.data) if isinstance(x, Value) else []


def _leading_entries(x: Padded, bounds: Sequence[Operand]) -> int | None:
    """How many a Slice keeps, if all that it does is to cut the padded axis short."""
    starts, ends, axes, steps = (*map(_numbers, bounds), [], [], [], [])[:4]
    along = checked_axes(axes or [0], len(x.value.shape)) == [x.axis]
    return min(ends[0], 2**31 - 1) if along and starts == [0] and ends and ends[0] > 0 and steps in ([], [1]) else None


def _picks_entries(step: OnnxNode, x: Padded, indices: Value) -> bool:
    """Whether it is a gather along the padded axis."""
    if step.op == "Gather":
        return checked_axes([step.attributes.get("axis", 0)], len(x.value.shape)) == [x.axis]
    return step.op == "GatherND" and not (x.axis or step.attributes.get("batch_dims")) and indices.shape[-1:] == (1,)


def _from_the_start(build: Builder, indices: Value, length: Value) -> Value:
    """A negative index counts from the true end."""
    return build.map(lambda at, end: select(at < 0, at + cast(end, at.dtype), at), indices, build.reshape(length, ()))


def _shape_of(build: Builder, x: Padded) -> Value:
    shape = build.constant(x.value.shape, np.int64)
    before, after = (build.slice(shape, {0: part}) for part in (range(x.axis), range(x.axis + 1, shape.shape[0])))
    whole = build.concat([before, converted(build, x.length, shape.dtype), after], 0)
    kept = range(shape.shape[0])[build.step.attributes.get("start") : build.step.attributes.get("end")]
    return build.slice(whole if x.axis in kept else shape, {0: kept})


def _lowest_past_the_end(build: Builder, scores: Padded) -> Value:
    along = positions(build, scores.value.shape, scores.axis)
    return build.map(lambda x, at, length: select(at < length, x, -math.inf), scores.value, along, scores.length)


def _with_threshold(build: Builder, settings: Sequence[Operand]) -> list[Value | None]:
    """NonMaxSuppression's, with a least score in any case, so that padding is never chosen."""
    most, overlap, least = (*map(_greatest, settings), None, None, None)[:3]
    return [most, overlap, least if least and least.map.size else build.constant(np.finfo(np.float32).min)]


def _unsupported() -> UnsupportedError:
    return UnsupportedError(
        "the length of its input depends on the data, "
        "and after that only nodes that take each entry on its own are supported"
    )
