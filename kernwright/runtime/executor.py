"""Runs a plan. The runtime, the tuner and the benchmarks all go through here."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.core.errors import DeviceError
from kernwright.core.plan import Buffer, Plan
from kernwright.runtime.backend import Device, DeviceArray, Launcher
from kernwright.runtime.binaries import Binaries
from kernwright.runtime.devices import back_end


class Executor:
    """A plan's kernels and its own buffers, on one queue. Several threads may call `run`.

    `own` supplies scratch and prepared buffers by name; those that it lacks are allocated.
    """

    def __init__(
        self, device: Device, plan: Plan, binaries: Binaries | None = None, own: Mapping[str, DeviceArray] | None = None
    ) -> None:
        self.device, self.plan = device, plan
        self.lock = threading.Lock()
        self._driver_errors = back_end(device.info.api).DRIVER_ERRORS
        self._names = [buffer.name for buffer in plan.with_role("input", "output")]
        self.own = dict(own or {})
        for buffer in plan.with_role("scratch", "prepared", "table"):
            if buffer.name not in self.own:
                self.own[buffer.name] = self._allocate(buffer)
        try:
            self._launchers = device._launchers(plan, binaries)
        except self._driver_errors as error:
            raise self._refusal(error) from None
        self._each_call = [
            start for start, launch in zip(self._launchers, plan.launches, strict=True) if not launch.once
        ]
        self._last_event: Any = None

    def _allocate(self, buffer: Buffer) -> Any:
        if buffer.role == "table":
            return self.device.to_device(np.array(buffer.values, buffer.spec.dtype))
        return self.device._empty(buffer.spec)

    def run(self, arrays: Sequence[DeviceArray], prepared: bool = False) -> None:
        """Enqueues the plan on its inputs and output. `prepared` says that the constants are those of the last run."""
        with self.lock:
            self.bind(arrays)
            self.enqueue(arrays, prepared)

    def bind(self, arrays: Sequence[DeviceArray], prepared: Mapping[str, DeviceArray] | None = None) -> None:
        """Sets the kernels' arguments, with other prepared buffers if given. Hold the lock from here to `enqueue`."""
        named = dict(zip(self._names, arrays, strict=True), **self.own)
        if prepared:
            named.update(prepared)
        try:
            for launcher in self._launchers:
                launcher.bind(named)
        except self._driver_errors as error:
            raise self._refusal(error) from None

    def enqueue(self, arrays: Sequence[DeviceArray], prepared: bool) -> None:
        """Starts the kernels on the arrays that were last bound, after whatever those are waiting for."""
        last, waits = self._last_event, None
        for array in arrays:
            for event in array.events:
                if event is not last:
                    waits = [*(waits or ()), event]
        launchers = self._each_call if prepared else self._launchers
        try:
            if self.device.in_order:
                for launcher in launchers:
                    last = launcher.enqueue(waits)
                    waits = None
            else:
                last = self._enqueue_chained(launchers, waits or [])
        except self._driver_errors as error:
            raise self._refusal(error) from None
        if last is not None:
            # This event follows all that the output waited for. Array.add_event would block once its list is long.
            self._last_event = last
            arrays[-1].events[:] = (last,)

    def _enqueue_chained(self, launchers: Sequence[Launcher], waits: list[Any]) -> Any:
        """Also follows the last run, which used the same scratch buffers."""
        last = self._last_event
        for launcher in launchers:
            last, waits = launcher.enqueue(waits if last is None else [*waits, last]), []
        return last

    def _refusal(self, error: Exception) -> DeviceError:
        return DeviceError(f"{self.device.name} refused to run {', '.join(self.plan.sources)}: {error}")
