"""Where a network's tensors lie: stretches of memory, and views of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec, dense_strides


@dataclass(frozen=True, eq=False)
class Storage:
    """Dense memory. Only scratch is shared with other storages, once its last reader has run."""

    role: Literal["input", "output", "weights", "scratch"]
    spec: TensorSpec
    data: HostArray | None = None


class Place(NamedTuple):
    """A view of a storage, counted in elements. An axis of one element has stride 0, so equal views compare equal."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(storage: Storage) -> "Place":
        return Place(storage, 0, (), ()).seen_as(storage.spec.shape, storage.spec.strides)

    @staticmethod
    def fresh(shape: Sequence[int], dtype: DType, order: Sequence[int]) -> "Place":
        """New scratch memory, whose axes lie in this order."""
        storage = Storage("scratch", TensorSpec([shape[axis] for axis in order], dtype))
        return Place.of(storage).permuted([order.index(axis) for axis in range(len(shape))])

    @property
    def start(self) -> int:
        """In bytes."""
        return self.offset * self.storage.spec.itemsize

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.storage.spec.dtype, self.strides, self.start % MAX_ALIGNMENT)

    @property
    def order(self) -> list[int]:
        """The axes of more than one element, from the outermost in memory to the innermost."""
        axes = (axis for axis, extent in enumerate(self.shape) if extent != 1)
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    def lies_in(self, order: Sequence[int]) -> bool:
        return self.order == [axis for axis in order if self.shape[axis] != 1]

    def seen_as(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Place":
        steps = tuple(stride * (extent != 1) for extent, stride in zip(shape, strides, strict=True))
        return Place(self.storage, self.offset + shift, tuple(shape), steps)

    def permuted(self, axes: Sequence[int]) -> "Place":
        return self.seen_as([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def widened(self, rank: int) -> "Place":
        """With leading axes of one element, as broadcasting adds them."""
        more = rank - len(self.shape)
        return self.seen_as((1,) * more + self.shape, (0,) * more + self.strides)

    def cut(self, axis: int, part: range) -> "Place":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(part), strides[axis] * part.step
        return self.seen_as(shape, strides, part.start * self.strides[axis] if part else 0)

    def reshaped(self, shape: Sequence[int]) -> "Place | None":
        """The same elements, in C order, under another shape. None if no strides can say that."""
        if not math.prod(shape):
            return self.seen_as(shape, dense_strides(shape))
        runs: list[list[int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == extent * stride:
                runs[-1] = [runs[-1][0] * extent, stride]
            elif extent != 1:
                runs.append([extent, stride])
        strides, left, stride = [], 1, 0
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self.seen_as(shape, strides[::-1])
