"""Everything needed to run a variant, as plain data that can cross to a worker, another host or a C file."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, Literal

from kernwright.core.digest import digest
from kernwright.core.tensor import TensorSpec

#: scratch is rewritten by each call, prepared is written once from constant inputs, a table's values are in the plan.
#: Only a network has weights, whose values come with the plan, and views, which lie in another buffer's memory.
Role = Literal["input", "output", "scratch", "prepared", "table", "weights", "view"]


_STRING_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|^[ \t]*//.*\n|[ \t]*//.*|(/\*(?s:.*?)\*/)""", re.MULTILINE
)


_LOCAL_SIZE = re.compile(r"^__attribute__\(\(reqd_work_group_size\(\d+, 1, 1\)\)\)\n", re.MULTILINE)

#: Starts a PTX comment that holds an instruction for the target sm_90a. A source that has one is built in two passes.
SM_90A = "//sm_90a "


def without_comments(source: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or " " * bool(found[2]), source)


def _hashed(source: str) -> str:
    """The local size is hashed with the grid, whether or not the source declares it."""
    return _LOCAL_SIZE.sub("", without_comments(source))


@dataclass(frozen=True)
class Buffer:
    name: str
    role: Role
    spec: TensorSpec
    values: tuple[float, ...] = ()
    #: For a view: the buffer that it lies in, and the byte there at which its first element is.
    base: str = ""
    start: int = 0


@dataclass(frozen=True)
class Argument:
    """One kernel argument.

    A "buffer" is the start of the named buffer's memory, and an "offset" is where the tensor begins in it, in
    elements (an unsigned integer of the launch's `offset_bytes` in OpenCL, an int in GLSL). A "pointer" is the tensor's
    own address, for kernels that take no offset. In GLSL the n-th buffer has binding n, and the n-th offset has
    location n, or on Vulkan is the n-th push constant.

    "texels" come after the others. Each is a "buffer" of the same launch once more, as a texture whose texels hold
    four elements: an image1d_buffer_t in OpenCL, and in GLSL a buffer texture at the next binding.
    """

    kind: Literal["buffer", "offset", "pointer", "texels"]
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
    #: 4 in a shader, and on an OpenCL device without 64-bit integers.
    offset_bytes: int = 8
    #: The work so far goes to the device as a submission of its own, since a watchdog limits how long one may run.
    flush: bool = False
    #: The passes that one work-item makes through all of its loops, or 0 where nobody has counted.
    loop_steps: int = 0
    #: Its share of the operator's `work`, or 0 where nobody has counted.
    work: float = 0

    @cached_property
    def code(self) -> str:
        """The source without its comments. Launches with the same code share a compiled program."""
        return without_comments(self.source)


@dataclass(frozen=True)
class Plan:
    """Buffers, and the launches to run in order. The inputs come first, in the problem's order, then the outputs."""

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
        return self._hash_of(_hashed(launch.source) for launch in self.launches)

    def had_hash(self, plan_hash: str, sources: Mapping[str, str]) -> bool:
        """Whether a record of these sources is of this plan. Version 0.1 hashed the comments too."""
        texts = [sources.get(launch.name, "") for launch in self.launches]
        return self._hash_of(texts) == plan_hash and self._hash_of(map(_hashed, texts)) == self.hash

    def _hash_of(self, texts: Iterable[str]) -> str:
        return digest([[text, own.grid, own.local, own.once] for text, own in zip(texts, self.launches, strict=True)])

    def to_json(self) -> dict[str, Any]:
        buffers = [{**vars(buffer), "spec": buffer.spec.to_json()} for buffer in self.buffers]
        return {"buffers": buffers, "launches": [astuple(launch) for launch in self.launches]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Plan":
        buffers = (
            Buffer(**{**own, "spec": TensorSpec.from_json(own["spec"]), "values": tuple(own["values"])})
            for own in data["buffers"]
        )
        launches = (
            Launch(name, source, tuple(Argument(*own) for own in arguments), tuple(grid), local and tuple(local), *rest)
            for name, source, arguments, grid, local, *rest in data["launches"]
        )
        return cls(tuple(buffers), tuple(launches))
