"""One OpenCL kernel with its arguments."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from kernwright.backends.device import DeviceArray, Launcher
from kernwright.backends.opencl.texture import Texture
from kernwright.core.errors import BuildError, RefusedError
from kernwright.core.plan import SM_90A, Launch
from kernwright.core.tensor import MAX_ALIGNMENT

_OFFSETS = {4: struct.Struct("=I"), 8: struct.Struct("=Q")}


@functools.cache
def driver_enqueue() -> Any:
    """clEnqueueNDRangeKernel of the loader that pyopencl uses. Windows does not look it up through a module."""
    return getattr(ctypes.CDLL(cl._cl.__file__), "clEnqueueNDRangeKernel", None)


def _is_underrated(device: cl.Device) -> bool:
    """NVIDIA's driver answers 256 for kernels that run in larger groups, and refuses the others at launch.

    rusticl 22 answers 32 for every kernel.
    """
    is_old_rusticl = device.platform.name == "rusticl" and device.driver_version.startswith("22.")
    return is_old_rusticl or "cl_nv_compiler_options" in device.extensions


class KernelLauncher(Launcher):
    def __init__(self, queue: cl.CommandQueue, program: Any, launch: Launch) -> None:
        try:
            self._kernel: Any = cl.Kernel(program, launch.name)
        except cl.Error as error:
            raise BuildError(f"the program has no kernel named {launch.name}: {error}") from None
        if self._kernel.num_args != len(launch.arguments):
            names = ", ".join(argument.buffer for argument in launch.arguments)
            raise BuildError(f"{launch.name} has {self._kernel.num_args} parameters, and is called with ({names})")
        # PoCL ends the process when a kernel wants more local memory than there is. For sm_90a there is more than
        # the device reports, and the assembler has checked it.
        wanted = self._kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, queue.device)
        if wanted > queue.device.local_mem_size + MAX_ALIGNMENT and SM_90A not in launch.source:
            raise RefusedError(f"{launch.name} needs {wanted} bytes of local memory, of {queue.device.local_mem_size}")
        # A kernel that needs many registers allows smaller groups than the device does.
        most = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
        if (size := math.prod(launch.local or ())) > most and not _is_underrated(queue.device):
            raise RefusedError(f"{launch.name} runs in groups of {size} work-items, and the driver allows it {most}")
        self.enqueue = functools.partial(
            cl.enqueue_nd_range_kernel, queue, self._kernel, launch.grid, launch.local, None
        )
        self._sizes = launch.grid, launch.local
        self._set_argument, self._offset = self._kernel.set_arg, _OFFSETS[launch.offset_bytes]
        self._buffers, self._offsets, self._pointers, self._texels = (
            [(position, argument.buffer) for position, argument in enumerate(launch.arguments) if argument.kind == kind]
            for kind in ("buffer", "offset", "pointer", "texels")
        )
        self._last_offsets: list[int | None] = [None] * len(launch.arguments)
        self._sub_buffers: dict[int, Any] = {}
        self._textures = {name: Texture(queue) for _, name in self._texels}

    def without_event(self, queue: cl.CommandQueue) -> Callable[[], int]:
        """The bare call into the driver, which returns its status. It is good only while this launcher lives."""
        grid, local = (sizes and (ctypes.c_size_t * len(sizes))(*sizes) for sizes in self._sizes)
        handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(self._kernel.int_ptr)
        return functools.partial(driver_enqueue(), *handles, len(self._sizes[0]), None, grid, local, 0, None, None)

    def bind(self, arrays: Mapping[str, DeviceArray]) -> None:
        set_argument, last_offsets = self._set_argument, self._last_offsets
        for position, name in self._texels:
            texture = self._textures[name]
            arrays = {**arrays, name: texture.cover(arrays[name])}
            set_argument(position, texture.image)
        for position, name in self._buffers:
            set_argument(position, arrays[name].base_data)
        for position, name in self._offsets:
            array = arrays[name]
            if last_offsets[position] != array.offset:
                self._kernel._set_arg_buf(position, self._offset.pack(array.offset // array.dtype.itemsize))
                last_offsets[position] = array.offset
        for position, name in self._pointers:
            array = arrays[name]
            memory = array.base_data
            if array.offset:
                # Only the tuner gets here, with offsets that a sub-buffer allows. Other callers copy views.
                memory = self._sub_buffers[position] = memory.get_sub_region(array.offset, memory.size - array.offset)
            set_argument(position, memory)
