"""An OpenGL ES device, and launches on it."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from kernwright.backends.device import Address, Device, DeviceArray, Launcher
from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.description import Description
from kernwright.backends.gles.memory import STORAGE_BUFFER, Array, Memory
from kernwright.backends.gles.program import ShaderProgram
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import Launch, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.store.binaries import Binaries

_STORAGE_BARRIER_BIT = 0x2000
_PROGRAMS_KEPT = 256
_LEAST_SPARE_BYTES = 128 << 20
# The limit is on what a shader sees of a buffer. This much more lets the largest tensor sit between canaries.
_MARGIN_BYTES = 64 << 10


class GLESDevice(Device):
    queue: Queue

    def __init__(self, queue: Queue, description: Description, address: Address) -> None:
        self.info, self.address, self.queue = description.info, address, queue
        self._description = description
        self._memory = Memory(queue, description.has_immutable_buffers, max(self.info.memory // 16, _LEAST_SPARE_BYTES))
        self._programs: dict[str, ShaderProgram] = {}
        self._lock = threading.Lock()

    def finish(self) -> None:
        self.queue.finish()

    def allocate(self, spec: TensorSpec, reusable: bool = False) -> Array:
        if spec.nbytes > self.info.max_buffer + _MARGIN_BYTES:
            self.check_size(spec)
        return Array(self, spec, self._memory.allocate(spec.nbytes, reusable) if spec.size else None)

    def allocate_result(self, spec: TensorSpec) -> Array:
        return self.allocate(spec, reusable=True)

    def upload(self, host: HostArray) -> Array:
        array = self.allocate_result(TensorSpec(host.shape, host.dtype))
        array.set(host)
        return array

    def view(self, array: DeviceArray, spec: TensorSpec, offset: int) -> Array:
        return Array(self, spec, array.base_data, array.offset + offset)

    def copy(self, target: Any, source: Any) -> None:
        if source.nbytes:
            self._memory.copy(target.base_data, target.offset, source.base_data, source.offset, source.nbytes)

    def holds(self, array: Any) -> bool:
        return isinstance(array, Array) and array.queue is self.queue

    def memory_of(self, array: DeviceArray) -> tuple[Any, int]:
        return array.base_data, array.offset

    def launchers(self, plan: Plan, binaries: Binaries | None) -> list[Launcher]:
        groups = [_group_counts(launch, self.info) for launch in plan.launches]
        with self._lock:
            return [
                _Dispatch(self, self._program(launch, binaries), launch, counts)
                for launch, counts in zip(plan.launches, groups, strict=True)
            ]

    def _program(self, launch: Launch, binaries: Binaries | None) -> ShaderProgram:
        key = self.binary_key(launch)
        stored = None if binaries is None else binaries.get(key)
        if launch.code not in self._programs:
            if len(self._programs) == _PROGRAMS_KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[launch.code] = self.queue.run(lambda: ShaderProgram(self.queue, launch, stored, self.name))
            stored = stored if self._programs[launch.code].from_binary else None
        program = self._programs[launch.code]
        wanted = stored is None and self._description.has_binaries
        if binaries is not None and wanted and (binary := self.queue.run(program.binary)):
            binaries[key] = binary
        return program


class _Dispatch(Launcher):
    def __init__(self, device: GLESDevice, program: ShaderProgram, launch: Launch, groups: Sequence[int]) -> None:
        self._queue, self._program, self._groups = device.queue, program, groups
        self._info, self._alignment = device.info, device._description.binding_alignment
        self._buffers = [argument.buffer for argument in launch.arguments if argument.kind == "buffer"]
        #: For each binding: the buffer's name, the start and size of the part that is bound, and the offset in that.
        self._bindings: list[tuple[int, int, int, int]] = []
        self.enqueue = lambda events: self._queue.run(self._dispatch)

    def bind(self, arrays: Mapping[str, Any]) -> None:
        self._bindings = [self._binding(arrays[name]) for name in self._buffers]

    def _binding(self, array: Array) -> tuple[int, int, int, int]:
        buffer, limit = array.base_data, self._info.max_buffer
        if buffer is None:
            return 0, 0, 0, 0
        start = 0
        if buffer.size > limit:
            start = array._span.start // self._alignment * self._alignment
            if array._span.stop - start > limit:
                raise UnsupportedError(
                    f"a view of shape {array.shape} spans {array._span.stop - start:,} bytes, "
                    f"and a shader on {self._info.key} can reach {limit:,} in one buffer"
                )
        return buffer.name, start, min(buffer.size - start, limit), (array.offset - start) // array.dtype.itemsize

    def _dispatch(self) -> None:
        queue = self._queue
        gl = queue.gl
        if queue.bound is not self._bindings:
            queue.bound = None
            gl.UseProgram(self._program.name)
            for position, (name, start, size, offset) in enumerate(self._bindings):
                gl.BindBufferRange(STORAGE_BUFFER, position, name, start, size)
                if position in self._program.uniforms:
                    gl.Uniform1i(position, offset)
            queue.bound = self._bindings
        gl.DispatchCompute(*self._groups)
        gl.MemoryBarrier(_STORAGE_BARRIER_BIT)


def _group_counts(launch: Launch, info: DeviceInfo) -> list[int]:
    if launch.local is None or any(argument.kind == "pointer" for argument in launch.arguments):
        raise UnsupportedError(f"{launch.name} is written in OpenCL C, which {info.key} cannot run")
    counts = [items // size for items, size in zip(launch.grid, launch.local, strict=True)]
    if max(counts) > info.max_groups:
        raise UnsupportedError(
            f"{launch.name} needs {max(counts):,} groups along one axis, and {info.key} allows {info.max_groups:,}"
        )
    return [*counts, 1, 1][:3]
