"""Device arrays between canaries, which show when a kernel writes where it should not."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernwright.backends.device import Device, DeviceArray
from kernwright.codegen.dialect import round_up
from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.tuner.measure.guard_pages import between_guard_pages

# A multiple of any driver's alignment for sub-buffers.
_CANARY_BYTES = 16 << 10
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
        self.device, self.spec = device, spec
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
        self._canary = device.to_device(self._pattern_of(range(min(self._size, 1 << 20))))
        self.poison()

    def poison(self) -> None:
        """Fills everything with the pattern, doubling what is already there."""
        filled = self._canary.shape[0]
        self.device.copy(self._bytes(0, filled), self._canary)
        while filled < self._size:
            count = min(filled, self._size - filled)
            self.device.copy(self._bytes(filled, filled + count), self._bytes(0, count))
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
        return self.device.view(self._whole, TensorSpec(stop - start, np.uint8), start)

    def _read(self, part: range) -> HostArray:
        return self._bytes(part.start, part.stop).get() if part else np.empty(0, np.uint8)

    def _pattern_of(self, part: range) -> HostArray:
        return np.tile(self._bytes_of_pattern, len(part) // 2 + 1)[part.start % 2 :][: len(part)].copy()

    def _elements(self, body: HostArray) -> HostArray:
        spec = self.spec
        first = body.view(spec.dtype)[-spec.reach.start :]
        return as_strided(first, spec.shape, [stride * spec.itemsize for stride in spec.strides])
