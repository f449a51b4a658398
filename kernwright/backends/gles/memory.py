"""Buffers, and arrays over them.

Drivers move a buffer to host memory, for good, once the host maps it or often writes to it. So the host never
touches the buffers that kernels use: every transfer is a copy on the device, to or from a staging buffer.
"""

import ctypes
import functools
import weakref

from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.functions import GLError, answer, take_error
from kernwright.backends.shader_array import ShaderArray
from kernwright.codegen.dialect import round_up
from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import MAX_ALIGNMENT

STORAGE_BUFFER = 0x90D2
_COPY_READ, _COPY_WRITE = 0x8F36, 0x8F37
_STREAM_DRAW, _STREAM_READ, _STATIC_COPY = 0x88E0, 0x88E1, 0x88E6
_MAP_READ_BIT, _BUFFER_UPDATE_BARRIER_BIT = 0x1, 0x200
_STAGING_BYTES = 16 << 20


class StorageBuffer:
    """Its memory is given back when the last array over it has gone."""

    def __init__(self, memory: "Memory", name: int, size: int) -> None:
        self.memory, self.name, self.size = memory, name, size


class Memory:
    """One device's buffers. Up to `spare_limit` bytes of freed ones are kept for reuse, which work in order allows."""

    def __init__(self, queue: Queue, immutable: bool, spare_limit: int) -> None:
        self.queue, self._gl = queue, queue.gl
        self._immutable, self._spare_limit = immutable, spare_limit
        self._spare: dict[int, list[int]] = {}
        self._spare_bytes = 0

    def allocate(self, size: int, reusable: bool = False) -> StorageBuffer:
        # A shader reads the last elements as part of a whole word or vector.
        size = round_up(size, MAX_ALIGNMENT)
        buffer = StorageBuffer(self, self.queue.run(lambda: self._reuse(size) or self._create(size)), size)
        free = (
            functools.partial(self._keep, buffer.name, size)
            if reusable
            else functools.partial(self._delete, buffer.name)
        )
        weakref.finalize(buffer, self.queue.garbage.append, free).atexit = False
        return buffer

    def copy(
        self, target: StorageBuffer, target_start: int, source: StorageBuffer, source_start: int, size: int
    ) -> None:
        self.queue.run(lambda: self._copy(target.name, target_start, source.name, source_start, size))

    def write(self, buffer: StorageBuffer, start: int, content: HostArray) -> None:
        """`content` is contiguous bytes, as in `read`."""
        for at in range(0, content.size, _STAGING_BYTES):
            self.queue.run(functools.partial(self._write, buffer, start + at, content[at : at + _STAGING_BYTES]))

    def read(self, buffer: StorageBuffer, start: int, content: HostArray) -> None:
        for at in range(0, content.size, _STAGING_BYTES):
            self.queue.run(functools.partial(self._read, buffer, start + at, content[at : at + _STAGING_BYTES]))
        self.queue.leave_thread()

    # What follows runs inside the queue.

    @functools.cached_property
    def _inbound(self) -> int:
        return answer(self._gl.GenBuffers, 1)

    @functools.cached_property
    def _outbound(self) -> int:
        return answer(self._gl.GenBuffers, 1)

    def _create(self, size: int) -> int:
        gl = self._gl
        name = answer(gl.GenBuffers, 1)
        gl.BindBuffer(STORAGE_BUFFER, name)
        if self._immutable:
            gl.BufferStorageEXT(STORAGE_BUFFER, size, None, 0)
        else:
            gl.BufferData(STORAGE_BUFFER, size, None, _STATIC_COPY)
        if not (error := take_error(gl)):
            return name
        self._delete(name)
        if not self._spare_bytes:
            raise GLError(f"the driver could not allocate {size:,} bytes: {error}")
        self._drop_spare()
        return self._create(size)

    def _reuse(self, size: int) -> int | None:
        if not self._spare.get(size):
            return None
        self._spare_bytes -= size
        return self._spare[size].pop()

    def _keep(self, name: int, size: int) -> None:
        if size > self._spare_limit:
            self._delete(name)
            return
        if self._spare_bytes + size > self._spare_limit:
            self._drop_spare()
        self._spare.setdefault(size, []).append(name)
        self._spare_bytes += size

    def _drop_spare(self) -> None:
        spare, self._spare, self._spare_bytes = self._spare, {}, 0
        for names in spare.values():
            for name in names:
                self._delete(name)

    def _delete(self, name: int) -> None:
        self.queue.forget_state()  # The name may be given out again.
        self._gl.DeleteBuffers(1, ctypes.byref(ctypes.c_uint(name)))

    def _copy(self, target: int, target_start: int, source: int, source_start: int, size: int) -> None:
        gl = self._gl
        gl.MemoryBarrier(_BUFFER_UPDATE_BARRIER_BIT)
        gl.BindBuffer(_COPY_READ, source)
        gl.BindBuffer(_COPY_WRITE, target)
        gl.CopyBufferSubData(_COPY_READ, _COPY_WRITE, source_start, target_start, size)

    def _write(self, buffer: StorageBuffer, start: int, content: HostArray) -> None:
        self._gl.BindBuffer(_COPY_READ, self._inbound)
        self._gl.BufferData(_COPY_READ, content.size, content.ctypes.data, _STREAM_DRAW)
        self._copy(buffer.name, start, self._inbound, 0, content.size)

    def _read(self, buffer: StorageBuffer, start: int, content: HostArray) -> None:
        gl = self._gl
        gl.BindBuffer(_COPY_WRITE, self._outbound)
        gl.BufferData(_COPY_WRITE, content.size, None, _STREAM_READ)
        self._copy(self._outbound, 0, buffer.name, start, content.size)
        if not (mapped := gl.MapBufferRange(_COPY_WRITE, 0, content.size, _MAP_READ_BIT)):
            raise GLError(f"the driver could not read a buffer back: {take_error(gl)}")
        try:
            ctypes.memmove(content.ctypes.data, mapped, content.size)
        finally:
            intact = gl.UnmapBuffer(_COPY_WRITE)
        if not intact:
            raise GLError("the driver lost a buffer's contents")


class Array(ShaderArray):
    """A tensor in the memory of an OpenGL ES device. `to_device`, `empty` and the operators make them."""
