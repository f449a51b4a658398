"""Local response normalisation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.tiling import Staged, Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View, Views, merge_where_possible
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, HostArray
from kernwright.core.expression import apply, load
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, choice, flag, integer, real
from kernwright.operators.common.images import axes_of, by_images, checked_image, example_image, to_nchw

_WINDOW_AXES = {"cross_map": "c", "in_map_1d": "w", "in_map_2d": "hw"}


class Lrn(Op):
    """Divides each value by a power of the sum of squares around it."""

    name = "lrn"
    usage = "--x 1x96x55x55 --size 5"
    tensors = ("x",)

    def problem(
        self,
        x: TensorSpec,
        *,
        size: Any = 5,
        alpha: Any = 1e-4,
        beta: Any = 0.75,
        kappa: Any = 1.0,
        kind: Any = "cross_map",
        scaled: Any = True,
        layout: Any = "NCHW",
    ) -> Problem:
        _, layout = checked_image(x, layout)
        check_dtype("x", x, FLOATS)
        size, kind = integer("size", size), choice("kind", kind, list(_WINDOW_AXES))
        coeff = real("alpha", alpha) / (size ** len(_WINDOW_AXES[kind]) if flag("scaled", scaled) else 1)
        params = {"layout": layout, "kind": kind, "size": size, "coeff": coeff}
        params.update(beta=real("beta", beta), kappa=real("kappa", kappa))
        return Problem(self, {"x": x}, TensorSpec(x.shape, x.dtype), params)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        params = problem.params
        x = to_nchw(inputs["x"], params["layout"])

        def compute(images: slice) -> HostArray:
            values = x[images].astype(np.float64)
            sums = values * values
            for axis in _WINDOW_AXES[params["kind"]]:
                sums = _window_sums(sums, "nchw".index(axis), params["size"])
            return np.asarray(values / (params["kappa"] + params["coeff"] * sums) ** params["beta"])

        return by_images(problem, compute)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        geometry, tiles = _Geometry(problem), LrnTiles()
        if geometry.down != "h" or geometry.along != "w":
            return tiles, Staged(tiles, {"columns": 4, "rows": 1})
        staged = Staged(tiles, {"columns": 1, "rows": 5, "local_size": 256})
        is_odd = knobs.aligned_width(geometry.views["x"], "w") == 1
        return (staged, tiles) if is_odd and knobs.is_large(device, problem.output) else (tiles, staged)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [problem.params["kind"], f"n{problem.params['size']}"]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["layout"], self.tags(problem)]

    def flops(self, problem: Problem) -> int:
        return (_Geometry(problem).taps + 5) * problem.output.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        # With the usual alpha, small values come out almost unchanged, and a kernel that only copies would pass.
        params = problem.params
        weight = abs(params["coeff"]) * _Geometry(problem).taps
        limit = float(np.clip((abs(params["kappa"]) / weight) ** 0.5, 1, 1000)) if weight else 1.0
        limit *= 2 if min(params["coeff"], params["kappa"]) >= 0 else 0.5
        return {"x": random_array(problem.first_input, rng, -limit, limit)}

    def example(self, pick: Pick) -> dict[str, Any]:
        return {
            **example_image(pick, pick(FLOATS)),
            "kind": pick(list(_WINDOW_AXES)),
            "size": pick((5, 3, 1, 2, 4, 19)),
            "alpha": pick((1e-4, 0.5)),
            "beta": pick((0.75, 0.5, 1.0, 0.6)),
            "kappa": pick((1.0, 2.0)),
            "scaled": pick((True, False)),
        }


def _window_sums(values: HostArray, axis: int, size: int) -> HostArray:
    values = np.moveaxis(values, axis, 0)
    sums = values.copy(order="K")
    for distance in range(1, min(size // 2 + 1, len(values))):
        sums[:-distance] += values[distance:]
        if distance <= (size - 1) // 2:
            sums[distance:] += values[:-distance]
    return np.moveaxis(sums, 0, axis)


class _Geometry:
    """The three axes that matter to a tile, whatever the kind and the layout.

    Vectors lie `along` the innermost axis. A tile takes rows `down` another, and shares their sums of squares. The
    window may also reach `across`, which can be the vector's own axis.
    """

    def __init__(self, problem: Problem) -> None:
        axes, windowed = axes_of(problem), _WINDOW_AXES[problem.params["kind"]]
        self.views: Views = {"x": View.of("x", problem.first_input, axes), **output_views(problem, axes)}
        self.along, self.independent = axes[-1], tuple[str, ...]()
        if windowed == "c" and self.along == "w":
            self.views = merge_where_possible(self.views, "hw", "w") or self.views
            self.down, self.across = "c", "w"
        elif windowed == "c":
            self.views = merge_where_possible(self.views, "nhw", "w") or self.views
            self.down, self.across = "w", "c"
            self.independent = tuple(self.views["x"].axes)[:-1]
        elif self.along == "w":
            self.down, self.across, self.independent = "h", "w", ("n", "c")
        else:
            self.down, self.across = ("h", "w") if windowed == "hw" else ("w", "c")
        self.extents = self.views["x"].extents
        self.reach_down, self.reach_across = (
            self._reach(axis, problem.params["size"] if axis in windowed else 1) for axis in (self.down, self.across)
        )
        self.taps = len(self.reach_down) * len(self.reach_across)

    def row_box(self, length: int) -> dict[str, range]:
        """The offsets that one row of a tile reads."""
        if self.across == self.along:
            return {self.along: range(self.reach_across[0], length + self.reach_across[-1])}
        return {self.across: self.reach_across, self.along: range(length)}

    def _reach(self, axis: str, size: int) -> range:
        farthest = max(self.extents[axis] - 1, 0)
        return range(-min((size - 1) // 2, farthest), min(size // 2, farthest) + 1)


class LrnTiles(Tiled):
    _LONGEST_UNROLLED_WINDOW = 11
    _MOST_SQUARES = 400

    def _unrolled(self, geometry: _Geometry) -> bool:
        return max(len(geometry.reach_down), len(geometry.reach_across)) <= self._LONGEST_UNROLLED_WINDOW

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        geometry, lockstep = _Geometry(problem), knobs.lockstep(device)
        length = geometry.extents[geometry.along]
        widths = knobs.vector_widths(device, length)
        width = min(knobs.preferred_width(device, geometry.views["x"], geometry.along), widths[-1])
        if not self._unrolled(geometry):
            return Space({"vector_width": widths, "rows": [1], "columns": [1]}, {"vector_width": width})

        def allows(config: Config) -> bool:
            rows, columns, lanes = config["rows"], config["columns"], config["vector_width"]
            return (
                (rows + len(geometry.reach_down) - 1) * columns * len(geometry.reach_across) <= self._MOST_SQUARES
                and knobs.columns_fit(columns, lanes, length)
                and (not lockstep or (columns * lanes <= 16 and rows * columns * lanes <= 128))
            )

        space = {
            "vector_width": widths,
            "rows": knobs.tile_sizes(geometry.extents[geometry.down], 32 if lockstep else 16),
            "columns": knobs.column_counts(length, widths, 4 if lockstep else 16),
        }
        shares_rows = len(geometry.reach_down) > 1
        if lockstep:
            wanted = (
                (16 if width * problem.output.itemsize < 4 else 4 if width == 1 or geometry.down == "h" else 8)
                if shares_rows
                else max(2, 8 // width)
            )
            rows, columns = knobs.affordable(device, wanted, problem.output.size // width), 1
        else:
            whole = ceil_div(length, width)
            rows, columns = 4 if shares_rows else 1, whole if whole <= 16 else 4
        return Space(space, {"vector_width": width, "rows": rows, "columns": columns}, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        geometry, width = _Geometry(problem), config["vector_width"]
        tile = {geometry.down: config["rows"], geometry.along: config["columns"] * width}
        context = {
            **problem.params,
            "power": apply("pow", load("base"), -problem.params["beta"]),
            "geometry": geometry,
            "row_box": geometry.row_box(tile[geometry.along]),
            "lanes": Lanes(geometry.along, width),
            "rows": range(config["rows"]),
            "columns": range(0, tile[geometry.along], width),
        }
        template = "ops/lrn.jinja" if self._unrolled(geometry) else "ops/lrn_loop.jinja"
        grid = Grid(geometry.views[OUTPUT].extents, tile, (geometry.along,))
        return Tiling(template, geometry.views, grid, width, context, geometry.independent)
