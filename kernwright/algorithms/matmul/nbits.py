"""Products with weights of 4 or 8 bits that have a scale for each block. They are decoded as they are read."""

from dataclasses import dataclass, replace

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.access import SCALAR, Cursor, Host, Lanes, Point
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import Index
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

_TEMPLATE = "matmul/decoding.jinja"


@dataclass(frozen=True)
class PackedWeights:
    """A matrix by "n" and "k". Its views have the axes "n" and "block"."""

    #: Also by "unit": bytes, or words of them.
    units: View
    scales: View
    #: Floats, or bytes that are packed like the weights. Without them, the middle of the range is zero.
    zero_points: View | None
    bits: int
    block: int

    @property
    def per_unit(self) -> int:
        return 8 * self.units.itemsize // self.bits

    @property
    def has_whole_zero_points(self) -> bool:
        return self.zero_points is None or self.zero_points.dtype.kind != "f"

    def at(self, host: Host, point: Point) -> "Decoder":
        return Decoder(host, self, Index.of(point["n"]), Index.of(point["k"]))


@dataclass(frozen=True)
class Decoder:
    """A position in the matrix, from which it gives expressions."""

    host: Host
    weights: PackedWeights
    n: Index
    k: Index

    def _cursor(self, view: View, per_element: int = 1) -> Cursor:
        block, unit = self.k // self.weights.block, self.k % self.weights.block // self.weights.per_unit
        return Cursor(self.host, view, {"n": self.n, "block": block // per_element, "unit": unit})

    def units(self, width: int) -> str:
        """A vector of them, as uints."""
        cursor = self._cursor(self.weights.units)
        loaded = cursor.load(Lanes("unit", width))
        return loaded if cursor.scalar == "uint" else self.host.dialect.convert(loaded, "uint", width)

    def scale(self) -> str:
        return self._cursor(self.weights.scales).load(SCALAR)

    def zero(self) -> str:
        """As a float."""
        dialect, view, bits = self.host.dialect, self.weights.zero_points, self.weights.bits
        if view is None:
            return dialect.literal(2 ** (bits - 1))
        if view.dtype.kind == "f":
            return self._cursor(view).load()
        byte, shift = self._cursor(view, 8 // bits).load(), self.k // self.weights.block % 2 * 4
        return dialect.convert(byte if bits == 8 else f"{byte} >> {shift.operand} & 15", "float")

    def centred(self, units: str, zero: str, position: int, width: int) -> str:
        """The weight at one position in each of a vector of units, less a zero point."""
        weights, dialect = self.weights, self.host.dialect
        arguments = {"shift": position * weights.bits, "bits": weights.bits, "width": width}
        macro = "field_by_bits" if weights.has_whole_zero_points and knobs.lockstep(dialect.device) else "field"
        return f"{dialect.helper(f'field{position}', macro, template=_TEMPLATE, **arguments)}({units}, {zero})"

    def load(self, lanes: Lanes) -> str:
        """Weights along the depth, which must lie in one unit."""
        weights, arguments = self.weights, {"bits": self.weights.bits, "width": lanes.width}
        name = self.host.dialect.helper("decoded", "decoded", template=_TEMPLATE, **arguments)
        shift = self.k % weights.per_unit * weights.bits
        return f"{name}({self.units(1)} >> {shift.operand}, {self.zero()}, {self.scale()})"


class PackedDots(Method):
    """A work-item takes `rows` by `columns` dot products, or every so-manyth step of them if `slices` share each.

    A step is a vector of units from each column. Each weight is decoded once for all of the rows.
    """

    def __init__(self, weights: PackedWeights) -> None:
        super().__init__()
        self._weights = weights

    def space(self, product: Product, device: DeviceInfo) -> Space:
        weights, lockstep, (batches, m, n, k) = self._weights, knobs.lockstep(device), product.sizes
        # A GPU holds a step's inputs in registers, 32 of them for each row at most.
        most = min(weights.block, 32 if lockstep else weights.block) // weights.per_unit
        widths = [width for width in knobs.vector_widths(device, most) if lockstep or 4 * width >= min(most, 16)]
        shares = lockstep and (device.has(Feature.FAST_LOCAL_MEMORY) or device.has(Feature.SUBGROUP_ARITHMETIC))
        sizes = [size for size in knobs.local_sizes(device) if size and (lockstep or size <= 4)]

        def allows(config: Config) -> bool:
            sums, width = config["rows"] * config["columns"], config["vector_width"]
            held = width * (sums + config["rows"] * weights.per_unit)
            fits = config["slices"] == 1 or 4 * sums * config["local_size"] <= device.local_memory
            busy = config["slices"] <= min(config["local_size"], max(k // (width * weights.per_unit), 1))
            return bool(fits and busy and sums <= 16 and (not lockstep or held <= 128))

        space = {
            "vector_width": widths,
            "rows": sorted({min(rows, m) for rows in (1, 2, 4, 8)}),
            "columns": [columns for columns in (1, 2, 4, 8) if columns <= n],
            "slices": [1, 8, 32, 64, 128] if shares else [1],
            "local_size": sizes,
        }
        items = batches * ceil_div(m, 4) * ceil_div(n, 4)
        guess = {
            "vector_width": max(widths[-1] // min(m, 4), 1) if lockstep else device.native_vector_width,
            "rows": 4,
            "columns": 4,
            "slices": 32 if items < knobs.enough_items(device) else 8,
            "local_size": 128 if lockstep else 1,
        }
        plain = Space(space, guess, allows)
        return features.with_subgroups(
            plain, device, lambda own, size: own["local_size"] % size == 0 < own["slices"] - 1
        )

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        size, slices, rows, columns = (config[name] for name in ("local_size", "slices", "rows", "columns"))
        grid = Grid({**product.batches, **product.columns, **product.rows}, {"n": size // slices * columns, "m": rows})
        parts = View.of("parts", TensorSpec((rows * columns, size), F32), ("sum", "item"))
        context = {
            **config,
            "grid": grid,
            "weights": self._weights,
            "shuffled": min(slices, steps.device.subgroup_size) if "subgroups" in config else 1,
            "parts": replace(parts, local=True),
        }
        widest = max(config["vector_width"], min(2 * WORD, steps.device.max_vector_width))
        steps.run_groups(
            "matmul/packed_dots.jinja", product, grid.items, size, widest, "subgroups" in config, **context
        )
