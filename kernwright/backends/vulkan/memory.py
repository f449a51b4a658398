"""The memory of arrays, cut from a few large buffers. A driver may allow only 4,096 allocations, and each is slow."""

import bisect
import collections

from kernwright.backends.shader_array import ShaderArray
from kernwright.backends.vulkan.buffer import DEVICE_LOCAL, STORAGE, TEXELS, TRANSFERS, DeviceBuffer
from kernwright.backends.vulkan.functions import OUT_OF_MEMORY, VulkanError
from kernwright.backends.vulkan.queue import Queue
from kernwright.backends.vulkan.transfers import Transfers
from kernwright.codegen.dialect import round_up
from kernwright.core.dtypes import HostArray

# No device asks for more of a binding's start.
_ALIGNMENT = 256
_SMALLEST_BLOCK, _LARGEST_SHARED_BLOCK = 16 << 20, 256 << 20


class Array(ShaderArray):
    """A tensor in the memory of a Vulkan device. `to_device`, `empty` and the operators make them."""


class Block(DeviceBuffer):
    def __init__(self, queue: Queue, size: int) -> None:
        super().__init__(queue, size, STORAGE | TEXELS | TRANSFERS, (DEVICE_LOCAL, 0))
        #: The start and end of each free range, in order. No two touch.
        self._holes = [(0, size)]

    @property
    def is_unused(self) -> bool:
        return self._holes == [(0, self.size)]

    def take(self, size: int) -> int | None:
        """The first place that fits. A loop that frees what it allocates thus meets the same few places again."""
        for at, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[at : at + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        holes = self._holes
        first = last = bisect.bisect(holes, (start, stop))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == stop:
            stop = holes[last][1]
            last += 1
        holes[first:last] = [(start, stop)]


class Allocation:
    """A range of a block. It is given back when the last array over it has gone."""

    __slots__ = ("__weakref__", "block", "memory", "size", "start")

    def __init__(self, memory: "Memory", block: Block, start: int, size: int) -> None:
        self.memory, self.block, self.start, self.size = memory, block, start, size

    def __del__(self) -> None:
        self.memory.freed.append((self.block, self.start, self.start + self.size))


class Memory:
    """One device's blocks. Unused ones are kept, up to `spare_limit` bytes of them."""

    def __init__(self, queue: Queue, spare_limit: int) -> None:
        self._queue, self._spare_limit = queue, spare_limit
        self._transfers = Transfers(queue)
        self.blocks: list[Block] = []
        #: Finalizers run on any thread and in the middle of any call, so they only add to this.
        self.freed: collections.deque[tuple[Block, int, int]] = collections.deque()

    def allocate(self, size: int) -> Allocation:
        size = round_up(size, _ALIGNMENT)
        with self._queue.lock:
            self.take_back()
            for block in self.blocks:
                # A small array would keep a huge block from being freed.
                suits = block.size <= max(_LARGEST_SHARED_BLOCK, 2 * size)
                if suits and (start := block.take(size)) is not None:
                    return Allocation(self, block, start, size)
            self.blocks.append(block := self._new_block(size))
            block.take(size)
            return Allocation(self, block, 0, size)

    def take_back(self) -> None:
        """Makes freed ranges available. Hold the queue's lock."""
        while self.freed:
            block, start, stop = self.freed.popleft()
            block.give_back(start, stop)
            if block.is_unused:
                self._drop_unused(self._spare_limit)

    def _new_block(self, size: int) -> Block:
        """Blocks double in size, so that a small program takes little and a large one has few."""
        usual = min(max(sum(block.size for block in self.blocks), _SMALLEST_BLOCK), _LARGEST_SHARED_BLOCK)
        self._queue.collect()
        try:
            return Block(self._queue, max(size, usual))
        except VulkanError as error:
            if error.code not in OUT_OF_MEMORY:
                raise
        self._drop_unused(0)
        self._queue.finish()
        try:
            return Block(self._queue, size)
        except VulkanError as error:
            raise VulkanError(f"the driver could not allocate {size:,} bytes: {error}", error.code) from None

    def _drop_unused(self, kept_bytes: int) -> None:
        for block in [block for block in self.blocks if block.is_unused]:
            if block.size <= kept_bytes:
                kept_bytes -= block.size
            else:
                self.blocks.remove(block)
                self._queue.garbage.append(block.destroy)
                self._queue.sweep()

    def copy(self, target: Allocation, target_start: int, source: Allocation, source_start: int, size: int) -> None:
        self._transfers.copy(target.block, target.start + target_start, source.block, source.start + source_start, size)

    def write(self, allocation: Allocation, start: int, content: HostArray) -> None:
        self._transfers.write(allocation.block, allocation.start + start, content)

    def read(self, allocation: Allocation, start: int, content: HostArray) -> None:
        self._transfers.read(allocation.block, allocation.start + start, content)
