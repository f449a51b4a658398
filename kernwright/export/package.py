"""What is exported: a name, and a plan for each device."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernwright.codegen.kernel import file_suffix
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.export.safe_default import SAFE_DEFAULT
from kernwright.export.weights import Weights

_LONGEST_NAME = 48
# These would clash with the demo, with a driver's library, with the runtime, or with the C library's own NAME_create.
_RESERVED_NAMES = ("demo", "kw", "cl", "opencl", "pthread", "thrd", "timer")
_RESERVED_BY_API = {"opencl": (), "vulkan": ("vk", "vk_error", "vulkan"), "gles": ("gl", "egl", "gles")}


@dataclass(frozen=True, eq=False)
class Variant:
    """The plan for one device."""

    plan: Plan
    device: DeviceInfo
    #: Where the plan came from. It goes into the manifest as it is.
    about: Mapping[str, Any] = field(default_factory=dict)
    #: The values of the plan's buffers of that role.
    weights: Mapping[str, HostArray] = field(default_factory=dict)

    @property
    def is_safe_default(self) -> bool:
        return self.device.name == SAFE_DEFAULT


@dataclass(frozen=True)
class Package:
    name: str
    #: All have the same inputs and outputs. The safe default, if there is one, is the last.
    variants: tuple[Variant, ...]
    #: The inputs whose buffer may also be an output.
    in_place: tuple[str, ...] = ()
    #: For an output whose length depends on the data, its axis and the output that holds the length.
    lengths: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    #: Only for the manifest: the first variant without extended launches, if it has any. The library never runs it.
    basic: Variant | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII) or len(self.name) > _LONGEST_NAME:
            raise invalid("name", self.name, f"a letter, then letters, digits or _, at most {_LONGEST_NAME} in all")
        if self.name.lower() in (reserved := _reserved_names(self.api)):
            raise invalid("name", self.name, f"none of {', '.join(reserved)}, which the build already uses")

    @property
    def api(self) -> str:
        return self.variants[0].device.api

    @property
    def given(self) -> list[Buffer]:
        """The caller's tensors: the inputs, and then the outputs."""
        plan = self.variants[0].plan
        return [*plan.with_role("input"), *plan.with_role("output")]

    @property
    def launches(self) -> list[Launch]:
        return [launch for variant in self.variants for launch in variant.plan.launches]

    @cached_property
    def kernel_files(self) -> dict[str, str]:
        """The file name of each distinct source. Launches may share a source, or a name."""
        names: dict[str, str] = {}
        for launch in (*self.launches, *(self.basic.plan.launches if self.basic else ())):
            names.setdefault(launch.source, launch.name)
        suffix = file_suffix(self.variants[0].device)
        return {source: stem + suffix for source, stem in zip(names, identifiers(names.values()), strict=True)}

    @cached_property
    def weights(self) -> Weights:
        return Weights(f"{self.name}_weights.bin", [variant.weights for variant in self.variants])

    @cached_property
    def basic_weights(self) -> Weights:
        """They have a file of their own, so that an application need not ship them."""
        return Weights(f"{self.name}_basic_weights.bin", [self.basic.weights] if self.basic else [])


def is_constant(buffer: Buffer, launches: Iterable[Launch]) -> bool:
    """Whether this is an input that is packed once, so that a later change to it would go unseen."""
    packed = (argument.buffer for launch in launches if launch.once for argument in launch.arguments)
    return buffer.role == "input" and buffer.name in packed


def memory_bytes(buffer: Buffer) -> int:
    """From the tensor's lowest address to its highest: more than its elements, if its strides leave gaps."""
    return len(buffer.spec.reach) * buffer.spec.itemsize


def first_element(buffer: Buffer) -> int:
    """The value of the buffer's "offset" arguments: 0 unless it is a view, or a stride is negative."""
    return buffer.start // buffer.spec.itemsize if buffer.role == "view" else -buffer.spec.reach.start


def _reserved_names(api: str) -> tuple[str, ...]:
    return *_RESERVED_NAMES, *_RESERVED_BY_API[api]


def name_from(text: str, api: str) -> str:
    """A valid name for a package, as like the text as it can be."""
    [name] = identifiers([text])
    is_allowed = name[:1].isalpha() and name.lower() not in _reserved_names(api)
    return (name if is_allowed else f"model_{name}")[:_LONGEST_NAME]


def identifiers(names: Iterable[str]) -> list[str]:
    """Makes names fit for C and for files. They stay distinct even where letter case is ignored."""
    chosen: dict[str, str] = {}
    for name in names:
        plain = candidate = re.sub(r"\W", "_", name, flags=re.ASCII)
        number = 1
        while candidate.lower() in chosen:
            number += 1
            candidate = f"{plain}_{number}"
        chosen[candidate.lower()] = candidate
    return list(chosen.values())
