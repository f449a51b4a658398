"""What a kernel needs to know about a tensor."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernwright.core.dtypes import DType, parse_dtype
from kernwright.core.errors import invalid

MAX_ALIGNMENT = 16
MAX_ELEMENTS = 2**48


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a C-ordered tensor."""
    return tuple(math.prod(max(extent, 1) for extent in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without its data.

    `strides` count elements and default to C order. `alignment` is the power of two, in bytes, that the address of
    the first element is known to be a multiple of. The offset itself is a kernel argument.
    """

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    alignment: int

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: Any = "f32",
        strides: Iterable[int] | None = None,
        alignment: int = MAX_ALIGNMENT,
    ) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", parse_dtype(dtype))
        object.__setattr__(self, "strides", self._canonical_strides(strides))
        # Every slice of a batch must give the same spec, wherever it starts, so that they share one kernel.
        object.__setattr__(self, "alignment", math.gcd(alignment, self._slice_bytes(), MAX_ALIGNMENT))

    def _canonical_strides(self, strides: Iterable[int] | None) -> tuple[int, ...]:
        dense = dense_strides(self.shape)
        if strides is None or self.size == 0:
            return dense
        given = tuple(map(int, strides))
        if len(given) != self.ndim:
            raise invalid("strides", given, f"one for each axis of {self.shape}")
        return tuple(own if extent > 1 else usual for extent, own, usual in zip(self.shape, given, dense, strict=True))

    def _slice_bytes(self) -> int:
        """The distance between this tensor and its neighbour in a batch that it may have been cut from."""
        if self.ndim >= 4 and self.shape[0] > 1:
            return self.strides[0] * self.itemsize
        steps = (abs(stride) * extent for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1)
        return max(steps, default=1) * self.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    @property
    def reach(self) -> range:
        """The elements of memory that the tensor spans, counted from its first one."""
        if self.size == 0:
            return range(0)
        ends = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return range(sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + 1)

    def split(self, axis: int, extents: Sequence[int]) -> "TensorSpec":
        """The same tensor, with one axis seen as several."""
        strides = [self.strides[axis] * stride for stride in dense_strides(extents)]
        shape = (*self.shape[:axis], *extents, *self.shape[axis + 1 :])
        return TensorSpec(
            shape, self.dtype, (*self.strides[:axis], *strides, *self.strides[axis + 1 :]), self.alignment
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "strides": list(self.strides),
            "alignment": self.alignment,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TensorSpec":
        return cls(data["shape"], data["dtype"], data["strides"], data["alignment"])


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise invalid("shape", shape, "a tuple of whole numbers") from None
    if min(extents, default=0) < 0:
        raise invalid("shape", extents, "no negative extent")
    if math.prod(max(extent, 1) for extent in extents) > MAX_ELEMENTS:
        raise invalid("shape", extents, "at most 2**48 elements: this is too large for any device's memory")
    return extents


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
