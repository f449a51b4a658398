"""Puts a network on a device. The first load compiles dozens of kernels, and worker processes share that out."""

import contextlib
import queue
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kernwright.backends.device import Device
from kernwright.core.errors import TuningError
from kernwright.core.plan import Plan
from kernwright.graph.linking import Program
from kernwright.runtime.network_executor import NetworkExecutor
from kernwright.runtime.shared_weights import SharedWeights
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path

#: Starting a worker costs as much as compiling this many kernels.
_KERNELS_PER_WORKER = 8
_SECONDS = 300


class Loaded(NamedTuple):
    program: Program
    executor: NetworkExecutor

    @staticmethod
    def on(device: Device, program: Program, shared: SharedWeights | None = None) -> "Loaded":
        cache = BinaryCache(cache_path())
        build_missing((layer.choice.plan for layer in program.layers), device, cache)
        return Loaded(program, NetworkExecutor(device, program.plan, program.weights, cache, shared))


def build_missing(plans: Iterable[Plan], device: Device, cache: BinaryCache) -> None:
    """Fills the cache where that pays. Whatever is left, or fails here, the executor builds or reports."""
    missing: dict[str, Plan] = {}
    for plan in plans:
        for launch in plan.launches:
            if not cache.path(key := device.binary_key(launch)).exists():
                missing[key] = Plan(plan.buffers, (launch,))
    if len(missing) < 2 * _KERNELS_PER_WORKER or device.info.api != "opencl":
        return
    from kernwright.tuner.measure.process import Worker, WorkerFailure
    from kernwright.tuner.measure.runner import usual_width

    waiting: queue.SimpleQueue[Plan] = queue.SimpleQueue()
    for plan in missing.values():
        waiting.put(plan)

    def work(worker: Worker) -> None:
        with contextlib.suppress(queue.Empty, WorkerFailure, TuningError):
            while True:
                worker.process().call(_SECONDS, "keep", waiting.get_nowait())

    workers = [
        Worker(device.address) for _ in range(min(usual_width(device.info), len(missing) // _KERNELS_PER_WORKER))
    ]
    if len(workers) < 2:
        return
    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            list(threads.map(work, workers))
        finally:
            for worker in workers:
                worker.kill(for_good=True)
    for worker in workers:
        worker.wait()
