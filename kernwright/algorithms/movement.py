"""Operators that only move data. Each says where an element comes from and goes to; one template does the rest."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import unflattened
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray, unsigned
from kernwright.core.problem import OUTPUT, Algorithm, Op, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec

EXAMPLE_TYPES = ("f32", "f16", "u8", "s64", "s8", "s32")
#: The axis of the grid that counts within a patch.
_SIDE = "side"


def same_point(at: Point) -> Point:
    return at


@dataclass(frozen=True)
class Movement:
    """For every point of `axes`, target[target_at(point)] = source[source_at(point)]. Both maps are affine.

    What lies outside the source reads as its fill, and what lies outside the target is not written.
    """

    source: View
    target: View
    #: Slowest first. The last is the one that is contiguous, or nearly so, on both sides.
    axes: Mapping[str, int]
    #: Short axes that interleave with the others on one side. A tile takes them whole.
    blocks: Mapping[str, int]
    source_at: Callable[[Point], Point] = same_point
    target_at: Callable[[Point], Point] = same_point
    independent: tuple[str, ...] = ()

    # A tile is unrolled, so larger blocks go in the grid.
    _LARGEST_BLOCK = 16

    @property
    def inner(self) -> str:
        return list(self.axes)[-1]

    @property
    def whole(self) -> dict[str, int]:
        """The block axes that fit in a tile, the last first."""
        taken: dict[str, int] = {}
        for name, extent in reversed(list(self.blocks.items())):
            if math.prod(taken.values()) * extent <= self._LARGEST_BLOCK:
                taken[name] = extent
        return taken

    @property
    def outer(self) -> str:
        """Where a tile repeats: far enough out that neighbouring work-items still cover long stretches of memory."""
        names = list(self.axes)
        for position in reversed(range(len(names) - 1)):
            inside = math.prod(self.axes[name] for name in names[position + 1 :])
            if inside >= 128 and self.axes[names[position]] > 1:
                return names[position]
        return max(names[:-1], key=self.axes.__getitem__)

    def tiling(self, vector_width: int, run: int, repeat: int, patch: int = 1) -> Tiling:
        """`patch` neighbouring work-items take tiles along the outer axis, before the next steps along the inner."""
        tile = {self.outer: repeat, self.inner: run, **self.whole}
        names = list(self.axes)
        extents = {**{name: self.axes[name] for name in names[:-1]}, **self.blocks, self.inner: self.axes[self.inner]}
        corner = dict.fromkeys(extents, 0)
        points = [
            {**corner, **dict(zip(tile, at, strict=True))} for at in itertools.product(*map(range, tile.values()))
        ]
        sources, targets = offsets(self.source_at, points, corner), offsets(self.target_at, points, corner)
        context = {"movement": self, "sources": sources, "targets": targets}
        views = {"x": self.source, OUTPUT: self.target}
        if patch > 1:
            extents, tile = {**extents, _SIDE: patch * repeat}, {**tile, self.outer: patch * repeat, _SIDE: repeat}
            context["movement"] = replace(
                self, source_at=self._in_patch(self.source_at), target_at=self._in_patch(self.target_at)
            )
        return Tiling(
            "ops/move.jinja", views, Grid(extents, tile, (self.inner,)), vector_width, context, self.independent
        )

    def _in_patch(self, mapping: Callable[[Point], Point]) -> Callable[[Point], Point]:
        return lambda at: mapping({**at, self.outer: at[self.outer] + at[_SIDE]})

    def space(self, device: DeviceInfo) -> Space:
        length, block, lockstep = self.axes[self.inner], math.prod(self.whole.values()), knobs.lockstep(device)
        largest = 128 if lockstep else 512
        runs = {run for run in (1, 2, 4, 8, 16, 32, 64) if run < 2 * length and (run <= 16 or not lockstep)}

        def allows(config: Config) -> bool:
            elements, width = config["run"] * block, config["vector_width"]
            # Narrow accesses to a long run are no better than a short run.
            return bool(
                width <= elements
                and config["run"] <= 8 * width
                and elements * config["repeat"] <= max(largest, 16 * block)
            )

        space = {
            "vector_width": knobs.vector_widths(device, length * block),
            "run": sorted(runs if lockstep or length > 128 else {*runs, length}),
            "repeat": [count for count in (1, 2, 4, 8) if count <= max(self.axes[self.outer], 1)],
        }
        return Space(space, self._guess(device, block), allows)

    def with_patches(self, space: Space) -> Space:
        """Adds `patch`, where neighbours along the inner axis would each read a line of memory of their own."""
        if not self.blocks or self.independent or self._source_step() * self.source.itemsize < knobs.LINE:
            return space

        def allows(config: Config) -> bool:
            divides = "patch" not in config or self.axes[self.outer] % (config["patch"] * config["repeat"]) == 0
            return divides and space.allows(config)

        return Space(
            {**space.knobs, "patch": [None, 2, 4, 8, 16]}, {**space.preferred, "repeat": 1, "patch": 8}, allows
        )

    def _source_step(self) -> int:
        """The elements of the source's memory between neighbours along the inner axis."""
        corner = dict.fromkeys([*self.axes, *self.blocks], 0)
        moved: Any = offsets(self.source_at, [{**corner, self.inner: 1}], corner)[0]
        return abs(sum(moved.get(name, 0) * axis.stride for name, axis in self.source.axes.items()))

    def _guess(self, device: DeviceInfo, block: int) -> Config:
        length, size = self.axes[self.inner], self.target.itemsize
        if not knobs.lockstep(device):
            # Hundreds of guarded loads in one tile compile slowly, and rusticl on llvmpipe then drops the stores.
            fills = math.prod(self.source.extents.values()) < math.prod([*self.axes.values(), *self.blocks.values()])
            longest = 64 // block if fills and block > 4 else 64
            return {"vector_width": 16, "run": length if length <= longest else min(32, longest), "repeat": 1}
        run = self.aligned_run()
        vectors = math.prod(self.axes.values()) // run
        repeat = knobs.affordable(device, max(1, 32 // (run * block * size)), vectors)
        return {"vector_width": MAX_ALIGNMENT // size, "run": run, "repeat": repeat}

    def aligned_run(self) -> int:
        """The steps along the inner axis that fill the widest aligned store."""
        corner = dict.fromkeys([*self.axes, *self.blocks], 0)
        (moved,) = offsets(self.target_at, [{**corner, self.inner: 1}], corner)
        axis, step = next((axis, step) for axis, step in moved.items() if step)
        assert isinstance(step, int)
        stride = self.target.axes[axis].stride * step
        rows = (
            other.stride for other in self.target.axes.values() if other.extent > 1 and abs(other.stride) > abs(stride)
        )
        width = math.gcd(max(self.target.alignment // self.target.itemsize, 1), *rows)
        return max(1, width // max(abs(stride), 1))


def offsets(mapping: Callable[[Point], Point], points: Sequence[Point], corner: Point) -> list[Point]:
    """Where points land, counted from where the tile's corner does."""
    origin: Any = mapping(corner)
    return [{axis: at - origin[axis] for axis, at in mapping(point).items()} for point in points]


class MoveTiles(Tiled):
    """`run` steps along the inner axis, all of the blocks, and that `repeat` times along an outer axis."""

    def __init__(self, movement: Movement) -> None:
        self._movement = movement

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        space = self._movement.space(device)
        return self._movement.with_patches(space) if knobs.lockstep(device) else space

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        return self._movement.tiling(config["vector_width"], config["run"], config["repeat"], config.get("patch", 1))


class FlatMoves(Tiled):
    """Stores run across the target's rows and planes, and each lane looks up its own source.

    That keeps stores wide and aligned where rows are odd, at any size of plane.
    """

    name = "flat"

    def __init__(self, movement: Movement) -> None:
        self._movement = movement
        names = list(movement.axes)
        self._merged = {name: movement.axes[name] for name in names[1:]}
        self._target = movement.target.merged(names[1:], "i") if movement.target_at is same_point else None

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        movement = self._movement
        if self._target is None or not knobs.lockstep(device) or movement.whole != movement.blocks:
            return None
        width = knobs.preferred_width(device, self._target, "i")
        if width <= movement.aligned_run():
            return None
        return Space({"vector_width": knobs.vector_widths(device, width)[1:]}, {"vector_width": min(width, 4)})

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        assert self._target is not None
        movement, width = self._movement, config["vector_width"]
        (outer, count), *_ = movement.axes.items()
        phases = [dict(zip(movement.blocks, at, strict=True)) for at in np.ndindex(*movement.blocks.values())]
        corner = dict.fromkeys([*movement.axes, *movement.blocks], 0)
        context = {
            "lanes": Lanes("i", width),
            "phases": phases,
            "sources": offsets(movement.source_at, [{**corner, **phase} for phase in phases], corner),
            "source_at": lambda at: movement.source_at({**corner, **at}),
            "coordinates": lambda position: unflattened(position, self._merged),
        }
        grid = Grid({outer: count, "i": math.prod(self._merged.values())}, {"i": width})
        return Tiling("ops/move_flat.jinja", {"x": movement.source, OUTPUT: self._target}, grid, width, context)


class MoveOp(Op):
    """Specialises on the size of an element, not its type."""

    @abstractmethod
    def movement(self, problem: Problem) -> Movement: ...

    @abstractmethod
    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        """The reference, on unsigned integers so that no NaN changes on the way."""

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        (x,) = inputs.values()
        return np.ascontiguousarray(self.rearranged(problem, x.view(unsigned(x.itemsize)))).view(x.dtype)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        movement = self.movement(problem)
        tiles = MoveTiles(movement)
        staged = Staged(tiles, {"vector_width": 1, "run": 1, "repeat": 1, "local_size": 256})
        narrow = movement.aligned_run() * problem.output.itemsize < 8
        wide = [staged, FlatMoves(movement)]
        return [*wide, tiles] if narrow and knobs.is_large(device, problem.output) else [tiles, *wide]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.itemsize, problem.params.get("layout"), self.tags(problem)]

    def tolerance(self, problem: Problem) -> float:
        return 0.0

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        ((name, spec),) = problem.inputs.items()
        return {name: random_array(TensorSpec(spec.shape, unsigned(spec.itemsize)), rng).view(spec.dtype)}


def panel_movement(matrix: View, cut: str, panels: View) -> Movement:
    """Fills `panels`, with axes (batches, panel, k, lane), from a matrix with axes `cut` and k. Tails become zeros."""
    size = panels.axes["lane"].extent
    axes = {name: extent for name, extent in panels.extents.items() if name != "lane"}

    def in_matrix(at: Point) -> Point:
        return {**{name: at[name] for name in axes if name != "panel"}, cut: at["panel"] * size + at["lane"]}

    if size > 16:
        return Movement(matrix.as_bits(), panels.as_bits(), panels.extents, {}, in_matrix)
    return Movement(matrix.as_bits(), panels.as_bits(), axes, {"lane": size}, in_matrix)
