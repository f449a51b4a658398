"""Programs in the agent, from source or from the binaries that the host keeps for it."""

import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from kernwright.backends.agent.connection import Connection, Handle
from kernwright.backends.agent.target import Target
from kernwright.backends.agent.wire import Command
from kernwright.backends.shader_device import bound_arguments, check_local_size, textured_bindings
from kernwright.core.errors import BuildError
from kernwright.core.plan import Launch

if TYPE_CHECKING:
    from kernwright.backends.vulkan.spirv import Interface

_LENGTH = struct.Struct("<I")


class Stored(NamedTuple):
    """What the cache has for a launch. Only Vulkan has SPIR-V, and some drivers give no binary."""

    spirv: bytes = b""
    binary: bytes = b""

    def packed(self) -> bytes:
        return _LENGTH.pack(len(self.spirv)) + self.spirv + self.binary

    @staticmethod
    def unpacked(content: bytes | None) -> "Stored | None":
        if not content:
            return None
        end = _LENGTH.size + int.from_bytes(content[: _LENGTH.size], "little")
        return Stored(content[_LENGTH.size : end], content[end:])


class Program:
    """Making one only sends the order to build it. `refused` is called if the driver turns a stored binary down."""

    def __init__(
        self, connection: Connection, target: Target, launch: Launch, stored: Stored, refused: Callable[[], None]
    ) -> None:
        self.handle, self.spirv = Handle(connection), stored.spirv
        #: The local sizes with which the driver has been seen to launch it.
        self.launched: set[tuple[int, ...] | None] = set()
        self.interface = _interface(target, launch, self.spirv) if self.spirv else None
        subgroup_size = target.info.subgroup_size * bool(self.interface and self.interface.uses_subgroups)
        offsets = sum(argument.kind == "offset" for argument in launch.arguments)
        counts = len(bound_arguments(launch)), len(textured_bindings(launch)), offsets
        local, shared = (self.interface.local_size, self.interface.shared_bytes) if self.interface else ((0, 0, 0), 0)
        texts = launch.name.encode(), self.spirv or launch.source.encode(), stored.binary

        def built(from_binary: bytes) -> None:
            if stored.binary and not any(from_binary):
                refused()

        connection.send(Command.BUILD, self.handle.id, *texts, *counts, *local, subgroup_size, shared, then=built)


def from_source(target: Target, launches: Sequence[Launch]) -> list[Stored]:
    """The host's share of building them."""
    if not (target.vulkan and launches):
        return [Stored()] * len(launches)
    _, compiler = target.vulkan

    def compiled(launch: Launch) -> Stored:
        try:
            return Stored(compiler.compile(launch.source))
        except BuildError as error:
            raise _named(error, launch, target) from None

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compiled, launches))


def _interface(target: Target, launch: Launch, spirv: bytes) -> "Interface":
    from kernwright.backends.vulkan.pipeline import check_interface
    from kernwright.backends.vulkan.spirv import interface_of

    interface = interface_of(spirv)
    try:
        check_interface(interface, launch, target.info)
    except BuildError as error:
        raise _named(error, launch, target) from None
    check_local_size(launch, interface.local_size)
    return interface


def _named(error: BuildError, launch: Launch, target: Target) -> BuildError:
    return BuildError(f"{launch.name} does not build on {target.info.key}:\n{error}")
