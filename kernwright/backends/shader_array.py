"""The arrays of back ends that have no array type of their own."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernwright.backends.device import Device, host_array
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.tensor import TensorSpec


class ShaderArray:
    """A tensor in a buffer. `buffer.memory` has `read` and `write`, which take the buffer, a start and host bytes."""

    def __init__(self, device: Device, spec: TensorSpec, buffer: Any, offset: int = 0) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
        self.ndim, self.size, self.nbytes = spec.ndim, spec.size, spec.nbytes
        self.strides = tuple(stride * spec.itemsize for stride in spec.strides)
        self.base_data, self.offset, self.queue = buffer, offset, device.queue
        self.events: list[Any] = []
        self._device, self._spec = device, spec

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on {self._device.info.key}>"

    def get(self) -> HostArray:
        """Waits for the work that writes the array, and returns a copy of it."""
        return np.asarray(self._elements(self._read_span()), order="C")

    def set(self, array: Any, /) -> None:
        """Replaces the values with those of a host array of the same shape and dtype."""
        host = host_array("the array", array)
        if host.shape != self.shape:
            raise invalid("the shape of the array", host.shape, str(self.shape))
        if host.dtype != self.dtype:
            raise invalid("the dtype of the array", host.dtype.name, self.dtype.name)
        if self._spec.is_dense:
            span = np.ascontiguousarray(host).reshape(-1)
        else:
            span = self._read_span()
            self._elements(span)[...] = host
        if self.base_data is not None:
            self.base_data.memory.write(self.base_data, self._span.start, span.view(np.uint8))

    @property
    def _span(self) -> range:
        """The bytes of the buffer from the lowest element to the highest."""
        reach, size = self._spec.reach, self.dtype.itemsize
        return range(self.offset + reach.start * size, self.offset + reach.stop * size)

    def _read_span(self) -> HostArray:
        span = np.empty(len(self._spec.reach), self.dtype)
        if self.base_data is not None:
            self.base_data.memory.read(self.base_data, self._span.start, span.view(np.uint8))
        return span

    def _elements(self, span: HostArray) -> HostArray:
        if self._spec.is_dense:
            return span.reshape(self.shape)
        return as_strided(span[-self._spec.reach.start :], self.shape, self.strides)
