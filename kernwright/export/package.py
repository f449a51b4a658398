"""What is exported: a plan with its device and its name."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernwright.codegen.kernel import file_suffix
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.plan import Buffer, Plan

_LONGEST_NAME = 48
# These would clash with the demo, with the OpenCL library, or with the C library's own NAME_create.
_RESERVED_NAMES = ("demo", "cl", "opencl", "pthread", "thrd", "timer")


@dataclass(frozen=True)
class Package:
    name: str
    plan: Plan
    device: DeviceInfo
    #: Where the plan came from. It goes into the manifest as it is.
    about: Mapping[str, Any] = field(default_factory=dict)
    #: The inputs whose buffer may also be an output.
    in_place: tuple[str, ...] = ()
    #: The values of the plan's buffers of that role.
    weights: Mapping[str, HostArray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII) or len(self.name) > _LONGEST_NAME:
            raise invalid("name", self.name, f"a letter, then letters, digits or _, at most {_LONGEST_NAME} in all")
        if self.name.lower() in _RESERVED_NAMES:
            raise invalid("name", self.name, f"none of {', '.join(_RESERVED_NAMES)}, which the build already uses")

    @cached_property
    def kernel_files(self) -> dict[str, str]:
        """The file name of each distinct source. Launches may share a source, or a name."""
        names: dict[str, str] = {}
        for launch in self.plan.launches:
            names.setdefault(launch.source, launch.name)
        stems = identifiers(names.values())
        return {source: stem + file_suffix(self.device) for source, stem in zip(names, stems, strict=True)}

    @property
    def weights_file(self) -> str:
        return f"{self.name}_weights.bin"

    @cached_property
    def weight_starts(self) -> dict[str, int]:
        """Where each tensor is in the file of weights, which holds them one after another."""
        starts = itertools.accumulate((values.nbytes for values in self.weights.values()), initial=0)
        return dict(zip(self.weights, starts, strict=False))

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether this is an input that is packed once, so that a later change to it would go unseen."""
        packed = (argument.buffer for launch in self.plan.launches if launch.once for argument in launch.arguments)
        return buffer.role == "input" and buffer.name in packed


def memory_bytes(buffer: Buffer) -> int:
    """From the tensor's lowest address to its highest: more than its elements, if its strides leave gaps."""
    return len(buffer.spec.reach) * buffer.spec.itemsize


def first_element(buffer: Buffer) -> int:
    """The value of the buffer's "offset" arguments: 0 unless it is a view, or a stride is negative."""
    return buffer.start // buffer.spec.itemsize if buffer.role == "view" else -buffer.spec.reach.start


def name_from(text: str) -> str:
    """A valid name for a package, as like the text as it can be."""
    [name] = identifiers([text])
    return (name if name[:1].isalpha() and name.lower() not in _RESERVED_NAMES else f"model_{name}")[:_LONGEST_NAME]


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
