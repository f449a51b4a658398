"""What runs on a cluster's workers. Each keeps a LocalRunner for each caller; nothing here knows the cluster."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernwright.backends.device import Address, Device
from kernwright.backends.discovery import get_device
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.errors import TuningError
from kernwright.core.problem import Problem
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.runner import LocalRunner, usual_width
from kernwright.tuner.measure.timing_lock import TimingLock

# A caller that has vanished says no goodbye. Its processes end after this long without work.
_IDLE_SECONDS = 120


class Offer(NamedTuple):
    """The device that a worker has for a caller."""

    hostname: str
    #: Tells the host's devices apart. An agent's command is no part of it, and a worker takes none from a caller.
    address: Address
    info: DeviceInfo
    width: int


class Order(NamedTuple):
    """One call of a runner's method. `serial` counts the caller's problems."""

    caller: str
    offer: Offer
    serial: int
    method: str
    arguments: tuple[Any, ...]


_offered: dict[Address, Device] = {}


def survey(wanted: str | None, threads: int) -> Offer:
    """A worker with KERNWRIGHT_AGENT in its own environment offers a device of that agent."""
    device = get_device(wanted)
    # On a CPU even a build takes the device, so there is nothing to overlap.
    width = 1 if device.info.kind == "cpu" else min(usual_width(device.info, device.remote_cores), threads)
    api, position, command, _ = device.address
    address = Address(api, position, identity=digest(command) if command else "")
    _offered[address] = device
    return Offer(socket.gethostname(), address, device.info, width)


class _HostLock(TimingLock):
    """Lets one at a time onto a device, among all of this host's workers and callers."""

    def __init__(self, address: Address) -> None:
        super().__init__()
        name = "-".join(
            map(str, ("kernwright", os.getuid(), address.api, *address.position, *filter(None, [address.identity])))
        )
        self._path = Path(tempfile.gettempdir(), f"{name}.lock")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        import fcntl  # A caller imports this module too, and may have no such thing.

        with super().alone(), os.fdopen(os.open(self._path, os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    together = alone


class _Service:
    def __init__(self, offer: Offer) -> None:
        if offer.address not in _offered:
            raise TuningError("this worker has offered no such device")
        self.runner = LocalRunner(_offered[offer.address], offer.width, _HostLock(offer.address))
        self.serial = self.orders = 0
        self.expiry: threading.Timer | None = None


_services: dict[str, _Service] = {}
_lock = threading.Lock()


def carry_out(order: Order, source: Problem | Fixture) -> Any:
    with _service_for(order, source) as service:
        if order.serial < service.serial:
            raise TuningError("the caller has gone on to another problem")
        result = getattr(service.runner, order.method)(*order.arguments)
        return result.result() if order.method == "submit" else result


@contextlib.contextmanager
def _service_for(order: Order, source: Problem | Fixture) -> Iterator[_Service]:
    with _lock:
        service = _services[order.caller] = _services.get(order.caller) or _Service(order.offer)
        if order.serial > service.serial:
            service.serial = order.serial
            service.runner.load(source)
        service.orders += 1
    try:
        yield service
    finally:
        with _lock:
            service.orders -= 1
            if service.expiry:
                service.expiry.cancel()
            service.expiry = threading.Timer(_IDLE_SECONDS, _expire, (order.caller,))
            service.expiry.daemon = True
            service.expiry.start()


def _expire(caller: str) -> None:
    with _lock:
        if caller in _services and not _services[caller].orders:
            _services.pop(caller).runner.close()


def tell(caller: str, method: str) -> None:
    """Calls `abandon` or `close`. A closed runner stays until it expires, so that a late order starts nothing."""
    if service := _services.get(caller):
        getattr(service.runner, method)()
