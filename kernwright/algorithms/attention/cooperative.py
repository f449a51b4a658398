"""f16 attention on matrix units, through VK_KHR_cooperative_matrix."""

import math

from kernwright.algorithms import features, knobs
from kernwright.algorithms.attention.form import Form
from kernwright.algorithms.attention.method import Method, Tile, Work, column_tile
from kernwright.algorithms.matmul.chunks import CHUNK, CHUNK_BYTES
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.core.device_info import DeviceInfo, MatrixShape
from kernwright.core.dtypes import F16
from kernwright.core.plan import Launch
from kernwright.core.space import Config, Space

#: Queries stay in registers, which limits their depth.
_MOST_DEPTH = 256


class CooperativeMatrices(Method):
    """Each of `warps` sub-groups takes the rows of one matrix. Shared memory holds `keys` keys and their values."""

    name = "matrices"

    def __init__(self, shape: MatrixShape, subgroup_size: int) -> None:
        self._shape, self._subgroup_size = shape, subgroup_size
        #: The work-items that share the softmax of a row.
        self._members = subgroup_size // shape.m

    @classmethod
    def on(cls, device: DeviceInfo) -> list[Method]:
        """The algorithm, if the device has matrices whose rows its sub-groups can share out evenly."""
        shape = features.matrix_shape(device)
        return [cls(shape, device.subgroup_size)] if shape and device.subgroup_size % shape.m == 0 else []

    def tile_space(self, form: Form, device: DeviceInfo) -> Space | None:
        if form.views["q"].dtype != F16 or not form.keys or not 0 < form.depth <= _MOST_DEPTH:
            return None
        shape = self._shape
        step = math.lcm(2 * shape.n, shape.k, CHUNK * self._members)

        def allows(config: Config) -> bool:
            return bool(
                self._chunks(form, config) * CHUNK_BYTES <= device.local_memory
                and config["warps"] * self._subgroup_size <= device.max_local_size
                and shape.m * (config["warps"] - 1) < max(form.rows, 4 * shape.m)
                and config["keys"] < max(2 * form.keys, step + 1)
            )

        space = {"warps": [1, 2, 4, 8], "keys": [step, 2 * step, 4 * step]}
        return Space(space, {"warps": min(4, ceil_div(form.rows, shape.m)), "keys": 2 * step}, allows)

    def tile(self, form: Form, config: Config) -> Tile:
        columns = column_tile(form, math.lcm(self._shape.n, 4 * self._members))
        return Tile(self._shape.m * config["warps"], columns, config["keys"])

    def preferred_splits(self, form: Form, device: DeviceInfo, tile: Tile) -> int:
        return min(2 * device.cores // tile.count(form), form.keys // 256)

    def loop_steps(self, form: Form, config: Config) -> int:
        """A driver for the CPU makes loops of the matrix operations."""
        tile = self.tile(form, config)
        return tile.keys * (form.depth + tile.columns) // CHUNK

    def launch(self, work: Work, device: DeviceInfo, config: Config) -> Launch:
        views = work.form.views
        in_chunks = {
            name: knobs.aligned_width(views[name], axis) == CHUNK and views[name].extents[axis] % CHUNK == 0
            for name, axis in (("q", "d"), ("k", "d"), ("v", "e"))
        }
        context = {
            **config,
            "shape": self._shape,
            "members": self._members,
            "in_chunks": in_chunks,
            "lines": self._lines(work.form, config),
            "chunks": self._chunks(work.form, config),
            "subgroups": 1,
        }
        size = config["warps"] * self._subgroup_size
        return work.by_groups("attention/cooperative.jinja", device, 4, size, context, {})

    def _lines(self, form: Form, config: Config) -> dict[str, int]:
        """The chunks from one line of shared memory to the next. An odd number spreads them over the banks."""
        tile, depth = self.tile(form, config), round_up(form.depth, self._shape.k) // CHUNK
        chunks = {
            "q": depth,
            "k": depth,
            "v": tile.columns // CHUNK,
            "scores": tile.keys // 4,
            "sums": tile.columns // 4,
        }
        return {name: count | 1 for name, count in chunks.items()}

    def _chunks(self, form: Form, config: Config) -> int:
        """The queries pass through the same memory before the keys come, and the sums after they have gone."""
        tile, lines = self.tile(form, config), self._lines(form, config)
        in_loop = tile.keys * (lines["k"] + lines["v"]) + tile.rows * lines["scores"]
        return max(in_loop, tile.rows * lines["q"], tile.rows * lines["sums"])
