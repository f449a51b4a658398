"""Products in blocks that a work-group keeps in local memory: the form that a GPU wants."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.form import Axes, Operand, Product
from kernwright.algorithms.matmul.method import Method, by_cost, split_counts
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index, unflattened
from kernwright.codegen.names import Names
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F16, F32, U32
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

WARP = 32
# The work-items of a warp stand 4 rows by 8 columns, so that together they read few words of local memory.
_WARP_ROWS, _WARP_COLUMNS = 4, 8
_FLAT_DEPTH = "flat_depth"
_SPILL_COST = 16
#: The lines of the blocks that one pass of a rolled loop multiplies.
_ROLLED_LINES = 2


@dataclass(frozen=True)
class Feed:
    """How a group fetches its block of one operand: in pieces of `width`, dealt to its work-items in turn."""

    product: Product
    operand: Operand
    #: The operand's side of the output: the product's rows or its columns.
    side: Axes
    size: int
    depth: int
    along_depth: bool
    width: int
    #: From a place in the block to the position on the side that it holds.
    order: Callable[[Index], Index] = Index.of

    @staticmethod
    def of(product: Product, operand: Operand, side: Axes, size: int, depth: int, widest: int) -> "Feed":
        """Pieces lie along whichever way the operand is contiguous."""
        strides = [product.view_axis(operand, list(axes)[-1])[1] for axes in (product.depth, side)]
        along_depth = strides[0] < strides[1] or (strides[0] == strides[1] and math.prod(side.values()) == 1)
        width = math.gcd(product.run_width(operand, product.depth if along_depth else side), widest)
        # Past the end of several depth axes, no axis of a convolution's input is out of range. This one is.
        view = operand.view.bounded(_FLAT_DEPTH, product.sizes[3])
        return Feed(product, replace(operand, view=view), side, size, depth, along_depth, width)

    @property
    def across(self) -> int:
        """The pieces in one line of the block."""
        return (self.depth if self.along_depth else self.size) // self.width

    @property
    def padded_line(self) -> int:
        """An odd number of pieces for each line spreads the lines over the banks of local memory."""
        return self.across | 1

    @property
    def padded_pieces(self) -> int:
        return (self.size if self.along_depth else self.depth) * self.padded_line

    def padded_place(self, position: Index, depth: Index | int) -> Index:
        """The piece that starts at a point of the block, in a copy with padded lines."""
        line, along = (position, Index.of(depth)) if self.along_depth else (Index.of(depth), position)
        return line * self.padded_line + along // self.width

    @property
    def lanes(self) -> Lanes:
        axis = self.product.depth_axis if self.along_depth else list(self.side)[-1]
        return Lanes(self.product.view_axis(self.operand, axis)[0], self.width)

    def pieces(self, names: Names, batch: Point, first: Index, item: Index, items: int) -> list["Fetch"]:
        """A work-item's share of the block that starts at `first`. It keeps to few positions on the side."""
        abreast, name = math.gcd(items, self.across), self.operand.view.name
        lines, step = self.size if self.along_depth else self.depth, items // abreast
        own_line, own_place = names(f"{name}_line", item // abreast), names(f"{name}_place", item % abreast)
        found = []
        for line, place in itertools.product(range(0, lines, step), range(0, self.across, abreast)):
            down, along = own_line + line, (own_place + place) * self.width
            position, depth = (down, along) if self.along_depth else (along, down)
            side = _named(names, f"{name}_", unflattened(first + self.order(position), self.side))
            found.append(Fetch(self, {**batch, **side}, position, depth, " && ".join(down.within(lines) or ())))
        return found


class Fetch(NamedTuple):
    feed: Feed
    #: On the batch axes and the operand's side.
    coordinates: Point
    #: Inside the block.
    position: Index
    depth: Index
    #: Empty, unless only some work-items have this piece.
    test: str

    def point(self, names: Names, first: Index | int) -> Point:
        """The coordinates in the operand's view, for the block that starts at this depth."""
        product, depth = self.feed.product, self.depth + first
        at = {**product.corner, **self.coordinates, **_named(names, "at_", unflattened(depth, product.depth))}
        return {**self.feed.operand.at(at), _FLAT_DEPTH: depth}


def _named(names: Names, prefix: str, coordinates: Mapping[str, Index]) -> dict[str, Index]:
    return {axis: names(prefix + axis, at) for axis, at in coordinates.items()}


@dataclass(frozen=True)
class Blocking:
    """What the block templates share: the groups' grid, the two feeds, and where results go."""

    product: Product
    left: Feed
    right: Feed

    @property
    def steps(self) -> int:
        return ceil_div(self.product.sizes[3], self.left.depth)

    @property
    def grid(self) -> Grid:
        """The side with fewer blocks varies fastest, so that the larger operand is read from memory once."""
        _, m, n, _ = self.product.sizes
        tile = {"first_row": self.left.size, "first_column": self.right.size}
        sides = sorted(zip(tile, (m, n), strict=True), key=lambda side: -ceil_div(side[1], tile[side[0]]))
        return Grid({**self.product.batches, **dict(sides)}, tile)

    def store_lanes(self, widest: int) -> Lanes:
        """A stored vector must not run from the end of one column axis into the next."""
        columns, axis = self.product.columns, self.product.column_axis
        return Lanes(axis, widest if len(columns) == 1 else math.gcd(columns[axis], widest))

    def output_point(self, names: Names, batch: Point, row: Index, column: Index) -> Point:
        coordinates = {**unflattened(row, self.product.rows), **unflattened(column, self.product.columns)}
        return {**batch, **_named(names, "y_", coordinates)}

    def with_bounded_operands(self) -> Product:
        return replace(self.product, left=self.left.operand, right=self.right.operand)


def group_cost(
    product: Product, device: DeviceInfo, block: tuple[int, int, int], warps: int, splits: int, rate: float
) -> float:
    """Cycles on the busiest compute unit, roughly. `rate` is the multiply-adds that it does in a cycle at best."""
    (batches, m, n, k), (height, width, depth) = product.sizes, block
    blocks = batches * ceil_div(m, height) * ceil_div(n, width)
    each = ceil_div(blocks * splits, device.cores)
    if splits > 1 and blocks * warps * splits > 24 * device.cores:
        return math.inf
    part, size = round_up(ceil_div(k, splits), depth), product.left.view.itemsize
    occupancy = min(1.0, 0.7 + each * warps / 26) * min(1.0, each * warps / 4) * (0.85 if warps % 3 == 0 else 1)
    # A large tile leaves room for few warps, and then nothing hides a group's first fetch and last store.
    ends = height * width / (warps * WARP) / 6
    arithmetic = each * height * width * (part + ends) / (rate * occupancy)
    fetches = each * (height + width) * part * size / 28
    waits = part / depth * 400 / min(each, 4) + 1500
    memory = batches * ((m + n) * k + m * n) * size / (13 * device.cores)
    adding_up = 4000 + 8 * batches * m * n * splits / (20 * device.cores) if splits > 1 else 0
    *others, longest = sorted([arithmetic, fetches, waits, memory])
    return longest + 0.25 * sum(others) + adding_up


class LocalBlocks(Method):
    """Each work-item sums `rows` by `columns` values, and a group is `row_warps` by `column_warps` warps.

    Local memory holds two steps of `depth`. While one is multiplied, the next is fetched to registers.
    `pipelined` also reads local memory ahead. That costs registers, and pays for large tiles over a long depth.
    With `half`, the blocks stay f16, and each step is summed in half precision.
    """

    def __init__(self, pack: tuple[str, ...] = (), pipelined: bool = False) -> None:
        super().__init__(pack)
        self._pipelined = pipelined

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        if not knobs.lockstep(device) or product.sizes[3] == 0:
            return None

        def cost(config: Config) -> float | None:
            (height, width), depth = _block(config), config["depth"]
            rows, columns, warps = config["rows"], config["columns"], config["row_warps"] * config["column_warps"]
            stages = 1 if product.sizes[3] <= depth else 2
            fits = (
                4 * stages * depth * (height + width + 8) <= device.local_memory
                and warps * WARP <= device.max_local_size
            )
            prefetched = depth * (height + width) / (warps * WARP)
            if not fits or warps > 8 or rows * columns > 128 or prefetched > 48 or rows * columns * depth > 2048:
                return None
            # Plain integers take four multiplications for each word, and registers for the unpacked bytes.
            if product.dot and (rows * columns > 64 or rows * columns * depth > 1024):
                return None
            if self._pipelined and (rows < max(columns, 8) or columns < 8 or product.sizes[3] < 256 * config["splits"]):
                return None
            rate = 128 / (
                1 + 0.8 * (rows + columns) / (rows * columns) + 6 * (height + width) / (height * width) + 0.8 / depth
            )
            spills = _registers(rows, columns, prefetched, self._pipelined) > 2.25 * device.beliefs.sums
            rate /= _SPILL_COST if spills or rows * columns > device.beliefs.sums else 1
            rate *= min(warps * WARP / device.beliefs.lanes, 1)
            return group_cost(product, device, (height, width, depth), warps, config["splits"], rate)

        space = {
            "rows": [4, 8, 12, 16],
            "columns": [4, 8, 12, 16],
            "row_warps": [1, 2, 3, 4, 8],
            "column_warps": [1, 2, 4, 8],
            "depth": [8, 16, 32],
            "splits": split_counts(product, 64),
        }
        found = by_cost(space, cost, slack=1.35)
        if found is None or self._pipelined:
            return found and replace(found, unlikely=knobs.slow_local_memory(device) or not device.beliefs.unrolls)
        found = features.with_rolling(replace(found, unlikely=knobs.slow_local_memory(device)), device)
        if not (product.allows_half and features.fits_local_memory(device, F16)):
            return found
        # The sums of a step take half as many registers again.
        return features.with_half(found, device, product.epilogue, lambda own: own["rows"] * own["columns"] <= 96)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        (height, width), depth = _block(config), config["depth"]
        product = self.packed(steps, product, height, width)
        views = (features.as_configured(own.view, config) for own in (product.left, product.right))
        with steps.split(product.with_views(*views), config["splits"], 8) as part:
            left = Feed.of(part, part.left, part.rows, height, depth, 4)
            right = Feed.of(part, part.right, part.columns, width, depth, 4)
            blocking = Blocking(part, left, right)
            stages = min(blocking.steps, 2)
            context = {
                **config,
                "blocking": blocking,
                "scalar": "half" if "half" in config else "uint" if part.dot else "float",
                "pipelined": self._pipelined,
                "unrolled": _ROLLED_LINES if "rolled" in config else depth,
                "warp": {"rows": _WARP_ROWS, "columns": _WARP_COLUMNS, "size": WARP},
                "blocks": {name: _local_block(name, feed, stages) for name, feed in (("left", left), ("right", right))},
            }
            size = WARP * config["row_warps"] * config["column_warps"]
            steps.run_groups(
                "matmul/blocks.jinja", blocking.with_bounded_operands(), blocking.grid.items, size, 4, **context
            )


def _registers(rows: int, columns: int, prefetched: float, pipelined: bool) -> float:
    """The sums, one step's operands, and the next block on its way to local memory with its addresses."""
    return rows * columns + (rows + columns) * (1 + pipelined) + 2 * prefetched


def _block(config: Config) -> tuple[int, int]:
    return config["rows"] * _WARP_ROWS * config["row_warps"], config["columns"] * _WARP_COLUMNS * config["column_warps"]


def _local_block(name: str, feed: Feed, stages: int) -> View:
    """A block that is transposed on its way in gets longer lines, which spreads its stores over the banks."""
    line = feed.size + 4 * feed.along_depth
    half = feed.operand.view.half
    spec = TensorSpec((stages, feed.depth, line), F16 if half else U32 if feed.product.dot else F32)
    return replace(View.of(f"{name}_block", spec, ("stage", "k", "i")), local=True, half=half)
