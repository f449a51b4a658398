"""A few rows of halves times packed weights, on tensor cores through inline PTX.

Such a product is bound by the instructions that decode its weights. Here each of those makes two halves, which hold a
weight less its zero point exactly, and one matrix instruction does the work of eight multiply-adds of each work-item.
"""

from dataclasses import replace

from kernwright.algorithms.matmul.blocks import WARP
from kernwright.algorithms.matmul.chunks import CHUNK, CHUNK_BYTES
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.nbits import PackedWeights
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16, F32
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

#: The work-items of a warp that share a column, each with a chunk of its weights.
_QUAD = 4


class PackedTensorCores(Method):
    """A group takes `rows` by `columns` sums. Its `slices` warps share the depth, `chunks` loads at a time."""

    def __init__(self, weights: PackedWeights) -> None:
        super().__init__()
        self._weights = weights
        self._per_chunk = 8 * CHUNK_BYTES // weights.bits

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        if not device.has(Feature.PTX_MMA) or not self._suits(product):
            return None
        batches, m, n, k = product.sizes

        def allows(config: Config) -> bool:
            rows, columns, chunks, slices = (config[name] for name in ("rows", "columns", "chunks", "slices"))
            fits = WARP * slices <= device.max_local_size and _parts(config).nbytes <= device.local_memory
            busy = chunks * slices <= ceil_div(k, _QUAD * self._per_chunk)
            return bool(fits and busy and rows * columns <= 256 and columns * chunks <= 64)

        space = {
            "rows": sorted({min(rows, m) for rows in (2, 4, 8)}),
            "columns": [columns for columns in (16, 32, 64) if columns < n + 16],
            "chunks": [1, 2, 4],
            "slices": [1, 2, 4, 8, 16],
        }
        # A wide tile decodes the inputs less often, but each compute unit needs a few groups.
        share = batches * n // device.cores
        columns = 64 if share >= 192 and m <= 4 else 32 if share >= 48 or (m > 1 and share >= 24) else 16
        chunks, slices = (1, 4) if columns == 64 else (2, 8)
        return Space(space, {"rows": 8, "columns": columns, "chunks": chunks, "slices": slices}, allows)

    def _suits(self, product: Product) -> bool:
        """The weights of a chunk must share a scale, and the inputs must come in chunks too."""
        in_chunks = product.left.view.dtype == F16 and product.run_width(product.left, product.depth) >= CHUNK
        return in_chunks and self._weights.has_whole_zero_points and self._weights.block >= self._per_chunk

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        tile = {"n": config["columns"], "m": config["rows"]}
        grid = Grid({**product.batches, **product.columns, **product.rows}, tile)
        parts = replace(View.of("parts", _parts(config), ("slice", "m", "n", "share")), local=True)
        context = {**config, "grid": grid, "weights": self._weights, "parts": parts, "per_chunk": self._per_chunk}
        # A work-item that supplies no row of inputs reads outside this axis, and so supplies zeros.
        product = product.with_views(product.left.view.bounded("supplied", min(config["rows"], 2)), product.right.view)
        size = WARP * config["slices"]
        steps.run_groups("matmul/packed_tensor_cores.jinja", product, grid.items, size, CHUNK, **context)


def _parts(config: Config) -> TensorSpec:
    """Every work-item's share of the group's sums."""
    return TensorSpec((config["slices"], config["rows"], config["columns"], _QUAD), F32)
