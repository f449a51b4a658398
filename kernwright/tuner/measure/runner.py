"""Where trials run. The tuning loop hands plans to a runner and gets measurements back."""

import contextlib
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from kernwright.backends.device import Device, LinkLostError
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import TuningError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Status
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.process import Process, Worker, WorkerFailure
from kernwright.tuner.measure.timing_lock import TimingLock

_BUILD_SECONDS = 120
_LOAD_SECONDS = 1800
# About what it costs to replace a worker.
_GRACE_SECONDS = 1.0
_MOST_BUILDERS, _MOST_CPU_WORKERS = 12, 4


@dataclass(frozen=True)
class Measurement:
    status: Status
    samples: tuple[float, ...] = ()
    reason: str = ""
    #: How long the checked run took, with whatever compiling was left.
    check_seconds: float = 0.0


class Runner(ABC):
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

        The future raises TuningError if the fault is not the plan's, and LinkLostError if an agent is out of reach.
        """

    @abstractmethod
    def abandon(self, at_once: bool = False) -> None:
        """Gives up the plans in flight. What their futures then hold means nothing.

        Unless `at_once`, it first lets one end, so that the final round need not wait for a new worker.
        """

    @abstractmethod
    def race(self, plans: Sequence[Plan], deadline: float, seconds: float) -> list[Measurement]:
        """Checks plans again, and if all pass, times them against each other for about this long."""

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


def usual_width(info: DeviceInfo, cores: int | None = None) -> int:
    """How many plans this host can work on at once. `cores` are those of the device's machine, if that is another."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if info.kind == "cpu":
        return min(own, cores or own, _MOST_CPU_WORKERS)
    # A phone that compiles on all of its cores grows hot, and slows its GPU down.
    return max(1, min(own - 2, _MOST_BUILDERS, cores // 2 if cores else own))


class LocalRunner(Runner):
    """Worker processes on this host. Compiling costs more than timing, so several compile at once.

    For a GPU they only build, and hand their binaries to the one worker that has the data. On a CPU each builds and
    checks its own plan, since its driver compiles again at the first launch; and all pause while one of them times.
    For a device behind an agent, each worker starts an agent of its own.
    """

    def __init__(self, device: Device, width: int | None = None, lock: TimingLock | None = None) -> None:
        self.info = device.info
        self.width = width or usual_width(device.info, device.remote_cores)
        self._is_remote = bool(device.address.agent)
        self._on_host = device.info.kind == "cpu"
        self._workers = [Worker(device.address) for _ in range(self.width)]
        self._timer = self._workers[0] if self._on_host else Worker(device.address)
        # The most recently used comes first, so that a short search starts few processes.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(2 * self.width + 1)
        self._timing_lock = lock or TimingLock()
        self._source: Problem | Fixture | None = None
        #: By code, which the local sizes of a kernel share.
        self._binaries: dict[str, bytes | None] = {}
        self._abandoned = threading.Event()
        self._on_device: set[Worker] = set()

    def load(self, source: Problem | Fixture) -> None:
        self._source, self._binaries = source, {}
        if not self._on_host:
            self._threads.submit(self._load_early)

    def submit(self, plan: Plan, deadline: float, best: float) -> Future[Measurement]:
        return self._threads.submit(self._trial, plan, deadline, best, self._abandoned)

    def abandon(self, at_once: bool = False) -> None:
        self._abandoned.set()
        self._abandoned = threading.Event()
        # A trial on the device is about to end, unless it hangs, and the final round needs one worker with the data.
        # Builders harm nothing, and cost much to restart.
        grace = time.monotonic() + (0 if at_once else _GRACE_SECONDS)
        while self._on_device and not self._ready() and time.monotonic() < grace:
            time.sleep(0.005)
        for worker in list(self._on_device):
            worker.kill()

    def race(self, plans: Sequence[Plan], deadline: float, seconds: float) -> list[Measurement]:
        abandoned = self._abandoned
        return self._over_link(lambda: self._race(plans, deadline, seconds, abandoned), abandoned)

    def _race(
        self, plans: Sequence[Plan], deadline: float, seconds: float, abandoned: threading.Event
    ) -> list[Measurement]:
        with self._timing_lock.alone():
            worker = self._ready() or self._timer
            results = [Measurement("ok")] * len(plans)
            process = self._loaded(worker)
            for at, plan in enumerate(plans):
                try:
                    self._check(process, plan, deadline, keep_others=True)
                except WorkerFailure as failure:
                    _go_on_unless(abandoned)
                    results[at] = failed(process, failure)
                    return results
            try:
                samples = process.call(seconds + 6 * deadline, "race", [plan.hash for plan in plans], seconds)
            except WorkerFailure as failure:
                process.kill()
                return self._culprits(worker, plans, deadline, failure)
        return [Measurement("ok", tuple(own)) for own in samples]

    def keep(self, plan: Plan) -> None:
        with self._timing_lock.alone(), contextlib.suppress(WorkerFailure, TuningError, LinkLostError):
            (self._ready() or self._timer).process().call(_BUILD_SECONDS, "keep", plan)

    def close(self) -> None:
        self._abandoned.set()
        workers = {*self._workers, self._timer}
        for worker in workers:
            worker.kill(for_good=True)
        self._threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.wait()

    def host_work(self) -> contextlib.AbstractContextManager[None]:
        return self._timing_lock.briefly(0.3) if self._on_host else contextlib.nullcontext()

    def _trial(self, plan: Plan, deadline: float, best: float, abandoned: threading.Event) -> Measurement:
        def attempt() -> list[Measurement]:
            if not self._on_host:
                return [self._build(plan) or self._measure(self._timer, plan, deadline, best, abandoned)]
            with self._borrowed() as worker:
                return [self._measure(worker, plan, deadline, best, abandoned)]

        [measured] = self._over_link(attempt, abandoned)
        _go_on_unless(abandoned)  # Its worker may have been killed, which is no crash of the plan's.
        return measured

    def _over_link(self, attempt: Callable[[], list[Measurement]], abandoned: threading.Event) -> list[Measurement]:
        """Blames no plan for a broken link: it tries again if a new agent answers, and else raises LinkLostError."""
        # When a cable was out for a moment, every worker finds that out at its next use.
        for _ in range(self.width + 1):
            try:
                results = attempt()
            except LinkLostError:
                self._confirm_link(abandoned)
                continue
            # A link that has gone silent looks like a kernel that hangs.
            if self._is_remote and any(result.status in ("timeout", "crashed") for result in results):
                self._confirm_link(abandoned)
            return results
        return attempt()

    def _confirm_link(self, abandoned: threading.Event) -> None:
        _go_on_unless(abandoned)
        try:
            with self._borrowed() as worker, self._timing_lock.together():
                worker.confirm_link()
        except LinkLostError as error:
            _go_on_unless(abandoned)
            raise error.ending_tuning() from None

    def _build(self, plan: Plan) -> Measurement | None:
        """None if the timing worker has what it needs."""
        binaries = self._binaries
        if any(launch.code not in binaries for launch in plan.launches):
            with self._borrowed() as builder:
                process = builder.process()
                try:
                    built = process.call(_BUILD_SECONDS, "build", plan)
                except WorkerFailure as failure:
                    return failed(process, failure)
            binaries.update(zip((launch.code for launch in plan.launches), built, strict=True))
        return None

    def _measure(
        self, worker: Worker, plan: Plan, deadline: float, best: float, abandoned: threading.Event
    ) -> Measurement:
        # The one timing worker of a GPU is held from the check to the timing. The workers of a CPU check side by side.
        check_turn, timing_turn = (
            (self._timing_lock.together, self._timing_lock.alone) if self._on_host else (contextlib.nullcontext,) * 2
        )
        with contextlib.nullcontext() if self._on_host else self._timing_lock.alone():
            with check_turn(), self._using(worker, abandoned):
                process = self._loaded(worker)
                try:
                    took = self._check(process, plan, deadline)
                except WorkerFailure as failure:
                    return failed(process, failure)
            with timing_turn(), self._using(worker, abandoned):
                try:
                    return Measurement("ok", tuple(process.call(3 * deadline, "time", plan.hash, best)), "", took)
                except WorkerFailure as failure:
                    return failed(process, failure)

    def _check(self, process: Process, plan: Plan, deadline: float, keep_others: bool = False) -> float:
        """Returns how long it took."""
        built = [self._binaries.get(launch.code) for launch in plan.launches]
        if not all(built):
            process.call(_BUILD_SECONDS, "compile", plan)
        start = time.monotonic()
        if fault := process.call(deadline, "check", plan, built, keep_others):
            if self._on_host and fault.startswith("it wrote"):
                process.kill()  # What went past the canaries may have hit the process's own memory.
            raise WorkerFailure("wrong", fault)
        return time.monotonic() - start

    def _culprits(
        self, worker: Worker, plans: Sequence[Plan], deadline: float, cause: WorkerFailure
    ) -> list[Measurement]:
        """Runs each plan of a failed final round by itself, to find one that fails only now and then."""
        results = []
        for plan in plans:
            process = self._loaded(worker)
            try:
                self._check(process, plan, deadline)
                process.call(6 * deadline, "race", [plan.hash], 1.0)
                results.append(Measurement("ok"))
            except WorkerFailure as failure:
                results.append(failed(process, failure))
        if all(result.status == "ok" for result in results):
            raise TuningError(f"the final round failed, and will be run again by the next call: {cause.reason}")
        return results

    def _ready(self) -> Worker | None:
        """A worker that has the data, and is not in a trial."""
        idle = (worker for worker in (self._timer, *self._workers) if worker not in self._on_device)
        return next((worker for worker in idle if worker.holds(self._source)), None)

    def _loaded(self, worker: Worker) -> Process:
        process, source = worker.process(), self._source
        if process.loaded is not source:
            process.loaded = None
            try:
                process.call(_LOAD_SECONDS, "load", source)
            except WorkerFailure as failure:
                raise TuningError(f"the test data could not be set up on {self.info.name}: {failure.reason}") from None
            process.loaded = source
        return process

    def _load_early(self) -> None:
        """Computes the reference while the first plans build. A failure shows again in the first trial."""
        with self._timing_lock.alone():
            self._loaded(self._timer)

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
            _go_on_unless(abandoned)
            yield
        finally:
            self._on_device.discard(worker)


def _go_on_unless(abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise TuningError("the trial was abandoned")


def failed(process: Process, failure: WorkerFailure) -> Measurement:
    if failure.status == "launch_failed":
        # Some drivers refuse all further work after a kernel has failed. A launch that was only refused does no harm.
        try:
            process.call(5, "ping")
        except (WorkerFailure, LinkLostError):
            process.kill()
    return Measurement(failure.status, reason=failure.reason)
