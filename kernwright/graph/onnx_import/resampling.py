"""Operators that read an image between its pixels."""

import math
from typing import Any, Literal

import numpy as np

from kernwright.core.errors import UnsupportedError, invalid
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, checked_axes, converts, integers
from kernwright.graph.onnx_import.scaling import sampled


@converts("GridSample")
def _grid_sample(
    build: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: Literal[0, 1] = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    if len(x.shape) != 4:
        raise UnsupportedError("only images of two axes are supported")
    params = {"mode": mode.removeprefix("bi"), "padding_mode": padding_mode, "align_corners": bool(align_corners)}
    return build.call("grid_sample", {"x": x, "grid": grid}, **params)


@converts("Upsample")
def _upsample(build: Builder, x: Value, scales: Fixed, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    sizes, factors = _scaled(x, dict(zip(range(len(x.shape)), np.ravel(scales), strict=True)))
    shrinks = min(factors) < 1
    if mode == "nearest" and shrinks and max(factors) > 1:
        raise UnsupportedError("shrinking one axis while enlarging another is supported from opset 11")
    rounding = "ceil" if shrinks else "floor"
    return _resample(build, x, sizes, factors, mode=mode, coordinates="asymmetric", rounding=rounding)


@converts("Resize")
def _resize(
    build: Builder,
    x: Value,
    roi: Fixed = None,
    scales: Fixed = None,
    sizes: Fixed = None,
    *,
    antialias: Literal[0, 1] = 0,
    axes: Any = None,
    coordinate_transformation_mode: Literal[
        "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Value:
    if build.opset < 11:
        # The first Resize is Upsample by another name, with the scales as its second input.
        return _upsample(build, x, roi, mode=mode)  # type: ignore[arg-type]
    axes = checked_axes(axes, len(x.shape)) or range(len(x.shape))
    if integers(sizes):
        shape, factors = _sized(x, dict(zip(axes, integers(sizes), strict=True)), keep_aspect_ratio_policy)
    else:
        shape, factors = _scaled(x, dict(zip(axes, np.ravel(scales), strict=True)))
    params: dict[str, Any] = {"mode": mode, "coordinates": coordinate_transformation_mode, "rounding": nearest_mode}
    if mode == "cubic" or (mode == "linear" and antialias):
        params.update(antialias=bool(antialias), exclude_outside=bool(exclude_outside), cubic_coefficient=cubic_coeff_a)
    return _resample(build, x, shape, factors, **params)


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


def _resample(build: Builder, x: Value, shape: list[int], scales: list[float] | None, **params: Any) -> Value:
    """Resizes two axes at a time. Each filter is a product of one for each axis, so the order does not matter."""
    factors = scales or [1.0] * len(shape)
    changed = [axis for axis, extent in enumerate(x.shape) if shape[axis] != extent or factors[axis] != 1]
    if tuple(shape) == x.shape or not changed:
        return x
    last = range(len(shape))[-2:]
    plane = list(last) if changed[0] in last else changed[-2:]
    order = [*(axis for axis in range(len(shape)) if axis not in plane), *plane]
    moved, size = x.permuted(order), [shape[axis] for axis in plane]
    outer = moved.shape[: -len(plane)]
    planes = (*(outer if len(outer) == 2 else (1, math.prod(outer))), *(1, *moved.shape[len(outer) :])[-2:])
    own = (1.0, *(factors[axis] for axis in plane))[-2:] if scales else None
    y = sampled(build, "resize", build.reshape(moved, planes), size=(1, *size)[-2:], scales=own, **params)
    y = build.reshape(y, (*outer, *size)).permuted(np.argsort(order).tolist())
    rest = scales and [1.0 if axis in plane else factor for axis, factor in enumerate(factors)]
    return _resample(build, y, shape, rest, **params)
