"""Samples an image at places that another tensor gives, as ONNX's GridSample does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, S32, DType, HostArray
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, load, select
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import LARGEST_INTEGER, check_dtype, choice, flag, pair_tag, require
from kernwright.operators.common.images import EDGES
from kernwright.operators.resize_filters import TRIANGLE, cubic_curve

#: The pixels that each mode reads along an axis, counted from the one at or before the place.
_TAPS = {"linear": (0, 1), "nearest": (0,), "cubic": (-1, 0, 1, 2)}
_PADDING_MODES = ("zeros", "border", "reflection")
_CUBIC_COEFFICIENT = -0.75
#: Places are clamped to this many pixels either way, which leaves them room as integers. A NaN counts as the lowest.
_FAR = 2.0**28


class GridSample(Op):
    """The grid holds (x, y) pairs, in which -1 and 1 are the edges of the image."""

    name = "grid_sample"
    tensors = ("x", "grid")
    wide_inputs = ("grid",)
    has_layout = False

    def problem(
        self,
        x: TensorSpec,
        grid: TensorSpec,
        *,
        mode: Any = "linear",
        padding_mode: Any = "zeros",
        align_corners: Any = False,
    ) -> Problem:
        if require("x", x).ndim != 4 or not all(1 <= size <= LARGEST_INTEGER for size in x.shape[2:]):
            raise invalid("the shape of x", x.shape, "(N, C, H, W), with a height and width from 1 to 2**24")
        if require("grid", grid).ndim != 4 or grid.shape[::3] != (x.shape[0], 2):
            raise invalid("the shape of grid", grid.shape, f"({x.shape[0]}, height, width, 2)")
        check_dtype("x", x, FLOATS)
        check_dtype("grid", grid, [x.dtype, F32])
        params = {
            "mode": choice("mode", mode, list(_TAPS)),
            "padding_mode": choice("padding_mode", padding_mode, _PADDING_MODES),
            "align_corners": flag("align_corners", align_corners),
        }
        return Problem(self, {"x": x, "grid": grid}, TensorSpec((*x.shape[:2], *grid.shape[1:3]), x.dtype), params)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        # A border of zeros stands for everything outside.
        x = np.pad(inputs["x"].transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
        rows, columns = (_Sampler.of(problem, axis).taps(inputs["grid"][..., 1 - axis]) for axis in (0, 1))
        images = np.arange(len(x))[:, None, None]
        with np.errstate(all="ignore"):
            terms = (
                x[images, row + 1, column + 1] * (down * along)[..., None]
                for row, down in rows
                for column, along in columns
            )
            return np.asarray(sum(terms)).transpose(0, 3, 1, 2)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return [_SampleTiles()]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [problem.params["mode"], problem.params["padding_mode"], pair_tag("to", problem.output.shape[2:])]

    def kinship(self, problem: Problem) -> Any:
        return [problem.first_input.dtype.name, problem.params["mode"], innermost(_views(problem)["x"])]

    def flops(self, problem: Problem) -> int:
        taps = len(_TAPS[problem.params["mode"]])
        return 2 * taps * (taps + 1) * problem.output.size if taps > 1 else 0

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Coordinates have so few bits that their places are exact in f32. Rounding one could pick another pixel."""
        x, grid = problem.inputs["x"], problem.inputs["grid"]
        steps = 2.0 ** min(10, 21 - max(x.shape[2:]).bit_length())
        coordinates = np.rint(random_array(TensorSpec(grid.shape), rng, -1.25, 1.25) * steps) / steps
        # A few lie far enough out to be reflected more than once.
        coordinates.reshape(-1)[::11] *= 4
        return {"x": random_array(x, rng), "grid": coordinates.astype(grid.dtype)}

    def example(self, pick: Pick) -> dict[str, Any]:
        n, c, h, w = pick((1, 2)), pick(EDGES), pick(EDGES[:9]), pick(EDGES)
        dtype: DType = pick(FLOATS)
        return {
            "x": TensorSpec((n, c, h, w), dtype, pick((None, (h * w * c, 1, w * c, c)))),
            "grid": TensorSpec((n, pick(EDGES[:7]), pick(EDGES[:12]), 2), pick((dtype, F32))),
            "mode": pick(list(_TAPS)),
            "padding_mode": pick(_PADDING_MODES),
            "align_corners": pick((False, True)),
        }


class _Sampler(NamedTuple):
    """Along one axis, from a coordinate to pixels and their weights: in NumPy, and as expressions for the kernel."""

    size: int
    mode: str
    padding_mode: str
    align_corners: bool

    @staticmethod
    def of(problem: Problem, axis: int) -> "_Sampler":
        return _Sampler(problem.first_input.shape[2 + axis], **problem.params)

    @property
    def offsets(self) -> Sequence[int]:
        return _TAPS[self.mode]

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest pixel. Those just outside read as zero."""
        return (-1, self.size) if self.padding_mode == "zeros" else (0, self.size - 1)

    def taps(self, coordinates: HostArray) -> list[tuple[HostArray, HostArray]]:
        """The reference. Places are f32, as in the runtimes that models are made with."""
        with np.errstate(all="ignore"):
            place = self._unnormalized(coordinates.astype(np.float32)).astype(np.float64)
        place = np.clip(np.nan_to_num(place, nan=-_FAR), -_FAR, _FAR)
        place = np.rint(place) if self.mode == "nearest" else place
        curve = cubic_curve(_CUBIC_COEFFICIENT) if self.mode == "cubic" else TRIANGLE
        taps = []
        for pixel in (np.floor(place).astype(int) + offset for offset in self.offsets):
            weight = curve.weight(np.abs(pixel - place))
            if self.padding_mode == "reflection":
                pixel = np.minimum(pixel % self._period, self._mirror - pixel % self._period)
            taps.append((np.clip(pixel, *self.bounds), weight))
        return taps

    @property
    def place(self) -> Expr:
        """In pixels, from "coordinate"."""
        place = self._unnormalized(load("coordinate"))
        place = select(apply("isnan", place), -_FAR, apply("clamp", place, -_FAR, _FAR))
        return apply("round", place) if self.mode == "nearest" else place

    @property
    def pixel(self) -> Expr:
        """The pixel that stands for "position". The clamp is of integers, so no float can lead outside the bounds."""
        pixel = load("position", S32)
        if self.padding_mode == "reflection":
            pixel = apply("mod", pixel, self._period)
            pixel = apply("min", pixel, self._mirror - pixel)
        return apply("min", apply("max", pixel, self.bounds[0]), self.bounds[1])

    @property
    def weights(self) -> list[Expr]:
        """Of each tap, from "fraction"."""
        after, a = load("fraction"), _CUBIC_COEFFICIENT
        before = 1 - after
        if self.mode != "cubic":
            return [before, after] if self.mode == "linear" else []
        near = [((a + 2) * distance - (a + 3)) * distance * distance + 1 for distance in (after, before)]
        return [a * after * before * before, *near, a * before * after * after]

    def variable(self, name: str) -> Index:
        return Index.variable(name, *self.bounds)

    def _unnormalized(self, coordinate: Any) -> Any:
        if self.align_corners:
            return (coordinate + 1) * ((self.size - 1) / 2)
        return (coordinate + 1) * (self.size / 2) - 0.5

    @property
    def _period(self) -> int:
        return max(2 * (self.size - self.align_corners), 1)

    @property
    def _mirror(self) -> int:
        """A position in the second half of a period and the pixel that it shows add up to this."""
        return 2 * self.size - 1 - self.align_corners


def _views(problem: Problem) -> Views:
    return {
        "x": View.of("x", problem.first_input, "nchw"),
        "coordinates": View.of("grid", problem.inputs["grid"], ("n", "h", "w", "xy")),
        OUTPUT: View.of(OUTPUT, problem.output, "nchw"),
    }


class _SampleTiles(Tiled):
    """A work-item finds the taps of one output pixel, and applies them to `vectors` vectors of channels."""

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space:
        x = _views(problem)["x"]
        channels, by_pixel = x.axes["c"].extent, innermost(x) == "c"
        width = min(knobs.preferred_width(device, x, "c"), channels)
        # Where channels are neighbours in memory, a GPU wants neighbouring work-items to take them.
        wanted = 2 if by_pixel and knobs.lockstep(device) else 16
        space = {
            "vector_width": knobs.vector_widths(device, channels if by_pixel else 1),
            "vectors": knobs.tile_sizes(channels, 64),
        }
        guess = {"vector_width": width, "vectors": knobs.affordable(device, wanted, problem.output.size // width)}
        return Space(space, guess, lambda config: (config["vectors"] - 1) * config["vector_width"] < channels)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        views, lanes = _views(problem), Lanes("c", config["vector_width"])
        order = "nhwc" if innermost(views["x"]) == "c" else "nchw"
        tile = config["vectors"] * lanes.width
        grid = Grid({axis: views[OUTPUT].axes[axis].extent for axis in order}, {"c": tile}, ("c",))
        samplers = {"row": _Sampler.of(problem, 0), "column": _Sampler.of(problem, 1)}
        return Tiling("ops/grid_sample.jinja", views, grid, lanes.width, {"lanes": lanes, "samplers": samplers})
