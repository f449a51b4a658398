"""An OpenGL ES device, and launches on it."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kernwright.backends.device import Address, Launcher
from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.description import Description
from kernwright.backends.gles.memory import STORAGE_BUFFER, Array, Memory, StorageBuffer
from kernwright.backends.gles.program import ShaderProgram
from kernwright.backends.shader_device import (
    PROGRAMS_KEPT,
    ShaderDevice,
    bound_arguments,
    bound_range,
    check_local_size,
    group_counts,
)
from kernwright.core.plan import Launch, Plan
from kernwright.store.binaries import Binaries

_STORAGE_BARRIER_BIT = 0x2000
#: The key under which the queue remembers the program in use. The other keys are binding points.
_PROGRAM = -1


class GLESDevice(ShaderDevice):
    queue: Queue
    array_type = Array

    def __init__(self, queue: Queue, description: Description, address: Address) -> None:
        self.info, self.address, self.queue = description.info, address, queue
        self._description = description
        self._memory = Memory(queue, description.has_immutable_buffers, self.spare_limit)
        self._programs: dict[str, ShaderProgram] = {}
        self._lock = threading.Lock()

    def finish(self) -> None:
        self.queue.finish()

    def _buffer(self, size: int, reusable: bool) -> StorageBuffer:
        return self._memory.allocate(size, reusable)

    def launchers(self, plan: Plan, binaries: Binaries | None) -> list[Launcher]:
        groups = [group_counts(launch, self.info) for launch in plan.launches]
        with self._lock:
            return [
                _Dispatch(self, self._program(launch, binaries), launch, counts)
                for launch, counts in zip(plan.launches, groups, strict=True)
            ]

    def chain(self, launchers: Sequence[Any], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        """The launches share one fence, one flush and one check for errors, which cost more than a launch does."""

        def dispatch_all() -> None:
            for launcher in launchers:
                launcher.dispatch()

        return functools.partial(self.queue.run, dispatch_all)

    def _program(self, launch: Launch, binaries: Binaries | None) -> ShaderProgram:
        key = self.binary_key(launch)
        stored = None if binaries is None else binaries.get(key)
        if launch.code not in self._programs:
            if len(self._programs) == PROGRAMS_KEPT:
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
        check_local_size(launch, program.local_size)
        self._queue, self._program, self._groups = device.queue, program, groups
        self._info, self._alignment = device.info, device._description.binding_alignment
        self._arguments = bound_arguments(launch)
        #: For each binding point: the buffer's name, and the start and size of the part that is bound.
        self._ranges: list[tuple[int, tuple[int, int, int]]] = []
        #: The values of the program's uniforms, by location.
        self._offsets: dict[int, int] = {}

    def enqueue(self, events: Sequence[Any] | None) -> None:
        self._queue.run(self.dispatch)

    def bind(self, arrays: Mapping[str, Any]) -> None:
        ranges, offsets = [], {}
        for position, (name, is_pointer) in enumerate(self._arguments):
            array = arrays[name]
            if array.base_data is None:
                ranges.append((position, (0, 0, 0)))
                continue
            start, size = bound_range(array, is_pointer, self._alignment, self._info)
            ranges.append((position, (array.base_data.name, start, size)))
            if position in self._program.uniforms and not is_pointer:
                offsets[position] = (array.offset - start) // array.dtype.itemsize
        self._ranges, self._offsets = ranges, offsets

    def dispatch(self) -> None:
        """Runs inside the queue, and sets only the state that differs from the last launch's."""
        gl, bound, program = self._queue.gl, self._queue.bound, self._program
        if bound.get(_PROGRAM) != program.name:
            gl.UseProgram(program.name)
            bound[_PROGRAM] = program.name
        for position, wanted in self._ranges:
            if bound.get(position) != wanted:
                gl.BindBufferRange(STORAGE_BUFFER, position, *wanted)
                bound[position] = wanted
        if program.offsets != self._offsets:
            program.offsets = None
            for location, offset in self._offsets.items():
                gl.Uniform1i(location, offset)
            program.offsets = self._offsets
        gl.DispatchCompute(*self._groups)
        gl.MemoryBarrier(_STORAGE_BARRIER_BIT)
