"""Copies on the device, and to and from the host through staging buffers. All take their turn in the queue."""

import collections
import ctypes

from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.buffer import HOST_CACHED, HOST_COHERENT, HOST_VISIBLE, TRANSFERS, DeviceBuffer
from kernwright.backends.vulkan.queue import HOST, TRANSFER, Queue
from kernwright.core.dtypes import HostArray

#: The sizes of staging buffers. A larger transfer goes in pieces.
_SIZES = (64 << 10, 1 << 20, 8 << 20)
#: With this many of one size in use, an upload waits for the oldest.
_MOST_IN_USE = 4
_MAPPABLE = HOST_VISIBLE | HOST_COHERENT


class _Staging(DeviceBuffer):
    def __init__(self, queue: Queue, size: int) -> None:
        super().__init__(queue, size, TRANSFERS, (_MAPPABLE | HOST_CACHED, _MAPPABLE))
        self.address = self.map()
        #: Marks the end of the copy that uses it, if there is one.
        self.fence = 0


class Transfers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        #: By size, those that no thread holds: the free ones first, and then the others from the oldest.
        self._staging: dict[int, collections.deque[_Staging]] = {size: collections.deque() for size in _SIZES}

    def copy(self, target: DeviceBuffer, target_start: int, source: DeviceBuffer, source_start: int, size: int) -> None:
        queue = self._queue
        region = structs.BufferCopy(srcOffset=source_start, dstOffset=target_start, size=size)
        with queue.lock:
            commands, fence = queue.begin(), 0
            queue.vk.CmdCopyBuffer(commands, source.handle, target.handle, 1, ctypes.byref(region))
            if isinstance(target, _Staging):
                queue.barrier(commands, TRANSFER, HOST)
            for staging in (own for own in (target, source) if isinstance(own, _Staging)):
                fence = staging.fence = queue.new_fence()
            queue.submit_once(commands, fence)

    def write(self, target: DeviceBuffer, start: int, content: HostArray) -> None:
        """`content` is contiguous bytes, as in `read`. It may be changed as soon as this returns."""
        for at in range(0, content.size, _SIZES[-1]):
            size = min(content.size - at, _SIZES[-1])
            staging = self._take(size)
            ctypes.memmove(staging.address, content.ctypes.data + at, size)
            self.copy(target, start + at, staging, 0, size)
            self._staging[staging.size].append(staging)

    def read(self, source: DeviceBuffer, start: int, content: HostArray) -> None:
        for at in range(0, content.size, _SIZES[-1]):
            size = min(content.size - at, _SIZES[-1])
            staging = self._take(size)
            try:
                self.copy(staging, 0, source, start + at, size)
                self._wait_for(staging)
            except KeyboardInterrupt:
                self._queue.garbage.append(staging.destroy)
                raise
            ctypes.memmove(content.ctypes.data + at, staging.address, size)
            self._staging[staging.size].appendleft(staging)

    def _take(self, least: int) -> _Staging:
        queue, size = self._queue, next(size for size in _SIZES if size >= least)
        queue.check()
        with queue.lock:
            known = self._staging[size]
            oldest = known.popleft() if known else None
            if oldest and oldest.fence and len(known) + 1 < _MOST_IN_USE and not queue.has_passed(oldest.fence):
                known.appendleft(oldest)
                oldest = None
        staging = oldest or _Staging(queue, size)
        self._wait_for(staging)
        return staging

    def _wait_for(self, staging: _Staging) -> None:
        if staging.fence:
            self._queue.wait(staging.fence)
            self._queue.release_fence(staging.fence)
            staging.fence = 0
