"""The path of an operator call. A warm call finds its kernel by one dict look-up, and renders and queries nothing."""

import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.api.describing import describe, parameter_value
from kernwright.api.tuning import AUTOTUNER, prepare
from kernwright.backends.device import Device, host_array
from kernwright.backends.discovery import device_of, get_device, is_device_array
from kernwright.core.errors import invalid
from kernwright.core.problem import Op
from kernwright.core.tensor import MAX_ALIGNMENT
from kernwright.operators.common.arguments import plain
from kernwright.runtime.constant import Constant, holder_of
from kernwright.runtime.kernel import Kernel
from kernwright.runtime.per_device import PerDevice
from kernwright.store.database import Database

_KERNELS_KEPT = 1024
# Values of these types are their own keys. A float is not: 2.0 equals 2 and -0.0 equals 0.0, yet they differ here.
_OWN_KEY = {int, str, type(None)}
# Past this length, as with a scale for each channel, floats are keyed all at once.
_LONG = 8
_FLOATS = {float, np.float32, np.float64}

_kernels: PerDevice[dict[Any, tuple[Kernel, int]]] = PerDevice()


def call(op: Op, tensors: tuple[Any, ...], params: Mapping[str, Any], out: Any, device: Any) -> Any:
    key: list[Any] = [value if type(value) in _OWN_KEY else _key(value) for value in params.values()]
    given, first = [*tensors, out], None
    for position, tensor in enumerate(given):
        if tensor is None:
            key.append(None)
        elif is_device_array(tensor):
            key.append((tensor.shape, tensor.dtype, tensor.strides, tensor.offset % MAX_ALIGNMENT))
            first = tensor if first is None else first
        elif isinstance(tensor, Constant):
            key.append(tensor._key)
        elif position < len(tensors):
            host = given[position] = host_array(op.tensors[position], tensor)
            key.append((host.shape, host.dtype))
        else:
            key.append(None)
    # The usual case is spared the search for the device, and the names that its errors need.
    usual = device is None and first is not None and first.queue is not None
    place = device_of("", first) if usual else _device_for(op, given, device)
    kept, whole = _kernels.setdefault(place, {}), (op, os.environ.get("KERNWRIGHT_HOME"), *key)
    kernel, changes = kept.get(whole, (None, 0))
    if kernel is None or changes != Database.changes or (kernel.origin != "tuned" and AUTOTUNER.get()):
        problem = describe(op, *given[:-1], out=out, **params)
        kernel = prepare(problem, place)
        if len(kept) >= _KERNELS_KEPT:
            kept.pop(next(iter(list(kept))), None)
        kept[whole] = kernel, Database.changes
    return kernel(*given[:-1], out=out)


def _device_for(op: Op, tensors: Sequence[Any], device: Any) -> Device:
    own = holder_of([*zip((*op.tensors, "out"), tensors, strict=True)])
    if own is None:
        return get_device(device)
    if device is not None and get_device(device).address != own.address:
        raise invalid("device", device, f"None, or {own.name}, which holds the tensors")
    return own


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is float:
        return value.hex(), kind
    if kind is tuple or kind is list:
        if len(value) > _LONG and {*map(type, value)} <= _FLOATS:
            return struct.pack(f"{len(value)}d", *value)
        return tuple([part if type(part) in _OWN_KEY else _key(part) for part in value])
    if kind is bool:
        return value, kind
    value = parameter_value(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    return repr(plain(value)), object
