"""f16 and 8-bit products on tensor cores, through inline PTX."""

import math

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.blocks import WARP, group_cost
from kernwright.algorithms.matmul.chunks import CHUNK, CHUNK_BYTES, chunk_of, chunked_blocking, suits_units
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method, by_cost, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import ceil_div
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.problem import OUTPUT
from kernwright.core.space import Config, Space


class TensorCores(Method):
    """Each warp sums `rows` by `columns` values. Local memory holds `stages` steps of `depth`."""

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        if not device.has(Feature.PTX_MMA) or not suits_units(product):
            return None
        chunk = chunk_of(product)

        def cost(config: Config) -> float | None:
            rows, columns, depth, stages = (config[name] for name in ("rows", "columns", "depth", "stages"))
            height, width = rows * config["row_warps"], columns * config["column_warps"]
            warps = config["row_warps"] * config["column_warps"]
            steps = ceil_div(ceil_div(product.sizes[3], config["splits"]), depth)
            too_large = _local_bytes(config, chunk) > device.local_memory or warps * WARP > device.max_local_size
            if (
                too_large
                or warps > 8
                or rows * columns > 4096
                or stages > max(2, steps)
                or depth * (height + width) > 512 * chunk * warps
            ):
                return None
            # The instructions take as long for a chunk of bytes as for a chunk of halves.
            halves, peak = depth * CHUNK // chunk, 1500 * chunk / CHUNK
            rate = peak / (1 + 10 * (rows + columns) / (rows * columns) + 2 / halves + 12 / (halves * (stages - 1)))
            return group_cost(product, device, (height, width, depth), warps, config["splits"], rate)

        space = {
            "rows": [16, 32, 64],
            "columns": [16, 32, 48, 64, 96],
            "row_warps": [1, 2, 4],
            "column_warps": [1, 2, 4],
            "depth": [2 * chunk, 4 * chunk, 8 * chunk],
            "stages": [2, 3, 4, 6],
            "splits": split_counts(product, 16 * chunk),
        }
        return by_cost(space, cost, slack=1.4)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        with chunked_blocking(steps, product, config) as blocking:
            part = blocking.product
            context = {**config, "blocking": blocking, "gcd": math.gcd}
            context["local_bytes"] = _local_bytes(config, chunk_of(part))
            context["store_width"] = knobs.aligned_width(part.outputs[OUTPUT], part.column_axis)
            size = WARP * config["row_warps"] * config["column_warps"]
            template = "matmul/tensor_cores.jinja"
            steps.run_groups(template, blocking.with_bounded_operands(), blocking.grid.items, size, CHUNK, **context)


def _local_bytes(config: Config, chunk: int) -> int:
    """The stages, or, if that is more, the 16 rows of results for each warp that reuse their memory at the end."""
    lines = config["rows"] * config["row_warps"] + config["columns"] * config["column_warps"]
    results = 4 * 16 * (config["columns"] + 8) * config["row_warps"] * config["column_warps"]
    return int(max(config["stages"] * config["depth"] // chunk * CHUNK_BYTES * lines, results))
