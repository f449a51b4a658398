"""Products from register tiles alone. They need no local memory, so they run everywhere, and are what a CPU wants."""

from dataclasses import replace

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.core.device_info import DeviceInfo
from kernwright.core.space import Config, Space

#: The most products that are summed in half precision before the sum moves to a float.
_HALF_RUN = 32
#: In words of four 8-bit values.
_SHORT_DEPTH = 48


class RegisterTiles(Method):
    """A work-item sums `rows` by `columns` vectors. `pad` first gives the left operand its border of zeros."""

    def __init__(self, pack: tuple[str, ...] = (), pad: bool = False) -> None:
        super().__init__(pack)
        self._pad = pad

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        lockstep, (batches, m, n, k) = knobs.lockstep(device), product.sizes
        height, length = product.rows[product.row_axis], product.columns[product.column_axis]
        if (self.pack or self._pad) and k == 0:
            return None
        # The sums must stay in registers. A CPU with 16-lane vectors has 32 of them, and others have 16.
        registers = 28 if device.native_vector_width >= 16 else 12
        widths = knobs.vector_widths(device, length)
        native = min(4 if lockstep else device.native_vector_width, widths[-1])

        def allows(config: Config) -> bool:
            width, columns = config["vector_width"], config["columns"]
            sums = config["rows"] * columns * (width if lockstep else ceil_div(width, native))
            # On a CPU a narrow vector is only ever a way to fit a short row, so it gets no further choices.
            worthwhile = lockstep or 2 * width >= native or (columns, config["rows"]) == (1, min(4, height))
            return sums <= (64 if lockstep else registers) and (columns - 1) * width < length and worthwhile

        rows = sorted({min(rows, height) for rows in ((1, 2, 4, 8) if lockstep else (2, 4, 6, 7, 8, 12, 14))})
        columns = [1, 2] if lockstep else [1, 2, 3, 4, 6, *[8, 16] * (height <= 2)]
        guess = (
            {"rows": 4, "columns": 1}
            if lockstep
            else _cpu_tile(rows, columns, registers, height, ceil_div(length, native))
        )
        items = batches * ceil_div(m, guess["rows"]) * ceil_div(n, guess["columns"] * native)
        splits = [count for count in split_counts(product, 32) if product.depth[product.depth_axis] % count == 0]
        likely_splits = splits if items < knobs.enough_items(device) or m <= 2 else [1]
        guess["splits"] = max(1, knobs.enough_items(device) // (2 * items))
        # A short 8-bit tile takes a CPU little longer than the start of a group does.
        grouped = lockstep or (product.dot is not None and k <= _SHORT_DEPTH)
        guess["local_size"] = knobs.preferred_local_size(device, items) if grouped else 1
        sizes = [size for size in knobs.local_sizes(device) if grouped or size <= 4]

        def doubt(config: Config) -> float:
            spills = lockstep and config["rows"] * config["columns"] * config["vector_width"] > device.beliefs.sums
            return 0.5 * (spills + (config["splits"] not in likely_splits))

        space = {"vector_width": widths, "rows": rows, "columns": columns, "splits": splits, "local_size": sizes}
        plain = Space(space, {**guess, "vector_width": native}, allows, doubt)
        textured = features.with_texture(plain, device, (product.left.view, product.right.view))
        return features.with_half(textured, device, product.epilogue) if product.allows_half and lockstep else textured

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        width, lockstep = config["vector_width"], knobs.lockstep(steps.device)
        tile = {product.row_axis: config["rows"], product.column_axis: config["columns"] * width}
        names = product.left.view.name, product.right.view.name
        if self._pad:
            product = replace(product, left=steps.padded(product, product.left))
        product = self.packed(steps, product, *tile.values())
        views = zip((product.left.view, product.right.view), names, strict=True)
        product = product.with_views(*(features.as_configured(view, config, name) for view, name in views))
        # A core goes through neighbouring tiles in turn. They should share the operand that is dearer to fetch again.
        _, m, n, k = product.sizes
        keeps_right = not lockstep and n * k * product.right.view.itemsize > 256 << 10 and m > config["rows"]
        with steps.split(product, config["splits"]) as part:
            context = {
                "product": part,
                "lanes": Lanes(part.column_axis, width),
                "rows": range(config["rows"]),
                "columns": range(0, tile[part.column_axis], width),
                "unroll": 4 if lockstep else 1,
                "half_run": _HALF_RUN if "half" in config else 0,
            }
            axes = {**part.columns, **part.rows} if keeps_right else {**part.rows, **part.columns}
            grid = Grid({**part.batches, **axes}, tile, tuple(tile))
            tiling = Tiling("matmul/registers.jinja", part.views, grid, width, context)
            steps.run("", tiling, config["local_size"], part.epilogue)


def _cpu_tile(rows: list[int], columns: list[int], registers: int, height: int, vectors: int) -> Config:
    """The tile with the fewest cycles, if each takes one multiply-add or one load, and a chain's takes four."""

    def step(down: int, along: int) -> float:
        return max(down * along, down + along, 4) + (down + along) / 4 if down and along else 0

    def cycles(tile: tuple[int, int]) -> float:
        downs = ((tile[0], height // tile[0]), (height % tile[0], 1))
        alongs = ((tile[1], vectors // tile[1]), (vectors % tile[1], 1))
        return sum(step(down, along) * count * more for down, count in downs for along, more in alongs)

    spare = registers + 3
    fitting = [(down, along) for down in rows for along in columns if down * along + min(down, along) <= spare]
    return dict(zip(("rows", "columns"), min(fitting, key=cycles), strict=True))
