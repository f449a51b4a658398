"""Operators that select or place elements by index."""

import math
from typing import Literal

import numpy as np

from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, cast, select
from kernwright.graph.index_map import IndexMap
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Fixed, Padded, checked_axis, converts
from kernwright.graph.onnx_import.reductions import positions

_S64 = np.dtype(np.int64)
_Reduction = Literal["none", "add", "mul", "max", "min"]


def _check(indices: Value, extent: int) -> None:
    """Those that come at run time are clamped."""
    data = indices.collapsed().data if indices.is_constant and indices.map.size else None
    if data is not None and not -extent <= data.min() <= data.max() < extent:
        raise invalid("indices", data, f"those of an axis of {extent}")


def _evenly_spaced(indices: Value, extent: int) -> range | None:
    if not indices.is_constant or not 0 < indices.map.size <= extent:
        return None
    picked = indices.data.ravel().astype(np.int64) % extent
    step, *others = np.unique(np.diff(picked)).tolist() or [1]
    return range(int(picked[0]), int(picked[-1]) + step, step) if step and not others else None


@converts("Gather")
def gather(build: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = checked_axis(axis, len(x.shape))
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    _check(indices, extent)
    if run := _evenly_spaced(indices, extent):
        return build.reshape(build.slice(x, {axis: run}), (*before, *indices.shape, *after))
    # An index that a view repeats is looked up once.
    single = indices.collapsed()
    rows = build.reshape(x, (math.prod(before), extent, math.prod(after)))
    y = build.call("gather", {"x": rows, "indices": build.reshape(single, (1, single.map.size, 1, 1))}, axis=1)
    return build.expand(build.reshape(y, (*before, *single.shape, *after)), (*before, *indices.shape, *after))


def _other_axes(x: Value, indices: Value, axis: int) -> dict[int, range]:
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    if len(indices.shape) != len(x.shape) or any(own > whole for at, (own, whole) in pairs if at != axis):
        raise invalid("the shape of the indices", indices.shape, f"no more than {x.shape} but for axis {axis}")
    _check(indices, x.shape[axis])
    return {at: range(extent) for at, extent in enumerate(indices.shape) if at != axis}


@converts("GatherElements")
def _gather_elements(build: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = checked_axis(axis, len(x.shape))
    part = build.slice(x, _other_axes(x, indices, axis))
    return build.call("gather", {"x": part, "indices": build.reshape(indices, (*indices.shape, 1))}, axis=axis)


def _by_tuples(build: Builder, x: Value, indices: Value, batch: int) -> tuple[dict[str, Value], tuple[int, ...]]:
    """The inputs of `gather` or `scatter` for indices that are tuples, and the shape of what those select."""
    end = batch + indices.shape[-1]
    if not 0 <= batch < min(end, len(indices.shape)) or end > len(x.shape) or x.shape[:batch] != indices.shape[:batch]:
        raise invalid("the shape of the indices", indices.shape, f"tuples of indices into {x.shape}")
    for position, extent in enumerate(x.shape[batch:end]):
        _check(build.slice(indices, {len(indices.shape) - 1: range(position, position + 1)}), extent)
    outer = math.prod(x.shape[:batch])
    inputs = {
        "x": build.reshape(x, (outer, *x.shape[batch:end], math.prod(x.shape[end:]))),
        "indices": build.reshape(indices, (outer, math.prod(indices.shape[batch:-1]), 1, indices.shape[-1])),
    }
    return inputs, (*indices.shape[:-1], *x.shape[end:])


@converts("GatherND")
def _gather_nd(build: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    inputs, shape = _by_tuples(build, x, indices, batch_dims)
    if indices.is_constant and not batch_dims:
        extents = x.shape[: indices.shape[-1]]
        flat = build.fold(
            indices.shape[:-1],
            _S64,
            lambda: np.ravel_multi_index(tuple(np.moveaxis(indices.data, -1, 0)), extents, "wrap"),
        )
        return gather(build, build.reshape(x, (math.prod(extents), *x.shape[len(extents) :])), flat)
    return build.reshape(build.call("gather", inputs, axis=1), shape)


@converts("ScatterND")
def _scatter_nd(build: Builder, x: Value, indices: Value, updates: Value, *, reduction: _Reduction = "none") -> Value:
    inputs, shape = _by_tuples(build, x, indices, 0)
    if updates.shape != shape:
        raise invalid("the shape of the updates", updates.shape, str(shape))
    rows = build.reshape(updates, (1, inputs["indices"].shape[1], inputs["x"].shape[-1]))
    return build.reshape(build.call("scatter", {**inputs, "updates": rows}, axis=1, reduction=reduction), x.shape)


@converts("ScatterElements", "Scatter")
def _scatter_elements(
    build: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: _Reduction = "none"
) -> Value:
    axis = checked_axis(axis, len(x.shape))
    others, column = _other_axes(x, indices, axis), (*indices.shape, 1)
    if all(len(part) == x.shape[at] for at, part in others.items()):
        inputs = {"x": x, "indices": build.reshape(indices, column), "updates": updates}
        return build.call("scatter", inputs, axis=axis, reduction=reduction)
    parts = [positions(build, column, at, indices.dtype.type).expanded(column) for at in range(len(x.shape))]
    parts[axis] = build.reshape(indices, column)
    return _scatter_nd(build, x, build.concat(parts, len(x.shape)), updates, reduction=reduction)


@converts("OneHot")
def _one_hot(build: Builder, indices: Value, depth: Fixed, values: Value, *, axis: int = -1) -> Value:
    axis, count = checked_axis(axis, len(indices.shape) + 1), int(depth.item())
    before, after = indices.shape[:axis], indices.shape[axis:]

    def formula(off: Expr, on: Expr, index: Expr, position: Expr) -> Expr:
        index = cast(index, _S64)
        return select(apply("equal", select(index < 0, index + count, index), position), on, off)

    off, on = (build.view(build.reshape(values, [2]), IndexMap(at, ())) for at in (0, 1))
    along = positions(build, (*before, count, *after), axis, np.int64)
    return build.map(formula, off, on, build.reshape(indices, (*before, 1, *after)), along)


@converts("Trilu")
def _trilu(build: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    def formula(x: Expr, row: Expr, column: Expr, k: Expr) -> Expr:
        return select(column - row < k if upper else column - row > k, 0, x)

    rows, columns = x.shape[-2:]
    grid = [positions(build, (rows, columns), axis, np.int64) for axis in (0, 1)]
    return build.map(formula, x, *grid, build.reshape(k, ()) if k else build.constant(0, _S64))


@converts("NonMaxSuppression")
def _non_max_suppression(
    build: Builder,
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Fixed = None,
    iou_threshold: Fixed = None,
    score_threshold: Fixed = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Padded | Value:
    most, overlap, least = (
        None if own is None or not own.size else own.item()
        for own in (max_output_boxes_per_class, iou_threshold, score_threshold)
    )
    if not most or most < 0 or not scores.map.size:
        return build.constant(np.empty((0, 3), _S64))
    params = {"max_boxes": min(most, scores.shape[-1]), "iou_threshold": overlap or 0.0, "score_threshold": least}
    inputs = {"boxes": boxes, "scores": scores}
    selected, count = build.calls("non_max_suppression", inputs, center=bool(center_point_box), **params)
    return Padded(selected, 0, count)


@converts("NonZero")
def _non_zero(build: Builder, x: Value) -> Padded | Value:
    """Each element that is not zero writes its place at its rank. The others write to a spare slot at the end."""
    shape, size = x.shape or (1,), x.map.size
    if x.is_constant:
        found = int(np.count_nonzero(x.data))
        return build.fold((len(shape), found), _S64, lambda: np.nonzero(x.data.reshape(shape)))
    s32 = np.dtype(np.int32)
    marks = build.reshape(build.map(lambda x: cast(~apply("equal", x, 0), s32), x), (1, size, 1))
    ranks = build.call("cumsum", {"x": marks}, exclusive=False, reverse=False)
    slots = build.map(lambda mark, rank: select(mark > 0, rank - 1, size), marks, ranks)
    places = build.fold((len(shape), size, 1), _S64, lambda: np.indices(shape).reshape(len(shape), size, 1))
    blank = build.expand(build.constant(0, _S64), (len(shape), size + 1, 1))
    inputs = {"x": blank, "indices": build.reshape(slots, (1, size, 1, 1)), "updates": places}
    packed = build.slice(build.call("scatter", inputs, axis=1), {1: range(size)})
    count = build.reshape(build.slice(ranks, {1: range(size - 1, size)}), [1])
    return Padded(build.reshape(packed, (len(shape), size)), 1, count)


@converts("Compress")
def _compress(build: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Padded | Value:
    x, axis = (build.reshape(x, [x.map.size]), 0) if axis is None else (x, checked_axis(axis, len(x.shape)))
    found = _non_zero(build, build.slice(condition, {0: range(min(*condition.shape, x.shape[axis]))}))
    places = found.value if isinstance(found, Padded) else found
    y = gather(build, x, build.reshape(places, [places.map.size]), axis=axis)
    return Padded(y, axis, found.length) if isinstance(found, Padded) else y
