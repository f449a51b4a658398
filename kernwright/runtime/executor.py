"""Runs a plan. The runtime, the tuner and the benchmarks all go through here."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.backends.device import FORKED, Device, DeviceArray, Launcher
from kernwright.backends.discovery import back_end
from kernwright.core.errors import DeviceError, RefusedError
from kernwright.core.plan import Buffer, Plan
from kernwright.store.binaries import Binaries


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
            self._launchers = device.launchers(plan, binaries)
        except self._driver_errors as error:
            raise self._refusal(error) from None
        self._each_call = [
            start for start, launch in zip(self._launchers, plan.launches, strict=True) if not launch.once
        ]
        self._flushed = [
            start
            for start, launch in zip(self._launchers, plan.launches, strict=True)
            if launch.flush and not device.chains_flush
        ]
        if not device.has_events:
            self._start_all, self._start_each_call = self._chain(self._launchers), self._chain(self._each_call)
        self._last_event: Any = None
        #: Whoever binds may leave a mark here, and need not bind again while it stays.
        self.bound_by: object = None

    def _allocate(self, buffer: Buffer) -> Any:
        if buffer.role == "table":
            return self.device.to_device(np.array(buffer.values, buffer.spec.dtype))
        return self.device.allocate(buffer.spec)

    def _chain(self, launchers: Sequence[Launcher], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        """As `Device.chain`, but each launch that asks for a flush ends a submission."""
        ends = [at + 1 for at, launcher in enumerate(launchers[:-1]) if launcher in self._flushed]
        if not ends:
            return self.device.chain(launchers, fixed)
        runs = [launchers[first:end] for first, end in itertools.pairwise([0, *ends, len(launchers)])]
        starts, flush = [self.device.chain(run, set(fixed) & set(run)) for run in runs], self.device.flush

        def start_all() -> None:
            for start in starts:
                start()
                flush()

        return start_all

    def run(self, arrays: Sequence[DeviceArray], prepared: bool = False) -> None:
        """Enqueues the plan on its inputs and output. `prepared` says that the constants are those of the last run."""
        with self.lock:
            self.bind(arrays)
            self.enqueue(arrays, prepared)

    def bind(self, arrays: Sequence[DeviceArray], prepared: Mapping[str, DeviceArray] | None = None) -> None:
        """Sets the kernels' arguments, with other prepared buffers if given. Hold the lock from here to `enqueue`."""
        self.bound_by = None
        named = self.own.copy()
        named.update(zip(self._names, arrays))  # noqa: B905 (strict costs time, and a missing name fails below)
        if prepared:
            named.update(prepared)
        try:
            for launcher in self._launchers:
                launcher.bind(named)
        except self._driver_errors as error:
            raise self._refusal(error) from None

    def enqueue(self, arrays: Sequence[DeviceArray], prepared: bool, earlier: Any = None) -> Any:
        """Starts the kernels on the arrays that were last bound, after whatever those are waiting for.

        It returns the last kernel's event. Passing that back as `earlier` spares the next run a wait for it.
        """
        device = self.device
        if device.inherited:
            raise DeviceError(FORKED)
        launchers = self._each_call if prepared else self._launchers
        if not launchers:
            return None
        try:
            if not device.has_events:
                return self._start_each_call() if prepared else self._start_all()
            if not device.in_order:
                return self._enqueue_out_of_order(launchers, arrays)
            last, waits = device.last_event, None
            superseded = arrays[-1].events[:]
            for array in arrays:
                for event in array.events:
                    if event is not last and event is not earlier:
                        waits = [*(waits or ()), event]
            if waits:
                device.flush_others(waits)
                superseded = device.droppable(superseded)
                self._forget_finished(arrays[:-1])
            for launcher in launchers:
                last = launcher.enqueue(waits)
                waits = None
                if launcher in self._flushed:
                    device.flush()
        except self._driver_errors as error:
            raise self._refusal(error) from None
        if last is not None:
            device.last_event = last
            _replace(arrays[-1].events, superseded, (last,))
        return last

    def seconds(self, turns: Iterable[object]) -> float:
        """Times one run of the bound kernels for each turn, started as a network's are. The queue must run in order.

        With events, every config of a small layer would take as long as the host needs to launch it.
        """
        if not self._flushed:
            return self.device.seconds(self._each_call, turns)
        start, began = self._chain(self._each_call), time.perf_counter()
        for _ in turns:
            start()
        self.device.finish()
        return time.perf_counter() - began

    @staticmethod
    def seconds_in_turn(device: Device, runs: Sequence[tuple["Executor", int]]) -> list[float]:
        """As `seconds` for each executor and its count of runs. A device on another machine is asked only once."""
        if any(executor._flushed for executor, _ in runs):
            device.finish()
            return [executor.seconds(range(count)) for executor, count in runs]
        return device.times([(executor._each_call, count) for executor, count in runs])

    def _forget_finished(self, arrays: Sequence[DeviceArray]) -> None:
        """Otherwise every call would wait again for the upload of its weights."""
        for array in arrays:
            if array.events:
                _replace(array.events, [*filter(self.device.is_over, array.events)], ())

    def _enqueue_out_of_order(self, launchers: Sequence[Launcher], arrays: Sequence[DeviceArray]) -> Any:
        """Follows the last run too, which used the same scratch. The inputs get the event, so writers wait for it."""
        pending = {id(array.events): (array.events, array.events[:]) for array in arrays}.values()
        waits = [event for _, seen in pending for event in seen]
        if self._last_event is not None:
            waits.append(self._last_event)
        self.device.flush_others(waits)
        for launcher in launchers:
            waits = [launcher.enqueue(waits)]
        for events, seen in pending:
            _replace(events, self.device.droppable(seen), waits)
        self._last_event = waits[0]
        return self._last_event

    def _refusal(self, error: Exception) -> RefusedError:
        return RefusedError(f"{self.device.name} refused to run {', '.join(self.plan.sources)}: {error}")


def _replace(events: list[Any], old: Sequence[Any], new: Sequence[Any]) -> None:
    """Keeps an array's list of events short, where `Array.add_event` would block once it is long.

    Views share one list, and another thread may be adding to it, so only what was seen is taken out.
    """
    events += new
    for event in old:
        try:  # noqa: SIM105 (contextlib.suppress is slow, and every call comes here)
            events.remove(event)
        except ValueError:
            pass
