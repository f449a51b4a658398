"""f16 and 8-bit products by Hopper's wgmma, with which four warps multiply blocks that lie in local memory."""

from dataclasses import replace

from kernwright.algorithms.matmul.chunks import (
    CHUNK,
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
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.index import Index
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16
from kernwright.core.problem import OUTPUT
from kernwright.core.space import Config, Space

#: A warp group's work-items, and the rows of one instruction.
_ITEMS, _ROWS = 128, 64
#: The halves in one line of a block. That is 128 bytes, which is the period of the instruction's swizzle.
_LINE = 64
#: Of a compute unit. The driver keeps 1 KB for each group, and a group gives up another to align its stages.
_LOCAL_BYTES, _SPARE_BYTES, _REGISTERS = 228 << 10, 2 << 10, 1 << 16
#: What a work-item needs beside its sums, generously.
_OTHER_REGISTERS = 56


class WarpGroups(Method):
    """Each of the `warp_groups` sums `rows` by `columns` values, and local memory holds `stages` steps of one line.

    With `overlap`, a step's multiplication runs on into the next, which costs a stage. `persistent` work-groups take
    one block after another, and fetch the start of the next while they store the last.
    """

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        if not device.has(Feature.PTX_WGMMA) or not suits_units(product):
            return None
        narrow = lies_along_depth(product, product.right, product.columns)

        def cost(config: Config) -> float | None:
            return _cycles(product, device, config) if narrow or config["columns"] % _LINE == 0 else None

        space = {
            "rows": [64, 128],
            "columns": [32, 64, 96, 128, 160, 192, 256],
            "warp_groups": [1, 2],
            "stages": [2, 3, 4, 5, 7],
            "overlap": [0, 1],
            "persistent": [0, 1],
            "splits": split_counts(product, 32 * chunk_of(product)),
        }
        return by_cost(space, cost, slack=1.3)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        (height, width), size = _block(config), _ITEMS * config["warp_groups"]
        shape = {"rows": height, "columns": width, "row_warps": 1, "column_warps": 1, "depth": _depth(product)}
        with chunked_blocking(steps, _with_weights_along_depth(steps, product), {**config, **shape}) as blocking:
            if blocking.right.along_depth:
                blocking = replace(blocking, right=replace(blocking.right, order=_column_in))
            groups = blocking.grid.items
            if config["persistent"]:
                groups = min(groups, _resident(config, blocking.steps) * steps.device.compute_units)
            context = {**config, "blocking": blocking, "stage_bytes": _stage_bytes(config), "launched": groups}
            steps.run_groups(
                "matmul/warp_groups.jinja", blocking.with_bounded_operands(), groups, size, CHUNK, **context
            )


def _column_in(line: Index) -> Index:
    """A work-item's sums are a pair from every eight lines. In this order, four pairs are eight columns in a row."""
    own = line - line.constant // 32 * 32
    return line - own + own // 32 * 32 + own % 8 // 2 * 8 + own // 8 % 4 * 2 + own % 2


def _depth(product: Product) -> int:
    return _LINE // CHUNK * chunk_of(product)


def _block(config: Config) -> tuple[int, int]:
    return config["rows"] * config["warp_groups"], config["columns"]


def _cycles(product: Product, device: DeviceInfo, config: Config) -> float | None:
    """On the busiest compute unit. The factors were fitted to 13 products and convolutions on an H200."""
    (batches, m, n, k), (height, width), splits = product.sizes, _block(config), config["splits"]
    last, chunk = product.depth[product.depth_axis], chunk_of(product)
    steps = ceil_div(k // last * round_up(ceil_div(round_up(last, chunk), splits), chunk), _depth(product))
    each = ceil_div(batches * splits * ceil_div(m, height) * ceil_div(n, width), device.compute_units)
    overlap, resident = config["overlap"], _resident(config, steps)
    ahead, together = config["stages"] - 1 - overlap, min(resident, each)
    if (
        not resident
        or not 1 <= ahead <= steps
        or (overlap and steps < 3)
        or (config["persistent"] and each <= resident)
    ):
        return None
    shorter, longer = sorted([height * (width + 70) / 60, 1.7 * (height + width)])
    waits = 40 * (1 - overlap) + 70 / config["warp_groups"]
    step = (
        max(longer + 0.6 * shorter, 900 / (ahead * together)) + waits / together + (150 if steps > 4 else 0) / ahead**2
    )
    ends = 0.1 * height * width / together**0.5 + (75 if config["persistent"] else 120) / together
    image, stored = product.left.view, product.outputs[OUTPUT].itemsize if product.dot else F16.itemsize
    memory = (stored * batches * m * n + image.itemsize * image.span) / (18 * device.compute_units)
    shorter, longer = sorted([each * (steps * step + ends), memory])
    adding_up = 12000 + batches * m * n * splits / (2 * device.compute_units) if splits > 1 else 0
    return float(longer + 0.2 * shorter + adding_up + 4000)


def _stage_bytes(config: Config) -> int:
    return sum(_block(config)) * _LINE * F16.itemsize


def _resident(config: Config, steps: int) -> int:
    """How many work-groups a compute unit holds at once."""
    registers = config["rows"] // _ROWS * config["columns"] // 2 + _OTHER_REGISTERS
    by_registers = _REGISTERS // (registers * _ITEMS * config["warp_groups"]) if registers < 256 else 0
    return int(min(by_registers, _LOCAL_BYTES // (min(config["stages"], steps) * _stage_bytes(config) + _SPARE_BYTES)))


def _with_weights_along_depth(steps: Steps, product: Product) -> Product:
    """Only such a right operand can have its columns reordered, which lets a work-item store eight sums at once."""
    is_free = steps.is_constant(product.right.view) and has_whole_chunks(product)
    return with_right_along_depth(steps, product) if is_free else product
