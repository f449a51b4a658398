"""The first load of a network compiles dozens of kernels. Worker processes do that while the others are rendered."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernwright.backends.device import Device, LinkLostError
from kernwright.core.device_info import Feature
from kernwright.core.errors import RefusedError, TuningError
from kernwright.core.plan import Plan
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path
from kernwright.tuner.measure.process import Worker, WorkerFailure
from kernwright.tuner.measure.runner import usual_width
from kernwright.tuner.progress import Progress, no_progress, progress_bar

#: This process compiles the first few layers while a worker starts. More workers only delay each other's start.
_LAYERS_ALONE, _LAYERS_PER_WORKER = 8, 4
_SECONDS = 300
#: After so many, the pace so far says when the rest will be done.
_KERNELS_TO_JUDGE = 4


class Compiler(contextlib.ExitStack):
    """Compiles what the cache lacks, the longest first. A kernel that fails here is left to the executor to report.

    `layers` is about how many plans it will be given.
    """

    def __init__(self, device: Device, layers: int, deadline: float = math.inf) -> None:
        super().__init__()
        self._device, self._layers, self._deadline = device, layers, deadline
        self._cache, self._seen = BinaryCache(cache_path()), set[str]()
        self._workers: list[Worker] = []
        self._show: Progress = no_progress
        self._began = 0.0
        self._changed = threading.Condition()
        self._waiting: list[Plan] = []
        self._lengths: list[int] = []
        self._done: list[int] = []
        self._busy, self._complete, self._late = 0, False, False

    def add_layer(self, plan: Plan) -> None:
        """Starts on the launches that are sure to stay as they are. Others may become part of a persistent kernel."""
        joins = self._device.info.has(Feature.PERSISTENT_KERNELS)
        self.add(Plan(plan.buffers, tuple(own for own in plan.launches if own.once or not joins)))

    def add(self, plan: Plan) -> None:
        device = self._device
        # Vulkan builds a whole network's pipelines side by side by itself.
        if device.info.api == "vulkan" and self._deadline == math.inf:
            return
        unseen = {key: own for own in plan.launches if (key := device.binary_key(own)) not in self._seen}
        self._seen.update(unseen)
        for launch in (own for own in unseen.values() if not device.is_warm(own, self._cache)):
            if not self._lengths:
                self._start()
            with self._changed:
                self._waiting.append(Plan(plan.buffers, (launch,)))
                self._lengths.append(len(launch.code))
                self._changed.notify()
        self._layers -= bool(unseen)

    def finish(self) -> bool:
        """This process joins in. It gives up, and says so, once that is clearly going to end after the deadline."""
        with self._changed:
            self._complete = True
            self._changed.notify_all()
        self._work(lambda plan: self._device.warm(plan, self._cache))
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
        self._stop()
        return not self._late

    def _start(self) -> None:
        device, self._began = self._device, time.monotonic()
        self._show = self.enter_context(progress_bar("Compiling"))
        width = usual_width(device.info, device.remote_cores) if device.info.api == "opencl" else 1
        count = min(width - 1, (self._layers - _LAYERS_ALONE) // _LAYERS_PER_WORKER)
        self._workers = [Worker(device.address) for _ in range(count)]
        for worker in self._workers:
            self.callback(worker.wait)
        threads = self.enter_context(ThreadPoolExecutor(max(count, 1)))
        self.callback(self._stop)
        for worker in self._workers:
            threads.submit(self._work_in, worker)

    def _stop(self) -> None:
        with self._changed:
            self._complete, self._waiting = True, []
            self._changed.notify_all()
        for worker in self._workers:
            worker.kill(for_good=True)

    def _work_in(self, worker: Worker) -> None:
        with contextlib.suppress(TuningError):  # It would not start, or is no longer needed.
            worker.process()  # It takes no kernel before it is ready, so nobody waits for its start.
            self._work(functools.partial(_warm_in, worker))

    def _work(self, build: Callable[[Plan], None]) -> None:
        for plan in iter(self._take, None):
            with self._counted(plan), contextlib.suppress(WorkerFailure, RefusedError):
                build(plan)

    def _take(self) -> Plan | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._complete)
            if self._late or not self._waiting:
                return None
            self._waiting.sort(key=lambda plan: len(plan.launches[0].code))
            self._busy += 1
            return self._waiting.pop()

    @contextlib.contextmanager
    def _counted(self, plan: Plan) -> Iterator[None]:
        try:
            yield
        finally:
            with self._changed:
                self._busy -= 1
                self._done.append(len(plan.launches[0].code))
                self._changed.notify_all()
                share, now = sum(self._done) / sum(self._lengths), time.monotonic()
                end = self._began + (now - self._began) / share if len(self._done) >= _KERNELS_TO_JUDGE else now
                self._late |= bool(self._waiting) and end > self._deadline
                self._show(share, f"{len(self._done)} of {len(self._lengths)} kernels")


def compile_layers(device: Device, plans: Sequence[Plan]) -> None:
    """Each layer's own kernels, which a network that runs as persistent kernels has not needed."""
    with Compiler(device, len(plans)) as compiler:
        for plan in plans:
            compiler.add(plan)
        compiler.finish()


def _warm_in(worker: Worker, plan: Plan) -> None:
    process = worker.process()
    with contextlib.suppress(LinkLostError):  # The next kernel goes through a new agent, if one answers.
        process.call(_SECONDS, "warm", plan)
