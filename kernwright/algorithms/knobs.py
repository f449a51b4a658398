"""Values and first guesses for the knobs that algorithms share."""

import math
from collections.abc import Sequence

from kernwright.codegen.dialect import WIDTHS, ceil_div
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.profiles import CORE_ITEMS
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec

#: The local size that leaves the choice to the driver.
DRIVER_CHOICE = 0
#: In bytes: a line of a GPU's cache, and the least that it fetches.
LINE, SECTOR = 128, 32


def lockstep(device: DeviceInfo) -> bool:
    return device.has(Feature.LOCKSTEP)


def slow_local_memory(device: DeviceInfo) -> bool:
    return not device.has(Feature.FAST_LOCAL_MEMORY)


def vector_widths(device: DeviceInfo, extent: int) -> list[int]:
    """Up to the first that covers the axis."""
    return [width for width in WIDTHS if width <= device.max_vector_width and width < 2 * max(extent, 1)]


def local_sizes(device: DeviceInfo) -> list[int]:
    # A GPU refuses larger groups of a kernel that needs many registers, and they gain next to nothing elsewhere.
    sizes = (32, 64, 128, 256) if lockstep(device) else (1, 4, 16, 64)
    usable = [size for size in sizes if size <= device.max_local_size] or [device.max_local_size]
    return [DRIVER_CHOICE] * device.has(Feature.DRIVER_LOCAL_SIZE) + usable


def preferred_local_size(device: DeviceInfo, items: int) -> int:
    """Small enough that every compute unit gets several groups."""
    smallest, largest = (max(device.beliefs.lanes, 32), 128) if lockstep(device) else (1, 16)
    return max(smallest, min(largest, 1 << (items // (8 * device.cores)).bit_length()))


def tile_sizes(extent: int, limit: int) -> list[int]:
    """Powers of two, and the sizes that cut the axis into one, two or four even parts or divide it."""
    even = [ceil_div(extent, parts) for parts in (1, 2, 4)]
    divisors = [size for size in (3, 5, 7, 14) if extent % size == 0]
    sizes = {1, *(2**power for power in range(limit.bit_length())), *even, *divisors}
    return sorted(size for size in sizes if 0 < size <= min(limit, max(extent, 1)))


def column_counts(extent: int, widths: Sequence[int], limit: int) -> list[int]:
    """Vectors side by side in one tile: a few, or the whole row at one of the widths, which makes its edges static."""
    whole = {ceil_div(extent, width) for width in widths}
    return sorted(count for count in {1, 2, 4, *whole} if 0 < count <= min(limit, max(extent, 1)))


def columns_fit(columns: int, width: int, extent: int) -> bool:
    """Rules out counts that were meant for another width, or that reach past the row."""
    whole = ceil_div(extent, width)
    return columns == whole or (columns in (1, 2, 4) and columns < whole)


def aligned_width(view: View, axis: str) -> int:
    """The most elements along an axis that one aligned access can take in every row."""
    if view.axes[axis].stride != 1:
        return 1
    others = (other.stride for name, other in view.axes.items() if name != axis and other.extent > 1)
    return math.gcd(max(view.alignment // view.itemsize, 1), MAX_ALIGNMENT // view.itemsize, *others)


def preferred_width(device: DeviceInfo, view: View, axis: str) -> int:
    if device.has(Feature.UNALIGNED_VECTORS):
        return device.native_vector_width if view.axes[axis].stride == 1 else 1
    return min(aligned_width(view, axis), device.max_vector_width)


def enough_items(device: DeviceInfo) -> int:
    """About as many work-items as keep the device busy. Larger tiles pay only while this many are left."""
    return device.cores * (CORE_ITEMS if lockstep(device) else 8)


def is_large(device: DeviceInfo, tensor: TensorSpec) -> bool:
    """Whether bandwidth sets a kernel's time, rather than the latency of one work-group."""
    return tensor.size > 16 * enough_items(device)


def affordable(device: DeviceInfo, wanted: int, vectors: int) -> int:
    """Cuts the vectors wanted in one tile down to what leaves enough work-items."""
    return max(1, min(wanted, vectors // enough_items(device)))
