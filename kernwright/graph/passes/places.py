"""Where a network's tensors lie: stretches of memory, and views of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.graph.index_map import IndexMap, certain


@dataclass(frozen=True, eq=False)
class Storage:
    """Dense memory. Only scratch is shared with other storages, once its last reader has run."""

    role: Literal["input", "output", "weights", "scratch"]
    spec: TensorSpec
    data: HostArray | None = None


class Place(NamedTuple):
    """A view of a storage, counted in elements."""

    storage: Storage
    map: IndexMap

    @staticmethod
    def of(storage: Storage) -> "Place":
        return Place(storage, IndexMap.dense(storage.spec.shape))

    @staticmethod
    def fresh(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> "Place":
        """New scratch memory, whose axes lie in this order."""
        extents = shape if order is None else [shape[axis] for axis in order]
        return Place(Storage("scratch", TensorSpec(extents, dtype)), IndexMap.dense(shape, order))

    @property
    def dtype(self) -> DType:
        return self.storage.spec.dtype

    @property
    def start(self) -> int:
        """In bytes."""
        return self.map.offset * self.dtype.itemsize

    @property
    def spec(self) -> TensorSpec:
        assert self.map.is_plain and self.map.repeats == 1
        return TensorSpec(self.map.shape, self.dtype, self.map.strides, self.start % MAX_ALIGNMENT)

    def seen_through(self, view: IndexMap | None) -> "Place | None":
        found = view and self.map.seen_through(view)
        return found and Place(self.storage, found)

    def split(self, shape: Sequence[int]) -> "Place":
        """In a shape that `common_shape` gave."""
        return Place(self.storage, certain(self.map.reshaped(shape)))

    def permuted(self, axes: Sequence[int]) -> "Place":
        return Place(self.storage, self.map.permuted(axes))

    def collapsed(self, axes: Sequence[int] | None = None) -> "Place":
        return Place(self.storage, self.map.collapsed(axes))
