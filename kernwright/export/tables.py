"""A variant as the tables of native/library/plan.h: its kernels compiled where need be, and every range worked out."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kernwright.backends.vulkan.compiler import HOW_TO_GET_GLSLANG, find_compiler
from kernwright.backends.vulkan.spirv import Interface, interface_of
from kernwright.codegen.dialect import TEXEL, round_up
from kernwright.core.digest import digest
from kernwright.core.errors import BuildError, DeviceError, UnsupportedError
from kernwright.core.plan import Argument, Buffer, Launch
from kernwright.core.tensor import MAX_ALIGNMENT
from kernwright.export.package import Package, Variant, first_element, memory_bytes
from kernwright.export.weights import Place

#: No device asks for more of a binding's start.
_BINDING_ALIGNMENT = 256
_MOST_ARGUMENTS = 128


class Kernel(NamedTuple):
    launch: Launch
    #: Only on Vulkan.
    spirv: bytes = b""
    interface: Interface | None = None

    @property
    def words(self) -> list[int]:
        return _words(self.spirv)

    def count_of(self, *kinds: str) -> int:
        return sum(argument.kind in kinds for argument in self.launch.arguments)


class Memory(NamedTuple):
    buffer: Buffer
    size: int
    #: A table's content.
    words: list[int]
    weights: Place | None


class Binding(NamedTuple):
    """As kw_plan_argument."""

    kind: str
    name: str
    memory: int = 0
    start: int = 0
    size: int = 0
    width: int = 0
    value: int = 0


class Step(NamedTuple):
    launch: Launch
    kernel: int
    bindings: list[Binding]
    barrier: bool


class Tables:
    """The caller's tensors are the first memories, and the launches that run once are the first steps."""

    def __init__(self, package: Package, variant: Variant) -> None:
        self.variant, self._package = variant, package
        plan = variant.plan
        self._buffers = {buffer.name: buffer for buffer in plan.buffers}
        held = [*plan.with_role("input"), *plan.with_role("output")]
        held += plan.with_role("scratch", "prepared", "table", "weights")
        self.memories = [self._memory(buffer) for buffer in held]
        self._positions = {buffer.name: position for position, buffer in enumerate(held)}

        launches = sorted(plan.launches, key=lambda launch: not launch.once)
        self.packing_count = sum(launch.once for launch in launches)
        distinct = {_identity(launch): launch for launch in reversed(launches)}
        order = {identity: at for at, identity in enumerate(dict.fromkeys(map(_identity, launches)))}
        self.kernels = _kernels([distinct[identity] for identity in order], package.api)
        steps = [Step(launch, order[_identity(launch)], self._bindings(launch), True) for launch in launches]
        self.steps = list(self._with_fewer_barriers(steps)) if package.api == "vulkan" else steps

    @property
    def digest(self) -> str:
        """Sixteen hexadecimal digits that change with anything that a cached binary or refusal depends on."""
        kernels = [[own.launch.name, own.launch.code, own.spirv.hex()] for own in self.kernels]
        return digest([kernels, [[own.kernel, own.launch.grid, own.launch.local] for own in self.steps]], 16)

    def _memory(self, buffer: Buffer) -> Memory:
        words = _words(np.array(buffer.values, buffer.spec.dtype).tobytes())
        place = self._package.weights.place(self.variant.weights[buffer.name]) if buffer.role == "weights" else None
        return Memory(buffer, memory_bytes(buffer), words, place)

    def _bindings(self, launch: Launch) -> list[Binding]:
        if len(launch.arguments) > _MOST_ARGUMENTS:
            raise UnsupportedError(f"{launch.name} has more than the {_MOST_ARGUMENTS} arguments that a library allows")
        return [self._binding(launch, argument) for argument in launch.arguments]

    def _binding(self, launch: Launch, argument: Argument) -> Binding:
        buffer = self._buffers[argument.buffer]
        itemsize, memory = buffer.spec.itemsize, self._positions[buffer.base or buffer.name]
        start, size = self._range(buffer)
        if argument.kind == "offset":
            width = launch.offset_bytes if self._package.api == "opencl" else 4
            return Binding("INTEGER", buffer.name, width=width, value=first_element(buffer) - start // itemsize)
        if argument.kind != "texels":
            return Binding("BUFFER", buffer.name, memory, start, size)
        if size // (TEXEL * itemsize) > self.variant.device.max_texels:
            raise UnsupportedError(
                f"{buffer.name} lies too far into its buffer to be read as a texture on {self.variant.device.key}; "
                "export with KERNWRIGHT_DISABLE_FEATURES=texel_buffers"
            )
        return Binding("TEXELS", buffer.name, memory, start, size, itemsize)

    def _range(self, buffer: Buffer) -> tuple[int, int]:
        """The start and size of what a kernel sees. A shader sees only its view, so others need not wait for it."""
        holder = self.memories[self._positions[buffer.base or buffer.name]]
        reach, itemsize, first = buffer.spec.reach, buffer.spec.itemsize, first_element(buffer)
        start, stop = ((first + end) * itemsize for end in (reach.start, reach.stop))
        if not reach:
            start, stop = 0, holder.size
        if self._package.api == "opencl":
            return 0, stop
        start = start // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT
        return start, round_up(stop, MAX_ALIGNMENT) - start

    def _with_fewer_barriers(self, steps: Sequence[Step]) -> Iterator[Step]:
        """A step waits only if it and one since the last barrier use the same bytes, and one of the two writes."""
        # An input that may be the output counts as the output.
        first_output = len(self.variant.plan.with_role("input"))
        aliases = {self._positions[name]: first_output for name in self._package.in_place}
        running: list[_Access] = []
        for step in steps:
            own = _accesses(step, self.kernels[step.kernel], aliases)
            waits = any(one.conflicts_with(other) for one in own for other in running)
            running = own if waits else running + own
            yield step._replace(barrier=waits)


class _Access(NamedTuple):
    memory: int
    start: int
    stop: int
    writes: bool

    def conflicts_with(self, other: "_Access") -> bool:
        overlaps = self.memory == other.memory and self.start < other.stop and other.start < self.stop
        return overlaps and (self.writes or other.writes)


def _accesses(step: Step, kernel: Kernel, aliases: Mapping[int, int]) -> list[_Access]:
    """A texture shows the range of one of the buffers, which counts as read even if the shader never declares it."""
    assert kernel.interface is not None
    buffers = [binding for binding in step.bindings if binding.kind == "BUFFER"]
    return [
        _Access(
            aliases.get(own.memory, own.memory), own.start, own.start + own.size, kernel.interface.writes.get(at, False)
        )
        for at, own in enumerate(buffers)
    ]


def _identity(launch: Launch) -> tuple[object, ...]:
    return launch.name, launch.code, *(argument.kind for argument in launch.arguments)


def _kernels(launches: list[Launch], api: str) -> list[Kernel]:
    if api != "vulkan":
        return [Kernel(launch) for launch in launches]
    if (compiler := find_compiler()) is None:
        raise DeviceError(HOW_TO_GET_GLSLANG)

    def compiled(launch: Launch) -> Kernel:
        try:
            spirv = compiler.compile(launch.source)
        except BuildError as error:
            raise BuildError(f"{launch.name} does not compile to SPIR-V:\n{error}") from None
        return Kernel(launch, spirv, interface_of(spirv))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compiled, launches))


def _words(content: bytes) -> list[int]:
    words: list[int] = np.frombuffer(content + bytes(-len(content) % 4), "<u4").tolist()
    return words
