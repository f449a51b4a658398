"""What the devices that run compute shaders have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kernwright.backends.device import Device, DeviceArray, dense_spec
from kernwright.backends.shader_array import ShaderArray
from kernwright.codegen.dialect import TEXEL
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import BuildError, UnsupportedError
from kernwright.core.plan import Launch
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec

#: Shaders address bytes with 32 bits, and some drivers take them as signed.
LARGEST_BUFFER = 2**31 - 2**20
#: The limit is on what a shader sees of a buffer. This much more lets the largest tensor sit between canaries.
MARGIN_BYTES = 64 << 10
PROGRAMS_KEPT = 256
_LEAST_SPARE_BYTES = 128 << 20


class ShaderDevice(Device):
    has_events = False
    array_type: type[ShaderArray]

    @property
    def spare_limit(self) -> int:
        """How many freed bytes are kept for reuse."""
        return max(self.info.memory // 16, _LEAST_SPARE_BYTES)

    @abstractmethod
    def _buffer(self, size: int, reusable: bool) -> Any: ...

    def allocate(self, spec: TensorSpec, reusable: bool = False) -> Any:
        size = spec.nbytes
        if size > self.info.max_buffer + MARGIN_BYTES:
            self.check_size(spec)
        return self.array_type(self, spec, self._buffer(size, reusable) if size else None)

    def allocate_result(self, spec: TensorSpec) -> Any:
        return self.allocate(spec, reusable=True)

    def upload(self, host: HostArray) -> Any:
        array = self.allocate_result(dense_spec(host.shape, host.dtype))
        array.set(host)
        return array

    def view(self, array: DeviceArray, spec: TensorSpec, offset: int) -> Any:
        return self.array_type(self, spec, array.base_data, array.offset + offset)

    def copy(self, target: Any, source: Any) -> None:
        if source.nbytes:
            memory = target.base_data.memory
            memory.copy(target.base_data, target.offset, source.base_data, source.offset, source.nbytes)

    def holds(self, array: Any) -> bool:
        return isinstance(array, ShaderArray) and array.queue is self.queue

    def memory_of(self, array: DeviceArray) -> tuple[Any, int]:
        return array.base_data, array.offset


class Use(NamedTuple):
    """Some bytes that a launch reads, and may write."""

    memory: object
    start: int
    stop: int
    writes: bool


def needs_barrier(launches: Iterable[Sequence[Use]]) -> list[bool]:
    """For each launch, whether it must wait: it and one since the last barrier use the same bytes, and one writes."""
    waits: list[bool] = []
    running: list[Use] = []
    for uses in launches:
        waits.append(
            any(
                memory == other.memory and start < other.stop and other.start < stop and (writes or other.writes)
                for memory, start, stop, writes in uses
                for other in running
            )
        )
        running = [*uses] if waits[-1] else [*running, *uses]
    return waits


def group_counts(launch: Launch, info: DeviceInfo) -> tuple[int, ...]:
    if launch.local is None:
        raise UnsupportedError(f"{launch.name} is written in OpenCL C, which {info.key} cannot run")
    counts = [items // size for items, size in zip(launch.grid, launch.local, strict=True)]
    if max(counts) > info.max_groups:
        raise UnsupportedError(
            f"{launch.name} needs {max(counts):,} groups along one axis, and {info.key} allows {info.max_groups:,}"
        )
    return (*counts, 1, 1)[:3]


def check_local_size(launch: Launch, declared: tuple[int, ...]) -> None:
    """A shader has its local size in its source, and with another one the groups would not cover the grid."""
    if declared != (*(launch.local or ()), 1, 1)[:3]:
        raise BuildError(
            f"{launch.name} declares the local size {declared}, and is launched with {launch.local}; "
            "leave the declaration out, or give the same size as `local`"
        )


def bound_arguments(launch: Launch) -> list[tuple[str, bool]]:
    """For each binding, its buffer's name and whether the shader expects the tensor at the binding's very start."""
    return [(own.buffer, own.kind == "pointer") for own in launch.arguments if own.kind in ("buffer", "pointer")]


def textured_bindings(launch: Launch) -> list[int]:
    """For each texture, the binding of the buffer whose range it shows."""
    names = [name for name, _ in bound_arguments(launch)]
    return [names.index(own.buffer) for own in launch.arguments if own.kind == "texels"]


def bound_range(
    array: ShaderArray, is_pointer: bool, alignment: int, info: DeviceInfo, is_texture: bool = False
) -> tuple[int, int]:
    """The start and the size of what a shader sees of an array's buffer: all of it, if it can."""
    size, limit, start = array.base_data.size, info.max_buffer, 0
    if is_texture:
        limit = min(limit, info.max_texels * TEXEL * array.dtype.itemsize // MAX_ALIGNMENT * MAX_ALIGNMENT)
    if is_pointer:
        start = array.offset
        if start % alignment:
            raise UnsupportedError(
                f"a custom shader on {info.key} needs tensors that start at a multiple of {alignment} bytes in their "
                f"buffer, and one of shape {array.shape} starts at {start:,}"
            )
    elif size > limit:
        start = array._span.start // alignment * alignment
        if array._span.stop - start > limit:
            raise UnsupportedError(
                f"a view of shape {array.shape} spans {array._span.stop - start:,} bytes, "
                f"and a shader on {info.key} can reach {limit:,} in one buffer"
            )
    return start, min(size - start, limit)
