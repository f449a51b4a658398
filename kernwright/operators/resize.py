"""Resizing of images, to the nearest pixel, bilinearly or bicubically."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import buffers_of, sampling_views
from kernwright.algorithms.movement import EXAMPLE_TYPES
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, S32, HostArray, unsigned
from kernwright.core.errors import invalid
from kernwright.core.plan import Buffer, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, check_movable, choice, flag, pair, pair_tag, plain, real
from kernwright.operators.common.images import (
    EDGES,
    Image,
    axes_of,
    by_images,
    checked_image,
    example_image,
    from_nchw,
    to_nchw,
)
from kernwright.operators.resize_filters import TRIANGLE, Filter, FilterTiles, cubic_curve

_MODES = ("nearest", "linear", "cubic")
_COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDINGS: dict[str, Callable[[HostArray], HostArray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LARGEST_SIZE = 2**16
_LARGEST_COEFFICIENT = 3
#: With antialiasing, the outputs along an axis may span this many pixels, or twice those of x. It bounds the tables.
_LARGEST_SPAN = 2**16
#: Tables hold integers, so a weight is a multiple of 1 over this.
_WHOLE_WEIGHT = 2**30


class Resize(Op):
    """Scales an image to another height and width."""

    name = "resize"
    usage = "--x 1x256x13x13 --size 26"
    tensors = ("x",)

    def problem(
        self,
        x: TensorSpec,
        *,
        size: Any,
        mode: Any = "nearest",
        coordinates: Any = "half_pixel",
        rounding: Any = "round_prefer_floor",
        scales: Any = None,
        cubic_coefficient: Any = -0.75,
        exclude_outside: Any = False,
        antialias: Any = False,
        layout: Any = "NCHW",
    ) -> Problem:
        image, layout = checked_image(x, layout)
        size, mode = pair("size", size), choice("mode", mode, _MODES)
        rounding = choice("rounding", rounding, list(_ROUNDINGS))
        check_movable("x", x)
        if mode != "nearest":
            check_dtype("x", x, FLOATS)
        if max(size) > _LARGEST_SIZE:
            raise invalid("size", size, f"at most {_LARGEST_SIZE} on each axis")
        if 0 in (image.h, image.w):
            raise invalid("the shape of x", x.shape, "a height and width of at least 1")
        params: dict[str, Any] = {
            "layout": layout,
            "mode": mode,
            "coordinates": choice("coordinates", coordinates, _COORDINATES),
            "rounding": rounding if mode == "nearest" else None,
            "scales": (size[0] / image.h, size[1] / image.w) if scales is None else _checked_scales(scales),
        }
        params.update(_filter_params(params, cubic_coefficient, exclude_outside, antialias))
        spans = zip(size, params["scales"], image[2:], strict=True)
        if "antialias" in params and any(count / scale > max(2 * own, _LARGEST_SPAN) for count, scale, own in spans):
            raise invalid("scales", scales, "at least half of size over the size of x, with antialias")
        return Problem(self, {"x": x}, Image(image.n, image.c, *size).spec(layout, x.dtype, x.ndim), params)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        x = to_nchw(inputs["x"], problem.params["layout"])
        if filters := _filters(problem):

            def filtered(images: slice) -> HostArray:
                lines = filters["w"].applied(x[images].astype(np.float64))
                return filters["h"].applied(lines.swapaxes(2, 3)).swapaxes(2, 3)

            return by_images(problem, filtered)
        rows, columns = _positions(problem, 0), _positions(problem, 1)
        if problem.params["mode"] == "nearest":
            taken = x.view(unsigned(x.itemsize))[:, :, rows.astype(int)[:, None], columns.astype(int)]
            return np.ascontiguousarray(from_nchw(taken, problem)).view(x.dtype)

        def between(values: HostArray, at: HostArray) -> HostArray:
            """Interpolates along the last axis, and swaps it with the one before."""
            below, above = values[..., np.floor(at).astype(int)], values[..., np.ceil(at).astype(int)]
            return np.asarray(below * (1 - at % 1) + above * (at % 1)).swapaxes(2, 3)

        return by_images(problem, lambda images: between(between(x[images].astype(np.float64), columns), rows))

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        if not (filters := _filters(problem)):
            return [ResizeTiles(problem)]
        direct, separable = FilterTiles(filters, separable=False), FilterTiles(filters, separable=True)
        # Two passes cost a launch and the scratch's traffic, which a window larger than the cubic one repays.
        return [separable, direct] if filters["h"].taps * filters["w"].taps > 16 else [direct, separable]

    def tags(self, problem: Problem) -> Sequence[str]:
        size = Image.of(problem.output, problem.params["layout"])[2:]
        return [problem.params["mode"], "antialias" * ("antialias" in problem.params), pair_tag("to", size)]

    def tolerance(self, problem: Problem) -> float:
        return super().tolerance(problem) if problem.params["mode"] != "nearest" else 0.0

    def flops(self, problem: Problem) -> int:
        if filters := _filters(problem):
            return 2 * filters["h"].taps * (filters["w"].taps + 1) * problem.output.size
        return 9 * problem.output.size if problem.params["mode"] == "linear" else 0

    def example(self, pick: Pick) -> dict[str, Any]:
        mode = pick(_MODES)
        arguments = example_image(pick, pick(EXAMPLE_TYPES if mode == "nearest" else FLOATS))
        image = Image.of(arguments["x"], arguments["layout"])
        size = pick(((2 * image.h, 2 * image.w), (image.h, 3 * image.w), (pick(EDGES), pick(EDGES))))
        arguments.update(coordinates=pick(_COORDINATES), rounding=pick(list(_ROUNDINGS)))
        arguments.update(cubic_coefficient=pick((-0.75, -0.5)), exclude_outside=pick((False, True)))
        arguments.update(antialias=pick((False, True)))
        return {**arguments, "size": size, "mode": mode, "scales": pick((None, None, None, (0.6, 1.7)))}


def _checked_scales(value: Any) -> tuple[float, ...]:
    value = plain(value)
    scales = tuple(real("scales", part) for part in (value if isinstance(value, tuple) else (value, value)))
    if len(scales) != 2 or not all(2**-24 <= scale <= 2**24 for scale in scales):
        raise invalid("scales", value, "None, a number from 2**-24 to 2**24, or (height, width) of them")
    return scales


def _filter_params(params: Mapping[str, Any], coefficient: Any, exclude_outside: Any, antialias: Any) -> dict[str, Any]:
    """Only those that change the result, so that calls without them keep their config ids."""
    coefficient, exclude_outside = real("cubic_coefficient", coefficient), flag("exclude_outside", exclude_outside)
    if abs(coefficient) > _LARGEST_COEFFICIENT:
        raise invalid("cubic_coefficient", coefficient, f"from -{_LARGEST_COEFFICIENT} to {_LARGEST_COEFFICIENT}")
    own: dict[str, Any] = {"cubic_coefficient": coefficient} if params["mode"] == "cubic" else {}
    if flag("antialias", antialias) and params["mode"] != "nearest" and min(params["scales"]) < 1:
        own["antialias"] = True
    return {**own, "exclude_outside": exclude_outside} if own else {}


def _filters(problem: Problem) -> dict[str, Filter]:
    """The windows along "h" and "w". There are none where an output has one or two sources along each axis."""
    params, image = problem.params, Image.of(problem.first_input, problem.params["layout"])
    if params["mode"] != "cubic" and "antialias" not in params:
        return {}
    curve = cubic_curve(params["cubic_coefficient"]) if params["mode"] == "cubic" else TRIANGLE
    stretches = [max(1 / scale, 1) if "antialias" in params else 1 for scale in params["scales"]]
    return {
        name: Filter.of(_places(problem, axis), image[2 + axis], curve, stretches[axis], params["exclude_outside"])
        for axis, name in enumerate("hw")
    }


def _positions(problem: Problem, axis: int) -> HostArray:
    """The places, clamped to x. For "nearest" they are whole."""
    params = problem.params
    at = np.clip(_places(problem, axis), 0, Image.of(problem.first_input, params["layout"])[2 + axis] - 1)
    return _ROUNDINGS[params["rounding"]](at) if params["rounding"] else at


def _places(problem: Problem, axis: int) -> HostArray:
    """Where in x, or beside it, each output along the height (0) or the width (1) lies."""
    params = problem.params
    size, count = (Image.of(spec, params["layout"])[2 + axis] for spec in (problem.first_input, problem.output))
    # Which pixel a tie goes to depends on the precision, and models are made with runtimes that use float32.
    number: Any = np.float32 if params["mode"] == "nearest" else np.float64
    outputs, scale = np.arange(count, dtype=number), number(params["scales"][axis])
    at: HostArray
    if params["coordinates"] == "asymmetric":
        at = outputs / scale
    elif params["coordinates"] == "align_corners":
        at = outputs * number(size - 1) / number(max(count - 1, 1))
    elif params["coordinates"] == "pytorch_half_pixel" and count == 1:
        at = outputs
    elif params["coordinates"] == "half_pixel_symmetric":
        # What rounding the output's size cut off is shared between the two ends.
        shift = number(size / 2) * (1 - number(count) / (scale * number(size)))
        at = (shift + (outputs.astype(np.float64) + 0.5) / scale - 0.5).astype(number)
    else:
        at = (outputs + number(0.5)) / scale - number(0.5)
    return at.astype(np.float64)


class ResizeTiles(Tiled):
    """`rows` vectors, one below the other. Their sources come from a table for each axis, worked out on the host.

    An axis that only repeats each pixel a whole number of times needs no table, and its loads are shared.
    """

    def __init__(self, problem: Problem) -> None:
        self._repeats: dict[str, int] = {}
        self._tables: dict[str, Buffer] = {}
        for position, axis in enumerate("hw"):
            at = _positions(problem, position)
            repeats = int(np.count_nonzero(at == 0))
            if problem.params["mode"] == "nearest" and repeats and (at == np.arange(len(at)) // repeats).all():
                self._repeats[axis] = repeats
            else:
                entries = np.stack([np.floor(at), np.ceil(at), np.rint(at % 1 * _WHOLE_WEIGHT)], 1).astype(np.int32)
                values = tuple(entries.ravel().tolist())
                self._tables[axis] = Buffer(f"{axis}_table", "table", TensorSpec(entries.shape, S32), values)

    def _views(self, problem: Problem) -> Views:
        if problem.params["mode"] == "linear":
            return sampling_views(problem, axes_of(problem))
        specs = {"x": problem.first_input, OUTPUT: problem.output}
        return {name: View.of(name, spec, axes_of(problem)).as_bits() for name, spec in specs.items()}

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        target, along = self._views(problem)[OUTPUT], axes_of(problem)[-1]
        width = knobs.preferred_width(device, target, along)
        space = {
            "vector_width": knobs.vector_widths(device, target.axes[along].extent),
            "rows": [rows for rows in (1, 2, 4, 8) if rows <= target.axes["h"].extent],
        }
        preferred = {"vector_width": width, "rows": knobs.affordable(device, 4, problem.output.size // width)}
        return Space(space, preferred, lambda config: config["rows"] * config["vector_width"] <= 32)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        views, lanes = self._views(problem), Lanes(axes_of(problem)[-1], config["vector_width"])
        tables = {axis: View.of(table.name, table.spec, ("at", "field")) for axis, table in self._tables.items()}
        context = {
            "linear": problem.params["mode"] == "linear",
            "lanes": lanes,
            "counts": {"h": config["rows"], "w": lanes.width if lanes.axis == "w" else 1},
            "repeats": self._repeats,
            "tables": tables,
            "unit_weight": 1 / _WHOLE_WEIGHT,
        }
        grid = Grid(views[OUTPUT].extents, {"h": config["rows"], lanes.axis: lanes.width}, (lanes.axis,))
        named = {table.name: table for table in tables.values()}
        return Tiling("ops/resize.jinja", {**views, **named}, grid, lanes.width, context)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        return Plan(buffers_of(problem, *self._tables.values()), super().plan(problem, device, config).launches)
