"""Where trials run. The tuning loop hands plans to a rig and gets measurements back."""

import contextlib
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import TuningError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Status
from kernwright.runtime.backend import Device, binary_key
from kernwright.tuner.fixture import Fixture
from kernwright.tuner.gate import Gate
from kernwright.tuner.process import Worker, WorkerFailure

_BUILD_SECONDS = 120
_LOAD_SECONDS = 1800
_MOST_BUILDERS, _MOST_CPU_WORKERS = 12, 4


@dataclass(frozen=True)
class Measurement:
    status: Status
    samples: tuple[float, ...] = ()
    reason: str = ""
    #: How long the checked run took, with whatever compiling was left.
    check_seconds: float = 0.0


class Rig(ABC):
    """One device, and the means to try plans on it. Use it in a `with` block."""

    info: DeviceInfo
    #: How many plans it can work on at once.
    width: int

    @abstractmethod
    def load(self, source: Problem | Fixture) -> None:
        """Sets the data for the plans that follow. It may return before that is done."""

    @abstractmethod
    def submit(self, plan: Plan, deadline: float, best: float) -> Future[Measurement]:
        """Builds, checks and times a plan. Each step on the device may take `deadline` seconds.

        The future raises TuningError if the fault is not the plan's.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Gives up the plans in flight. What their futures then hold means nothing."""

    @abstractmethod
    def race(self, plans: Sequence[Plan], deadline: float, seconds: float) -> list[Measurement]:
        """Checks plans again, and times those that pass against each other for about this long."""

    @abstractmethod
    def keep(self, plan: Plan) -> None:
        """Leaves a plan's binaries in the cache of the device's host."""

    @abstractmethod
    def close(self) -> None:
        """Ends every process at once."""

    def host_work(self) -> contextlib.AbstractContextManager[None]:
        """Is held while the caller computes, where that would disturb a timing."""
        return contextlib.nullcontext()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LocalRig(Rig):
    """Worker processes on this host. Compiling costs more than timing, so several compile at once.

    For a GPU they only build, and hand their binaries to the one worker that has the data. On a CPU each builds and
    checks its own plan, since its driver compiles again at the first launch; and all pause while one of them times.
    """

    def __init__(self, device: Device, width: int | None = None) -> None:
        self.info = device.info
        self._on_host = device.info.kind == "cpu"
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.width = width or (
            min(cores, _MOST_CPU_WORKERS) if self._on_host else max(1, min(cores - 2, _MOST_BUILDERS))
        )
        self._workers = [Worker(device.address) for _ in range(self.width)]
        self._runner = self._workers[0] if self._on_host else Worker(device.address)
        # The most recently used comes first, so that a short search starts few processes.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(2 * self.width + 1)
        self._gate = Gate()
        self._source: Problem | Fixture | None = None
        self._binaries: dict[str, bytes] = {}
        self._abandoned = threading.Event()
        self._on_device: set[Worker] = set()

    def load(self, source: Problem | Fixture) -> None:
        self._source, self._binaries = source, {}
        if not self._on_host:
            self._threads.submit(self._load_early)

    def submit(self, plan: Plan, deadline: float, best: float) -> Future[Measurement]:
        return self._threads.submit(self._trial, plan, deadline, best, self._abandoned)

    def abandon(self) -> None:
        self._abandoned.set()
        self._abandoned = threading.Event()
        # A trial on the device is about to end, unless it hangs. Builders harm nothing, and cost much to restart.
        grace = time.monotonic() + 0.25
        while self._on_device and time.monotonic() < grace:
            time.sleep(0.005)
        for worker in list(self._on_device):
            worker.kill()

    def race(self, plans: Sequence[Plan], deadline: float, seconds: float) -> list[Measurement]:
        worker = next((worker for worker in self._workers if worker.loaded is self._source), self._runner)
        with self._gate.alone():
            results: list[Measurement] = []
            while len(results) < len(plans):
                results.append(self._check(worker, plans[len(results)], deadline + _BUILD_SECONDS, keep_others=True))
                if worker.loaded is None:  # It died, and took the plans that it had checked with it.
                    passed = [plan for plan, result in zip(plans, results, strict=False) if result.status == "ok"]
                    for plan in passed:
                        self._check(worker, plan, deadline + _BUILD_SECONDS, keep_others=True)
            hashes = [plan.hash for plan, result in zip(plans, results, strict=True) if result.status == "ok"]
            try:
                samples = iter(worker.call(seconds + deadline * (len(plans) + 1), "race", hashes, seconds))
            except WorkerFailure as failure:
                raise TuningError(
                    f"the final round failed, and will be run again by the next call: {failure.reason}"
                ) from None
        return [Measurement("ok", tuple(next(samples))) if result.status == "ok" else result for result in results]

    def keep(self, plan: Plan) -> None:
        worker = next((worker for worker in self._workers if worker.loaded is self._source), self._runner)
        with self._gate.alone(), contextlib.suppress(WorkerFailure):
            worker.call(_BUILD_SECONDS, "keep", plan)

    def close(self) -> None:
        self._abandoned.set()
        with ThreadPoolExecutor(self.width + 1) as killers:
            killers.map(lambda worker: worker.kill(for_good=True), {*self._workers, self._runner})
        self._threads.shutdown(cancel_futures=True)

    def host_work(self) -> contextlib.AbstractContextManager[None]:
        return self._gate.together() if self._on_host else contextlib.nullcontext()

    def _trial(self, plan: Plan, deadline: float, best: float, abandoned: threading.Event) -> Measurement:
        try:
            if self._on_host:
                with self._borrowed() as worker:
                    with self._gate.together(), self._using(worker, abandoned):
                        checked = self._check(worker, plan, deadline)
                    with self._gate.alone(), self._using(worker, abandoned):
                        return self._timed(worker, plan, checked, deadline, best)
            if not all(binary_key(self.info, launch) in self._binaries for launch in plan.launches):
                with self._borrowed() as worker:
                    self._binaries.update(worker.call(_BUILD_SECONDS, "build", plan))
            with self._gate.alone(), self._using(self._runner, abandoned):
                return self._timed(self._runner, plan, self._check(self._runner, plan, deadline), deadline, best)
        except WorkerFailure as failure:
            return Measurement(failure.status, reason=failure.reason)

    def _check(self, worker: Worker, plan: Plan, deadline: float, keep_others: bool = False) -> Measurement:
        self._ensure_loaded(worker)
        keys = [binary_key(self.info, launch) for launch in plan.launches]
        binaries = None if self._on_host else {key: self._binaries[key] for key in keys if key in self._binaries}
        start = time.monotonic()
        try:
            fault = worker.call(deadline, "check", plan, binaries, keep_others)
        except WorkerFailure as failure:
            if failure.status == "launch_failed":
                worker.kill()  # Some drivers refuse all further work after one failed launch.
            return Measurement(failure.status, reason=failure.reason)
        if fault is None:
            return Measurement("ok", check_seconds=time.monotonic() - start)
        if fault.startswith("it wrote") and self._on_host:
            worker.kill()  # What went past the canaries may have hit the process's own memory.
        return Measurement("wrong", reason=fault)

    def _timed(self, worker: Worker, plan: Plan, checked: Measurement, deadline: float, best: float) -> Measurement:
        if checked.status != "ok":
            return checked
        return Measurement("ok", tuple(worker.call(3 * deadline, "time", plan.hash, best)), "", checked.check_seconds)

    def _ensure_loaded(self, worker: Worker) -> None:
        source = self._source
        if worker.loaded is not source:
            try:
                worker.call(_LOAD_SECONDS, "load", source)
            except WorkerFailure as failure:
                raise TuningError(f"the test data could not be set up on {self.info.name}: {failure.reason}") from None
            worker.loaded = source

    def _load_early(self) -> None:
        """Computes the reference while the first plans build. A failure shows again in the first trial."""
        with self._gate.alone():
            self._ensure_loaded(self._runner)

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    @contextlib.contextmanager
    def _using(self, worker: Worker, abandoned: threading.Event) -> Iterator[None]:
        self._on_device.add(worker)
        try:
            if abandoned.is_set():
                raise WorkerFailure("timeout", "abandoned")
            yield
        finally:
            self._on_device.discard(worker)
