"""Runs a plan of many launches whose weights never change, at the least cost to the host."""

from collections.abc import Callable, Mapping, Sequence

from kernwright.backends.device import Device, DeviceArray, Launcher
from kernwright.core.dtypes import HostArray
from kernwright.core.plan import Launch, Plan
from kernwright.runtime.executor import Executor
from kernwright.runtime.shared_weights import (
    SharedWeights,
    content_keys,
    each_call,
    used_by,
    without_finished_packing,
)
from kernwright.store.binaries import Binaries


class NetworkExecutor(Executor):
    """Packs the weights and binds every kernel once. A run binds only what touches its inputs and outputs.

    Weights, plain or packed, that are in `shared` are taken from there, and the others are added to it.
    """

    def __init__(
        self,
        device: Device,
        plan: Plan,
        weights: Mapping[str, HostArray],
        binaries: Binaries | None = None,
        shared: SharedWeights | None = None,
    ) -> None:
        keys, shared = ({}, {}) if shared is None else (content_keys(plan, weights), shared)
        found = {name: shared[key] for name, key in keys.items() if key in shared}
        plan = without_finished_packing(plan, found)
        super().__init__(device, plan, binaries, _constants(device, plan, weights, found))
        views = plan.with_role("view")
        self._end_views = [view for view in views if view.base in self._names]
        self.own.update(
            {
                view.name: device.view(self.own[view.base], view.spec, view.start)
                for view in views
                if view.base in self.own
            }
        )
        ends = {*self._names, *(view.name for view in self._end_views)}
        pairs = list(zip(self._launchers, plan.launches, strict=True))
        self._at_ends = [launcher for launcher, launch in pairs if ends & _buffers(launch)]
        self._outputs = slice(len(plan.with_role("input")), -1)
        try:
            for launcher, launch in pairs:
                if not ends & _buffers(launch):
                    launcher.bind(self.own)
            for launcher in (launcher for launcher, launch in pairs if launch.once):
                # A queue that runs out of order would not otherwise keep two steps of one packing apart.
                event = launcher.enqueue(None if self._last_event is None else [self._last_event])
                self._last_event = None if device.in_order else event
        except self._driver_errors as error:
            raise self._refusal(error) from None
        device.finish()
        # This frees the weights that only their packing read.
        needed = used_by(plan, each_call(plan))
        self.own = {name: array for name, array in self.own.items() if name in needed}
        shared.update({key: self.own[name] for name, key in keys.items() if name in needed and key not in shared})
        self._steps = self._launchers = self._each_call
        if not device.has_events:
            fixed = set(self._steps) - set(self._at_ends)
            self._start_all = self._start_each_call = self._chain(self._steps, fixed)
        elif device.in_order and len(self._steps) > 2:
            self._each_call = [self._steps[0], _Run(self._chain(self._steps[1:-1])), self._steps[-1]]

    def run(self, arrays: Sequence[DeviceArray], prepared: bool = True) -> None:
        with self.lock:
            self.bind(arrays)
            event = self.enqueue(arrays, prepared=True)
        if event is not None and self.device.in_order:
            for output in arrays[self._outputs]:
                output.events.append(event)

    def bind(self, arrays: Sequence[DeviceArray], prepared: Mapping[str, DeviceArray] | None = None) -> None:
        named = self.own.copy()
        named.update(zip(self._names, arrays, strict=True))
        for view in self._end_views:
            named[view.name] = self.device.view(named[view.base], view.spec, view.start)
        try:
            for launcher in self._at_ends:
                launcher.bind(named)
        except self._driver_errors as error:
            raise self._refusal(error) from None

    def part(self, launches: range) -> Callable[[], None]:
        """Starts some of a call's launches alone, on the arrays that were last bound. The queue must be in order."""
        return self._chain(self._steps[launches.start : launches.stop])


class _Run(Launcher):
    """Launches that need no events, because the queue keeps them between two that have them."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.enqueue = lambda events: start()

    def bind(self, arrays: Mapping[str, DeviceArray]) -> None:
        """Each is bound by itself."""


def _constants(
    device: Device, plan: Plan, weights: Mapping[str, HostArray], found: Mapping[str, DeviceArray]
) -> dict[str, DeviceArray]:
    """What was found, and the other weights. A packing that must run writes new buffers, never shared ones."""
    packed_here = used_by(plan, [launch for launch in plan.launches if launch.once]) - weights.keys()
    names = [buffer.name for buffer in plan.buffers if buffer.name not in packed_here]
    uploads = {name: device.to_device(weights[name]) for name in names if name in weights and name not in found}
    return {**uploads, **{name: found[name] for name in names if name in found}}


def _buffers(launch: Launch) -> set[str]:
    return {argument.buffer for argument in launch.arguments}
