"""Puts a network on a device. The first load compiles dozens of kernels, and worker processes share that out."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from kernwright.backends.device import Device, LinkLostError
from kernwright.core.errors import RefusedError, TuningError
from kernwright.core.plan import Plan
from kernwright.graph.linking import Program, link
from kernwright.graph.passes.lowering import Schedule
from kernwright.graph.refusals import refuse_culprits
from kernwright.runtime.network_executor import NetworkExecutor
from kernwright.runtime.shared_weights import SharedWeights
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path
from kernwright.tuner.measure.process import Worker, WorkerFailure
from kernwright.tuner.measure.runner import usual_width
from kernwright.tuner.progress import Progress, progress_bar

#: Starting a worker costs as much as compiling this many kernels.
_KERNELS_PER_WORKER = 8
_SECONDS = 300
#: After so many, the pace so far says when the rest will be done.
_KERNELS_TO_JUDGE = 4


class Loaded(NamedTuple):
    program: Program
    executor: NetworkExecutor

    @staticmethod
    def on(device: Device, schedule: Schedule, shared: SharedWeights | None = None) -> "Loaded":
        """With the best known variants that the driver builds."""
        cache = BinaryCache(cache_path())
        while True:
            program = link(schedule, device.info)
            build_missing((layer.choice.plan for layer in program.layers), device)
            try:
                return Loaded(program, NetworkExecutor(device, program.plan, program.weights, cache, shared))
            except RefusedError as error:
                refuse_culprits(program, device, error)

    def moved_to(self, device: Device) -> "Loaded":
        """With the same variants, whatever has been tuned since."""
        if device is self.executor.device:
            return self
        program = self.program
        return Loaded(program, NetworkExecutor(device, program.plan, program.weights, BinaryCache(cache_path())))


def build_missing(plans: Iterable[Plan], device: Device, deadline: float = math.inf) -> bool:
    """Compiles what the cache lacks. It gives up, and says so, once that is clearly going to end after the deadline.

    A kernel that fails here is left to the executor to report.
    """
    cache = BinaryCache(cache_path())
    every = {device.binary_key(own): Plan(plan.buffers, (own,)) for plan in plans for own in plan.launches}
    missing = [plan for plan in every.values() if not device.is_warm(plan.launches[0], cache)]
    # Vulkan builds a whole plan's pipelines side by side by itself.
    if not missing or (device.info.api == "vulkan" and deadline == math.inf):
        return True
    workers = _workers(device, len(missing))
    with progress_bar("Compiling") as show, ThreadPoolExecutor(max(len(workers), 1)) as threads:
        jobs = _Jobs(missing, deadline, show)
        try:
            others = [threads.submit(jobs.work, functools.partial(_warm_in, worker)) for worker in workers]
            jobs.work(lambda plan: device.warm(plan, cache))
            wait(others)
        finally:
            for worker in workers:
                worker.kill(for_good=True)
            threads.shutdown()
            for worker in workers:
                worker.wait()
    return not jobs.late


def _workers(device: Device, kernels: int) -> list[Worker]:
    """They join this process, which compiles too."""
    width = usual_width(device.info, device.remote_cores) if device.info.api == "opencl" else 1
    count = min(width, kernels // _KERNELS_PER_WORKER)
    return [Worker(device.address) for _ in range(count - 1)]


def _warm_in(worker: Worker, plan: Plan) -> None:
    process = worker.process()
    with contextlib.suppress(LinkLostError):  # The next kernel goes through a new agent, if one answers.
        process.call(_SECONDS, "warm", plan)


class _Jobs:
    """Kernels that several threads take in turn, the longest first."""

    def __init__(self, plans: list[Plan], deadline: float, show: Progress) -> None:
        self._waiting = deque(sorted(plans, key=_length, reverse=True))
        self._count, self._length, self._deadline, self._show = len(plans), sum(map(_length, plans)), deadline, show
        self._done: list[Plan] = []
        self._began = time.monotonic()
        self.late = False

    def work(self, build: Callable[[Plan], None]) -> None:
        with contextlib.suppress(IndexError, TuningError):  # No kernel is left, or the worker would not start.
            while not self.late:
                plan = self._waiting.popleft()
                with contextlib.suppress(WorkerFailure, RefusedError):
                    build(plan)
                self._done.append(plan)
                share, now = sum(map(_length, self._done)) / self._length, time.monotonic()
                self._show(share, f"{len(self._done)} of {self._count} kernels")
                end = self._began + (now - self._began) / share if len(self._done) >= _KERNELS_TO_JUDGE else now
                self.late = bool(self._waiting) and end > self._deadline


def _length(plan: Plan) -> int:
    return len(plan.launches[0].code)
