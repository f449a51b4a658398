"""Reshapes, transposes, slices and broadcasts as one thing: a map from indices to positions in a flat array."""

import bisect
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from numpy.lib.stride_tricks import as_strided

from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import dense_strides

#: An extent above 1, and its stride.
Run = tuple[int, int]


class IndexMap(NamedTuple):
    """Strides, except that an axis may consist of several runs, the slowest first.

    Transposing a (2, 3) array and flattening it gives one axis of the runs (3, 1) and (2, 3). An axis of extent 1 has
    no run, and runs are merged where they can be, so equal maps compare equal.
    """

    offset: int
    axes: tuple[tuple[Run, ...], ...]

    @staticmethod
    def strided(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "IndexMap":
        return IndexMap(offset, tuple((run,) if run[0] != 1 else () for run in zip(shape, strides, strict=True)))

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> "IndexMap":
        """Without gaps. `order` lists the axes from the slowest to the fastest, and the default is C order."""
        order = range(len(shape)) if order is None else order
        strides = dict(zip(order, dense_strides([shape[axis] for axis in order]), strict=True))
        return IndexMap.strided(shape, [strides[axis] for axis in range(len(shape))])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod([extent for extent, _ in runs]) for runs in self.axes)

    @property
    def size(self) -> int:
        return math.prod([extent for runs in self.axes for extent, _ in runs])

    @property
    def runs(self) -> tuple[Run, ...]:
        """Those of the flattened tensor."""
        return _merged(run for runs in self.axes for run in runs)

    @property
    def is_plain(self) -> bool:
        """Whether one stride for each axis can express it, which is what kernels take."""
        return all(len(runs) <= 1 for runs in self.axes)

    @property
    def is_dense(self) -> bool:
        return self.offset == 0 and self.runs in ((), ((self.size, 1),))

    @property
    def strides(self) -> tuple[int, ...]:
        """Of each axis's fastest run."""
        return tuple(runs[-1][1] if runs else 0 for runs in self.axes)

    @property
    def order(self) -> list[int]:
        """The axes of more than one element, from the slowest in memory to the fastest."""
        strides = self.strides
        return sorted((axis for axis, runs in enumerate(self.axes) if runs), key=lambda axis: -abs(strides[axis]))

    def lies_in(self, order: Sequence[int]) -> bool:
        return self.is_plain and self.order == [axis for axis in order if self.axes[axis]]

    @property
    def repeated_axes(self) -> tuple[int, ...]:
        """Those along which the position does not change."""
        return tuple(axis for axis, runs in enumerate(self.axes) if len(runs) == 1 and runs[0][1] == 0)

    @property
    def repeats(self) -> int:
        """How many indices share each position."""
        return math.prod([extent for runs in self.axes for extent, stride in runs if stride == 0])

    def permuted(self, axes: Sequence[int]) -> "IndexMap":
        return IndexMap(self.offset, tuple(self.axes[axis] for axis in axes))

    def expanded(self, shape: Sequence[int]) -> "IndexMap":
        """Broadcast by NumPy's rule."""
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        return IndexMap(self.offset, tuple(runs or _merged([(extent, 0)]) for runs, extent in pairs))

    def collapsed(self, axes: Collection[int] | None = None) -> "IndexMap":
        """Undoes broadcasting: the repeated axes, or those of them that are given, get extent 1."""
        dropped = [axis for axis in self.repeated_axes if axes is None or axis in axes]
        return IndexMap(self.offset, tuple(() if axis in dropped else runs for axis, runs in enumerate(self.axes)))

    def cut(self, axis: int, part: range) -> "IndexMap":
        """Keeps some indices of an axis that has one run."""
        stride = self.strides[axis]
        axes = (*self.axes[:axis], _merged([(len(part), stride * part.step)]), *self.axes[axis + 1 :])
        return IndexMap(self.offset + part.start * stride * bool(part), axes)

    def reshaped(self, shape: Sequence[int]) -> "IndexMap | None":
        return self.seen_through(IndexMap.dense(shape))

    def seen_through(self, view: "IndexMap") -> "IndexMap | None":
        """Composes two maps: `view` gives positions among this map's indices in C order. None if no runs can say it.

        This map's runs are the digits of such a position. The result is linear if no step of the view carries from one
        digit into the next, except by running through all of a digit.
        """
        if not view.size:
            return IndexMap.dense(view.shape)
        digits = self.runs[::-1]
        weights = list(itertools.accumulate((size for size, _ in digits), operator.mul, initial=1))
        lowest = [view.offset // weight % size for weight, (size, _) in zip(weights, digits, strict=False)]
        offset = self.offset + sum(digit * stride for digit, (_, stride) in zip(lowest, digits, strict=True))
        highest, axes = list(lowest), []
        for runs in view.axes:
            pieces: list[Run] = []
            for extent, stride in reversed(runs):
                while extent > 1 and stride:
                    at = bisect.bisect_right(weights, abs(stride)) - 1
                    size, step = digits[at][0], stride // weights[at]
                    count = extent if (extent - 1) * abs(step) < size else size // abs(step)
                    if stride % weights[at] or (count < extent and (size % step or extent % count)):
                        return None
                    (highest if step > 0 else lowest)[at] += step * (count - 1)
                    pieces.append((count, step * digits[at][1]))
                    extent, stride = extent // count, stride * count
                pieces.append((extent, 0))
            axes.append(_merged(reversed(pieces)))
        carries = any(low < 0 or high >= size for low, high, (size, _) in zip(lowest, highest, digits, strict=True))
        return None if carries else IndexMap(offset, tuple(axes))

    def inverse(self) -> "IndexMap | None":
        """From each position back to its index in C order. None unless positions 0, 1, 2... are each reached once."""
        runs = self.runs
        weighted = zip(runs, dense_strides([extent for extent, _ in runs]), strict=True)
        by_stride = sorted(((*run, weight) for run, weight in weighted), key=lambda own: -abs(own[1]))
        gapless = tuple(abs(stride) for _, stride, _ in by_stride) == dense_strides([own[0] for own in by_stride])
        if not gapless or self.offset != sum((1 - extent) * stride for extent, stride in runs if stride < 0):
            return None
        offset = sum((extent - 1) * weight for extent, stride, weight in by_stride if stride < 0)
        back = ((extent, weight if stride > 0 else -weight) for extent, stride, weight in by_stride)
        return IndexMap(offset, (_merged(back),))

    def take(self, flat: HostArray) -> HostArray:
        """The tensor that it makes of an array: a view where the map is plain."""
        runs = [run for runs in self.axes for run in runs]
        strides = [stride * flat.itemsize for _, stride in runs]
        return as_strided(flat[self.offset :], [extent for extent, _ in runs], strides).reshape(self.shape)


def common_shape(maps: Iterable[IndexMap]) -> tuple[int, ...] | None:
    """Splits the axes of maps of one shape, no further than makes all of them plain. None if no split does."""
    shape: list[int] = []
    for alternatives in zip(*(own.axes for own in maps), strict=True):
        ends = (itertools.accumulate((extent for extent, _ in runs[::-1]), operator.mul) for runs in alternatives)
        cuts = sorted({1, *itertools.chain(*ends)}, reverse=True)
        if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
            return None
        shape += [outer // inner for outer, inner in itertools.pairwise(cuts)] or [1]
    return tuple(shape)


def certain(found: IndexMap | None) -> IndexMap:
    """For a composition that cannot fail, such as one with a dense map or with a common shape."""
    assert found is not None
    return found


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for extent, stride in runs:
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)
