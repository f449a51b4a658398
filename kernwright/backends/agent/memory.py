"""Buffers in the agent."""

import threading
from collections import deque

import numpy as np

from kernwright.backends.agent.connection import Connection, Handle
from kernwright.backends.agent.wire import Command
from kernwright.backends.shader_array import ShaderArray
from kernwright.codegen.dialect import round_up
from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import MAX_ALIGNMENT

_WRITE_BYTES, _READ_BYTES = 2 << 20, 16 << 20
_MOST_SPARE = 256


class Array(ShaderArray):
    """A tensor on a device that is reached through an agent."""


class AgentBuffer:
    __slots__ = ("__weakref__", "handle", "memory", "size")

    def __init__(self, memory: "Memory", handle: Handle, size: int) -> None:
        self.memory, self.handle, self.size = memory, handle, size

    def __del__(self) -> None:
        self.memory.retire(self.handle, self.size)


class Memory:
    """Keeps some freed buffers for reuse. A loop then meets the same ones again, and their chains stay recorded."""

    def __init__(self, connection: Connection, spare_limit: int) -> None:
        self._connection, self._spare_limit = connection, spare_limit
        self._retired: deque[tuple[Handle, int]] = deque()
        #: The oldest comes first.
        self._spare: list[tuple[Handle, int]] = []
        self._lock = threading.Lock()

    def allocate(self, size: int) -> AgentBuffer:
        size = round_up(size, MAX_ALIGNMENT)
        with self._lock:
            while self._retired:
                self._spare.append(self._retired.popleft())
            reused = next((own for own in reversed(self._spare) if own[1] == size), None)
            if reused:
                self._spare.remove(reused)
            while len(self._spare) > _MOST_SPARE or sum(own for _, own in self._spare) > self._spare_limit:
                del self._spare[0]
        if reused:
            return AgentBuffer(self, *reused)
        handle = Handle(self._connection)
        self._connection.send(Command.ALLOCATE, handle.id, size)
        return AgentBuffer(self, handle, size)

    def retire(self, handle: Handle, size: int) -> None:
        """A finalizer calls this, and so it takes no lock."""
        self._retired.append((handle, size))

    def clear(self, buffer: AgentBuffer) -> None:
        self._connection.send(Command.CLEAR, buffer.handle.id, 0, buffer.size)

    def write(self, buffer: AgentBuffer, start: int, content: HostArray) -> None:
        for done in range(0, content.size, _WRITE_BYTES):
            self._connection.send(Command.WRITE, buffer.handle.id, start + done, content[done:][:_WRITE_BYTES].data)

    def read(self, buffer: AgentBuffer, start: int, content: HostArray) -> None:
        for done in range(0, content.size, _READ_BYTES):
            part = content[done:][:_READ_BYTES]
            result = self._connection.ask(Command.READ, buffer.handle.id, start + done, part.size)
            if len(result) != part.size:
                self._connection.distrust(f"carried {len(result):,} bytes of a tensor in place of {part.size:,}")
            part[...] = np.frombuffer(result, np.uint8)

    def copy(self, target: AgentBuffer, target_start: int, source: AgentBuffer, source_start: int, size: int) -> None:
        self._connection.send(Command.COPY, target.handle.id, target_start, source.handle.id, source_start, size)
