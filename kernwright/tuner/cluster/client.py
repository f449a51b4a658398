"""Tuning on the devices of a cluster. The search and the database stay with the caller; only trials travel."""

import contextlib
import functools
import queue
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kernwright.backends.device import LinkLostError
from kernwright.backends.discovery import is_through_agent
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import DeviceError, InvalidArgumentError, KernwrightError, TuningError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.tuner.budget import Budget
from kernwright.tuner.cluster import remote
from kernwright.tuner.cluster.scheduler import Scheduler, WorkerLost
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.runner import Measurement, Runner
from kernwright.tuner.session import TuneResult
from kernwright.tuner.workload import tune_workload

# How long to wait for a first worker, and for a lost one to be started again.
_ARRIVAL_SECONDS, _RETURN_SECONDS = 5, 15
_SURVEY_SECONDS = 150
_MOST_IN_FLIGHT = 512

Finished = tuple[DeviceInfo, Problem, TuneResult | TuningError | None]


def tune_on_cluster(
    problems: Sequence[Problem], address: str, device: str | None, budget: Budget, seed: int = 0, retune: bool = False
) -> Iterator[Finished]:
    """Tunes every problem on each distinct device of the cluster, as `tune_workload` does on one, all at once.

    `device` is resolved on each worker. Identical devices share the trials of each problem.
    """
    if is_through_agent():
        raise InvalidArgumentError(
            "a cluster's workers take no agent's command from a caller; start each with KERNWRIGHT_AGENT set to its own"
        )
    finished: queue.SimpleQueue[Finished | BaseException | None] = queue.SimpleQueue()

    def work(runner: Runner, show_progress: bool) -> None:
        try:
            for problem, outcome in tune_workload(problems, runner, budget, seed, retune, show_progress):
                finished.put((runner.info, problem, outcome))
        except BaseException as error:
            finished.put(error)
        finished.put(None)

    with contextlib.closing(Scheduler(address)) as scheduler:
        fleet, runners, threads = _Fleet(scheduler, device), [], []
        try:
            runners = [_ClusterRunner(fleet, info) for info in fleet.distinct_devices()]
            threads = [
                threading.Thread(target=work, args=(runner, runner is runners[0]), daemon=True) for runner in runners
            ]
            for thread in threads:
                thread.start()
            for _ in threads:
                while (item := finished.get()) is not None:
                    if isinstance(item, BaseException):
                        raise item
                    yield item
        finally:
            fleet.ended.set()
            for runner in runners:
                runner.close()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(1)  # Each records its best so far.


class _Fleet:
    """The workers, and the device that each has."""

    def __init__(self, scheduler: Scheduler, wanted: str | None) -> None:
        self.scheduler, self._wanted = scheduler, wanted
        self.ended = threading.Event()
        self._offers: dict[str, remote.Offer] = {}
        self._refusals: dict[str, str] = {}
        self._lock = threading.Lock()

    def distinct_devices(self) -> list[DeviceInfo]:
        give_up = time.monotonic() + _ARRIVAL_SECONDS
        while not (workers := self.scheduler.workers()):
            if time.monotonic() > give_up:
                address = self.scheduler.address
                raise DeviceError(f"the cluster at {address} has no workers; start one with `dask worker {address}`")
            time.sleep(0.2)
        if mismatches := self.scheduler.mismatches(list(workers)):
            raise DeviceError("\n  ".join(["the cluster runs another version:", *mismatches.values()]))
        self.refresh()
        if not self._offers:
            raise DeviceError("\n  ".join(["no worker has a device to tune on:", *self._refusals.values()]))
        for refusal in self._refusals.values():
            warnings.warn(f"passing over {refusal}", stacklevel=2)
        return list({_identity(offer.info): offer.info for offer in self._offers.values()}.values())

    def refresh(self) -> None:
        """Forgets the workers that have gone, and asks new ones for their devices."""
        with self._lock:
            present = self.scheduler.workers()
            if new := [worker for worker in present if worker not in self._offers and worker not in self._refusals]:
                self._refusals.update(self.scheduler.mismatches(new))
                new = [worker for worker in new if worker not in self._refusals]
            threads = ThreadPoolExecutor(len(new) + 1)
            found = dict(zip(new, threads.map(self._survey, new, map(present.get, new)), strict=True))
            threads.shutdown()
            known = {**self._offers, **found}
            self._offers = {worker: offer for worker, offer in known.items() if offer and worker in present}

    def _survey(self, worker: str, threads: int) -> remote.Offer | None:
        give_up, task = time.monotonic() + _SURVEY_SECONDS, functools.partial(remote.survey, self._wanted, threads)
        try:
            offer: remote.Offer = self.scheduler.call(
                worker, lambda: self.ended.is_set() or time.monotonic() > give_up, task
            )
        except (KernwrightError, WorkerLost) as error:
            self._refusals[worker] = f"{worker}: {str(error) or 'it did not answer'}"
            return None
        return offer

    def retire(self, worker: str, reason: Exception) -> None:
        """For a worker that has lost its device."""
        with self._lock:
            if worker in self._offers:
                self._offers = {other: offer for other, offer in self._offers.items() if other != worker}
                self._refusals[worker] = f"{worker}: {str(reason).splitlines()[0]}"
                warnings.warn(f"passing over {self._refusals[worker]}", stacklevel=2)

    def serving(self, info: DeviceInfo) -> dict[str, remote.Offer]:
        """One worker for each physical device of this kind. Others with the same device stand by."""
        first: dict[Any, tuple[str, remote.Offer]] = {}
        for worker, offer in self._offers.items():
            if _identity(offer.info) == _identity(info):
                # Boards made from one image share a name, and containers on one host may share a network address.
                first.setdefault((self.scheduler.host_of(worker), offer.hostname, offer.address), (worker, offer))
        return dict(first.values())


def _identity(info: DeviceInfo) -> tuple[str, str]:
    return info.key, info.driver


class _ClusterRunner(Runner):
    """All of a cluster's devices of one kind, as one."""

    def __init__(self, fleet: _Fleet, info: DeviceInfo) -> None:
        self.info, self._fleet, self._caller = info, fleet, uuid.uuid4().hex
        self._threads = ThreadPoolExecutor(_MOST_IN_FLIGHT)
        self._lock = threading.Lock()
        self._busy: Counter[str] = Counter()
        self._source: Problem | Fixture | None = None
        self._serial = 0
        self._placed: dict[str, Any] = {}
        self._abandoned = threading.Event()
        self._deserted_at: float | None = None

    @property
    def width(self) -> int:  # type: ignore[override]
        return max(1, sum(offer.width for offer in self._fleet.serving(self.info).values()))

    def load(self, source: Problem | Fixture) -> None:
        self._source, self._placed, self._serial = source, {}, self._serial + 1
        self._fleet.refresh()

    def submit(self, plan: Plan, deadline: float, best: float) -> Future[Measurement]:
        return self._threads.submit(self._trial, self._abandoned, plan, deadline, best)

    def abandon(self, at_once: bool = False) -> None:
        self._abandoned.set()
        self._abandoned = threading.Event()
        self._fleet.scheduler.broadcast(list(self._placed), 0.3 if at_once else 2, remote.tell, self._caller, "abandon")

    def race(self, plans: Sequence[Plan], deadline: float, seconds: float) -> list[Measurement]:
        try:
            results: list[Measurement] = self._order(self._abandoned, "race", plans, deadline, seconds)
        except WorkerLost:
            raise TuningError("two workers were lost in the final round; the next call runs it again") from None
        return results

    def keep(self, plan: Plan) -> None:
        with contextlib.suppress(WorkerLost, TuningError):
            self._order(self._abandoned, "keep", plan)

    def close(self) -> None:
        self._abandoned.set()
        self._fleet.scheduler.broadcast(list(self._busy), 0.8, remote.tell, self._caller, "close")
        self._threads.shutdown(wait=False)

    def _trial(self, abandoned: threading.Event, plan: Plan, deadline: float, best: float) -> Measurement:
        try:
            measured: Measurement = self._order(abandoned, "submit", plan, deadline, best)
        except WorkerLost:
            return Measurement("crashed", reason="two workers were lost while they ran it")
        return measured

    def _order(self, abandoned: threading.Event, method: str, *arguments: Any) -> Any:
        """Tries a second worker if the first is lost, but no third: the plan may be what brings hosts down."""
        with contextlib.suppress(WorkerLost):
            return self._attempt(abandoned, method, arguments)
        return self._attempt(abandoned, method, arguments)

    def _attempt(self, abandoned: threading.Event, method: str, arguments: tuple[Any, ...]) -> Any:
        scheduler, source, placed, serial = self._fleet.scheduler, self._source, self._placed, self._serial

        def unwanted() -> bool:
            return abandoned.is_set() or self._fleet.ended.is_set()

        try:
            while True:
                with self._least_busy() as (worker, offer):
                    if worker not in placed:
                        placed[worker] = scheduler.place(worker, source)
                    order = remote.Order(self._caller, offer, serial, method, arguments)
                    try:
                        return scheduler.call(
                            worker, unwanted, functools.partial(remote.carry_out, order), placed[worker]
                        )
                    except LinkLostError as error:
                        self._fleet.retire(worker, error)
        except (WorkerLost, TuningError):
            if unwanted():
                raise _Ended from None
            self._fleet.refresh()
            raise

    @contextlib.contextmanager
    def _least_busy(self) -> Iterator[tuple[str, remote.Offer]]:
        offers = self._await_workers()
        with self._lock:
            worker = min(offers, key=lambda worker: self._busy[worker] / offers[worker].width)
            self._busy[worker] += 1
        try:
            yield worker, offers[worker]
        finally:
            with self._lock:
                self._busy[worker] -= 1

    def _await_workers(self) -> dict[str, remote.Offer]:
        while not (offers := self._fleet.serving(self.info)):
            self._deserted_at = self._deserted_at or time.monotonic()
            if time.monotonic() > self._deserted_at + _RETURN_SECONDS or self._fleet.ended.wait(0.5):
                lost = f"every worker with {self.info.key}" if self._fleet.scheduler.is_connected else "its scheduler"
                raise TuningError(f"the cluster has lost {lost}; the trials so far are kept")
            self._fleet.refresh()
        self._deserted_at = None
        return offers


class _Ended(Exception):
    """The caller has stopped. Unlike a TuningError, this ends a workload and not only one problem."""
