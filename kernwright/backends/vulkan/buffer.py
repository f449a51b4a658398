"""A Vulkan buffer with an allocation of its own."""

import ctypes
from collections.abc import Sequence

from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.functions import VulkanError, answer
from kernwright.backends.vulkan.queue import Queue

DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 0x1, 0x2, 0x4, 0x8
TRANSFERS, TEXELS, STORAGE = 0x3, 0x4, 0x20


class DeviceBuffer:
    """`wishes` are the property flags that its memory should have, the best first."""

    def __init__(self, queue: Queue, size: int, usage: int, wishes: Sequence[int]) -> None:
        queue.check()
        self.size, self._queue, self._memory = size, queue, 0
        self.handle = queue.create(structs.BufferCreateInfo(size=size, usage=usage))
        vk = queue.vk
        needs = answer(structs.MemoryRequirements, vk.GetBufferMemoryRequirements, queue.handle, self.handle)
        allowed = [(at, own) for at, own in enumerate(queue.description.memory_types) if needs.memoryTypeBits >> at & 1]
        chosen = next(at for wish in wishes for at, flags in allowed if flags & wish == wish)
        request = structs.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=chosen)
        try:
            self._memory = answer("q", vk.AllocateMemory, queue.handle, ctypes.byref(request), None)
            vk.BindBufferMemory(queue.handle, self.handle, self._memory, 0)
        except VulkanError:
            self.destroy()
            raise

    def map(self) -> int:
        address: int = answer("p", self._queue.vk.MapMemory, self._queue.handle, self._memory, 0, self.size, 0)
        return address

    def destroy(self) -> None:
        self._queue.vk.DestroyBuffer(self._queue.handle, self.handle, None)
        self._queue.vk.FreeMemory(self._queue.handle, self._memory, None)
