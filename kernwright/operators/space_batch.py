"""space_to_batch and its inverse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.movement import EXAMPLE_TYPES, Movement, MoveOp, same_point
from kernwright.codegen.access import Point
from kernwright.codegen.view import View
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import Margins, Pair, check_movable, margins, pair, pair_tag, stored_bits
from kernwright.operators.common.images import EDGES, Image, axes_of, checked_image, example_image, from_nchw, to_nchw

_EXAMPLE_BLOCKS = ((2, 2), (2, 2), (3, 2), (1, 4), (1, 1), (5, 5))


class SpaceToBatch(MoveOp):
    """Pads an image and deals its pixels, block by block, into the batch."""

    name = "space_to_batch"
    usage = "--x 1x384x65x65 --block 2 --padding 2,3,2,3"
    tensors = ("x",)

    def problem(
        self, x: TensorSpec, *, block: Any, padding: Any = 0, zero_point: Any = 0, layout: Any = "NCHW"
    ) -> Problem:
        image, layout = checked_image(x, layout)
        check_movable("x", x)
        (rows, columns), (top, bottom, left, right) = pair("block", block), margins("padding", padding)
        height, width = image.h + top + bottom, image.w + left + right
        if height % rows or width % columns:
            raise invalid("block", (rows, columns), f"a divisor of the size of x with its padding, {(height, width)}")
        output = Image(image.n * rows * columns, image.c, height // rows, width // columns)
        params = {"layout": layout, "block": (rows, columns), "padding": (top, bottom, left, right)}
        return Problem(
            self,
            {"x": x},
            output.spec(layout, x.dtype),
            {**params, "fill": stored_bits("zero_point", zero_point, x.dtype)},
        )

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        (rows, columns), (top, bottom, left, right) = problem.params["block"], problem.params["padding"]
        x = to_nchw(bits, problem.params["layout"])
        n, c, h, w = x.shape
        padded = np.full_like(x, problem.params["fill"], shape=(n, c, h + top + bottom, w + left + right))
        padded[:, :, top : top + h, left : left + w] = x
        phases = [padded[:, :, dy::rows, dx::columns] for dy, dx in np.ndindex(rows, columns)]
        return from_nchw(np.concatenate(phases), problem)

    def movement(self, problem: Problem) -> Movement:
        space = View.of("x", problem.first_input, axes_of(problem)).as_bits(problem.params["fill"])
        batch = View.of(OUTPUT, problem.output, axes_of(problem)).as_bits()
        return _movement(space, batch, problem.params["block"], problem.params["padding"], to_batch=True)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [pair_tag("b", problem.params["block"])]

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = example_image(pick, pick(EXAMPLE_TYPES))
        image, block = Image.of(arguments["x"], arguments["layout"]), pick(_EXAMPLE_BLOCKS)
        top, left = pick((0, 1, 2)), pick((0, 1, 2, 4))
        padding = (top, -(image.h + top) % block[0], left, -(image.w + left) % block[1] + pick((0, block[1])))
        return {**arguments, "block": block, "padding": padding, "zero_point": pick((0, 7))}


class BatchToSpace(MoveOp):
    """Undoes space_to_batch, then crops."""

    name = "batch_to_space"
    usage = "--x 4x384x33x33 --block 2 --crop 0,1,0,1"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, block: Any, crop: Any = 0, layout: Any = "NCHW") -> Problem:
        if x is not None and x.ndim != 4:
            raise invalid("the shape of x", x.shape, "rank 4")
        image, layout = checked_image(x, layout)
        check_movable("x", x)
        (rows, columns), (top, bottom, left, right) = pair("block", block), margins("crop", crop)
        if image.n % (rows * columns):
            raise invalid("block", (rows, columns), f"one whose area divides the batch of x, {image.n}")
        height, width = image.h * rows, image.w * columns
        if top + bottom > height or left + right > width:
            raise invalid("crop", (top, bottom, left, right), f"no more than the uncropped size, {(height, width)}")
        output = Image(image.n // (rows * columns), image.c, height - top - bottom, width - left - right)
        params = {"layout": layout, "block": (rows, columns), "crop": (top, bottom, left, right)}
        return Problem(self, {"x": x}, output.spec(layout, x.dtype), params)

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        (rows, columns), (top, _, left, _) = problem.params["block"], problem.params["crop"]
        x, output = to_nchw(bits, problem.params["layout"]), Image.of(problem.output, problem.params["layout"])
        whole = np.empty_like(x, shape=(output.n, output.c, x.shape[2] * rows, x.shape[3] * columns))
        for phase, (dy, dx) in enumerate(np.ndindex(rows, columns)):
            whole[:, :, dy::rows, dx::columns] = x[phase * output.n : (phase + 1) * output.n]
        return from_nchw(whole[:, :, top : top + output.h, left : left + output.w], problem)

    def movement(self, problem: Problem) -> Movement:
        batch = View.of("x", problem.first_input, axes_of(problem)).as_bits()
        space = View.of(OUTPUT, problem.output, axes_of(problem)).as_bits()
        return _movement(space, batch, problem.params["block"], problem.params["crop"], to_batch=False)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [pair_tag("b", problem.params["block"])]

    def example(self, pick: Pick) -> dict[str, Any]:
        block = pick(_EXAMPLE_BLOCKS)
        image = Image(pick((1, 2)) * block[0] * block[1], pick(EDGES), pick(EDGES[2:7]), pick(EDGES[2:]))
        layout = pick(("NCHW", "NHWC"))
        crop = pick((0, (0, 1, 0, 1), (1, 0, 2, 0), 1))
        return {"x": image.spec(layout, pick(EXAMPLE_TYPES)), "layout": layout, "block": block, "crop": crop}


def _movement(space: View, batch: View, block: Pair, margin: Margins, to_batch: bool) -> Movement:
    blocks = {"dy": block[0], "dx": block[1]}
    axes = {**batch.extents, "n": space.axes["n"].extent}
    batch = batch.split("n", **blocks, n=axes["n"])

    def in_space(at: Point) -> Point:
        row, column = at["h"] * block[0] + at["dy"] - margin[0], at["w"] * block[1] + at["dx"] - margin[2]
        return {"n": at["n"], "c": at["c"], "h": row, "w": column}

    planes = ("n", "c") if list(axes)[-1] == "w" else ()
    if to_batch:
        return Movement(space, batch, axes, blocks, in_space, same_point, planes)
    return Movement(batch, space, axes, blocks, same_point, in_space, planes)
