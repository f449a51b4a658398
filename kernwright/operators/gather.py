"""Reads a tensor at indices: what ONNX's Gather, GatherElements and GatherND all come down to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.movement import EXAMPLE_TYPES
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.grid import Grid
from kernwright.codegen.lookup import looked_up
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray, unsigned
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.operators.common.arguments import check_movable, require
from kernwright.operators.common.indices import Indexing, example_indexing, random_bits


class Gather(Op):
    """out[p, j, q] = x[p, *indices[p, j, q, :], q], by broadcasting. An index out of range is clamped."""

    name = "gather"
    tensors = ("x", "indices")

    def problem(self, x: TensorSpec, indices: TensorSpec, *, axis: Any) -> Problem:
        check_movable("x", require("x", x))
        indexing = Indexing.checked(x, indices, axis)
        output = TensorSpec(indexing.shape, x.dtype)
        if output.size and not indexing.positions:
            raise invalid("the shape of x", x.shape, "at least one element on each indexed axis")
        return Problem(self, {"x": x, "indices": indices}, output, {"axis": indexing.axis})

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        indexing, x = Indexing.of(problem), inputs["x"]
        inside = indexing.wrapped(inputs["indices"]).clip(0, np.array(list(indexing.indexed.values())) - 1)
        return np.ascontiguousarray(x.view(unsigned(x.itemsize))[indexing.coordinates(inside)]).view(x.dtype)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return [GatherTiles(problem)]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"axis{problem.params['axis']}", f"n{problem.output.shape[problem.params['axis']]}"]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.itemsize, GatherTiles(problem).moves_rows]

    def tolerance(self, problem: Problem) -> float:
        return 0.0

    def bytes_moved(self, problem: Problem) -> int:
        output = problem.output.nbytes
        return min(problem.inputs["x"].nbytes, output) + problem.inputs["indices"].nbytes + output

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        return {"x": random_bits(problem.inputs["x"], rng), "indices": Indexing.of(problem).random_indices(rng)}

    def example(self, pick: Pick) -> dict[str, Any]:
        indexing = example_indexing(pick, pick((*EXAMPLE_TYPES, "bool")), pick((1, 2, 7, 16, 33)))
        shape, axis = list(indexing.x.shape), indexing.axis
        if axis and pick((True, False, False)):
            shape[0] = 1
        return {"x": TensorSpec(shape, indexing.x.dtype), "indices": indexing.indices, "axis": axis}


class GatherTiles(Tiled):
    """`columns` vectors along the output's contiguous axis, in each of `rows` steps of the axis next to it."""

    def __init__(self, problem: Problem) -> None:
        self._indexing = Indexing.of(problem)
        views = self._indexing.views(("x", problem.inputs["x"]), (OUTPUT, problem.output), ())
        self._views = {**views, "x": views["x"].as_bits(), OUTPUT: views[OUTPUT].as_bits()}
        self._down, self._along = ["", *views[OUTPUT].axes][-2:]
        #: One tuple of indices serves a whole row, which is then read in vectors.
        self.moves_rows = self._along not in views["indices"].axes

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        target, lockstep = self._views[OUTPUT], knobs.lockstep(device)
        length, height = target.extents[self._along], target.extents.get(self._down, 1)
        widths = knobs.vector_widths(device, length)
        if lockstep:
            widths = [width for width in widths if width * target.itemsize <= MAX_ALIGNMENT]
        most_elements = 16 if not self.moves_rows else 64 if lockstep else 256

        def allows(config: Config) -> bool:
            width, columns = config["vector_width"], config["columns"]
            return bool(config["rows"] * columns * width <= most_elements and (columns - 1) * width < length)

        space = {
            "vector_width": widths,
            "rows": [rows for rows in (1, 2, 4) if rows <= height],
            "columns": [1, 2, 4] if lockstep else [1, 2, 4, 8],
        }
        width = min(knobs.preferred_width(device, target, self._along), widths[-1], 16 if self.moves_rows else 4)
        rows = knobs.affordable(device, 2, problem.output.size // width) if lockstep else 1
        columns = 1 if lockstep else max(count for count in (1, 2, 4) if (count - 1) * width < length)
        return Space(space, {"vector_width": width, "rows": rows, "columns": columns}, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        down, along, width = self._down, self._along, config["vector_width"]
        tile = {down: config["rows"], along: config["columns"] * width}
        context = {
            "points": [{down: row, along: column} for row in range(tile[down]) for column in range(tile[along])],
            "indexed": self._indexing.indexed,
            "looked_up": looked_up,
        }
        grid = Grid(self._views[OUTPUT].extents, tile, (along,))
        return Tiling("ops/gather.jinja", self._views, grid, width, context)
