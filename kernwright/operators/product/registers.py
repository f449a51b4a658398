"""Products from register tiles alone. They need no local memory, so they run everywhere, and are what a CPU wants."""

from dataclasses import replace

from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.operators import knobs
from kernwright.operators.product.form import Product, Steps
from kernwright.operators.tiling import Tiling


class RegisterTiles(Algorithm):
    """A work-item sums `rows` by `columns` vectors. The operands named in `pack` are first copied into panels."""

    def __init__(self, name: str, product: Product, pack: tuple[str, ...] = ()) -> None:
        self.name, self._product, self._pack = name, product, pack

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        product, lockstep = self._product, knobs.lockstep(device)
        height, length = product.rows[product.row_axis], product.columns[product.column_axis]
        if self._pack and product.sizes[3] == 0:
            return None
        # The sums must stay in registers. A CPU with 16-lane vectors has 32 of them, and others have 16.
        registers = 28 if device.native_vector_width >= 16 else 12
        native = 4 if lockstep else device.native_vector_width

        def allows(config: Config) -> bool:
            width, columns = config["vector_width"], config["columns"]
            sums = config["rows"] * columns * (width if lockstep else ceil_div(width, native))
            return sums <= (64 if lockstep else registers) and (columns - 1) * width < length

        space = {
            "vector_width": knobs.vector_widths(device, length),
            "rows": sorted({min(rows, height) for rows in ((1, 2, 4, 8) if lockstep else (1, 2, 4, 6, 7, 8, 12, 14))}),
            "columns": [1, 2] if lockstep else [1, 2, 3, 4, 6, 8, 16],
            "local_size": knobs.local_sizes(device),
        }
        columns = 1 if lockstep else min(ceil_div(length, native), 4 if registers > 12 else 2)
        rows = 4 if lockstep else min(registers // columns, 12)
        guess = {"vector_width": native, "rows": rows, "columns": columns}
        items = product.sizes[0] * product.sizes[1] * product.sizes[2] // (rows * columns * native)
        return Space(space, {**guess, "local_size": knobs.preferred_local_size(device, items)}, allows)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, product, width = Steps(problem, device), self._product, config["vector_width"]
        tile = {product.row_axis: config["rows"], product.column_axis: config["columns"] * width}
        if "left" in self._pack:
            product = replace(product, left=steps.packed(product, product.left, product.row_axis, config["rows"]))
        if "right" in self._pack:
            right = steps.packed(product, product.right, product.column_axis, tile[product.column_axis])
            product = replace(product, right=right)
        lockstep = knobs.lockstep(device)
        context = {
            "product": product,
            "lanes": Lanes(product.column_axis, width),
            "rows": range(config["rows"]),
            "columns": range(0, tile[product.column_axis], width),
            "unroll": 4 if lockstep else 1,
        }
        grid = Grid({**product.batches, **product.rows, **product.columns}, tile, tuple(tile))
        tiling = Tiling("product/registers.jinja", product.views, grid, width, context)
        steps.launches.append(
            tiling.launch(problem.op.name, device, config["local_size"], product.epilogue, steps.aliased)
        )
        return steps.plan()
