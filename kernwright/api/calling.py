"""The path of an operator call. A warm call finds its kernel by one dict look-up, and renders and queries nothing."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernwright.api.describing import describe, parameter_value
from kernwright.api.tuning import AUTOTUNER, prepare
from kernwright.core.errors import invalid
from kernwright.core.problem import Op
from kernwright.core.tensor import MAX_ALIGNMENT
from kernwright.operators.arguments import plain
from kernwright.runtime.backend import Device, host_array
from kernwright.runtime.constant import Constant
from kernwright.runtime.database import Database
from kernwright.runtime.devices import device_of, get_device, is_device_array
from kernwright.runtime.kernel import Kernel

_KERNELS_KEPT = 1024
# Values of these types are their own keys. A float is not: 2.0 equals 2 and -0.0 equals 0.0, yet they differ here.
_OWN_KEY = {int, str, type(None)}

_kernels: dict[Any, tuple[Kernel, int]] = {}


def call(op: Op, tensors: tuple[Any, ...], params: Mapping[str, Any], out: Any, device: Any) -> Any:
    tensors = tuple([_as_tensor(name, tensor) for name, tensor in zip(op.tensors, tensors, strict=True)])
    resident = next(
        (item for item in zip((*op.tensors, "out"), (*tensors, out), strict=True) if is_device_array(item[1])), None
    )
    target = _device_for(resident, tensors, device)
    key = (
        op,
        target,
        os.environ.get("KERNWRIGHT_HOME"),
        _layout(out),
        *map(_layout, tensors),
        *[value if type(value) in _OWN_KEY else _key(value) for value in params.values()],
    )
    kernel, changes = _kernels.get(key, (None, 0))
    if kernel is None or changes != Database.changes or (kernel.origin != "tuned" and AUTOTUNER.get()):
        kernel = prepare(describe(op, *tensors, out=out if is_device_array(out) else None, **params), target)
        if len(_kernels) >= _KERNELS_KEPT:
            _kernels.pop(next(iter(list(_kernels))), None)
        _kernels[key] = kernel, Database.changes
    return kernel(*tensors, out=out)


def _as_tensor(name: str, tensor: Any) -> Any:
    if tensor is None or is_device_array(tensor) or isinstance(tensor, Constant):
        return tensor
    return host_array(name, tensor)


def _device_for(resident: tuple[str, Any] | None, tensors: tuple[Any, ...], device: Any) -> Device:
    if resident is None:
        held = (tensor._tensor for tensor in tensors if isinstance(tensor, Constant) and tensor._on_device)
        resident = next((("a constant", tensor) for tensor in held), None)
    if resident is None:
        return get_device(device)
    own = device_of(*resident)
    if device is not None and get_device(device).address != own.address:
        raise invalid("device", device, f"None, or {own.name}, which holds {resident[0]}")
    return own


def _layout(tensor: Any) -> Any:
    if is_device_array(tensor):
        return tensor.shape, tensor.dtype, tensor.strides, tensor.offset % MAX_ALIGNMENT
    if isinstance(tensor, np.ndarray):
        return tensor.shape, tensor.dtype
    return tensor._key if isinstance(tensor, Constant) else None


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is float:
        return value.hex(), kind
    if kind is tuple or kind is list:
        return tuple([part if type(part) in _OWN_KEY else _key(part) for part in value])
    return (value, kind) if kind is bool else (repr(plain(parameter_value(value))), object)
