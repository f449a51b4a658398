"""Follows a length that depends on the data, such as the number of boxes that were kept, through the nodes after it.

Such a tensor is held at its greatest length, with the true one beside it. A node may take it if it treats the entries
along that axis one by one. Where the axis goes is found by converting the node again with one entry more.
"""

import math
from collections.abc import Callable, Sequence

from kernwright.core.errors import KernwrightError, UnsupportedError
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import CONVERTERS, Padded
from kernwright.graph.onnx_import.elementwise import converted
from kernwright.graph.onnx_import.model import OnnxNode

#: Wherever these keep an axis at its length, they keep its entries apart and in their order.
_ENTRY_BY_ENTRY = """Identity Gather GatherND GatherElements Reshape Flatten Squeeze Unsqueeze Transpose Concat Split
    Slice ArgMax ArgMin OneHot Expand""".split()  # noqa: SIM905
_RESHAPES = ("Reshape", "Flatten")

Converting = Callable[[Builder, Sequence[Value | None]], Sequence[Value | Padded]]


def _shape_of(build: Builder, x: Padded) -> Value:
    shape = build.constant(x.value.shape, "i8")
    before, after = (build.slice(shape, {0: part}) for part in (range(x.axis), range(x.axis + 1, shape.shape[0])))
    count = converted(build, x.length, shape.dtype)
    start, end = build.step.attributes.get("start"), build.step.attributes.get("end")
    kept = range(shape.shape[0])[start:end]
    return build.slice(build.concat([before, count, after], 0) if x.axis in kept else shape, {0: kept})


def with_lengths(build: Builder, inputs: Sequence[Value | Padded | None], convert: Converting) -> list[Value | Padded]:
    padded = [x for x in inputs if isinstance(x, Padded)]
    if build.step.op == "Shape":
        return [_shape_of(build, padded[0])]
    values = [x.value if isinstance(x, Padded) else x for x in inputs]
    if len({x.length for x in padded}) > 1 or not _works_by_entry(build.step, values):
        raise _unsupported()
    results = convert(build, values)
    try:
        longer = convert(build, [_longer(x) if isinstance(x, Padded) else x for x in inputs])
    except KernwrightError:
        raise _unsupported() from None
    return [_following(build.step, padded[0], *pair) for pair in zip(results, longer, strict=True)]


def _works_by_entry(step: OnnxNode, inputs: Sequence[Value | None]) -> bool:
    steps = inputs[4] if step.op == "Slice" and len(inputs) > 4 else None
    if steps and (steps.data < 0).any():
        return False
    elementwise = CONVERTERS[step.op].__module__.endswith(".elementwise") if step.op in CONVERTERS else False
    return elementwise or step.op.startswith("Reduce") or step.op in _ENTRY_BY_ENTRY


def _longer(x: Padded) -> Value:
    return Value.new("", [extent + (axis == x.axis) for axis, extent in enumerate(x.value.shape)], x.value.dtype)


def _following(step: OnnxNode, source: Padded, y: Value | Padded, longer: Value | Padded) -> Padded:
    assert isinstance(y, Value) and isinstance(longer, Value)
    length = source.value.shape[source.axis]
    for axis in (axis for axis, extent in enumerate(y.shape) if extent == length):
        found = Padded(y, axis, source.length)
        moved = step.op in _RESHAPES and math.prod(y.shape[:axis]) != math.prod(source.value.shape[: source.axis])
        if _longer(found).shape == longer.shape and not moved:
            return found
    raise _unsupported()


def _unsupported() -> UnsupportedError:
    return UnsupportedError(
        "the length of its input depends on the data, "
        "and after that only nodes that take each entry on its own are supported"
    )
