"""A block of convolutions as one kernel. A work-group takes a tile, and its layers meet in local memory."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.method import by_cost
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import Movement
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.view import Axis, View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32
from kernwright.core.epilogue import Addend, Epilogue
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.activations import parse_activation
from kernwright.operators.common.windows import Window

EXPAND, DEPTHWISE = "expand", "depthwise"
#: On a CPU, local memory is ordinary memory, and a tile should stay in a core's own cache.
_CACHE_BYTES = 512 << 10


def stage_epilogue(problem: Problem, stage: str) -> Epilogue:
    bias = [Addend(f"{stage}_bias", axis=-1)] * (f"{stage}_bias" in problem.inputs)
    return Epilogue.of(addends=bias, activation=parse_activation(problem.params.get(f"{stage}_activation")))


def hidden_channels(problem: Problem) -> int:
    return problem.inputs["weights"].shape[-1] if "weights" in problem.inputs else problem.output.shape[-1]


class RegisterTile(NamedTuple):
    """What one task of a 1x1 convolution sums."""

    pixels: int
    vectors: int


@dataclass(frozen=True)
class _Tiling:
    """The sizes that follow from a config."""

    problem: Problem
    device: DeviceInfo
    config: Config

    @property
    def width(self) -> int:
        return min(4 if knobs.lockstep(self.device) else self.device.native_vector_width, self.device.max_vector_width)

    @property
    def hidden(self) -> int:
        return hidden_channels(self.problem)

    @property
    def projects(self) -> bool:
        return "weights" in self.problem.inputs

    @property
    def chunk(self) -> int:
        return int(self.config["chunk"])

    @property
    def chunks(self) -> int:
        return ceil_div(self.hidden, self.chunk)

    @property
    def tile(self) -> tuple[int, int]:
        return self.config["rows"], self.config["columns"]

    @property
    def box(self) -> tuple[int, ...]:
        """The part of the input that a tile needs, as far as the image reaches."""
        window, image = Window.of(self.problem), self.problem.first_input.shape[1:3]
        return tuple(min((self.tile[at] - 1) * window.stride[at] + window.span(at), image[at]) for at in (0, 1))

    def margins(self, axis: int) -> tuple[int, int]:
        """How far the windows of some tile reach out of the image, before it and after it."""
        window, extent = Window.of(self.problem), self.problem.first_input.shape[1 + axis]
        size = round_up(self.tile[axis], self.run if axis else 1)
        last = (self.grid.count("hw"[axis]) - 1) * self.tile[axis] + size - 1
        before = window.padding[2 * axis]
        return before, max(last * window.stride[axis] - before + window.span(axis) - extent, 0)

    def border(self, axis: int) -> tuple[int, int]:
        """The zeros around the box. They spare a CPU a test for each load, and a GPU would rather have the room."""
        return (0, 0) if knobs.lockstep(self.device) else self.margins(axis)

    def start_in_box(self, axis: int) -> Index:
        """Where the tile's first window lies in the box with its border."""
        window, (before, after), size = Window.of(self.problem), self.margins(axis), self.tile[axis]
        reach = (round_up(size, self.run if axis else 1) - 1) * window.stride[axis] + window.span(axis)
        latest = max(self.box[axis] + after - reach, -before)
        return Index.variable(("top", "left")[axis], -before, latest) + self.border(axis)[0]

    @property
    def grid(self) -> Grid:
        return Grid(dict(zip("nhw", self.problem.output.shape, strict=False)), dict(zip("hw", self.tile, strict=True)))

    @property
    def output_vectors(self) -> int:
        return ceil_div(self.problem.output.shape[-1], self.width)

    @property
    def expanding(self) -> RegisterTile:
        return self._register_tile(math.prod(self.box), self.chunk // self.width)

    @property
    def projecting(self) -> RegisterTile:
        """Over several chunks the sums stay in registers, so there may be only one task for each work-item."""
        pixels, size = math.prod(self.tile), self.config["local_size"]
        if self.chunks == 1:
            return self._register_tile(pixels, self.output_vectors)
        vectors = max(ceil_div(self.output_vectors, size), 2 - self.output_vectors % 2)
        return RegisterTile(ceil_div(pixels, size // ceil_div(self.output_vectors, vectors)), vectors)

    @property
    def run(self) -> int:
        """The neighbouring pixels that one task filters. They share their loads."""
        lengths = range(1, 5 if knobs.lockstep(self.device) else 9)
        rows = self.tile[0] * self.chunk // self.width

        def cycles(run: int) -> int:
            return ceil_div(rows * ceil_div(self.tile[1], run), self.config["local_size"]) * (run + 1)

        return min(lengths, key=cycles)

    @property
    def taps_by_offset(self) -> dict[int, list[tuple[int, int]]]:
        """For each column that a run reads, the pixels of the run and the taps that take it."""
        window, uses = Window.of(self.problem), dict[int, list[tuple[int, int]]]()
        for pixel, tap in itertools.product(range(self.run), range(window.kernel[1])):
            uses.setdefault(pixel * window.stride[1] + tap * window.dilation[1], []).append((pixel, tap))
        return dict(sorted(uses.items()))

    def _register_tile(self, pixels: int, vectors: int) -> RegisterTile:
        """The one with the fewest loads and multiply-adds for the busiest work-item."""
        size, registers = self.config["local_size"], self.registers

        def cycles(tile: RegisterTile) -> float:
            tasks = ceil_div(pixels, tile.pixels) * ceil_div(vectors, tile.vectors)
            return ceil_div(tasks, size) * (max(math.prod(tile), 8) + sum(tile) / 2)

        tiles = (RegisterTile(down, along) for down in range(1, 13) for along in range(1, 7) if vectors % along == 0)
        return min((tile for tile in tiles if math.prod(tile) + min(tile) <= registers), key=cycles)

    @property
    def registers(self) -> int:
        """The vectors that a work-item can hold."""
        return 18 if knobs.lockstep(self.device) else 30 if self.width >= 16 else 14

    def local_view(self, name: str, rows: int, columns: int) -> View:
        """One more vector for each pixel spreads the pixels over the banks."""
        line = self.chunk + self.width * knobs.lockstep(self.device)
        view = View.of(name, TensorSpec((rows, columns, line), F32), "hwm")
        return replace(view, axes={**view.axes, "m": Axis(self.chunk, 1)}, local=True)

    @property
    def local_views(self) -> Views:
        expanded = (
            {"expanded": self.local_view("expanded", *(self.box[at] + sum(self.border(at)) for at in (0, 1)))}
            if "expand_weights" in self.problem.inputs
            else {}
        )
        return expanded | ({"filtered": self.local_view("filtered", *self.tile)} if self.projects else {})

    @property
    def fits(self) -> bool:
        room = self.device.local_memory if knobs.lockstep(self.device) else min(self.device.local_memory, _CACHE_BYTES)
        small = sum(view.span * view.itemsize for view in self.local_views.values()) <= room
        return small and (not self.projects or math.prod(self.projecting) <= self.registers)

    @property
    def cycles(self) -> float:
        """On the busiest compute unit, roughly."""
        size, x = self.config["local_size"], self.problem.first_input

        def product(tile: RegisterTile, pixels: int, vectors: int, depth: int) -> float:
            tasks = ceil_div(pixels, tile.pixels) * ceil_div(vectors, tile.vectors)
            return round_up(tasks, size) * (depth * (math.prod(tile) + sum(tile) / 2) + 6 * math.prod(tile))

        pixels, vectors = math.prod(self.tile), self.chunk // self.width
        work = product(self.projecting, pixels, self.output_vectors, self.chunk) * self.projects + 200 * size
        work += 2 * round_up(pixels * vectors, size) * Window.of(self.problem).taps
        if "expand_weights" in self.problem.inputs:
            work += product(self.expanding, math.prod(self.box), vectors, x.shape[-1])
        # A compute unit of a GPU needs about 512 work-items to be busy.
        groups = max(ceil_div(self.grid.items, self.device.cores), 512 / size if size > 1 else 1)
        return float(groups * self.chunks * work)


class BlockTiles(Algorithm):
    """A tile has `rows` by `columns` pixels. The channels between the layers are taken `chunk` at a time."""

    name = "tiles"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        _, height, width, _ = problem.output.shape
        sizes = _Tiling(problem, device, {})
        whole = round_up(sizes.hidden, sizes.width)
        if knobs.lockstep(device):
            chunks = sorted({min(size, whole) for size in (16, 24, 32, 48, 64)})
            local_sizes = [size for size in (64, 128, 256) if size <= device.max_local_size]
            space = {
                "rows": even_parts(height, 16),
                "columns": even_parts(width, 16),
                "chunk": chunks,
                "local_size": local_sizes,
            }
        else:
            rows, columns = even_parts(height, 28), even_parts(width, 56)[-3:]
            space = {"rows": rows, "columns": columns, "chunk": [whole], "local_size": [1]}

        def cost(config: Config) -> float | None:
            tiling = _Tiling(problem, device, config)
            return tiling.cycles if tiling.fits else None

        return by_cost(space, cost, slack=1.4) if sizes.hidden else None

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, tiling = Steps(problem, device), _Tiling(problem, device, config)
        views = {**_operands(steps, tiling), **output_views(problem, "nhwo")}
        epilogues = {stage: stage_epilogue(problem, stage) for stage in (EXPAND, DEPTHWISE)}
        context = {"tiling": tiling, "window": Window.of(problem), "epilogues": epilogues, **tiling.local_views}
        size = config["local_size"]
        steps.run_together("ops/conv_block.jinja", views, tiling.grid.items, size, tiling.width, context)
        return steps.plan()


def even_parts(extent: int, most: int) -> list[int]:
    """Sizes that cut an extent into nearly equal parts."""
    return sorted(
        {ceil_div(extent, ceil_div(extent, size)) for size in (1, 2, 4, 7, 8, 14, 16, 28, 56) if size <= most}
    )


def _operands(steps: Steps, tiling: _Tiling) -> Views:
    """The weights are copied with their output channels contiguous, and padded to whole tiles."""
    inputs, hidden = tiling.problem.inputs, tiling.chunks * tiling.chunk
    outputs = round_up(tiling.output_vectors, tiling.projecting.vectors) * tiling.width
    views = {"x": View.of("x", inputs["x"], "nhwc" if "expand_weights" in inputs else "nhwm")}
    views |= {name: View.of(name, inputs[name], "m") for name in ("expand_bias", "depthwise_bias") if name in inputs}
    views |= {"gate": View.of("gate", inputs["gate"], "nhwm").broadcast()} if "gate" in inputs else {}
    for name, axes, order in (
        ("expand_weights", ("m", "ky", "kx", "c"), ("c", "m")),
        ("depthwise_weights", ("m", "ky", "kx", "c"), ("ky", "kx", "m")),
        ("weights", ("o", "ky", "kx", "m"), ("m", "o")),
    ):
        if name in inputs:
            source = View.of(name, inputs[name], axes)
            extents = {axis: {"m": hidden, "o": outputs}.get(axis, source.extents[axis]) for axis in order}
            views[name] = steps.temporary(f"{name}_across", extents, source.dtype, source)
            steps.move(Movement(source.as_bits(), views[name].as_bits(), extents, {}))
    return views
