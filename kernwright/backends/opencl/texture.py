"""Images over the memory of arrays, through which kernels use the texture cache."""

from types import SimpleNamespace
from typing import Any

import pyopencl as cl

from kernwright.backends.device import DeviceArray, spec_of
from kernwright.codegen.dialect import TEXEL
from kernwright.core.errors import UnsupportedError

_CHANNEL_TYPES = {2: cl.channel_type.HALF_FLOAT, 4: cl.channel_type.FLOAT}


class Texture:
    """The image for one argument. It is made again only for other memory, and keeps the last alive until then."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._context, self._most = queue.context, queue.device.image_max_buffer_size
        self._alignment = queue.device.mem_base_addr_align // 8
        self._covered: tuple[int, ...] = ()
        self.image: Any = None

    def cover(self, array: DeviceArray) -> Any:
        """Makes `image` hold the array, and returns the array as it lies in the image's buffer."""
        memory, offset, size = array.base_data, array.offset, array.dtype.itemsize
        reach = spec_of("a texture", array).reach
        end = offset + reach.stop * size
        if isinstance(memory, cl.SVMPointer):  # NVIDIA makes an image of it, and then refuses the launch.
            raise UnsupportedError(
                "this kernel reads an operand as a texture, which shared virtual memory cannot be; "
                "pass an array in a buffer, or set KERNWRIGHT_DISABLE_FEATURES=texel_buffers"
            )
        start = 0
        if end > self._most * TEXEL * size:
            if parent := memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT):
                skipped = memory.get_info(cl.mem_info.OFFSET)
                memory, offset, end = parent, offset + skipped, end + skipped
            start = (offset + reach.start * size) // self._alignment * self._alignment
        if self._covered != (covered := (memory.int_ptr, start, end)):
            whole: Any = cl.Buffer.from_int_ptr(memory.int_ptr)  # A pool's buffer has no sub-regions.
            self._buffer = whole.get_sub_region(start, end - start) if start else whole
            self.image, self._covered = self._image(size, end - start), covered
        return SimpleNamespace(base_data=self._buffer, offset=offset - start, dtype=array.dtype)

    def _image(self, itemsize: int, size: int) -> Any:
        texels = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[itemsize])
        shape = (size // (TEXEL * itemsize),)
        return cl.create_image(self._context, cl.mem_flags.READ_ONLY, texels, shape, buffer=self._buffer)
