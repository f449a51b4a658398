"""Operators that rearrange, cut or pad a tensor. Most of them only make a view."""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from kernwright.core.errors import UnsupportedError, invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, checked_axes, checked_axis, converts, integers
from kernwright.graph.onnx_import.indexing import gather


@converts("Identity")
def _identity(build: Builder, x: Value) -> Value:
    return x


@converts("Dropout")
def _dropout(build: Builder, x: Value, ratio: Any = None, training_mode: Fixed = None, *, seed: int = 0) -> list[Value]:
    if training_mode:
        raise UnsupportedError("training_mode is not supported")
    return [x, build.expand(build.constant(True), x.shape)]


@converts("Reshape")
def _reshape(build: Builder, x: Value, shape: Fixed, *, allowzero: int = 0) -> Value:
    extents = [
        x.shape[axis] if extent == 0 and not allowzero else extent for axis, extent in enumerate(integers(shape))
    ]
    if extents.count(-1) == 1 and (others := -math.prod(extents)) > 0 and math.prod(x.shape) % others == 0:
        extents[extents.index(-1)] = math.prod(x.shape) // others
    if min(extents, default=0) < 0:
        raise invalid("the new shape", tuple(extents), f"as many elements as in {x.shape}")
    return build.reshape(x, extents)


@converts("Flatten")
def _flatten(build: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == len(x.shape) else checked_axis(axis, len(x.shape))
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(build: Builder, x: Value, axes: Fixed = None) -> Value:
    dropped = checked_axes(axes, len(x.shape)) or [axis for axis, extent in enumerate(x.shape) if extent == 1]
    return build.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(build: Builder, x: Value, axes: Fixed) -> Value:
    shape = list(x.shape)
    for axis in sorted(checked_axes(axes, len(shape) + len(integers(axes)))):
        shape.insert(axis, 1)
    return build.reshape(x, shape)


@converts("Transpose")
def _transpose(build: Builder, x: Value, *, perm: Any = None) -> Value:
    return build.transpose(x, integers(perm) or range(len(x.shape))[::-1])


@converts("Concat")
def _concat(build: Builder, *inputs: Value, axis: int) -> Value:
    return build.concat(inputs, checked_axis(axis, len(inputs[0].shape)))


@converts("Split")
def _split(build: Builder, x: Value, split: Fixed = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    axis, count = checked_axis(axis, len(x.shape)), len(build.step.outputs)
    extent = x.shape[axis]
    most = -(-extent // count)
    sizes = integers(split) or [most] * (count - 1) + [extent - most * (count - 1)]
    if len(sizes) != count or num_outputs not in (0, count) or sum(sizes) != extent or min(sizes) < 0:
        raise invalid("split", sizes, f"{num_outputs or count} sizes, one for each output, that add up to {extent}")
    return [build.slice(x, {axis: range(*ends)}) for ends in pairwise(accumulate(sizes, initial=0))]


@converts("Slice")
def _slice(build: Builder, x: Value, starts: Fixed, ends: Fixed, axes: Fixed = None, steps: Fixed = None) -> Value:
    starts = integers(starts)
    axes, steps = checked_axes(axes, len(x.shape)) or range(len(starts)), integers(steps) or [1] * len(starts)
    ranges = {
        # Unlike Python's, a start before the first element is the first element even when the step is negative.
        axis: range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        for axis, start, end, step in zip(axes, starts, integers(ends), steps, strict=True)
    }
    return build.slice(x, ranges)


@converts("Expand")
def _expand(build: Builder, x: Value, shape: Fixed) -> Value:
    return build.expand(x, integers(shape))


@converts("Tile")
def _tile(build: Builder, x: Value, repeats: Fixed) -> Value:
    pairs = list(zip(integers(repeats), x.shape, strict=True))
    spread = build.reshape(x, [own for extent in x.shape for own in (1, extent)])
    repeated = build.expand(spread, [own for pair in pairs for own in pair])
    return build.reshape(repeated, [count * extent for count, extent in pairs])


@converts("Pad")
def _pad(
    build: Builder,
    x: Value,
    pads: Fixed,
    value: Fixed = None,
    axes: Fixed = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    rank, pads = len(x.shape), integers(pads)
    axes = checked_axes(axes, rank) or range(rank)
    if len(pads) != 2 * len(axes):
        raise invalid("pads", pads, f"two numbers for each of {len(axes)} axes")
    sides = {axis: pads[index :: len(axes)] for index, axis in enumerate(axes)}
    before, after = (tuple(max(sides.get(axis, (0, 0))[end], 0) for axis in range(rank)) for end in (0, 1))
    # Negative padding crops. A border that is copied comes from what is left, and a constant one may itself be cropped.
    if mode != "constant":
        x = _cropped(build, x, sides)
    if mode == "wrap":
        return _wrapped(build, x, before, after)
    if any(before + after):
        fill = np.asarray(value).item() if mode == "constant" and value is not None and np.size(value) else 0
        x = build.call("pad", {"x": x}, before=before, after=after, mode=mode, value=fill)
    return _cropped(build, x, sides) if mode == "constant" else x


def _wrapped(build: Builder, x: Value, before: tuple[int, ...], after: tuple[int, ...]) -> Value:
    for axis, extent in enumerate(x.shape):
        if before[axis] or after[axis]:
            ends = -before[axis], extent + after[axis]
            indices = build.fold([ends[1] - ends[0]], np.int32, partial(_cycle, *ends, extent))
            x = gather(build, x, indices, axis=axis)
    return x


def _cycle(start: int, stop: int, period: int) -> Any:
    return np.arange(start, stop) % period


def _cropped(build: Builder, x: Value, sides: dict[int, list[int]]) -> Value:
    ranges = {axis: range(max(-low, 0), x.shape[axis] + min(high, 0)) for axis, (low, high) in sides.items()}
    if any(kept.start > kept.stop for kept in ranges.values()):
        raise invalid("pads", sides, f"to crop no more than there is of {x.shape}")
    return build.slice(x, ranges)


@converts("SpaceToDepth", "DepthToSpace")
def _blocks(build: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    if len(x.shape) != 4:
        raise invalid("the shape of the input", x.shape, "(N, C, H, W)")
    if build.step.op == "SpaceToDepth":
        return build.call("reorg", {"x": x}, stride=blocksize, order=mode.lower())
    return build.call("depth_to_space", {"x": x}, block=blocksize, order=mode.lower())
