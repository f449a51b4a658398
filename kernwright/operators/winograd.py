"""Winograd's 3x3 convolution: transform tiles of the input, multiply at each point of the tile, and transform back.

A tile of 2 by 2 outputs takes 2.25 times fewer multiplications than the plain sum, and one of 4 by 4, 4 times.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.knobs import slow_local_memory
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.operators.common.images import Image, axes_of
from kernwright.operators.common.windows import Window

Matrix = list[list[float]]

# Where the polynomials are evaluated, besides at infinity. Points of unlike size round less than 0, ±1, ±2 do.
_POINTS: dict[int, Sequence[int | Fraction]] = {2: (0, 1, -1), 4: (0, 1, -1, Fraction(1, 2), -2)}
# With fewer channels the transforms cost more than they save. With more, rounding errors come too near the tolerance.
_CHANNELS = {2: range(8, 4097), 4: range(8, 257)}


class Transforms(NamedTuple):
    data: Matrix
    weights: Matrix
    results: Matrix


@cache
def transforms(tile: int) -> Transforms:
    """The Toom-Cook construction for `tile` outputs of three taps."""
    points = [Fraction(point) for point in _POINTS[tile]]

    def powers(count: int) -> list[list[Fraction]]:
        return [
            *([point**power for power in range(count)] for point in points),
            [Fraction(0)] * (count - 1) + [Fraction(1)],
        ]

    others = [[other for other in points if other != point] for point in points]
    data = [*([*_polynomial(roots), Fraction(0)] for roots in others), _polynomial(points)]
    scales = [
        sum(factor * point**power for power, factor in enumerate(row)) for point, row in zip(points, data, strict=False)
    ]
    weights = [[value / scale for value in row] for row, scale in zip(powers(3), [*scales, 1], strict=True)]
    results = list(zip(*powers(tile), strict=True))
    return Transforms(*([[float(value) for value in row] for row in matrix] for matrix in (data, weights, results)))


def _polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
    """Its coefficients, from the constant up."""
    zero, factors = Fraction(0), [Fraction(1)]
    for root in roots:
        factors = [higher - root * same for higher, same in zip([zero, *factors], [*factors, zero], strict=True)]
    return factors


class Winograd(Algorithm):
    """The products at all points of the tile are one batched product, which `method` computes."""

    def __init__(self, tile: int, method: Method, alternative: str = "") -> None:
        """`alternative` names a method that the device is not believed to prefer."""
        self.name = f"winograd{tile}_{alternative}" if alternative else f"winograd{tile}"
        self._tile, self._method, self._unlikely = tile, method, bool(alternative)

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        layout, window = problem.params["layout"], Window.of(problem)
        x, y = Image.of(problem.first_input, layout), Image.of(problem.output, layout)
        plain = (
            window[:3] == ((3, 3), (1, 1), (1, 1))
            and problem.params["groups"] == 1
            and problem.first_input.dtype == F32
        )
        if not plain or x.c not in _CHANNELS[self._tile] or y.c < _CHANNELS[self._tile].start:
            return None
        steps = Steps(problem, device)
        product = self._product(steps)
        too_large = any(0 < device.max_buffer < buffer.spec.nbytes for buffer in steps.buffers)
        space = None if too_large else self._method.space(product, device)
        return space and replace(space, unlikely=self._unlikely)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, axes, matrices = Steps(problem, device), axes_of(problem), transforms(self._tile)
        product, (top, _, left, _) = self._product(steps), problem.params["padding"]
        tiles = self._tiles(problem)
        data, weights = sorted((product.left.view, product.right.view), key=lambda view: "t" not in view.axes)
        results = product.outputs[OUTPUT]

        def by_tile(view: View) -> View:
            return view.split("t", **tiles)

        filters = View.of("weights", problem.inputs["weights"], ["o", *axes[1:]]).renamed(h="i", w="j")
        self._transform(steps, "weights", {"x": filters, OUTPUT: weights}, matrices.weights)
        image = View.of("x", problem.first_input, axes)
        self._transform(steps, "data", {"x": image, OUTPUT: by_tile(data)}, matrices.data, corner=(-top, -left))
        self._method.add(steps, product, config)
        outputs = {name: view.renamed(c="o") for name, view in output_views(problem, axes).items()}
        self._transform(steps, "results", {"x": by_tile(results), **outputs}, matrices.results, corner=(0, 0))
        return steps.plan()

    def _tiles(self, problem: Problem) -> dict[str, int]:
        output = Image.of(problem.output, problem.params["layout"])
        return {
            "n": output.n,
            "tile_row": ceil_div(output.h, self._tile),
            "tile_column": ceil_div(output.w, self._tile),
        }

    def _product(self, steps: Steps) -> Product:
        """Tiles are innermost where neighbouring work-items take neighbouring tiles. Otherwise channels are."""
        problem, layout = steps.problem, steps.problem.params["layout"]
        points = dict.fromkeys("ij", self._tile + 2)
        tiles, inputs = self._tiles(problem), {"c": Image.of(problem.first_input, layout).c}
        count, outputs = (
            {"t": tiles["n"] * tiles["tile_row"] * tiles["tile_column"]},
            {"o": Image.of(problem.output, layout).c},
        )
        planar = layout == "NCHW" and knobs.lockstep(steps.device)
        source = View.of("weights", problem.inputs["weights"], "ochw")
        weights = Operand(steps.temporary("weights_points", {**points, **inputs, **outputs}, F32, source))
        data = Operand(
            steps.temporary("x_points", {**points, **({**inputs, **count} if planar else {**count, **inputs})}, F32)
        )
        rows, columns = (outputs, count) if planar else (count, outputs)
        results = {OUTPUT: steps.temporary("y_points", {**points, **rows, **columns}, F32)}
        return Product(
            points, rows, columns, inputs, *((weights, data) if planar else (data, weights)), results, Epilogue()
        )

    def _transform(
        self, steps: Steps, stage: str, views: Views, matrix: Matrix, corner: tuple[int, int] | None = None
    ) -> None:
        """One work-item for each tile and vector of channels. `corner` is where the first tile starts in the image."""
        points = views["x" if stage == "results" else OUTPUT]
        extents = {name: extent for name, extent in points.extents.items() if name not in "ij"}
        along = list(extents)[-1]
        width = min(
            knobs.preferred_width(steps.device, points, along), knobs.vector_widths(steps.device, extents[along])[-1]
        )
        lanes = Lanes(along, width if along in "co" else 1)
        context: dict[str, Any] = {"matrix": matrix, "lanes": lanes, "tile": self._tile, "corner": corner}
        grid = Grid(extents, {along: lanes.width}, (along,))
        tiling = Tiling("matmul/winograd.jinja", views, grid, max(lanes.width, 4), context)
        steps.run(f"transform_{stage}", tiling, epilogue=steps.problem.epilogue if stage == "results" else None)


def winograd_algorithms(device: DeviceInfo) -> list[Winograd]:
    blocks, registers = LocalBlocks(), RegisterTiles(("right",))
    usual, other, name = (
        (registers, blocks, "blocks") if slow_local_memory(device) else (blocks, registers, "registers")
    )
    return [*(Winograd(tile, usual) for tile in (4, 2)), *(Winograd(tile, other, name) for tile in (4, 2))]
