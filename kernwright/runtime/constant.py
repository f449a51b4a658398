"""Tensors that will not change."""

import threading
from collections.abc import Sequence
from typing import Any

from kernwright.backends.device import Device, DeviceArray, host_array, spec_of
from kernwright.backends.discovery import device_of, is_device_array
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.per_device import PerDevice


class Constant:
    """Stands for a tensor in any call. It is uploaded once for each device, and packed once for each kernel."""

    _tensor: Any

    def __init__(self, tensor: Any) -> None:
        if isinstance(tensor, Constant):
            tensor = tensor._tensor
        self._on_device = is_device_array(tensor)
        self._tensor = (
            tensor if self._on_device or isinstance(tensor, TensorSpec) else host_array("the constant", tensor)
        )
        self._spec = spec_for("the constant", self._tensor)
        self._key = (Constant, self._spec.shape, self._spec.dtype, self._spec.strides, self._spec.alignment)
        self._uploads: PerDevice[DeviceArray] = PerDevice()
        self._lock = threading.Lock()
        self.shape, self.dtype = self._spec.shape, self._spec.dtype

    def _on(self, device: Device) -> Any:
        if self._on_device:
            return self._tensor
        with self._lock:
            if (upload := self._uploads.get(device)) is None:
                upload = self._uploads[device] = device.to_device(self._tensor)
            return upload

    def __repr__(self) -> str:
        return f"<constant {self.dtype} {self.shape}>"


def constant(tensor: Any) -> Constant:
    """Wraps a tensor that will not change, to pass in its place: it is uploaded and packed once."""
    return Constant(tensor)


def stays_put(tensor: Any) -> bool:
    """Whether a call can use a tensor, or its absence, without taking anything from the host."""
    return tensor is None or isinstance(tensor, Constant) or is_device_array(tensor)


def resident(argument: str, tensor: Any, device: Device) -> Any:
    """The device array for any kind of tensor."""
    if isinstance(tensor, Constant):
        return tensor._on(device)
    return tensor if is_device_array(tensor) else device.to_device(host_array(argument, tensor))


def holder_of(tensors: Sequence[tuple[str, Any]]) -> Device | None:
    """Where a call on named tensors runs: with the first device array, or else the first constant that wraps one."""
    for name, tensor in tensors:
        if is_device_array(tensor):
            return device_of(name, tensor)
    for name, tensor in tensors:
        if isinstance(tensor, Constant) and tensor._on_device:
            return device_of(name, tensor._tensor)
    return None


def spec_for(argument: str, tensor: Any) -> TensorSpec:
    """The spec that a kernel will meet. A host array is uploaded contiguous, whatever its strides."""
    if isinstance(tensor, TensorSpec):
        return tensor
    if isinstance(tensor, Constant):
        return tensor._spec
    if is_device_array(tensor):
        return spec_of(argument, tensor)
    host = host_array(argument, tensor)
    return TensorSpec(host.shape, host.dtype)
