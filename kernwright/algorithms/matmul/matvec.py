"""Products with very few rows. They are bound by reading the right operand, so all that matters is to read it well."""

from dataclasses import replace

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import ByMethod, Method, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

_MOST_ROWS = 8


def matrix_vector(product: Product, device: DeviceInfo) -> list[ByMethod]:
    """The algorithm that suits the device and the way the matrix lies, if the product has one axis of each kind."""
    _, m, n, k = product.sizes
    wide = product.transposed() if n < m else product
    if min(m, n) > _MOST_ROWS or k == 0:
        return []
    if not knobs.lockstep(device):
        return [ByMethod("matvec", _Dots() if _along_depth(wide) else _Streams(), wide)]
    # The one that the device is believed to prefer has the plain name.
    if knobs.slow_local_memory(device):
        return [*[ByMethod("matvec", _Dots(), wide)] * _along_depth(wide), ByMethod("sliced_matvec", _Slices(), wide)]
    return [ByMethod("matvec", _Slices(), wide), *[ByMethod("dots", _Dots(unlikely=True), wide)] * _along_depth(wide)]


def _along_depth(product: Product) -> bool:
    by_depth, by_column = (
        product.view_axis(product.right, axis)[1] for axis in (product.depth_axis, product.column_axis)
    )
    return by_depth <= by_column


def _lanes(product: Product, width: int) -> Lanes:
    """Vectors lie along whichever way the right operand is contiguous."""
    return Lanes(product.depth_axis if _along_depth(product) else product.column_axis, width)


def _widths(product: Product, device: DeviceInfo) -> tuple[list[int], int]:
    """The vector widths, and the best guess among them."""
    axis = _lanes(product, 1).axis
    widths = knobs.vector_widths(device, {**product.depth, **product.columns}[axis])
    return widths, min(knobs.preferred_width(device, product.right.view, axis), widths[-1])


def _apart(product: Product, config: Config) -> int:
    """How far apart the work-items are that share a sum. Neighbouring work-items read neighbouring memory."""
    return 1 if _along_depth(product) else int(config["local_size"] // config["slices"])


class _Slices(Method):
    """`slices` work-items share each sum, and add their parts up at the end, in local memory or by shuffles."""

    def space(self, product: Product, device: DeviceInfo) -> Space:
        (_, m, n, k), dots, (widths, width) = product.sizes, _along_depth(product), _widths(product, device)

        def allows(config: Config) -> bool:
            sums = config["local_size"] * m * (1 if dots else config["vector_width"])
            abreast = config["local_size"] // config["slices"]
            return bool(8 * sums <= device.local_memory and abreast >= 2 - dots and config["slices"] <= max(k, 4))

        space = {
            "vector_width": [each for each in widths if each <= 8],
            "slices": [4, 8, 16, 32, 64, 128, 256],
            "local_size": [size for size in (64, 128, 256, 512, 1024) if size <= device.max_local_size],
        }
        outputs = ceil_div(n, 1 if dots else width)
        slices = min(max(knobs.enough_items(device) // (2 * outputs), 32 if dots else 4), 128)
        guess = {"vector_width": width, "slices": slices, "local_size": min(256, 8 * slices)}
        # Sub-groups let work-items share a sum where local memory is slow.
        unlikely = knobs.slow_local_memory(device) and not device.has(Feature.SUBGROUP_ARITHMETIC)
        plain = Space(space, guess, allows, unlikely=unlikely)
        return features.with_subgroups(
            plain, device, lambda own, size: own["local_size"] % size == 0 and _apart(product, own) < size
        )

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        width, size, slices = config["vector_width"], config["local_size"], config["slices"]
        dots, along = _along_depth(product), product.column_axis
        outputs, apart = 1 if dots else width, _apart(product, config)
        grid = Grid({**product.batches, "first": product.columns[along]}, {"first": size // slices * outputs})
        spec = TensorSpec((product.sizes[1], size, outputs), F32)
        context = {
            "lanes": _lanes(product, width),
            "dots": dots,
            "grid": grid,
            "slices": slices,
            "apart": apart,
            "shuffled": min(slices, steps.device.subgroup_size // apart) if "subgroups" in config else 1,
            "parts": replace(View.of("parts", spec, ("row", "item", "lane")), local=True),
            "kept": Lanes("lane", outputs),
            "stored": Lanes(along, outputs),
        }
        steps.run_groups("matmul/matvec.jinja", product, grid.items, size, width, "subgroups" in config, **context)


class _Dots(Method):
    """A work-item takes the whole of `columns` dot products."""

    def __init__(self, unlikely: bool = False) -> None:
        super().__init__()
        self._unlikely = unlikely

    def space(self, product: Product, device: DeviceInfo) -> Space:
        (_, m, n, _), (widths, width) = product.sizes, _widths(product, device)
        space = {"vector_width": widths, "columns": [1, 2, 4], "local_size": knobs.local_sizes(device)}
        guess = {"vector_width": width, "columns": 4, "local_size": knobs.preferred_local_size(device, n // 4)}
        return Space(space, guess, lambda config: bool(config["columns"] * m <= 16), unlikely=self._unlikely)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        width, along = config["vector_width"], product.column_axis
        grid = Grid({**product.batches, **product.columns}, {along: config["columns"]}, (along,))
        context = {"product": product, "lanes": _lanes(product, width), "columns": config["columns"]}
        tiling = Tiling("matmul/dots.jinja", product.views, grid, width, context)
        steps.run("", tiling, config["local_size"], product.epilogue)


class _Streams(Method):
    """A work-item reads `streams` rows of the matrix side by side, for `columns` vectors."""

    def space(self, product: Product, device: DeviceInfo) -> Space:
        (batches, m, n, k), (widths, width) = product.sizes, _widths(product, device)
        space = {
            "vector_width": widths[-2:],
            "columns": sorted({min(count, ceil_div(n, widths[-1])) for count in (16, 32, 64, 128, 256)}),
            "streams": [2, 4, 8],
            "splits": [count for count in split_counts(product, 128) if k % count == 0],
        }
        columns = max(16, min(256 // m, batches * ceil_div(n, width) // device.cores))
        splits = device.cores // (batches * ceil_div(n, width * columns))
        return Space(space, {"vector_width": width, "columns": columns, "streams": 8, "splits": max(splits, 1)})

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        width, along = config["vector_width"], product.column_axis
        with steps.split(product, config["splits"]) as part:
            grid = Grid({**part.batches, **part.columns}, {along: config["columns"] * width}, (along,))
            context = {**config, "product": part, "lanes": Lanes(along, width)}
            steps.run("", Tiling("matmul/streams.jinja", part.views, grid, width, context), 1, part.epilogue)
