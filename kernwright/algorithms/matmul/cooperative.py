"""f16 and 8-bit products on matrix units, through VK_KHR_cooperative_matrix."""

import math

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.blocks import WARP, Blocking, group_cost
from kernwright.algorithms.matmul.chunks import (
    CHUNK,
    CHUNK_BYTES,
    chunk_of,
    chunked_blocking,
    lies_along_depth,
    suits_units,
)
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method, by_cost, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.core.device_info import DeviceInfo, MatrixShape
from kernwright.core.problem import OUTPUT
from kernwright.core.profiles import Profile
from kernwright.core.space import Config, Space

#: For each compute unit, in a product that is small enough to be bound by latency.
_FEW_SUMS = 4096
#: To add one more slice to one sum, which goes through shared memory.
_SLICE_CYCLES = 0.1
#: The steps that a small product may unroll, so as to have several on their way at once.
_UNROLLED_STEPS = 24


class CooperativeMatrices(Method):
    """Each sub-group sums `rows` by `columns` values. Shared memory holds `stages` steps of `depth`.

    A product with few blocks spends its time waiting for each step's operands. It takes long steps, and `slices`
    sub-groups share each of those, so that there are enough work-items to fetch one at once. Each of them also
    fetches several steps ahead.
    """

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        shape = _shape(product, device)
        if shape is None or not suits_units(product):
            return None
        chunk = chunk_of(product)
        least = max(shape.k // WORD if product.dot else shape.k, chunk)
        sides = ((product.left, product.rows), (product.right, product.columns))
        along_depth = [lies_along_depth(product, *side) for side in sides]
        is_small = _is_small(product, device)

        def cost(config: Config) -> float | None:
            rows, columns, depth, stages = (config[name] for name in ("rows", "columns", "depth", "stages"))
            height, width = rows * config["row_warps"], columns * config["column_warps"]
            warps, slices = _warps(config), config["slices"]
            items, steps = warps * device.subgroup_size, ceil_div(ceil_div(product.sizes[3], config["splits"]), depth)
            if (
                warps > 8
                or depth % (least * slices)
                or depth > (8 if is_small else 4) * least * slices
                or (slices > 1 and (not is_small or config["splits"] > 8 or depth > 2 * product.sizes[3]))
                or items > device.max_local_size
                or rows * columns > 128 * device.subgroup_size
                or stages > steps
                or depth * (height + width) > 16 * chunk * items
                or _chunks(config, shape, chunk, along_depth) * CHUNK_BYTES > device.local_memory
            ):
                return None
            halves, peak = depth * CHUNK // chunk, 1500 * chunk / CHUNK
            rate = peak / (1 + 10 * (rows + columns) / (rows * columns) + (12 - 4 * stages) / halves)
            cycles = group_cost(product, device, (height, width, depth), ceil_div(items, WARP), config["splits"], rate)
            if is_small and not along_depth[1] and columns % 3 == 0:
                cycles *= 1.2  # Its rows start in the middle of lines, and are fetched in many small pieces.
            return float(cycles + (slices - 1) * rows * columns * _SLICE_CYCLES)

        space = {
            "rows": [shape.m * count for count in (1, 2, 4)],
            "columns": [shape.n * count for count in (1, 2, 3, 4, 6)],
            "row_warps": [1, 2, 4],
            "column_warps": [1, 2, 4],
            "slices": [1, 2, 4, 8] if is_small else [1],
            "depth": [least * count for count in (1, 2, 4, *(8, 16) * is_small)],
            "stages": [1, 2],
            "splits": split_counts(product, 16 * chunk),
        }
        return by_cost(space, cost, slack=1.4)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        shape, size = _shape(product, steps.device), steps.device.subgroup_size
        assert shape is not None
        is_small = _is_small(product, steps.device)
        with chunked_blocking(steps, product, config) as blocking:
            part, feeds = blocking.with_bounded_operands(), (blocking.left, blocking.right)
            size *= _warps(config)
            context = {
                **config,
                "is_small": is_small,
                "ahead": _steps_ahead(blocking, size, steps.device.beliefs) if is_small else 1,
                "blocking": blocking,
                "shape": shape,
                "chunks": _chunks(config, shape, chunk_of(part), [feed.along_depth for feed in feeds]),
                "store_width": min(knobs.aligned_width(part.outputs[OUTPUT], part.column_axis), 4),
            }
            steps.run_groups("matmul/cooperative.jinja", part, blocking.grid.items, size, 4, True, **context)


def _is_small(product: Product, device: DeviceInfo) -> bool:
    return math.prod(product.sizes[:3]) <= _FEW_SUMS * device.cores


def _steps_ahead(blocking: Blocking, items: int, beliefs: Profile) -> int:
    """They may take three quarters as many registers as a large tile's sums would.

    A driver for the CPU takes many minutes to compile such code.
    """
    if not beliefs.unrolls or beliefs.name == "cpu" or blocking.steps > _UNROLLED_STEPS:
        return 1
    words = sum(4 * ceil_div(feed.size * feed.depth // feed.width, items) for feed in (blocking.left, blocking.right))
    return max(min(3 * beliefs.sums // (4 * words), blocking.steps), 1)


def _warps(config: Config) -> int:
    return int(config["row_warps"] * config["column_warps"] * config["slices"])


def _shape(product: Product, device: DeviceInfo) -> MatrixShape | None:
    """Both 8-bit operands have the right one's type. See `Dot.left_shift`."""
    if product.dot is None:
        return features.matrix_shape(device)
    return features.matrix_shape(device, "int8" if product.dot.right_is_signed else "uint8")


def _chunks(config: Config, shape: MatrixShape, chunk: int, along_depth: list[bool]) -> int:
    """Shared memory for the stages, or, if that is more, for the strips of results that reuse it at the end."""
    sizes, depth = (config["rows"] * config["row_warps"], config["columns"] * config["column_warps"]), config["depth"]
    stage = sum(
        size * (depth // chunk | 1) if along else depth * (size // chunk | 1)
        for size, along in zip(sizes, along_depth, strict=True)
    )
    results = shape.m * (config["columns"] // 4 + 2) * _warps(config)
    return int(max(config["stages"] * stage, results))
