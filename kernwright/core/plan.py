"""Everything needed to run a variant, as plain data that can cross to a worker, another host or a C file."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kernwright.core.digest import digest
from kernwright.core.tensor import TensorSpec

#: scratch is rewritten by each call, prepared is written once from constant inputs, a table's values are in the plan.
#: Only a network has weights, whose values come with the plan, and views, which lie in another buffer's memory.
Role = Literal["input", "output", "scratch", "prepared", "table", "weights", "view"]


@dataclass(frozen=True)
class Buffer:
    name: str
    role: Role
    spec: TensorSpec
    values: tuple[int, ...] = ()
    #: For a view: the buffer that it lies in, and the byte there at which its first element is.
    base: str = ""
    start: int = 0


@dataclass(frozen=True)
class Argument:
    """One kernel argument.

    A "buffer" is the start of the named buffer's memory, and an "offset" is where the tensor begins in it, in
    elements (ulong in OpenCL, a uniform int in GLSL). A "pointer" is the tensor's own address, for kernels that take
    no offset. In GLSL the n-th buffer has binding n, and the n-th offset has location n.
    """

    kind: Literal["buffer", "offset", "pointer"]
    buffer: str


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    arguments: tuple[Argument, ...]
    #: Work-items along each axis: a multiple of `local`.
    grid: tuple[int, ...]
    #: None leaves the choice to the driver.
    local: tuple[int, ...] | None
    #: Reads only constant inputs, so it runs once and not in each call.
    once: bool = False


@dataclass(frozen=True)
class Plan:
    """Buffers, and the launches to run in order. The inputs come first, in the problem's order, then the output."""

    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]

    @property
    def sources(self) -> dict[str, str]:
        return {launch.name: launch.source for launch in self.launches}

    def with_role(self, *roles: Role) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.role in roles)

    @cached_property
    def hash(self) -> str:
        """Changes when, and only when, something else would run. A record made with another hash is stale."""
        return digest([[launch.source, launch.grid, launch.local, launch.once] for launch in self.launches])
