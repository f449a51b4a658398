"""Tensors by named axis. A template that says `c` and `h` serves every layout and every stride."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kernwright.codegen.index import Index
from kernwright.core.dtypes import U32, DType, unsigned
from kernwright.core.tensor import TensorSpec


class Axis(NamedTuple):
    extent: int
    stride: int


@dataclass(frozen=True)
class View:
    """One buffer as a kernel sees it. A coordinate on an axis that the view lacks is ignored, which broadcasts."""

    name: str
    dtype: DType
    axes: Mapping[str, Axis]
    alignment: int
    #: Elements are moved, never computed with: only their size matters.
    bits: bool = False
    #: 64-bit integers keep all their bits, as pairs of words. Otherwise they are loaded as the nearest int.
    exact: bool = False
    #: The stored value, as unsigned bits, that stands for everything outside the tensor.
    fill: int = 0
    #: Subtracted from each quantized value as it is loaded.
    zero_point: int = 0
    #: The same for a zero point that is a tensor of one int32, which is then the fill too.
    zero: "View | None" = None
    #: Each element is a word that holds four values of this 8-bit type. Their zero point is only their fill.
    packs: DType | None = None
    #: 8-bit elements are loaded as floats.
    as_float: bool = False
    #: 8-bit elements are stored from any int32, clamped to their range. It takes PTX.
    saturates: bool = False
    #: Held in local memory.
    local: bool = False
    #: f16 elements are loaded as halves, and not as floats.
    half: bool = False
    #: Aligned runs of four elements are read through the texture cache.
    texture: bool = False
    #: The coordinates of the first element, for a view that holds a part of a tensor.
    origin: Mapping[str, Index] = field(default_factory=dict)
    #: The elements of memory from the buffer's tensor to this view's first one, for a slice of it.
    start: int = 0
    #: The tensor that the view was made from.
    tensor: TensorSpec | None = field(default=None, compare=False)

    @staticmethod
    def of(name: str, spec: TensorSpec, axes: Sequence[str]) -> "View":
        """Names a spec's axes. Missing leading axes get extent 1, as a single image's batch does."""
        pairs = [Axis(1, 0)] * (len(axes) - spec.ndim) + list(map(Axis, spec.shape, spec.strides))
        return View(name, spec.dtype, dict(zip(axes, pairs, strict=True)), spec.alignment, tensor=spec)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def span(self) -> int:
        """The elements of memory from the first to the last."""
        return 1 + sum((axis.extent - 1) * abs(axis.stride) for axis in self.axes.values())

    @property
    def extents(self) -> dict[str, int]:
        return {name: axis.extent for name, axis in self.axes.items()}

    def as_bits(self, fill: int = 0) -> "View":
        return replace(self, dtype=unsigned(self.itemsize), bits=True, fill=fill)

    def in_words(self, name: str) -> "View":
        """Reads bytes four at a time along an axis. That must be contiguous, and every such word aligned."""
        axes = {own: Axis(extent, stride // 4) for own, (extent, stride) in self.axes.items()}
        return replace(self, dtype=U32, axes={**axes, name: Axis(axes[name].extent // 4, 1)}, packs=self.dtype)

    def filled(self, value: float) -> "View":
        """A view in which everything outside reads as this value."""
        return replace(self, fill=int(np.array(value, self.dtype).view(unsigned(self.itemsize))))

    @property
    def fill_value(self) -> float:
        """What the fill loads as. A quantized fill is the zero point, which decodes to 0."""
        if self.bits or self.packs is not None:
            return self.fill
        value: float = np.array(self.fill, unsigned(self.itemsize)).view(self.dtype).item()
        return value if self.zero is None and not self.zero_point else 0

    def broadcast(self) -> "View":
        """Drops the axes of extent 1, so that any coordinate on them reads the one element."""
        return replace(self, axes={name: axis for name, axis in self.axes.items() if axis.extent != 1})

    def bounded(self, name: str, extent: int) -> "View":
        """Adds an axis that takes no memory: only its bounds test remains."""
        return replace(self, axes={**self.axes, name: Axis(extent, 0)})

    def renamed(self, **names: str) -> "View":
        return replace(self, axes={names.get(name, name): axis for name, axis in self.axes.items()})

    def flipped(self, names: Collection[str]) -> "View":
        """Reads some axes from their ends."""
        own = {name: axis for name, axis in self.axes.items() if name in names}
        start = self.start + sum((extent - 1) * stride for extent, stride in own.values())
        axes = {name: Axis(extent, -stride) for name, (extent, stride) in own.items()}
        return replace(self, axes={**self.axes, **axes}, start=start)

    def split(self, name: str, **parts: int) -> "View":
        """Reads one axis as several, the last varying fastest."""
        if name not in self.axes:
            return self
        stride = self.axes[name].stride
        extents = list(parts.values())
        inner = {part: Axis(parts[part], stride * math.prod(extents[at + 1 :])) for at, part in enumerate(parts)}
        return self._with_axes_replaced([name], inner)

    def merged(self, names: Sequence[str], name: str) -> "View | None":
        """Reads several axes as one, the last varying fastest, or None if memory is not laid out that way."""
        present = [self.axes[axis] for axis in names if axis in self.axes]
        if not present:
            return self
        if len(present) < len(names):
            return None
        long = [axis for axis in present if axis.extent != 1] or present[-1:]
        if any(outer.stride != inner.stride * inner.extent for outer, inner in itertools.pairwise(long)):
            return None
        return self._with_axes_replaced(names, {name: Axis(math.prod(axis.extent for axis in long), long[-1].stride)})

    def _with_axes_replaced(self, old: Sequence[str], new: Mapping[str, Axis]) -> "View":
        axes: dict[str, Axis] = {}
        for name, axis in self.axes.items():
            if name == old[0]:
                axes.update(new)
            elif name not in old:
                axes[name] = axis
        return replace(self, axes=axes)

    def summary(self) -> str:
        """One line for the kernel's heading."""
        kind = f"{self.itemsize}-byte elements" if self.bits else self.dtype.name
        kind = kind if self.packs is None else f"words of four {self.packs.name}"
        shape = ", ".join(f"{name}={axis.extent}" for name, axis in self.axes.items())
        strides = ", ".join(str(axis.stride) for axis in self.axes.values())
        return f"{self.name}: {kind} [{shape}], strides [{strides}]"


Views = dict[str, View]


def merge_where_possible(views: Views, names: Sequence[str], name: str) -> Views | None:
    """Merges the axes in all of the views, or gives None if one of them does not allow it."""
    merged = {key: view.merged(names, name) for key, view in views.items()}
    kept = {key: view for key, view in merged.items() if view is not None}
    return kept if len(kept) == len(views) else None
