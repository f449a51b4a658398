"""Device arrays between canaries, which show when a kernel writes where it should not."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernwright.backends.device import Device, DeviceArray, dense_spec
from kernwright.codegen.dialect import round_up
from kernwright.core.dtypes import U8, HostArray
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.tuner.measure.guard_pages import between_guard_pages

# A multiple of any driver's alignment for sub-buffers.
_CANARY_BYTES = 16 << 10
# So much of the pattern is uploaded, and so much is kept on the device.
_SEED_BYTES, _KEPT_BYTES = 1 << 10, 1 << 20
# NaNs at every float size, so that reading one spoils the answer, as does leaving it in an output. Arithmetic hands a
# NaN's bits on, so a kernel that overruns its input and its output alike would copy one pattern onto itself.
INPUT_PATTERN, SCRATCH_PATTERN, OUTPUT_PATTERN = 0xFFF3, 0xFFE9, 0xFFF5


class Guarded:
    """`misaligned` puts the tensor at the worst address that its spec allows.

    `guard_pages` keeps all other memory far away, where the device works on the host's. Such an array must outlive
    the work that is enqueued on it.
    """

    def __init__(
        self,
        device: Device,
        spec: TensorSpec,
        misaligned: bool = False,
        pattern: int = OUTPUT_PATTERN,
        guard_pages: bool = False,
    ) -> None:
        self._bytes_of_pattern = np.array([pattern], "<u2").view(np.uint8)
        self.device, self.spec, self._misaligned, self._pattern = device, spec, misaligned, pattern
        reach = spec.reach
        first = round_up(_CANARY_BYTES - reach.start * spec.itemsize, _CANARY_BYTES)
        first += max(spec.alignment, spec.itemsize) % MAX_ALIGNMENT * misaligned
        self._body = range(first + reach.start * spec.itemsize, first + reach.stop * spec.itemsize)
        self._size = round_up(self._body.stop, MAX_ALIGNMENT) + _CANARY_BYTES
        host = between_guard_pages(self._size) if guard_pages and device.info.kind == "cpu" else None
        borrowed = None if host is None else device.borrow(host, True)
        self._whole = device.allocate(TensorSpec(self._size, np.uint8)) if borrowed is None else borrowed
        # A write into the rest of the last page must show too.
        self._size = self._whole.shape[0]
        self.array = device.view(self._whole, spec, first)
        self._canary = device.allocate(TensorSpec(min(self._size, _KEPT_BYTES), np.uint8))
        self._repeat(device.to_device(self._pattern_of(range(_SEED_BYTES))), self._canary)
        self.poison()

    @property
    def whole_spec(self) -> TensorSpec:
        return TensorSpec(self._size // self.spec.itemsize, self.spec.dtype)

    @property
    def whole(self) -> DeviceArray:
        """The tensor, its gaps and its canaries, as one row of its type."""
        return self.device.view(self._whole, self.whole_spec, 0)

    def twin(self, values: HostArray) -> "Guarded":
        """Other values, laid out in the same way."""
        other = Guarded(self.device, self.spec, self._misaligned, self._pattern)
        other.set(values)
        return other

    def canaries(self) -> list[tuple[DeviceArray, DeviceArray]]:
        """The bytes before and after the tensor, each with what they should be."""
        parts = range(self._body.start), range(self._body.stop, self._size)
        return [(self._bytes(own.start, own.stop), self._part(self._canary, own.start % 2, len(own))) for own in parts]

    def poison(self) -> None:
        """Fills everything with the pattern."""
        self._repeat(self._canary, self._whole)

    def _repeat(self, seed: DeviceArray, target: DeviceArray) -> None:
        """Fills an array of bytes with copies of another, doubling what is already there."""
        [filled], [size] = seed.shape, target.shape
        self.device.copy(self._part(target, 0, filled), seed)
        while filled < size:
            count = min(filled, size - filled)
            self.device.copy(self._part(target, filled, count), self._part(target, 0, count))
            filled += count

    def copy_from(self, other: "Guarded") -> None:
        shared = min(self._size, other._size)
        self.device.copy(self._bytes(0, shared), other._bytes(0, shared))

    def set(self, values: HostArray) -> None:
        if not self.spec.size:
            return
        if self.spec.is_dense:
            body = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        else:
            body = self._pattern_of(self._body)
            self._elements(body)[...] = values
        self._bytes(self._body.start, self._body.stop).set(body)

    def get(self) -> HostArray:
        return self._elements(self._read(self._body))

    def damage(self, thorough: bool) -> str | None:
        """Says where a kernel wrote outside the tensor. `thorough` also looks between the elements of a view."""
        for place, part in (
            ("before the start", range(self._body.start)),
            ("past the end", range(self._body.stop, self._size)),
        ):
            if not np.array_equal(self._read(part), self._pattern_of(part)):
                return place
        if thorough and not self.spec.is_dense:
            body, untouched = self._read(self._body), self._pattern_of(self._body)
            self._elements(untouched)[...] = self._elements(body)
            if not np.array_equal(body, untouched):
                return "between the elements"
        return None

    def _bytes(self, start: int, stop: int) -> DeviceArray:
        return self._part(self._whole, start, stop - start)

    def _part(self, array: DeviceArray, start: int, count: int) -> DeviceArray:
        return self.device.view(array, dense_spec((count,), U8), start)

    def _read(self, part: range) -> HostArray:
        return self._bytes(part.start, part.stop).get() if part else np.empty(0, np.uint8)

    def _pattern_of(self, part: range) -> HostArray:
        return np.tile(self._bytes_of_pattern, len(part) // 2 + 1)[part.start % 2 :][: len(part)].copy()

    def _elements(self, body: HostArray) -> HostArray:
        spec = self.spec
        first = body.view(spec.dtype)[-spec.reach.start :]
        return as_strided(first, spec.shape, [stride * spec.itemsize for stride in spec.strides])
