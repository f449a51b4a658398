"""What runs on a cluster's workers. Each keeps a LocalRig for each caller; nothing here knows the cluster."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import TuningError
from kernwright.core.problem import Problem
from kernwright.runtime.backend import Address
from kernwright.runtime.devices import at_address, get_device
from kernwright.tuner.fixture import Fixture
from kernwright.tuner.gate import Gate
from kernwright.tuner.rig import LocalRig, usual_width

# A caller that has vanished says no goodbye. Its processes end after this long without work.
_IDLE_SECONDS = 120


class Offer(NamedTuple):
    """The device that a worker has for a caller."""

    hostname: str
    address: Address
    info: DeviceInfo
    width: int


class Order(NamedTuple):
    """One call of a rig's method. `serial` counts the caller's problems."""

    caller: str
    offer: Offer
    serial: int
    method: str
    arguments: tuple[Any, ...]


def survey(wanted: str | None, threads: int) -> Offer:
    device = get_device(wanted)
    # On a CPU even a build takes the device, so there is nothing to overlap.
    width = 1 if device.info.kind == "cpu" else min(usual_width(device.info), threads)
    return Offer(socket.gethostname(), device.address, device.info, width)


class _HostGate(Gate):
    """Lets one at a time onto a device, among all of this host's workers and callers."""

    def __init__(self, address: Address) -> None:
        super().__init__()
        name = "-".join(map(str, ("kernwright", os.getuid(), address.api, *address.position)))
        self._path = Path(tempfile.gettempdir(), f"{name}.lock")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        import fcntl  # A caller imports this module too, and may have no such thing.

        with super().alone(), os.fdopen(os.open(self._path, os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    together = alone


class _Post:
    def __init__(self, offer: Offer) -> None:
        self.rig = LocalRig(at_address(offer.address), offer.width, _HostGate(offer.address))
        self.serial = self.orders = 0
        self.expiry: threading.Timer | None = None


_posts: dict[str, _Post] = {}
_lock = threading.Lock()


def carry_out(order: Order, source: Problem | Fixture) -> Any:
    with _post_for(order, source) as post:
        if order.serial < post.serial:
            raise TuningError("the caller has gone on to another problem")
        result = getattr(post.rig, order.method)(*order.arguments)
        return result.result() if order.method == "submit" else result


@contextlib.contextmanager
def _post_for(order: Order, source: Problem | Fixture) -> Iterator[_Post]:
    with _lock:
        post = _posts[order.caller] = _posts.get(order.caller) or _Post(order.offer)
        if order.serial > post.serial:
            post.serial = order.serial
            post.rig.load(source)
        post.orders += 1
    try:
        yield post
    finally:
        with _lock:
            post.orders -= 1
            if post.expiry:
                post.expiry.cancel()
            post.expiry = threading.Timer(_IDLE_SECONDS, _expire, (order.caller,))
            post.expiry.daemon = True
            post.expiry.start()


def _expire(caller: str) -> None:
    with _lock:
        if caller in _posts and not _posts[caller].orders:
            _posts.pop(caller).rig.close()


def tell(caller: str, method: str) -> None:
    """Calls `abandon` or `close`. A closed rig stays until it expires, so that a late order starts nothing."""
    if post := _posts.get(caller):
        getattr(post.rig, method)()
