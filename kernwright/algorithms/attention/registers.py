"""Attention with a tile for each work-item. It needs no local memory and no barriers, so it runs everywhere."""

from kernwright.algorithms import knobs
from kernwright.algorithms.attention.form import Form
from kernwright.algorithms.attention.method import Method, Tile, Work, column_tile
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.long_sums import RUN
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Launch
from kernwright.core.problem import Problem
from kernwright.core.space import Config, Space

#: The depth that `Direct` takes without a loop.
_UNROLLED_DEPTH = 128


class Direct(Method):
    """Vectors run along the depth, so even one row fills them. A step takes `keys` keys for each of `rows` rows."""

    name = "direct"

    def tile_space(self, form: Form, device: DeviceInfo) -> Space:
        lockstep = knobs.lockstep(device)
        widths = knobs.vector_widths(device, max(form.depth, form.columns))
        native = 4 if lockstep else device.native_vector_width

        def allows(config: Config) -> bool:
            """Bounds the length of the code."""
            vectors = ceil_div(min(form.depth, _UNROLLED_DEPTH) + column_tile(form, 1), config["vector_width"])
            return bool(config["rows"] * config["keys"] * vectors <= 512)

        space = {
            "vector_width": widths[-3:],
            "rows": knobs.tile_sizes(form.rows, 4),
            "keys": knobs.vector_widths(device, min(form.keys, 8)),
            "local_size": knobs.local_sizes(device),
        }
        guess = {"rows": 1, "keys": 2, "local_size": 64} if lockstep else {"rows": 4, "keys": 8, "local_size": 1}
        return Space(space, {**guess, "vector_width": native}, allows)

    def tile(self, form: Form, config: Config) -> Tile:
        return Tile(config["rows"], column_tile(form, config["vector_width"]), config["keys"])

    def preferred_splits(self, form: Form, device: DeviceInfo, tile: Tile) -> int:
        return min(knobs.enough_items(device) // (4 * tile.count(form)), form.keys // 64)

    def loop_steps(self, form: Form, config: Config) -> int:
        return 2 + form.depth // _UNROLLED_DEPTH

    def launch(self, work: Work, device: DeviceInfo, config: Config) -> Launch:
        context = {"width": config["vector_width"], "unrolled": _UNROLLED_DEPTH}
        return work.by_items("attention/direct.jinja", device, config["vector_width"], config["local_size"], context)


class QueryLanes(Method):
    """Each lane is a row, so the softmax needs no sum across lanes, and both products are a CPU's GEMM kernel.

    A register tile is `vectors` vectors of rows by `tile` keys, or by as many columns. A step takes `keys` keys.
    """

    name = "query_lanes"

    def suits(self, problem: Problem, device: DeviceInfo) -> bool:
        """Whether the device computes in vectors, and the rows fill half of one."""
        return not knobs.lockstep(device) and 2 * Form.of(problem).rows > device.native_vector_width

    def tile_space(self, form: Form, device: DeviceInfo) -> Space | None:
        if not form.keys or not form.depth:
            return None
        lockstep, widths = knobs.lockstep(device), knobs.vector_widths(device, form.rows)
        width = min(device.native_vector_width, widths[-1])
        # A CPU with 16-lane vectors has 32 registers, and others have 16.
        registers = 32 if device.native_vector_width >= 16 else 16

        def allows(config: Config) -> bool:
            rows, longest = config["vectors"] * config["vector_width"], max(form.depth, form.columns)
            private_bytes = 4 * (rows * (form.depth + form.columns + config["keys"]) + config["keys"] * longest)
            return bool(
                config["vectors"] * (config["tile"] + 1) < registers
                and config["keys"] % config["tile"] == 0
                # Each step adds once to a row's sums, and their rounding error grows with the number of steps.
                and config["keys"] >= min(64, form.keys // RUN)
                and rows - config["vector_width"] < form.rows
                and private_bytes <= (4 << 10 if lockstep else 512 << 10)
            )

        space = {
            "vector_width": widths[:3] if lockstep else widths[-2:],
            "vectors": [1, 2, 3, 4],
            "tile": [4, 6, 8, 12],
            "keys": [count for count in (8, 24, 48, 64, 96) if count < 2 * form.keys + 8],
            "local_size": [size for size in knobs.local_sizes(device) if size and (lockstep or size == 1)],
        }
        # Three vectors load less for each product than two do, which is worth a little padding.
        vectors = min((2, 3), key=lambda count: round_up(form.rows, count * width) * (1 + 0.3 / count))
        guess = {"vector_width": width, "vectors": vectors, "tile": registers // 4, "keys": 64, "local_size": 1}
        return Space(space, guess, allows)

    def tile(self, form: Form, config: Config) -> Tile:
        return Tile(config["vectors"] * config["vector_width"], form.columns, config["keys"])

    def preferred_splits(self, form: Form, device: DeviceInfo, tile: Tile) -> int:
        return min(knobs.enough_items(device) // (4 * tile.count(form)), form.keys // 256)

    def loop_steps(self, form: Form, config: Config) -> int:
        return int(config["keys"] * (2 * (form.depth + form.columns) + 16))

    def launch(self, work: Work, device: DeviceInfo, config: Config) -> Launch:
        context = {"width": config["vector_width"], "vectors": config["vectors"], "tile": config["tile"]}
        template = "attention/query_lanes.jinja"
        return work.by_items(template, device, config["vector_width"], config["local_size"], context)
