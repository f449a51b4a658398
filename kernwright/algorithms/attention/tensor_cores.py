"""f16 attention on tensor cores, through inline PTX."""

from kernwright.algorithms import knobs
from kernwright.algorithms.attention.form import Form
from kernwright.algorithms.attention.method import Method, Tile, Work, column_tile
from kernwright.algorithms.matmul.blocks import WARP
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16
from kernwright.core.plan import Launch
from kernwright.core.space import Config, Space

#: The elements in one asynchronous copy, and along one side of an instruction's left operand.
_CHUNK, _SIDE = 8, 16
#: Of a work-item's 255 registers, those that queries, scores and sums may take.
_REGISTERS = 224


class TensorCores(Method):
    """Each of `warps` warps keeps `rows` rows in registers. Local memory holds `keys` keys and their values."""

    name = "tensor_cores"

    def tile_space(self, form: Form, device: DeviceInfo) -> Space | None:
        if not device.has(Feature.PTX_MMA) or form.views["q"].dtype != F16 or not form.keys or not form.depth:
            return None
        depth, columns = round_up(form.depth, _SIDE), column_tile(form, _SIDE)

        def allows(config: Config) -> bool:
            rows, warps, keys = config["rows"], config["warps"], config["keys"]
            return bool(
                rows * (depth // 2 + keys + columns) // WARP <= _REGISTERS
                and 2 * keys * (depth + columns + 2 * _CHUNK) <= device.local_memory
                and warps * WARP <= device.max_local_size
                and rows * (warps - 1) < max(form.rows, 4 * _SIDE)
                and keys < max(2 * form.keys, 17)
            )

        def fills_device(rows: int) -> bool:
            tiles = Tile(rows, columns, 1).count(form)
            return tiles >= 2 * device.cores and round_up(form.rows, rows) <= 1.15 * round_up(form.rows, 64)

        # Twice the rows halve the reads of local memory for each product.
        rows = 32 if columns <= 64 and fills_device(128) else 16
        space = {"rows": [16, 32], "warps": [1, 2, 4, 8], "keys": [16, 32, 64, 128]}
        return Space(space, {"rows": rows, "warps": min(4, ceil_div(form.rows, rows)), "keys": 64}, allows)

    def tile(self, form: Form, config: Config) -> Tile:
        return Tile(config["rows"] * config["warps"], column_tile(form, _SIDE), config["keys"])

    def preferred_splits(self, form: Form, device: DeviceInfo, tile: Tile) -> int:
        return min(2 * device.cores // tile.count(form), form.keys // 256)

    def launch(self, work: Work, device: DeviceInfo, config: Config) -> Launch:
        views = work.form.views
        in_chunks = {
            name: knobs.aligned_width(views[name], axis) == _CHUNK and views[name].extents[axis] % _CHUNK == 0
            for name, axis in (("q", "d"), ("k", "d"), ("v", "e"))
        }
        context = {**config, "in_chunks": in_chunks}
        return work.by_groups("attention/tensor_cores.jinja", device, _CHUNK, config["warps"] * WARP, context, {})
