"""Compute pipelines, from source or from a stored binary, which holds the SPIR-V and the driver's pipeline cache."""

import ctypes
import functools
import math
import struct
import weakref
import zlib

from kernwright.backends.shader_device import bound_arguments, textured_bindings
from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.compiler import Compiler
from kernwright.backends.vulkan.features import COMPUTE_STAGE
from kernwright.backends.vulkan.functions import DEVICE_LOST, VulkanError, answer
from kernwright.backends.vulkan.layouts import Layout
from kernwright.backends.vulkan.queue import Queue
from kernwright.backends.vulkan.spirv import Interface, interface_of
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import BuildError
from kernwright.core.plan import Launch

_FULL_SUBGROUPS = 0x2
#: Before a stored binary: this header's version, the driver's id, the length of the SPIR-V and a checksum of the rest.
_HEADER, _HEADER_VERSION = struct.Struct("<I16sII"), 1


class Pipeline:
    """Several threads may each make one at the same time. A stored binary that is damaged is passed over."""

    def __init__(self, queue: Queue, layout: Layout, launch: Launch, stored: bytes | None, compiler: Compiler) -> None:
        self.layout, self._queue = layout, queue
        spirv, cached = _unpacked(stored or b"", queue.description.cache_id)
        try:
            spirv = spirv or compiler.compile(launch.source)
            self.interface = interface_of(spirv)
            check_interface(self.interface, launch, queue.description.info)
            self.handle, content = self._build(spirv, cached)
        except (BuildError, VulkanError) as error:
            if getattr(error, "code", 0) == DEVICE_LOST:
                raise
            raise BuildError(f"{launch.name} does not build on {queue.description.info.key}:\n{error}") from None
        destroy = functools.partial(queue.vk.DestroyPipeline, queue.handle, self.handle, None)
        weakref.finalize(self, queue.garbage.append, destroy).atexit = False
        self.binary = stored if stored and cached else _packed(spirv, content, queue.description.cache_id)

    def _build(self, spirv: bytes, cached: bytes) -> tuple[int, bytes]:
        """The pipeline, and the contents of a cache that holds only that."""
        queue, vk = self._queue, self._queue.vk
        module = queue.create(structs.ShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv))
        cache = queue.create(structs.PipelineCacheCreateInfo(initialDataSize=len(cached), pInitialData=cached or None))
        try:
            stage = self._stage(module)
            request = structs.ComputePipelineCreateInfo(stage=stage, layout=self.layout.handle)
            handle = answer("q", vk.CreateComputePipelines, queue.handle, cache, 1, ctypes.byref(request), None)
            size = ctypes.c_size_t()
            vk.GetPipelineCacheData(queue.handle, cache, ctypes.byref(size), None)
            content = ctypes.create_string_buffer(size.value)
            vk.GetPipelineCacheData(queue.handle, cache, ctypes.byref(size), content)
            return handle, content.raw[: size.value]
        finally:
            vk.DestroyPipelineCache(queue.handle, cache, None)
            vk.DestroyShaderModule(queue.handle, module, None)

    def _stage(self, module: int) -> object:
        """A shader that uses sub-groups gets them at the size that the device's description gives, and full."""
        description, local = self._queue.description, self.interface.local_size
        size = description.info.subgroup_size * self.interface.uses_subgroups
        sized = math.prod(local) <= size * description.max_sized_subgroups
        full = size and local[0] % size == 0 and "computeFullSubgroups" in description.capabilities.flags
        required = structs.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size)
        return structs.PipelineShaderStageCreateInfo(
            pNext=required if sized else None,
            flags=_FULL_SUBGROUPS if full else 0,
            stage=COMPUTE_STAGE,
            module=module,
            pName=b"main",
        )


def check_interface(interface: Interface, launch: Launch, info: DeviceInfo) -> None:
    count = len(bound_arguments(launch))
    textures = set(range(count, count + len(textured_bindings(launch))))
    if interface.other_bindings != textures or max(interface.writes, default=0) >= count:
        raise BuildError(f"it may declare only storage buffers, at the bindings 0 to {count - 1} of its tensors")
    if interface.has_push_constants and all(argument.kind != "offset" for argument in launch.arguments):
        raise BuildError("it declares push constants, and is given none")
    if interface.shared_bytes > info.local_memory:
        raise BuildError(f"it needs {interface.shared_bytes} bytes of shared memory, of {info.local_memory}")
    if math.prod(interface.local_size) > info.max_local_size:
        raise BuildError(f"its local size is {interface.local_size}, and the most is {info.max_local_size} in all")


def _packed(spirv: bytes, cached: bytes, cache_id: bytes) -> bytes:
    return _HEADER.pack(_HEADER_VERSION, cache_id, len(spirv), zlib.crc32(spirv + cached)) + spirv + cached


def _unpacked(binary: bytes, cache_id: bytes) -> tuple[bytes, bytes]:
    """The SPIR-V and the pipeline cache. Either is empty if it cannot be used."""
    content = binary[_HEADER.size :]
    if not content:
        return b"", b""
    version, own_id, length, checksum = _HEADER.unpack_from(binary)
    if version != _HEADER_VERSION or checksum != zlib.crc32(content):
        return b"", b""
    return content[:length], content[length:] if own_id == cache_id else b""
