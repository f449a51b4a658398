"""f16 products on tensor cores, through inline PTX."""

import math

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.blocks import WARP, group_cost
from kernwright.algorithms.matmul.chunks import CHUNK, chunked_blocking
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method, by_cost, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import ceil_div
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16
from kernwright.core.problem import OUTPUT
from kernwright.core.space import Config, Space


class TensorCores(Method):
    """Each warp sums `rows` by `columns` values. Local memory holds `stages` steps of `depth`."""

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        if not device.has(Feature.PTX_MMA) or product.left.view.dtype != F16 or product.sizes[3] == 0:
            return None

        def cost(config: Config) -> float | None:
            rows, columns, depth, stages = (config[name] for name in ("rows", "columns", "depth", "stages"))
            height, width = rows * config["row_warps"], columns * config["column_warps"]
            warps = config["row_warps"] * config["column_warps"]
            steps = ceil_div(ceil_div(product.sizes[3], config["splits"]), depth)
            too_large = _local_bytes(config) > device.local_memory or warps * WARP > device.max_local_size
            if (
                too_large
                or warps > 8
                or rows * columns > 4096
                or stages > max(2, steps)
                or depth * (height + width) > 2048 * warps * 2
            ):
                return None
            rate = 1500 / (1 + 10 * (rows + columns) / (rows * columns) + 2 / depth + 12 / (depth * (stages - 1)))
            return group_cost(product, device, (height, width, depth), warps, config["splits"], rate)

        space = {
            "rows": [16, 32, 64],
            "columns": [16, 32, 48, 64, 96],
            "row_warps": [1, 2, 4],
            "column_warps": [1, 2, 4],
            "depth": [16, 32, 64],
            "stages": [2, 3, 4, 6],
            "splits": split_counts(product, 128),
        }
        return by_cost(space, cost, slack=1.4)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        with chunked_blocking(steps, product, config) as blocking:
            part = blocking.product
            context = {**config, "blocking": blocking, "local_bytes": _local_bytes(config), "gcd": math.gcd}
            context["store_width"] = knobs.aligned_width(part.outputs[OUTPUT], part.column_axis)
            size = WARP * config["row_warps"] * config["column_warps"]
            template = "matmul/tensor_cores.jinja"
            steps.run_groups(template, blocking.with_bounded_operands(), blocking.grid.items, size, CHUNK, **context)


def _local_bytes(config: Config) -> int:
    """The stages, or, if that is more, the 16 rows of results for each warp that reuse their memory at the end."""
    lines = config["rows"] * config["row_warps"] + config["columns"] * config["column_warps"]
    results = 4 * 16 * (config["columns"] + 8) * config["row_warps"] * config["column_warps"]
    return int(max(2 * config["stages"] * config["depth"] * lines, results))
