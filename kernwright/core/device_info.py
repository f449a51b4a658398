"""A device as plain data, so that kernels can be generated for one that is not attached."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from enum import StrEnum
from typing import Any, NamedTuple

from kernwright.core.errors import invalid
from kernwright.core.profiles import CORE_ITEMS, PROFILES, Profile, recognised

#: Only this, from a version such as "OpenCL 2.0 v1.r26p0-01eac0", tells Mali's drivers apart. It ends `driver`.
MALI_RELEASE = re.compile(r"\bv\d+\.[a-z]\d+p\d+[\w-]*")


class Feature(StrEnum):
    """What an algorithm may ask of a device. None asks for a vendor or a back end."""

    #: Work-items of a group run side by side, and neighbours should touch neighbouring memory. Without it a
    #: work-item is a loop on one core, and wants long runs of its own.
    LOCKSTEP = "lockstep"
    #: Local memory is faster than global memory, and barriers are cheap. This one is a belief: without it the
    #: algorithms that use local memory are tried later, but they are tried.
    FAST_LOCAL_MEMORY = "fast_local_memory"
    #: A vector may be loaded from any element's address at little cost.
    UNALIGNED_VECTORS = "unaligned_vectors"
    #: The kernel language has 8-, 16- and 64-bit integers.
    SIZED_INTEGERS = "sized_integers"
    #: The driver can pick the local size of a launch.
    DRIVER_LOCAL_SIZE = "driver_local_size"
    #: The compiler takes inline PTX with mma.sync, ldmatrix and cp.async, as a probe has shown.
    PTX_MMA = "ptx_mma"
    #: The driver takes PTX for sm_90a, with wgmma and 227 KB of local memory, as a probe has shown.
    PTX_WGMMA = "ptx_wgmma"
    #: Kernels can compute in 16-bit floats.
    HALF_ARITHMETIC = "half_arithmetic"
    #: A shader's buffers can hold elements of 8 bits, or of 16, so that it need not pack them into words.
    STORAGE_8BIT = "storage_8bit"
    STORAGE_16BIT = "storage_16bit"
    #: Sub-groups all have `subgroup_size` work-items, and can reduce and shuffle values among them.
    SUBGROUP_ARITHMETIC = "subgroup_arithmetic"
    #: One operation gives the dot product of two words of four 8-bit integers.
    INTEGER_DOT_PRODUCT = "integer_dot_product"
    #: The same as x86's vpdpbusd, on a CPU with AVX-512 whose compiler takes inline assembly.
    X86_VNNI = "x86_vnni"
    #: Work-groups are threads that see each other's stores, and the compiler has clang's atomic built-ins.
    PERSISTENT_KERNELS = "persistent_kernels"
    #: Up to `max_texels` texels of a buffer, each of four floats, can be read through the texture cache.
    TEXEL_BUFFERS = "texel_buffers"
    #: A sub-group can multiply matrices of the `matrix_shapes`. Half arithmetic and 16-bit storage come with it.
    COOPERATIVE_MATRIX = "cooperative_matrix"


class MatrixShape(NamedTuple):
    """An m by k matrix of type `a` times a k by n one of type `b`, summed in type `sums`. Types have NumPy's names."""

    m: int
    n: int
    k: int
    a: str
    b: str
    sums: str

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}:{self.a},{self.b},{self.sums}"

    @classmethod
    def parse(cls, text: str) -> "MatrixShape":
        size, kind = r"([1-9]\d{0,3})", r"(float16|float32|u?int8|u?int32)"
        if not (found := re.fullmatch(f"{size}x{size}x{size}:{kind},{kind},{kind}", text)):
            raise invalid("a matrix shape of the device", text, "one such as 16x16x16:float16,float16,float32")
        return cls(int(found[1]), int(found[2]), int(found[3]), found[4], found[5], found[6])


@dataclass(frozen=True)
class DeviceInfo:
    """Identity, limits and features. Sizes are in bytes; a limit of 0 means that there is none."""

    api: str  # "opencl", "gles" or "vulkan"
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
    #: These belong to features, and are 0 or empty without them. `MatrixShape.parse` reads a shape.
    subgroup_size: int = 0
    max_texels: int = 0
    matrix_shapes: tuple[str, ...] = ()
    #: Where GPUs share a name, the part of the device's version that tells them apart, such as "Adreno(TM) 640".
    model: str = ""
    #: The name of a profile to use in place of the one that the vendor and the name suggest.
    profile: str = ""

    @property
    def key(self) -> str:
        """Names the device in tuning records. The driver is left out: a new one only makes them stale."""
        name = f"{self.name} [{self.model}]" if self.model else self.name
        return name if self.api == "opencl" else f"{name} ({self.api})"

    @property
    def beliefs(self) -> Profile:
        return PROFILES[self.profile] if self.profile else recognised(self.vendor, self.name, self.kind)

    @property
    def cores(self) -> int:
        """The compute units, in a measure that means the same for every maker."""
        return max(1, round(self.compute_units * self.beliefs.unit_items / CORE_ITEMS))

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def to_json(self) -> dict[str, Any]:
        """Optional fields that are empty are left out."""
        values = {name: [*map(str, own)] if isinstance(own, tuple) else own for name, own in asdict(self).items()}
        return {name: value for name, value in values.items() if value or name not in _OPTIONAL}

    @classmethod
    def from_json(cls, data: Any) -> "DeviceInfo":
        """Reads one entry of `kernwright devices --json`. Keys that a later version added are passed over."""
        if not isinstance(data, Mapping):
            raise invalid("the device", data, "an object as `kernwright devices --json` prints it")
        values = {}
        for field in fields(cls):
            if field.name in data:
                values[field.name] = _checked_field(field.name, field.type, data[field.name])
            elif field.default is MISSING:
                raise invalid(f"the device's {field.name}", None, "the value that `kernwright devices --json` prints")
        return cls(**values)


_OPTIONAL = ("subgroup_size", "max_texels", "matrix_shapes", "model", "profile")
_CHOICES = {
    "api": ("opencl", "gles", "vulkan"),
    "kind": ("gpu", "cpu", "accelerator"),
    "max_vector_width": (1, 2, 4, 8, 16),
    "profile": ("", *PROFILES),
}


def _checked_field(name: str, kind: Any, value: Any) -> Any:
    argument = f"the device's {name}"
    if name in ("features", "matrix_shapes"):
        if not isinstance(value, list) or not all(isinstance(feature, str) for feature in value):
            raise invalid(argument, value, "a list of names")
        return tuple(value if name == "features" else map(str, map(MatrixShape.parse, value)))
    lowest = int(name in ("compute_units", "max_local_size", "native_vector_width"))
    if type(value) is not kind or (kind is int and value < lowest):
        raise invalid(argument, value, "text" if kind is str else f"a whole number of at least {lowest}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise invalid(argument, value, f"one of {_CHOICES[name]}")
    return value
