"""Depth to space, the inverse of reorg."""

from collections.abc import Sequence
from typing import Any

from kernwright.algorithms.movement import EXAMPLE_TYPES, Movement, MoveOp, same_point
from kernwright.codegen.access import Point
from kernwright.codegen.view import View
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_movable, choice, pair, pair_tag
from kernwright.operators.common.images import EDGES, Image, axes_of, checked_image, example_image, from_nchw, to_nchw

_ORDERS = ("dcr", "crd")


class DepthToSpace(MoveOp):
    """Spreads the channels of each pixel over a block of pixels."""

    name = "depth_to_space"
    usage = "--x 1x256x32x32 --block 2"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, block: Any, order: Any = "dcr", layout: Any = "NCHW") -> Problem:
        image, layout = checked_image(x, layout)
        check_movable("x", x)
        (rows, columns), order = pair("block", block), choice("order", order, _ORDERS)
        if image.c % (rows * columns):
            raise invalid("block", (rows, columns), f"one whose area divides the {image.c} channels of x")
        output = Image(image.n, image.c // (rows * columns), image.h * rows, image.w * columns)
        params = {"layout": layout, "block": (rows, columns), "order": order}
        return Problem(self, {"x": x}, output.spec(layout, x.dtype, x.ndim), params)

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        layout, block = problem.params["layout"], problem.params["block"]
        x, output = to_nchw(bits, layout), Image.of(problem.output, layout)
        if problem.params["order"] == "crd":
            moved = x.reshape(output.n, output.c, *block, *x.shape[2:]).transpose(0, 1, 4, 2, 5, 3)
        else:
            moved = x.reshape(output.n, *block, output.c, *x.shape[2:]).transpose(0, 3, 4, 1, 5, 2)
        return from_nchw(moved.reshape(output), problem)

    def movement(self, problem: Problem) -> Movement:
        names, (rows, columns) = axes_of(problem), problem.params["block"]
        source = View.of("x", problem.first_input, names).as_bits()
        target = View.of(OUTPUT, problem.output, names).as_bits()
        blocks, channels = {"dy": rows, "dx": columns}, {"c": target.axes["c"].extent}
        parts = channels | blocks if problem.params["order"] == "crd" else blocks | channels

        def in_target(at: Point) -> Point:
            return {"n": at["n"], "c": at["c"], "h": at["h"] * rows + at["dy"], "w": at["w"] * columns + at["dx"]}

        independent = ("n", "c") if names[-1] == "w" else ()
        axes = source.extents | channels
        return Movement(source.split("c", **parts), target, axes, blocks, same_point, in_target, independent)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [pair_tag("b", problem.params["block"]), problem.params["order"]]

    def example(self, pick: Pick) -> dict[str, Any]:
        block = pick(((2, 2), (2, 2), (3, 3), (1, 1), (1, 2), (5, 5)))
        image = Image(pick((1, 2)), block[0] * block[1] * pick(EDGES[:11]), pick(EDGES[:5]), pick(EDGES))
        return {**example_image(pick, pick(EXAMPLE_TYPES), image), "block": block, "order": pick(_ORDERS)}
