"""Caches for each device that do not keep their devices alive."""

from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from kernwright.backends.device import Device

_Value = TypeVar("_Value")


class _Token:
    """Stands for one mapping, and dies with it."""


class PerDevice(MutableMapping[Device, _Value]):
    """A value goes when either its device or this mapping does, so that a context which the user drops is released.

    A WeakKeyDictionary would not do: kernels and arrays refer to their device, and would keep their own key alive.
    So the values are stored on the devices.
    """

    def __init__(self) -> None:
        self._token = _Token()
        self._devices: WeakKeyDictionary[Device, None] = WeakKeyDictionary()

    def __getitem__(self, device: Device) -> _Value:
        value: _Value = _stored_on(device)[self._token]
        return value

    def __setitem__(self, device: Device, value: _Value) -> None:
        _stored_on(device)[self._token] = value
        self._devices[device] = None

    def __delitem__(self, device: Device) -> None:
        del _stored_on(device)[self._token], self._devices[device]

    def __iter__(self) -> Iterator[Device]:
        return iter(list(self._devices))

    def __len__(self) -> int:
        return len(self._devices)


def _stored_on(device: Device) -> WeakKeyDictionary[_Token, Any]:
    stored: WeakKeyDictionary[_Token, Any] | None = vars(device).get("_per_device")
    return vars(device).setdefault("_per_device", WeakKeyDictionary()) if stored is None else stored
