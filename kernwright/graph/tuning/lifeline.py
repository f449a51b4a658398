"""Keeps the device that a network is timed on within reach, when the agent that leads to it is lost."""

from collections.abc import Callable
from typing import TypeVar

from kernwright.backends.agent import AgentDevice, reopen
from kernwright.backends.device import AgentCrashError, Device, LinkLostError

_ATTEMPTS = 3
#: Long enough for a phone to build all of a network's kernels.
_PATIENCE_SECONDS = 600

_Result = TypeVar("_Result")


class Lifeline:
    """It starts agents of its own, so that the loss of one costs the caller no array. A local device needs none."""

    def __init__(self, device: Device) -> None:
        self.info, self._origin = device.info, device
        self._own: AgentDevice | None = None

    @property
    def device(self) -> Device:
        if not self._origin.address.agent:
            return self._origin
        if self._own is None:
            self._own = reopen(self._origin.address)
            self._own.connection.patience = _PATIENCE_SECONDS
        return self._own

    def run(self, work: Callable[[Device], _Result]) -> _Result:
        """After a loss the work starts again with a new device, on which nothing is loaded."""
        for _ in range(_ATTEMPTS - 1):
            device = self.device
            try:
                return work(device)
            except (LinkLostError, AgentCrashError):
                self.close()
        return work(self.device)

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._own = None
