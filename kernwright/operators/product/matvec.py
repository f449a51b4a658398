"""Products with very few rows. They are bound by reading the right operand, so all that matters is to read it well."""

from dataclasses import replace

from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators import knobs
from kernwright.operators.product.form import Product
from kernwright.operators.product.method import Method
from kernwright.operators.product.steps import Steps
from kernwright.operators.tiling import Tiling

_MOST_ROWS = 8


class MatrixVector(Method):
    """Vectors lie along whichever way the right operand is contiguous.

    With fast local memory, `slices` work-items share each sum and add their parts up at the end.
    """

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        product = _wide(product)
        _, m, n, k = product.sizes
        shares, dots = device.has(Feature.FAST_LOCAL_MEMORY), _along_depth(product)
        simple = len(product.rows) == len(product.columns) == len(product.depth) == 1
        if not simple or m > _MOST_ROWS or k == 0 or not (shares or dots):
            return None
        axis = product.depth_axis if dots else product.column_axis
        widths = knobs.vector_widths(device, k if dots else n)
        width = min(knobs.preferred_width(device, product.right.view, axis), widths[-1])
        if not shares:
            space = {"vector_width": widths, "columns": [1, 2, 4], "local_size": knobs.local_sizes(device)}
            guess = {"vector_width": width, "columns": 4, "local_size": knobs.preferred_local_size(device, n // 4)}
            return Space(space, guess, lambda config: config["columns"] * m <= 16)

        def allows(config: Config) -> bool:
            sums = config["local_size"] * m * (1 if dots else config["vector_width"])
            lanes = config["local_size"] // config["slices"]
            return (
                4 * sums <= device.local_memory // 2 and lanes >= (1 if dots else 2) and config["slices"] <= max(k, 4)
            )

        sizes = [size for size in (64, 128, 256, 512, 1024) if size <= device.max_local_size]
        space = {
            "vector_width": [w for w in widths if w <= 8],
            "slices": [4, 8, 16, 32, 64, 128, 256],
            "local_size": sizes,
        }
        outputs = ceil_div(n, 1 if dots else width)
        slices = min(max(knobs.enough_items(device) // (2 * outputs), 32 if dots else 4), 128)
        return Space(
            space, {"vector_width": width, "slices": slices, "local_size": 256 if dots else 4 * slices}, allows
        )

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        product, width = _wide(product), config["vector_width"]
        dots, along = _along_depth(product), product.column_axis
        context = {"lanes": Lanes(product.depth_axis if dots else along, width), "dots": dots}
        if "slices" not in config:
            grid = Grid({**product.batches, **product.columns}, {along: config["columns"]}, (along,))
            context.update(product=product, columns=config["columns"])
            tiling = Tiling("product/dots.jinja", product.views, grid, width, context)
            steps.run("", tiling, config["local_size"], product.epilogue)
            return
        size, slices, outputs = config["local_size"], config["slices"], 1 if dots else width
        grid = Grid({**product.batches, "first": product.columns[along]}, {"first": size // slices * outputs})
        spec = TensorSpec((product.sizes[1], size, outputs), F32)
        parts = replace(View.of("parts", spec, ("row", "item", "lane")), local=True)
        context.update(grid=grid, slices=slices, parts=parts, kept=Lanes("lane", outputs), stored=Lanes(along, outputs))
        steps.run_groups("product/matvec.jinja", product, grid.items, size, width, **context)


def _wide(product: Product) -> Product:
    _, m, n, _ = product.sizes
    return product.transposed() if n < m else product


def _along_depth(product: Product) -> bool:
    axes = (product.depth_axis, product.column_axis)
    by_depth, by_column = (product.view_axis(product.right, axis)[1] for axis in axes)
    return by_depth <= by_column
