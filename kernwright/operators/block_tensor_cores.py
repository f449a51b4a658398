"""A block of convolutions as one kernel, all of whose products run on tensor cores through inline PTX.

A warp's matrices have 16 pixels for rows. Those walk down `rows` rows of the tile together, so each line of the
expanded image is loaded once for all of the windows that cover it. The filtered values are then already laid out as
the projection's left operand, and never leave their registers.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.blocks import WARP
from kernwright.algorithms.matmul.chunks import CHUNK_BYTES
from kernwright.algorithms.matmul.method import by_cost
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.matmul.tensor_cores import MOST_FLOAT_TERMS
from kernwright.algorithms.movement import Movement
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16, DType
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.block_tiles import DEPTHWISE, EXPAND, even_parts, hidden_channels, stage_epilogue
from kernwright.operators.common.windows import Window

#: One instruction's sums are 16 pixels by a plane of 8 channels, and it takes 32 bytes of the depth.
_PIXELS, _PLANE, _DEPTH_BYTES = 16, 8, 32
#: Of the operands that are fetched from where they lie.
_AXES = {"x": "nhwc", "expand_weights": "mhwc", "expand_bias": "m", "depthwise_bias": "m", "weights": "ohwm"}
_MOST_TAPS, _MOST_WARPS = 49, 8
#: Of a compute unit, and the registers that a work-item may hold values in.
_LOCAL_BYTES, _REGISTERS, _MOST_HELD = 164 << 10, 1 << 16, 215


class _Cost(NamedTuple):
    """The instructions that a warp spends on one step of a product, and on one value of an activation."""

    multiply: float
    activate: float


@dataclass(frozen=True)
class _Strips:
    """The sizes that follow from a config."""

    problem: Problem
    device: DeviceInfo
    config: Config

    @cached_property
    def window(self) -> Window:
        return Window.of(self.problem)

    @cached_property
    def dtype(self) -> DType:
        return self.problem.first_input.dtype

    @cached_property
    def expands(self) -> bool:
        return "expand_weights" in self.problem.inputs

    @cached_property
    def projects(self) -> bool:
        return "weights" in self.problem.inputs

    @cached_property
    def hidden(self) -> int:
        return hidden_channels(self.problem)

    @cached_property
    def chunk(self) -> int:
        """The channels that one turn takes, which are also one step of a product's depth."""
        return _DEPTH_BYTES // self.dtype.itemsize

    @cached_property
    def planes(self) -> int:
        return self.chunk // _PLANE

    @cached_property
    def chunks(self) -> int:
        """Of one work-group."""
        return ceil_div(ceil_div(self.hidden, self.chunk), self.config.get("splits", 1))

    @cached_property
    def input_steps(self) -> int:
        return ceil_div(self.problem.first_input.shape[-1], self.chunk) * self.expands

    @cached_property
    def output_planes(self) -> int:
        return ceil_div(self.problem.output.shape[-1], _PLANE) * self.projects

    @cached_property
    def joined_planes(self) -> int:
        """The output's planes that one store takes a work-item's pair of channels from."""
        return math.gcd(self.output_planes, 2 * self.planes)

    @cached_property
    def tile(self) -> tuple[int, int]:
        return self.config["rows"] * self.config["strips"], self.config["columns"]

    @cached_property
    def walkers(self) -> int:
        """The pixels that walk down the tile: one for each column of each strip."""
        return int(self.config["strips"] * self.config["columns"])

    @cached_property
    def warps(self) -> int:
        return ceil_div(self.walkers, _PIXELS)

    @cached_property
    def grid(self) -> Grid:
        extents = {**dict(zip("nhw", self.problem.output.shape, strict=False)), "m": self.hidden}
        return Grid(extents, {**dict(zip("hw", self.tile, strict=True)), "m": self.chunks * self.chunk})

    @cached_property
    def span(self) -> tuple[int, ...]:
        """What the tile's windows cover, padding included."""
        return tuple((self.tile[at] - 1) * self.window.stride[at] + self.window.span(at) for at in (0, 1))

    @cached_property
    def box(self) -> tuple[int, ...]:
        """The same, as far as the image reaches."""
        return tuple(map(min, self.span, self.problem.first_input.shape[1:3]))

    @cached_property
    def patch(self) -> tuple[int, int]:
        """The pixels that the warps expand at one time, in the shape that covers the box soonest."""
        (high, wide), pixels = self.box, _PIXELS * self.warps
        widths = (own for own in range(min(wide, pixels), 0, -1) if own == wide or own % self.window.stride[1] == 0)
        best = min(widths, key=lambda own: ceil_div(wide, own) * ceil_div(high, pixels // own))
        return pixels // best, best

    @cached_property
    def patches(self) -> list[tuple[int, ...]]:
        """Where each starts in the box."""
        starts = (range(0, extent * self.expands, step) for extent, step in zip(self.box, self.patch, strict=True))
        return list(itertools.product(*starts))

    @cached_property
    def pitch(self) -> int:
        """Of a line in local memory. If it can, one strip's banks take over where the last one's end."""
        least = round_up(self.span[1], self.window.stride[1])
        lines, columns = self.config["rows"] * self.window.stride[0], self.tile[1]
        fitting = (own for own in range(least, least + 8) if (lines * own - columns) % 8 == 0)
        return next(fitting, least) if self.config["strips"] > 1 else least

    def place(self, row: Index | int, column: Index | int) -> Index:
        """Of a pixel of the span. Columns are sorted by their phase, so that neighbouring windows read neighbours."""
        stride, column = self.window.stride[1], Index.of(column)
        return column % stride * ceil_div(self.span[1], stride) + column // stride + row * self.pitch

    def channel(self, plane: Index | int, position: Index) -> Index:
        """Of the chunk. Where the expansion can choose, the pairs that a work-item holds are neighbours."""
        return interleaved(plane, position, self.planes) if self.expands else position + plane * _PLANE

    @cached_property
    def local_views(self) -> Views:
        stages, chunk, inputs = self.config["stages"], self.chunk, self.problem.inputs
        image = {"plane": self.planes, "place": self.span[0] * self.pitch, "m": _PLANE}
        shapes = {
            "x": {"stage": min(2 if self.expands else stages, self.chunks), **image},
            "expand_weights": {"stage": stages, "step": self.input_steps, "line": chunk, "c": chunk},
            "expand_bias": {"stage": stages, "m": chunk},
            "depthwise_weights": {"stage": stages, "i": chunk * self.window.taps},
            "depthwise_bias": {"stage": stages, "m": chunk},
            "weights": {"stage": stages, "line": self.output_planes * _PLANE, "m": chunk},
        }
        specs = {name: TensorSpec(axes.values(), inputs[name].dtype) for name, axes in shapes.items() if name in inputs}
        return {name: replace(View.of(f"{name}_near", own, [*shapes[name]]), local=True) for name, own in specs.items()}

    @cached_property
    def local_bytes(self) -> int:
        return sum(view.span * view.itemsize for view in self.local_views.values())

    @cached_property
    def held(self) -> int:
        """Roughly, in registers: the input, the projection's sums, the taps, and the rows that are being filtered."""
        rows, (high, wide) = self.config["rows"], self.window.kernel
        expanding = len(self.patches) * 4 * self.input_steps * (3 - self.planes)
        return int(expanding + 4 * rows * self.output_planes + 2 * high * wide + 4 * self.planes * min(high, rows))

    def _cost(self, stage: str) -> _Cost:
        activation, halves = stage_epilogue(self.problem, stage).activation, self.dtype == F16
        cheap = activation is None or activation.kind == "clamp"
        return _Cost(2 if halves else 6, (2 if halves else 3) if cheap else 10)

    @cached_property
    def instructions(self) -> float:
        """Of one warp in one turn."""
        rows, window, planes = self.config["rows"], self.window, self.planes
        expanding, filtering = self._cost(EXPAND), self._cost(DEPTHWISE)
        each_matrix = self.input_steps * expanding.multiply + 4 * expanding.activate + 2
        loads = len(window.inputs(range(rows), 0)) * window.kernel[1] + 2 * window.taps
        each_row = window.taps * (1.5 if self.dtype == F16 else 4) + 4 * filtering.activate + 8 * (not self.projects)
        projecting = self.output_planes * (rows * filtering.multiply + 4 / planes)
        work = len(self.patches) * each_matrix + self.input_steps * 4 / planes + loads + rows * each_row
        return float(planes * work + projecting + 50)

    @cached_property
    def cycles(self) -> float:
        """On the busiest compute unit, roughly."""
        registers = min(self.held + 50, 255) * self.warps * WARP
        resident = max(min(_REGISTERS // registers, _LOCAL_BYTES // (self.local_bytes + 1024)), 1)
        groups = ceil_div(self.grid.items, self.device.compute_units)
        ends = 150 + len(self.patches) * (30 + 4 * self.input_steps) + 8 * self.config["rows"] * self.output_planes
        each = self.chunks * self.instructions + ends
        waits = self.chunks * (150 + 200 / (self.config["stages"] - 1)) + 2000
        shorter, longer = sorted([groups * self.warps * each / 4, ceil_div(groups, resident) * (2 * each + waits)])
        return float(longer + 0.5 * shorter)


def interleaved(plane: Index | int, position: Index, planes: int) -> Index:
    """A work-item holds two neighbouring positions of each plane. In this order they are neighbouring channels."""
    return position // 2 * (2 * planes) + position % 2 + 2 * plane


class BlockTensorCores(Algorithm):
    """A tile is `strips` strips of `rows` by `columns` pixels, and local memory holds the weights of `stages` turns.

    Without a projection, the channels are shared out among `splits` work-groups.
    """

    name = "tensor_cores"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        if not _applies(problem, device):
            return None
        (_, height, width, _), sizes = problem.output.shape, _Strips(problem, device, {})
        space = {
            "rows": [rows for rows in (1, 2, 3, 4, 7) if rows <= height],
            "strips": [strips for strips in (1, 2, 4, 7, 8, 14) if strips <= height],
            "columns": even_parts(width, 56)[-4:],
            "stages": [2, 3],
        }
        if not sizes.projects:
            space["splits"] = sorted({ceil_div(sizes.chunks, each) for each in (2, 3, 4, 6, 9, 16, sizes.chunks)})

        def cost(config: Config) -> float | None:
            own = _Strips(problem, device, config)
            fits = own.warps <= _MOST_WARPS and own.held <= _MOST_HELD and own.tile[0] < height + config["rows"]
            return own.cycles if fits and own.local_bytes <= device.local_memory else None

        return by_cost(space, cost, slack=1.3)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, strips = Steps(problem, device), _Strips(problem, device, config)
        views = {**_operands(steps), **output_views(problem, "nhwo")}
        activations = {stage: stage_epilogue(problem, stage).activation for stage in (EXPAND, DEPTHWISE)}
        context = {
            "strips": strips,
            "config": config,
            "near": strips.local_views,
            "activations": activations,
            "finishes": {stage: Epilogue.of(activation=own).expression for stage, own in activations.items()},
            "interleaved": interleaved,
        }
        steps.run_together("ops/block_tensor_cores.jinja", views, strips.grid.items, strips.warps * WARP, 8, context)
        return steps.plan()


def pays_on_tensor_cores(problem: Problem, device: DeviceInfo) -> bool:
    """A work-group takes its turns one after another. With many, separate layers keep the device busier."""
    if not _applies(problem, device):
        return False
    sizes = _Strips(problem, device, {})
    is_thin = sizes.input_steps <= 5 and sizes.output_planes <= 8 and sizes.hidden <= (256 if sizes.projects else 512)
    return is_thin and max(*sizes.window.stride, *sizes.window.dilation) <= 2


def _applies(problem: Problem, device: DeviceInfo) -> bool:
    """Everything is fetched as it is stored, so it must lie in aligned pieces of 16 bytes."""
    if not device.has(Feature.PTX_MMA) or "depthwise_weights" not in problem.inputs:
        return False
    sizes, x = _Strips(problem, device, {}), problem.first_input
    piece = CHUNK_BYTES // x.itemsize
    weights = [spec for name, spec in problem.inputs.items() if name in _AXES and name != "x"]
    return (
        all(spec.is_dense and spec.alignment >= CHUNK_BYTES for spec in weights)
        and math.gcd(x.shape[-1], sizes.hidden, knobs.aligned_width(View.of("x", x, "nhwc"), "c")) % piece == 0
        and min(x.size, sizes.hidden) > 0
        and sizes.window.taps <= _MOST_TAPS
        and sizes.window.stride[1] <= _PIXELS
        and (x.dtype == F16 or sizes.hidden <= MOST_FLOAT_TERMS)
    )


def _operands(steps: Steps) -> Views:
    """One channel's taps fill no whole pieces, so they are not known to be aligned, and are copied."""
    inputs = steps.problem.inputs
    taps = View.of("depthwise_weights", inputs["depthwise_weights"], "mhwc")
    flat = steps.temporary("taps", {"i": math.prod(taps.extents.values())}, taps.dtype, taps)
    extents = {axis: taps.extents[axis] for axis in "mhw"}
    steps.move(Movement(taps.as_bits(), flat.split("i", **extents).as_bits(), extents, {}))
    views = {name: View.of(name, inputs[name], axes) for name, axes in _AXES.items() if name in inputs}
    return {**views, "depthwise_weights": flat}
