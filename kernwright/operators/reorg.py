"""Space to depth, in the three channel orders in use."""

from collections.abc import Sequence
from typing import Any

from kernwright.algorithms import knobs
from kernwright.algorithms.movement import EXAMPLE_TYPES, Movement, MoveOp, same_point
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Algorithm, Pick, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_movable, choice, integer
from kernwright.operators.common.images import EDGES, Image, axes_of, checked_image, example_image, from_nchw, to_nchw

_ORDERS = ("dcr", "crd", "darknet")


class Reorg(MoveOp):
    """Moves each stride-by-stride block of pixels into the channels."""

    name = "reorg"
    usage = "--x 1x64x26x26 --stride 2"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, stride: Any, order: Any = "dcr", layout: Any = "NCHW") -> Problem:
        image, layout = checked_image(x, layout)
        check_movable("x", x)
        stride, order = integer("stride", stride), choice("order", order, _ORDERS)
        if image.h % stride or image.w % stride:
            raise invalid("stride", stride, f"a divisor of the height and width of x, {(image.h, image.w)}")
        if order == "darknet" and image.c % stride**2:
            raise invalid(
                "stride", stride, f"one whose square divides the {image.c} channels of x, for order 'darknet'"
            )
        output = Image(image.n, image.c * stride**2, image.h // stride, image.w // stride)
        params = {"layout": layout, "stride": stride, "order": order}
        return Problem(self, {"x": x}, output.spec(layout, x.dtype, x.ndim), params)

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        layout, stride, order = (problem.params[name] for name in ("layout", "stride", "order"))
        x = to_nchw(bits, layout)
        n, c, h, w = x.shape
        if order == "darknet":
            c, h, w = c // stride**2, h * stride, w * stride
        blocks = x.reshape(n, c, h // stride, stride, w // stride, stride)
        moved = blocks.transpose((0, 1, 3, 5, 2, 4) if order == "crd" else (0, 3, 5, 1, 2, 4))
        return from_nchw(moved.reshape(Image.of(problem.output, layout)), problem)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        planar = all(view.merged("chw", "i") for view in _views(problem))
        return (
            super().algorithms(problem, device) if planar or problem.params["order"] != "darknet" else [DarknetGather()]
        )

    def movement(self, problem: Problem) -> Movement:
        (source, target), stride = _views(problem), problem.params["stride"]
        image = Image(**source.extents)
        if problem.params["order"] == "darknet":
            source = _reshaped(source, image.c // stride**2, image.h * stride, image.w * stride)
            target = _reshaped(target, image.c, image.h, image.w)
        blocks, channels = {"dy": stride, "dx": stride}, {"c": source.axes["c"].extent}
        axes = {**target.extents, **channels}
        target = target.split(
            "c", **({**channels, **blocks} if problem.params["order"] == "crd" else {**blocks, **channels})
        )

        def in_source(at: Point) -> Point:
            return {"n": at["n"], "c": at["c"], "h": at["h"] * stride + at["dy"], "w": at["w"] * stride + at["dx"]}

        return Movement(
            source, target, axes, blocks, in_source, same_point, ("n", "c") if list(axes)[-1] == "w" else ()
        )

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"s{problem.params['stride']}", problem.params["order"].replace("dcr", "")]

    def example(self, pick: Pick) -> dict[str, Any]:
        stride, order = pick((2, 2, 3, 1, 5)), pick(_ORDERS)
        channels = pick((1, 2, 3)) * stride**2 if order == "darknet" else pick(EDGES)
        image = Image(pick((1, 2)), channels, stride * pick(EDGES[:5]), stride * pick(EDGES))
        return {**example_image(pick, pick(EXAMPLE_TYPES), image), "stride": stride, "order": order}


def _views(problem: Problem) -> tuple[View, View]:
    axes = axes_of(problem)
    return View.of("x", problem.first_input, axes).as_bits(), View.of(OUTPUT, problem.output, axes).as_bits()


def _reshaped(view: View, c: int, h: int, w: int) -> View:
    flat = view.merged("chw", "i")
    assert flat is not None
    return flat.split("i", c=c, h=h, w=w)


class DarknetGather(Tiled):
    """Darknet's order reshapes NCHW values. Where memory is in another order, each element is looked up alone."""

    name = "gather"

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        target, along = _views(problem)[1], axes_of(problem)[-1]
        widths = knobs.vector_widths(device, target.axes[along].extent)
        return Space({"vector_width": widths}, {"vector_width": min(4, knobs.preferred_width(device, target, along))})

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        source, target = _views(problem)
        lanes = Lanes(axes_of(problem)[-1], config["vector_width"])
        grid = Grid(target.extents, {lanes.axis: lanes.width}, (lanes.axis,))
        context = {"lanes": lanes, "stride": problem.params["stride"]}
        return Tiling("ops/darknet.jinja", {"x": source, OUTPUT: target}, grid, lanes.width, context)
