"""Products on tensor cores, through inline PTX.

Those keep 11 bits of an f32. Two more products, of the bits that they drop, bring that to 20.
"""

import math
from dataclasses import replace

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.blocks import WARP, group_cost
from kernwright.algorithms.matmul.chunks import (
    CHUNK,
    CHUNK_BYTES,
    chunk_of,
    chunked_blocking,
    has_whole_chunks,
    lies_along_depth,
    suits_units,
    with_right_along_depth,
)
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method, by_cost, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import ceil_div
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32
from kernwright.core.problem import OUTPUT
from kernwright.core.space import Config, Space

#: Tensor cores cut their sums short instead of rounding them. Past this many terms, that could show in f32.
MOST_FLOAT_TERMS = 1536


class TensorCores(Method):
    """Each warp sums `rows` by `columns` values. Local memory holds `stages` steps of `depth`."""

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        if not device.has(Feature.PTX_MMA) or not (suits_units(product) or _suits_floats(product)):
            return None
        chunk, floats = chunk_of(product), product.left.view.dtype == F32

        def cost(config: Config) -> float | None:
            rows, columns, depth, stages = (config[name] for name in ("rows", "columns", "depth", "stages"))
            height, width = rows * config["row_warps"], columns * config["column_warps"]
            warps = config["row_warps"] * config["column_warps"]
            steps = ceil_div(ceil_div(product.sizes[3], config["splits"]), depth)
            too_large = _local_bytes(config, chunk) > device.local_memory or warps * WARP > device.max_local_size
            if (
                too_large
                or warps > 8
                or rows * columns > (2048 if floats else 4096)
                or (floats and product.sizes[3] > MOST_FLOAT_TERMS * config["splits"])
                or stages > max(2, steps)
                or depth * (height + width) > 512 * chunk * warps
            ):
                return None
            # The instructions take as long for a chunk of bytes as for a chunk of halves.
            halves, peak = depth * CHUNK // chunk, 1500 * chunk / CHUNK / (3 if floats else 1)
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
        found = by_cost(space, cost, slack=1.4)
        return found and replace(found, unlikely=floats and not _repays_three_products(product))

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        floats = product.left.view.dtype == F32
        with chunked_blocking(steps, with_right_along_depth(steps, product) if floats else product, config) as blocking:
            part = blocking.product
            context = {**config, "blocking": blocking, "floats": floats, "gcd": math.gcd}
            context["local_bytes"] = _local_bytes(config, chunk_of(part))
            context["store_width"] = min(knobs.aligned_width(part.outputs[OUTPUT], part.column_axis), CHUNK)
            size = WARP * config["row_warps"] * config["column_warps"]
            template = "matmul/tensor_cores.jinja"
            steps.run_groups(template, blocking.with_bounded_operands(), blocking.grid.items, size, CHUNK, **context)


def _suits_floats(product: Product) -> bool:
    if product.left.view.dtype != F32 or not product.sizes[3]:
        return False
    right_suits = has_whole_chunks(product) or lies_along_depth(product, product.right, product.columns)
    return right_suits and lies_along_depth(product, product.left, product.rows)


def _repays_three_products(product: Product) -> bool:
    """A thin product is bound by memory, as are the parts of a split one, and a copy that serves few rows."""
    _, m, n, k = product.sizes
    return m >= 512 and n >= 64 and 64 <= k <= MOST_FLOAT_TERMS


def _local_bytes(config: Config, chunk: int) -> int:
    """The stages, or, if that is more, the 16 rows of results for each warp that reuse their memory at the end."""
    lines = config["rows"] * config["row_warps"] + config["columns"] * config["column_warps"]
    results = 4 * 16 * (config["columns"] + 8) * config["row_warps"] * config["column_warps"]
    return int(max(config["stages"] * config["depth"] // chunk * CHUNK_BYTES * lines, results))
