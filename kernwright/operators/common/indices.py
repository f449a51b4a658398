"""The geometry that gather and scatter share.

`indices` is (*I, k), and `x` is (*P, d1..dk, *Q), with `axis` axes in P. Each tuple of k indices names a position on
the indexed axes d1..dk. The selection has the shape to which (*P, 1, *Q) and I broadcast.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernwright.algorithms.arrangement import arranged, axis_names
from kernwright.codegen.view import View, Views
from kernwright.core.dtypes import S32, S64, HostArray, unsigned
from kernwright.core.errors import invalid
from kernwright.core.problem import Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, integer, require

#: The axis of `indices` that runs through one tuple.
PART = "part"
#: Those that load as an int with their sign intact.
_INDEX_TYPES = (S64, S32, *map(np.dtype, ("int16", "int8", "uint16", "uint8")))
_MOST_POSITIONS = 2**31 - 2


@dataclass(frozen=True)
class Indexing:
    x: TensorSpec
    indices: TensorSpec
    axis: int

    @staticmethod
    def checked(x: TensorSpec, indices: TensorSpec, axis: Any) -> "Indexing":
        check_dtype("indices", require("indices", indices), _INDEX_TYPES)
        if indices.ndim < 2 or indices.shape[-1] < 1 or x.ndim != indices.ndim - 2 + indices.shape[-1]:
            expected = f"(*I, k), where k is at least 1 and I has k - 1 axes fewer than x, {x.shape}"
            raise invalid("the shape of indices", indices.shape, expected)
        indexing = Indexing(x, indices, integer("axis", axis, 0))
        if indexing.axis >= indices.ndim - 1:
            raise invalid("axis", axis, f"a whole number from 0 to {indices.ndim - 2}")
        if any(1 not in pair and pair[0] != pair[1] for pair in zip(indexing.around, indices.shape, strict=False)):
            raise invalid("the shape of indices", indices.shape, f"(*I, k), where I broadcasts with {indexing.around}")
        if max(indexing.indexed.values()) > _MOST_POSITIONS:
            raise invalid("the shape of x", x.shape, "indexed axes of under 2**31 - 1 elements")
        return indexing

    @staticmethod
    def of(problem: Problem) -> "Indexing":
        return Indexing(problem.inputs["x"], problem.inputs["indices"], problem.params["axis"])

    @property
    def indexed(self) -> dict[str, int]:
        """The extents of d1..dk, by name."""
        return {f"indexed{part}": self.x.shape[self.axis + part] for part in range(self.indices.shape[-1])}

    @property
    def positions(self) -> int:
        return math.prod(self.indexed.values())

    @property
    def around(self) -> tuple[int, ...]:
        """(*P, 1, *Q)"""
        return (*self.x.shape[: self.axis], 1, *self.x.shape[self.axis + len(self.indexed) :])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the selection."""
        return np.broadcast_shapes(self.around, self.indices.shape[:-1])

    def views(self, whole: tuple[str, TensorSpec], selection: tuple[str, TensorSpec], pinned: Collection[str]) -> Views:
        """Of the indices, of a tensor shaped as x, and of one shaped as the selection, whose order the axes take.

        The selection's axis at position `axis` is named j. It keeps that name if it is `pinned`.
        """
        names = axis_names(len(self.around))
        before, after = names[: self.axis], names[self.axis + 1 :]
        views = {
            whole[0]: View.of(*whole, [*before, *self.indexed, *after]),
            "indices": View.of("indices", self.indices, [*before, "j", *after, PART]),
        }
        broadcasting = {key: view.broadcast() for key, view in views.items()}
        merged = arranged(
            {**broadcasting, selection[0]: View.of(*selection, [*before, "j", *after])}, selection[0], pinned
        )
        for key, view in views.items():
            own = {name: axis for name, axis in view.axes.items() if name == PART or name in self.indexed}
            merged[key] = replace(merged[key], axes={**merged[key].axes, **own})
        return merged

    def wrapped(self, indices: HostArray) -> HostArray:
        """With negative indices counted from the end."""
        wide = indices.astype(np.int64)
        return wide + np.where(wide < 0, list(self.indexed.values()), 0)

    def coordinates(self, inside: HostArray) -> tuple[HostArray, ...]:
        """For each axis of x, where each element of the selection lies on it, given indices that are in range."""
        grids = np.indices(self.around, sparse=True)
        return tuple(np.broadcast_arrays(*grids[: self.axis], *np.moveaxis(inside, -1, 0), *grids[self.axis + 1 :]))

    def random_indices(self, rng: np.random.Generator) -> HostArray:
        """Half are negative. Of several tuples, some are repeated and some out of range, by one or by far."""
        extents, limits = np.maximum(list(self.indexed.values()), 1), np.iinfo(self.indices.dtype)
        tuples = rng.integers(-extents, extents, (self.indices.size // len(extents), len(extents)))
        repeats = 1 + np.flatnonzero(rng.random(max(len(tuples) - 1, 0)) < 0.15)
        tuples[repeats] = tuples[repeats - 1]
        for part, extent in enumerate(extents):
            strays = 1 + np.flatnonzero(rng.random(max(len(tuples) - 1, 0)) < 0.15 / len(extents))
            tuples[strays, part] = rng.choice([extent, -extent - 1, 2**32, -(2**32), 2**63 - 1, -(2**63)], len(strays))
        return np.asarray(tuples.clip(limits.min, limits.max), self.indices.dtype).reshape(self.indices.shape)


def random_bits(spec: TensorSpec, rng: np.random.Generator) -> HostArray:
    if spec.dtype.kind == "b":
        return random_array(spec, rng)
    return random_array(TensorSpec(spec.shape, unsigned(spec.itemsize)), rng).view(spec.dtype)


def example_indexing(pick: Pick, dtype: Any, count: int) -> Indexing:
    """Has `count` tuples along the axis, and indices that broadcast to the other axes of x."""
    before = [pick((1, 2, 3)) for _ in range(pick((0, 1, 1, 2)))]
    after = [pick((1, 3, 4, 8, 19, 32) if count < 100 else (1, 4)), pick((1, 2))][: pick((0, 1, 1, 2))][::-1]
    indexed = [pick((1, 2, 5, 40))] + [pick((1, 3, 4)) for _ in range(pick((0, 0, 1, 2)))]
    spanned = [pick((1, extent)) for extent in before] + [count] + [pick((1, 1, extent)) for extent in after]
    indices = TensorSpec([*spanned, len(indexed)], pick((S64, S64, S32, S32, "s16", "u8")))
    return Indexing(TensorSpec([*before, *indexed, *after], dtype), indices, len(before))
