"""Batch normalisation, as at inference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.view import View, Views, merge_where_possible
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32, FLOATS, HostArray
from kernwright.core.epilogue import Epilogue
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import check_dtype, check_shape, not_negative, require
from kernwright.operators.common.images import Image, axes_of, by_images, checked_image, example_image, to_nchw


class BatchNorm(Op):
    """Normalises each channel by its mean and variance, then scales and shifts it."""

    name = "batch_norm"
    usage = "--x 1x32x416x416 --mean 32 --var 32 --gamma 32 --beta 32 --activation relu"
    wide_inputs = ("mean", "var", "gamma", "beta")
    tensors = ("x", "mean", "var", "gamma", "beta")
    in_place = ("x",)

    def problem(
        self,
        x: TensorSpec,
        mean: TensorSpec,
        var: TensorSpec,
        gamma: TensorSpec | None = None,
        beta: TensorSpec | None = None,
        *,
        epsilon: Any = 1e-5,
        activation: Any = None,
        layout: Any = "NCHW",
    ) -> Problem:
        image, layout = checked_image(x, layout)
        check_dtype("x", x, FLOATS)
        given = {"mean": require("mean", mean), "var": require("var", var), "gamma": gamma, "beta": beta}
        parameters = {name: spec for name, spec in given.items() if spec is not None}
        for name, spec in parameters.items():
            check_shape(name, spec, (image.c,), f"one value for each channel of x in {layout}")
            check_dtype(name, spec, [x.dtype, F32])
        params = {"layout": layout, "epsilon": not_negative("epsilon", epsilon)}
        epilogue = Epilogue.of(activation=activations.parse_activation(activation))
        return Problem(self, {"x": x, **parameters}, TensorSpec(x.shape, x.dtype), params, epilogue)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        x = to_nchw(inputs["x"], problem.params["layout"])
        of = {name: array.astype(np.float64)[:, None, None] for name, array in inputs.items() if name != "x"}

        def compute(images: slice) -> HostArray:
            normal = (x[images] - of["mean"]) / np.sqrt(of["var"] + problem.params["epsilon"])
            return np.asarray(of.get("gamma", 1) * normal + of.get("beta", 0))

        return by_images(problem, compute)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        tiles = ChannelTiles()
        views, along = tiles.arrangement(problem)
        narrow = knobs.aligned_width(views["x"], along) * problem.output.itemsize <= 2
        batch = Image.of(problem.output, problem.params["layout"]).n
        return (FlatTiles(), tiles) if narrow and batch >= 8 else (tiles, FlatTiles())

    def tags(self, problem: Problem) -> Sequence[str]:
        return [activations.activation_tag(problem.epilogue.activation)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.output.dtype.name, problem.params["layout"]]

    def flops(self, problem: Problem) -> int:
        return 3 * problem.output.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        return {**super().tuning_inputs(problem, rng), "var": random_array(problem.inputs["var"], rng, 0.1, 2)}

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = example_image(pick, pick(FLOATS))
        parameter = TensorSpec(Image.of(arguments["x"], arguments["layout"]).c, pick((arguments["x"].dtype, F32)))
        optional = {name: pick((parameter, None)) for name in ("gamma", "beta")}
        return {**arguments, "mean": parameter, "var": parameter, **optional, "activation": pick(activations.EXAMPLES)}


class ChannelTiles(Tiled):
    """Vectors lie within one plane (NCHW) or one pixel (NHWC). The `rows` of a tile share its parameters."""

    def arrangement(self, problem: Problem) -> tuple[Views, str]:
        """The views of x and y, and the axis that vectors lie along. Rows lie along the slowest."""
        axes = axes_of(problem)
        views = {"x": View.of("x", problem.first_input, axes), **output_views(problem, axes)}
        merged = merge_where_possible(views, *(("hw", "w") if axes[-1] == "w" else ("nh", "h")))
        return merged or views, axes[-1]

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        views, along = self.arrangement(problem)
        extents, lockstep = views[OUTPUT].extents, knobs.lockstep(device)
        widths = knobs.vector_widths(device, extents[along])
        width = min(knobs.preferred_width(device, views["x"], along), widths[-1])

        def allows(config: Config) -> bool:
            rows, columns, lanes = config["rows"], config["columns"], config["vector_width"]
            small = columns * lanes <= 16 and rows * columns * lanes <= 64 if lockstep else rows * columns <= 32
            return small and knobs.columns_fit(columns, lanes, extents[along])

        space = {
            "vector_width": widths,
            "rows": [rows for rows in (1, 2, 4, 8, 16) if rows <= next(iter(extents.values()))],
            "columns": knobs.column_counts(extents[along], widths, 4 if lockstep else 16),
        }
        if lockstep:
            wanted = 2 if along == "w" and width * problem.output.itemsize >= 16 else 4 if width > 1 else 8
            rows, columns = knobs.affordable(device, wanted, problem.output.size // width), 1
        else:
            whole = ceil_div(extents[along], width)
            rows, columns = 1 if along == "w" else 4, whole if whole <= 8 else 4
        return Space(space, {"vector_width": width, "rows": rows, "columns": columns}, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        views, along = self.arrangement(problem)
        width, extents = config["vector_width"], views[OUTPUT].extents
        down = next(iter(extents))
        tile = {down: config["rows"], along: config["columns"] * width}
        parameters = {name: View.of(name, spec, "c") for name, spec in problem.inputs.items() if name != "x"}
        context = {
            "epsilon": problem.params["epsilon"],
            "lanes": Lanes(along, width),
            "down": down,
            "rows": range(config["rows"]),
            "columns": range(0, tile[along], width),
            **self._lookup(problem),
        }
        return Tiling(
            "ops/batch_norm.jinja",
            {"x": views["x"], **parameters, **views},
            Grid(extents, tile, (along,)),
            width,
            context,
        )

    def _lookup(self, problem: Problem) -> dict[str, Any]:
        return {}


class FlatTiles(ChannelTiles):
    """Vectors run across planes or pixels, and each lane looks up its own channel.

    That keeps accesses wide where planes or channel counts are odd, and pays when the batch shares the look-ups.
    """

    name = "flat"

    def arrangement(self, problem: Problem) -> tuple[Views, str]:
        axes = axes_of(problem)
        views = {"x": View.of("x", problem.first_input, axes), **output_views(problem, axes)}
        return merge_where_possible(views, axes[1:], "i") or {}, "i"

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        flat, (views, along) = self.arrangement(problem)[0], ChannelTiles().arrangement(problem)
        if not flat or device.has(Feature.UNALIGNED_VECTORS):
            return None
        if knobs.aligned_width(flat["x"], "i") <= knobs.aligned_width(views["x"], along):
            return None
        space = super().tile_space(problem, device)
        assert space is not None
        return Space({**space.knobs, "columns": [1]}, {**space.preferred, "rows": 8}, space.allows)

    def _lookup(self, problem: Problem) -> dict[str, Any]:
        image = Image.of(problem.output, problem.params["layout"])

        def channel_of(position: Index) -> Index:
            return position // (image.h * image.w) if problem.params["layout"] == "NCHW" else position % image.c

        return {"channel_of": channel_of}
