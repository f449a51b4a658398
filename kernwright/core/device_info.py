"""A device as plain data, so that kernels can be generated for one that is not attached."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any

from kernwright.core.errors import invalid


class Feature(StrEnum):
    """What an algorithm may ask of a device. None asks for a vendor or a back end."""

    #: Work-items of a group run side by side, and neighbours should touch neighbouring memory. Without it a
    #: work-item is a loop on one core, and wants long runs of its own.
    LOCKSTEP = "lockstep"
    #: Local memory is faster than global memory, and barriers are cheap.
    FAST_LOCAL_MEMORY = "fast_local_memory"
    #: A vector may be loaded from any element's address at little cost.
    UNALIGNED_VECTORS = "unaligned_vectors"
    #: The kernel language has 8-, 16- and 64-bit integers.
    SIZED_INTEGERS = "sized_integers"
    #: The driver can pick the local size of a launch.
    DRIVER_LOCAL_SIZE = "driver_local_size"
    #: The compiler takes inline PTX with mma.sync, ldmatrix and cp.async, as a probe has shown.
    PTX_MMA = "ptx_mma"


@dataclass(frozen=True)
class DeviceInfo:
    """Identity, limits and features. Sizes are in bytes; a limit of 0 means that there is none."""

    api: str  # "opencl" or "gles"
    name: str
    vendor: str
    driver: str
    kind: str  # "gpu", "cpu" or "accelerator"
    compute_units: int
    memory: int
    max_buffer: int
    cache: int
    local_memory: int
    max_local_size: int
    max_vector_width: int
    #: The float lanes that one work-item computes at once.
    native_vector_width: int
    features: tuple[str, ...]
    max_groups: int = 0
    max_buffers: int = 0
    max_loop_steps: int = 0

    @property
    def key(self) -> str:
        """Names the device in tuning records. The driver is left out: a new one only makes them stale."""
        return self.name if self.api == "opencl" else f"{self.name} ({self.api})"

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "features": [str(feature) for feature in self.features]}

    @classmethod
    def from_json(cls, data: Any) -> "DeviceInfo":
        """Reads one entry of `kernwright devices --json`. Keys that a later version added are passed over."""
        if not isinstance(data, Mapping):
            raise invalid("the device", data, "an object as `kernwright devices --json` prints it")
        values = {}
        for field in fields(cls):
            value = data.get(field.name, field.default)
            if field.name not in data and not isinstance(value, int):
                raise invalid(f"the device's {field.name}", None, "the value that `kernwright devices --json` prints")
            values[field.name] = _checked_field(field.name, field.type, value)
        return cls(**values)


_CHOICES = {"api": ("opencl", "gles"), "kind": ("gpu", "cpu", "accelerator"), "max_vector_width": (1, 2, 4, 8, 16)}


def _checked_field(name: str, kind: Any, value: Any) -> Any:
    argument = f"the device's {name}"
    if name == "features":
        if not isinstance(value, list) or not all(isinstance(feature, str) for feature in value):
            raise invalid(argument, value, "a list of names")
        return tuple(value)
    lowest = int(name in ("compute_units", "max_local_size", "native_vector_width"))
    if type(value) is not kind or (kind is int and value < lowest):
        raise invalid(argument, value, "text" if kind is str else f"a whole number of at least {lowest}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise invalid(argument, value, f"one of {_CHOICES[name]}")
    return value
