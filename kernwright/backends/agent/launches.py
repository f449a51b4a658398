"""Launches as chains, which the agent records once for each set of arguments and then only replays."""

import itertools
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kernwright.backends.agent.connection import Connection, Handle
from kernwright.backends.agent.programs import Program
from kernwright.backends.agent.target import Target
from kernwright.backends.agent.wire import Command
from kernwright.backends.device import Launcher
from kernwright.backends.shader_device import Use, bound_range, needs_barrier
from kernwright.codegen.dialect import TEXEL, round_up
from kernwright.core.plan import Launch
from kernwright.core.tensor import MAX_ALIGNMENT

#: A launch in a chain: whether it waits for those before, then the rest of a kw_launch, then each kw_argument.
_BARRIER, _LAUNCH, _ARGUMENT = struct.Struct("<I"), struct.Struct("<IQI3Q3II"), struct.Struct("<IIQQQq")
_BUFFER, _TEXELS, _INTEGER = range(3)
_RECORDINGS_KEPT = 32


class _Binding(NamedTuple):
    """The bytes of a buffer that a kernel sees, and where in those its tensor begins, in elements."""

    buffer: int = 0
    start: int = 0
    size: int = 0
    offset: int = 0


class Step(NamedTuple):
    """A launch with its arguments. It keeps no buffer alive."""

    encoded: bytes
    #: None where it is not known what the kernel writes.
    uses: tuple[Use, ...] | None


class AgentLauncher(Launcher):
    """`views` names the buffers that share their memory with others."""

    def __init__(
        self, connection: Connection, target: Target, program: Program, launch: Launch, views: Collection[str]
    ) -> None:
        self._target, self._program, self._launch, self._views = target, program, launch, views
        self._names = {own.buffer for own in launch.arguments}
        self._pointers = {own.buffer for own in launch.arguments if own.kind == "pointer"}
        self._textured = {own.buffer for own in launch.arguments if own.kind == "texels"}
        grid, local = (*launch.grid, 1, 1)[:3], (*launch.local, 1, 1)[:3] if launch.local else (0, 0, 0)
        self._head = _LAUNCH.pack(
            launch.flush, program.handle.id, len(launch.grid), *grid, *local, len(launch.arguments)
        )
        self._recordings = Recordings(connection)
        self.step = Step(b"", None)

    @property
    def is_proven(self) -> bool:
        return self._launch.local in self._program.launched

    def prove(self) -> None:
        self._program.launched.add(self._launch.local)

    def enqueue(self, events: Sequence[Any] | None) -> None:
        self._recordings.replay([self])

    def bind(self, arrays: Mapping[str, Any]) -> None:
        bindings = {name: self._binding(name, arrays[name]) for name in self._names}
        encoded, bound = [self._head], []
        for argument in self._launch.arguments:
            own = bindings[argument.buffer]
            if argument.kind == "offset":
                width = self._launch.offset_bytes if self._target.info.api == "opencl" else 4
                encoded.append(_ARGUMENT.pack(_INTEGER, width, 0, 0, 0, own.offset))
            else:
                kind = _TEXELS if argument.kind == "texels" else _BUFFER
                encoded.append(_ARGUMENT.pack(kind, arrays[argument.buffer].dtype.itemsize, *own[:3], 0))
                bound.append(own)
        self.step = Step(b"".join(encoded), self._uses(bound))

    def _uses(self, bound: Sequence[_Binding]) -> tuple[Use, ...] | None:
        if not (interface := self._program.interface):
            return None
        return tuple(
            Use(own.buffer, own.start, own.start + own.size, interface.writes.get(at, False))
            for at, own in enumerate(bound)
        )

    def _binding(self, name: str, array: Any) -> _Binding:
        if array.base_data is None:
            return _Binding()
        target, is_pointer, is_texture = self._target, name in self._pointers, name in self._textured
        if target.info.api == "opencl":
            start, size = _opencl_range(array, is_pointer, is_texture, target)
        else:
            start, size = bound_range(array, is_pointer, target.alignment, target.info, is_texture)
        if target.vulkan and name in self._views and not is_pointer and (span := array._span):
            # Only its own bytes, so that launches on other parts of the buffer need not wait for this one.
            start = span.start // target.alignment * target.alignment
            size = round_up(span.stop, MAX_ALIGNMENT) - start
        return _Binding(array.base_data.handle.id, start, size, (array.offset - start) // array.dtype.itemsize)


def _opencl_range(array: Any, is_pointer: bool, is_texture: bool, target: Target) -> tuple[int, int]:
    """A range that starts after 0 is a sub-buffer, over which some drivers make no image."""
    if not is_texture:
        start = array.offset * is_pointer
        return start, array.base_data.size - start
    span = array._span
    stop = round_up(span.stop, MAX_ALIGNMENT)
    fits = stop <= target.info.max_texels * TEXEL * array.dtype.itemsize
    start = 0 if fits else span.start // target.alignment * target.alignment
    return start, stop - start


class Recordings:
    """The chains for the last few sets of arguments."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._chains: dict[tuple[bytes, ...], Handle] = {}

    def of(self, steps: Sequence[Step]) -> Handle:
        key = tuple([step.encoded for step in steps])
        if key not in self._chains:
            if len(self._chains) == _RECORDINGS_KEPT:
                del self._chains[next(iter(self._chains))]
            self._chains[key] = record(self._connection, [steps])
        return self._chains[key]

    def replay(self, launchers: Sequence[AgentLauncher]) -> None:
        """A kernel's first launch waits for the driver's answer, so that a refusal reaches whoever chose the kernel."""
        self._connection.send(Command.REPLAY, self.of([launcher.step for launcher in launchers]).id)
        if not all(launcher.is_proven for launcher in launchers) and self._connection.confirm():
            for launcher in launchers:
                launcher.prove()


def record(connection: Connection, runs: Sequence[Sequence[Step]]) -> Handle:
    """One chain of some runs of steps. Each run waits for the one before."""
    chain, encoded = Handle(connection), []
    for steps in runs:
        uses = [step.uses for step in steps if step.uses is not None]
        waits = [True, *needs_barrier(uses)[1:]] if uses else [True] * len(steps)
        encoded += [_BARRIER.pack(own) + step.encoded for own, step in zip(waits, steps, strict=True)]
    connection.send(Command.RECORD, chain.id, b"".join(encoded))
    return chain


class Chain:
    """Starts launches in turn. New arguments cost a recording of only the launches that are not `fixed`."""

    def __init__(self, connection: Connection, launchers: Sequence[Any], fixed: Collection[Launcher]) -> None:
        runs = itertools.groupby(launchers, set(fixed).__contains__)
        self._segments = [(Recordings(connection), list(own)) for _, own in runs]

    def __call__(self) -> None:
        for recordings, launchers in self._segments:
            recordings.replay(launchers)
