"""An OpenGL ES device."""

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kernwright.backends.device import Address, Launcher
from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.description import Description
from kernwright.backends.gles.dispatch import Dispatch, Replay
from kernwright.backends.gles.memory import Array, Memory, StorageBuffer
from kernwright.backends.gles.program import ShaderProgram
from kernwright.backends.shader_device import (
    PROGRAMS_KEPT,
    ShaderDevice,
    group_counts,
)
from kernwright.core.plan import Launch, Plan
from kernwright.store.binaries import Binaries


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
                Dispatch(self.queue, self._description, self._program(launch, binaries), launch, counts)
                for launch, counts in zip(plan.launches, groups, strict=True)
            ]

    def chain(self, launchers: Sequence[Any], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        """The launches share one fence, one flush and one check for errors, which cost more than a launch does."""
        parts: list[Dispatch | Replay] = []
        for stays, group in itertools.groupby(launchers, set(fixed).__contains__):
            run = list(group)
            parts += [Replay(self.queue, run)] if stays else run

        def dispatch_all() -> None:
            for part in parts:
                part.start()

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
