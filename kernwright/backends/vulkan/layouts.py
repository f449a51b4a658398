"""How arguments reach a shader: the n-th buffer at binding n, and its offset as the n-th int of the push constants.

Textures have the bindings after those.
"""

import ctypes
from collections.abc import Sequence

from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.features import COMPUTE_STAGE
from kernwright.backends.vulkan.queue import Queue
from kernwright.backends.vulkan.structs import array

_UNIFORM_TEXEL_BUFFER, _STORAGE_BUFFER = 4, 7
_SETS_PER_POOL = 64


class Layout:
    """The layout of every pipeline with this many buffers and textures, and its descriptor sets, which are reused."""

    def __init__(self, queue: Queue, count: int, textures: int) -> None:
        self.count, self.textures, self._queue = count, textures, queue
        self._kinds = [_STORAGE_BUFFER] * count + [_UNIFORM_TEXEL_BUFFER] * textures
        bindings = [
            structs.DescriptorSetLayoutBinding(
                binding=at, descriptorType=kind, descriptorCount=1, stageFlags=COMPUTE_STAGE
            )
            for at, kind in enumerate(self._kinds)
        ]
        self._set_layout = queue.create(
            structs.DescriptorSetLayoutCreateInfo(
                bindingCount=len(bindings), pBindings=array(structs.DescriptorSetLayoutBinding, bindings)
            )
        )
        self.handle = queue.create(
            structs.PipelineLayoutCreateInfo(
                setLayoutCount=1,
                pSetLayouts=array("q", [self._set_layout]),
                pushConstantRangeCount=1,
                pPushConstantRanges=structs.PushConstantRange(stageFlags=COMPUTE_STAGE, size=4 * count),
            )
        )
        self.spare_sets: list[int] = []
        #: The words of one DescriptorBufferInfo for each binding. One write goes on through all the bindings.
        self._ranges = array("q", [0] * 3 * count)
        self._write = structs.WriteDescriptorSet(
            descriptorCount=count, descriptorType=_STORAGE_BUFFER, pBufferInfo=self._ranges
        )

    def new_set(self, ranges: Sequence[int], views: Sequence[int]) -> int:
        """`ranges` has the buffer, the start and the size of each binding in turn. Hold the queue's lock."""
        if not self.spare_sets:
            self._add_pool()
        self._ranges[:] = ranges
        self._write.dstSet = descriptors = self.spare_sets.pop()
        self._queue.vk.UpdateDescriptorSets(self._queue.handle, 1, ctypes.byref(self._write), 0, None)
        if views:
            write = structs.WriteDescriptorSet(
                dstSet=descriptors,
                dstBinding=self.count,
                descriptorCount=len(views),
                descriptorType=_UNIFORM_TEXEL_BUFFER,
                pTexelBufferView=array("q", views),
            )
            self._queue.vk.UpdateDescriptorSets(self._queue.handle, 1, ctypes.byref(write), 0, None)
        return descriptors

    def _add_pool(self) -> None:
        queue = self._queue
        sizes = [structs.DescriptorPoolSize(type=kind, descriptorCount=_SETS_PER_POOL) for kind in self._kinds]
        pool = queue.create(
            structs.DescriptorPoolCreateInfo(
                maxSets=_SETS_PER_POOL, poolSizeCount=len(sizes), pPoolSizes=array(structs.DescriptorPoolSize, sizes)
            )
        )
        layouts, sets = array("q", [self._set_layout] * _SETS_PER_POOL), array("q", [0] * _SETS_PER_POOL)
        request = structs.DescriptorSetAllocateInfo(
            descriptorPool=pool, descriptorSetCount=_SETS_PER_POOL, pSetLayouts=layouts
        )
        queue.vk.AllocateDescriptorSets(queue.handle, ctypes.byref(request), sets)
        self.spare_sets += sets
