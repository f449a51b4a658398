"""Worker processes that prove configs right, each for any of many problems."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kernwright.backends.device import Device, LinkLostError
from kernwright.codegen.persistent import with_persistent_kernels
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.space import Config
from kernwright.runtime.shared_weights import each_call
from kernwright.tuner.measure.process import Process, Worker, WorkerFailure
from kernwright.tuner.measure.runner import Measurement, failed, usual_width

_LOAD_SECONDS, _BUILD_SECONDS = 1800, 120
#: The operations that even a slow variant on a slow device does in a second.
_LEAST_RATE = 1e8
_ASSUMED_MEMORY = 2 << 30


class Job(NamedTuple):
    problem: Problem
    config: Config
    #: The description that the plan is rendered for.
    info: DeviceInfo
    #: Run it as a network would on a device that has persistent kernels.
    persistent: bool = False


class Checked(NamedTuple):
    job: Job
    outcome: Measurement
    #: None if the config has no plan, or the problem's test data could not be set up.
    plan: Plan | None
    binaries: dict[str, bytes]
    #: How long the test data took to set up, and how long the rest did.
    load_seconds: float
    seconds: float


@dataclass(eq=False)
class Slot:
    """A worker, and the problems whose test data it has or is setting up."""

    worker: Worker
    held: set[str] = field(default_factory=set)


class Checkers:
    """Use it in a `with` block, from one thread."""

    def __init__(self, device: Device) -> None:
        self.slots = [Slot(Worker(device.address)) for _ in range(usual_width(device.info, device.remote_cores))]
        self._room = (device.info.memory or _ASSUMED_MEMORY) // (3 * len(self.slots))
        self._is_remote = bool(device.address.agent)
        self._threads = ThreadPoolExecutor(len(self.slots))
        self._flights: dict[Future[Checked], Slot] = {}

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self._flights.values()]

    @property
    def is_busy(self) -> bool:
        return bool(self._flights)

    def start(self, slot: Slot, job: Job) -> None:
        slot.held = {*slot.held, job.problem.config_id}
        self._flights[self._threads.submit(self._check, slot, job)] = slot

    def collect(self, timeout: float) -> list[Checked]:
        """Waits at most this long for a job to end.

        Raises TuningError if a worker cannot open the device, and LinkLostError if no agent can be reached, but only
        once the results that there are have been collected.
        """
        done = wait(self._flights, max(timeout, 0), FIRST_COMPLETED).done
        finished = {future for future in done if not future.exception()} or done
        for future in finished:
            del self._flights[future]
        return [future.result() for future in finished]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for slot in self.slots:
            slot.worker.kill(for_good=True)
        self._threads.shutdown(cancel_futures=True)
        for slot in self.slots:
            slot.worker.wait()

    def _check(self, slot: Slot, job: Job) -> Checked:
        """No config is blamed for a broken link. The job runs again if a new agent answers."""
        try:
            checked = self._attempt(slot, job)
        except LinkLostError:
            checked = self._attempt(slot, job)
        if self._is_remote and checked.outcome.status in ("timeout", "crashed"):
            slot.worker.confirm_link()  # One that has gone silent looks like a kernel that hangs.
        return checked

    def _attempt(self, slot: Slot, job: Job) -> Checked:
        process, problem = slot.worker.process(), job.problem
        began = loaded = time.monotonic()
        plan, binaries = None, dict[str, bytes]()
        try:
            slot.held = set(process.call(_LOAD_SECONDS, "checker.hold", problem, job.info, self._room))
            loaded = time.monotonic()
            plan = process.call(_BUILD_SECONDS, "checker.render", problem.config_id, job.config)
            plan = _as_persistent(plan, job) if job.persistent else plan
            outcome, binaries = _verified(process, problem, plan)
        except WorkerFailure as failure:
            outcome = failed(process, failure)
        if not process.is_alive:
            slot.held = set()
        return Checked(job, outcome, plan, binaries, loaded - began, time.monotonic() - loaded)


def _as_persistent(plan: Plan, job: Job) -> Plan:
    """It is all computed twice, since a lone launch would be joined with nothing."""
    return with_persistent_kernels(Plan(plan.buffers, (*plan.launches, *each_call(plan))), job.info)


def _verified(process: Process, problem: Problem, plan: Plan) -> tuple[Measurement, dict[str, bytes]]:
    deadline = _BUILD_SECONDS + problem.op.work(problem) / _LEAST_RATE
    fault, binaries = process.call(deadline, "checker.verify", problem.config_id, plan)
    if fault and fault.startswith("it wrote"):
        process.kill()  # What went past the canaries may have hit the data of other problems.
    return Measurement("wrong" if fault else "ok", reason=fault or ""), binaries
