"""Operators that move, select or resample values."""

import math
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from kernwright.core.errors import UnsupportedError, invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, checked_axes, checked_axis, converts, integers
from kernwright.graph.onnx_import.tensors import element_type

#: Each index of a Gather that is not evenly spaced costs a slice.
_MOST_SLICES = 64


@converts("Identity")
def _identity(build: Builder, x: Value) -> Value:
    return x


@converts("Dropout")
def _dropout(build: Builder, x: Value, ratio: Any = None, training_mode: Fixed = None, *, seed: int = 0) -> Value:
    if training_mode:
        raise UnsupportedError("training_mode is not supported")
    return x


@converts("Cast")
def _cast(build: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return build.cast(x, element_type(to))


@converts("CastLike")
def _cast_like(build: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return build.cast(x, like.dtype)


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


@converts("Gather")
def _gather(build: Builder, x: Value, indices: Fixed, *, axis: int = 0) -> Value:
    axis = checked_axis(axis, len(x.shape))
    extent, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.size and not -extent <= indices.min() <= indices.max() < extent:
        raise invalid("indices", indices, f"those of an axis of {extent}")
    if (data := x.data) is not None:
        return build.fold(shape, x.dtype, lambda: data.take(indices, axis))
    picked = indices.ravel() % extent
    gaps = np.unique(np.diff(picked))
    if len(gaps) == 1 and gaps[0]:
        runs = [range(picked[0], picked[-1] + gaps[0], gaps[0])]
    elif len(picked) <= _MOST_SLICES:
        runs = [range(index, index + 1) for index in integers(picked)] or [range(0)]
    else:
        raise UnsupportedError(f"more than {_MOST_SLICES} indices are supported only if they are evenly spaced")
    return build.reshape(build.concat([build.slice(x, {axis: run}) for run in runs], axis), shape)


@converts("Pad")
def _pad(
    build: Builder,
    x: Value,
    pads: Fixed,
    value: Fixed = None,
    axes: Fixed = None,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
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
    if any(before + after):
        fill = np.asarray(value).item() if mode == "constant" and value is not None and np.size(value) else 0
        x = build.call("pad", {"x": x}, before=before, after=after, mode=mode, value=fill)
    return _cropped(build, x, sides) if mode == "constant" else x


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


@converts("Upsample")
def _upsample(build: Builder, x: Value, scales: Fixed, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    sizes, factors = _scaled(x, dict(zip(range(len(x.shape)), np.ravel(scales), strict=True)))
    shrinks = min(factors) < 1
    if mode == "nearest" and shrinks and max(factors) > 1:
        raise UnsupportedError("shrinking one axis while enlarging another is supported from opset 11")
    return _resample(build, x, sizes, factors, mode, "asymmetric", "ceil" if shrinks else "floor")


@converts("Resize")
def _resize(
    build: Builder,
    x: Value,
    roi: Fixed = None,
    scales: Fixed = None,
    sizes: Fixed = None,
    *,
    antialias: Literal[0] = 0,
    axes: Any = None,
    coordinate_transformation_mode: Literal[
        "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Value:
    if build.opset < 11:
        # The first Resize is Upsample by another name, with the scales as its second input.
        return _upsample(build, x, roi, mode=mode)
    axes = checked_axes(axes, len(x.shape)) or range(len(x.shape))
    if integers(sizes):
        shape, factors = _sized(x, dict(zip(axes, integers(sizes), strict=True)), keep_aspect_ratio_policy)
    else:
        shape, factors = _scaled(x, dict(zip(axes, np.ravel(scales), strict=True)))
    return _resample(build, x, shape, factors, mode, coordinate_transformation_mode, nearest_mode)


def _scaled(x: Value, scales: dict[int, Any]) -> tuple[list[int], list[float]]:
    """The output's shape and the scale of each axis. The product is in float32, as in onnxruntime."""
    factors = [float(scales.get(axis, 1)) for axis in range(len(x.shape))]
    if not all(0 < factor < 2**24 for factor in factors):
        raise invalid("scales", factors, "positive numbers below 2**24")
    return [int(np.float32(factor) * extent) for factor, extent in zip(factors, x.shape, strict=True)], factors


def _sized(x: Value, sizes: dict[int, int], policy: str) -> tuple[list[int], list[float] | None]:
    """The output's shape, and the scales where they are not just its ratio to the input's."""
    if policy == "stretch":
        return [sizes.get(axis, extent) for axis, extent in enumerate(x.shape)], None
    common = (min if policy == "not_larger" else max)(size / x.shape[axis] for axis, size in sizes.items())
    factors = [common if axis in sizes else 1.0 for axis in range(len(x.shape))]
    return [int(factor * extent + 0.5) for factor, extent in zip(factors, x.shape, strict=True)], factors


def _resample(
    build: Builder, x: Value, shape: list[int], scales: list[float] | None, mode: str, coordinates: str, rounding: str
) -> Value:
    if tuple(shape) == x.shape:
        return x
    if tuple(shape[:-2]) != x.shape[:-2] or any(scale != 1 for scale in (scales or [])[:-2]):
        raise UnsupportedError("only the last two axes can be resized")
    planes = x.shape if len(x.shape) == 4 else (1, math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])
    params = {"size": (1, *shape)[-2:], "scales": (1.0, *scales)[-2:] if scales else None, "rounding": rounding}
    y = build.call("resize", {"x": build.reshape(x, planes)}, mode=mode, coordinates=coordinates, **params)
    return build.reshape(y, shape)
