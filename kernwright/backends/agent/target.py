"""What the host knows of a device behind an agent, from the same descriptions as for a device of its own."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kernwright.backends.agent.connection import Connection
from kernwright.backends.agent.wire import APIS, Command
from kernwright.backends.questions import Answers, Question, Topic
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import BuildError, DeviceError, InvalidArgumentError
from kernwright.core.tensor import MAX_ALIGNMENT

if TYPE_CHECKING:
    from kernwright.backends.vulkan.compiler import Compiler
    from kernwright.backends.vulkan.description import Description

_MOST_DEVICES = 64


class Target(NamedTuple):
    info: DeviceInfo
    #: A binding or a sub-buffer starts at a multiple of this many bytes.
    alignment: int
    #: Those of the device's machine.
    cores: int
    #: Shaders for Vulkan are compiled on the host.
    vulkan: "tuple[Description, Compiler] | None" = None

    @property
    def identity(self) -> str:
        return f"{self.info.key}, {self.info.driver}"


def load_driver(connection: Connection, api: str) -> int:
    """The number of devices. A DeviceError says why there is no driver."""
    count: int = connection.number("I", connection.ask(Command.LOAD, APIS.index(api)))
    if count > _MOST_DEVICES:
        connection.distrust(f"leads to an agent that claims {count:,} devices")
    return count


def describe(connection: Connection, command: Sequence[str], api: str, index: int) -> Target | None:
    """None for a device that cannot run our kernels. Its driver must be loaded."""
    asker, cores = _Asker(connection, index), connection.machine.cores
    if api == "opencl":
        from kernwright.backends.opencl import description as opencl

        flags = connection.ask(Command.CPU_FLAGS).decode(errors="replace").split()
        info = opencl.describe(asker.ask, functools.partial(_builds, command, index), flags)
        target = Target(info, max(asker.answers.number(opencl.BASE_ALIGNMENT_BITS) // 8, MAX_ALIGNMENT), cores)
    elif api == "gles":
        from kernwright.backends.gles import description as gles

        if not (shaders := gles.describe(asker.ask, cores)):
            return None
        target = Target(shaders.info, shaders.binding_alignment, cores)
    else:
        from kernwright.backends.vulkan import description as vulkan
        from kernwright.backends.vulkan.compiler import HOW_TO_GET_GLSLANG, find_compiler

        if not (compiler := find_compiler()):
            raise DeviceError(f"On the host, {HOW_TO_GET_GLSLANG}")
        if not (found := vulkan.describe(asker.ask, cores, compiler)):
            return None
        target = Target(found.info, found.binding_alignment, cores, (found, compiler))
    _check(target.info)
    return target


def _check(info: DeviceInfo) -> None:
    """The answers may be anything, so the description must pass the checks for one from a file."""
    try:
        DeviceInfo.from_json(info.to_json())
    except InvalidArgumentError as error:
        raise DeviceError(f"its driver's answers make no sense: {error}") from None
    if not (info.name and f"{info.name}{info.vendor}{info.driver}".isprintable()):
        raise DeviceError("its driver's answers make no sense: a name is empty or not text")


class _Asker:
    def __init__(self, connection: Connection, index: int) -> None:
        self._connection, self._index = connection, index
        #: All so far.
        self.answers = Answers()

    def ask(self, questions: Iterable[Question]) -> Answers:
        for question in questions:
            self._connection.send(Command.ASK, self._index, *question, then=functools.partial(self._keep, question))
        self._connection.wait()
        return self.answers

    def _keep(self, question: Question, answer: bytes) -> None:
        if question.topic == Topic.VK_PROPERTIES and self._connection.machine.pointer_bytes == 4:
            from kernwright.backends.vulkan import structs

            answer = structs.widened(question.name, answer)
        self.answers[question] = answer


def _builds(command: Sequence[str], index: int, source: str) -> bool:
    """With an agent of its own, since one agent opens only one device."""
    with contextlib.closing(Connection(command)) as connection:
        load_driver(connection, "opencl")
        connection.send(Command.OPEN, index)
        try:
            connection.ask(Command.BUILD, connection.new_id(), b"probe", source.encode(), b"", *[0] * 8)
        except BuildError:
            return False
    return True
