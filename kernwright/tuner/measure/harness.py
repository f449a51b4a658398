"""What a worker process does with its device: build, check and time plans."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernwright.backends.agent.device import AgentDevice, Timing
from kernwright.backends.device import Device, DeviceArray
from kernwright.codegen.dialect import ceil_div
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.runtime.executor import Executor
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path
from kernwright.tuner.measure.canaries import Guarded
from kernwright.tuner.measure.checker import Checker
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier

# A sample is a batch of launches and one wait, long enough for the wait not to count.
_SAMPLE_SECONDS = 2e-3
_LONGEST_BATCH = 200
_SAMPLES = 5
# A first sample this much slower than the best so far needs no second.
_CLEAR_LOSS = 1.25
_RACE_ROUNDS = range(3, 16)


class _Sample(NamedTuple):
    executor: Executor
    runs: int
    #: It is left out if a run took longer than this in every sample before it.
    limit: float = math.inf


class Harness:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.checker = Checker(device)
        self._verifier: Verifier | None = None
        self._sets: list[list[DeviceArray]] = []
        self._turn = 0
        self._checked: dict[str, Executor] = {}

    def ping(self) -> None:
        """Opens the device, so that no trial's deadline has to allow for that, and fails if it no longer works."""
        self._device.to_device(np.zeros(1, np.float32)).get()
        self._device.finish()

    def load(self, source: Problem | Fixture) -> None:
        self._device.finish()
        self._verifier, self._sets, self._checked = None, [], {}
        fixture = source if isinstance(source, Fixture) else Fixture.of(source)
        verifier = Verifier(self._device, fixture)
        self._sets = [verifier.arrays]
        for _ in range(_copies_to_stay_cold(fixture.nbytes, self._device.info) - 1):
            originals = verifier.tensors
            copies = [Guarded(self._device, original.spec) for original in originals]
            for copy, original in zip(copies, originals, strict=True):
                copy.copy_from(original)
            self._sets.append([copy.array for copy in copies])
        self._verifier = verifier

    def compile(self, plan: Plan) -> None:
        """Builds for this worker's own use, so that the deadline of a check need not allow for it."""
        self._device.launchers(plan, None)

    def build(self, plan: Plan) -> list[bytes | None]:
        """Compiles, and returns each launch's binary for another worker to load, where the driver gives one."""
        binaries: dict[str, bytes] = {}
        self._device.launchers(plan, binaries)
        return [binaries.get(self._device.binary_key(launch)) for launch in plan.launches]

    def check(self, plan: Plan, built: Sequence[bytes | None], keep_others: bool = False) -> str | None:
        """Runs a plan once, and says what is wrong with it. If nothing is, it can be timed."""
        assert self._verifier is not None
        if not keep_others:
            self._checked = {}
        binaries = {
            self._device.binary_key(launch): own for launch, own in zip(plan.launches, built, strict=False) if own
        }
        executor, own = self._verifier.load(plan, binaries if built and all(built) else None)
        fault = self._verifier.fault(executor, own)
        if fault is None:
            self._checked[plan.hash] = executor
        return fault

    def time(self, plan_hash: str, best: float) -> list[float]:
        """Seconds for one run, in a few samples, or in one if it is clearly slower than `best`."""
        executor = self._checked[plan_hash]
        if best == math.inf:
            [best] = self._timed([_Sample(executor, 1)])
        batch, more = _batch_size(best), _SAMPLES - 1 if best < 0.1 else 1
        first = _Sample(executor, batch, max(2 * best, _SAMPLE_SECONDS))
        others = [_Sample(executor, batch, _CLEAR_LOSS * best)] * more
        single, *samples = self._timed([_Sample(executor, 1), first, *others])
        if _batch_size(single) > 2 * batch:  # It is so far ahead that the batches were too short.
            return self._timed([_Sample(executor, _batch_size(single))] * _SAMPLES)
        return samples or [single]

    def race(self, plan_hashes: Sequence[str], seconds: float) -> list[list[float]]:
        """Times checked plans in turn, round after round, so that a change in the machine's speed hits all alike."""
        executors, end = [self._checked[plan_hash] for plan_hash in plan_hashes], time.perf_counter() + seconds
        batches = [_batch_size(own / 2) for own in self._timed([_Sample(executor, 2) for executor in executors])]
        samples: list[list[float]] = [[] for _ in executors]
        for done in range(_RACE_ROUNDS.stop):
            if done >= _RACE_ROUNDS.start and time.perf_counter() > end:
                break
            order = [(turn + done) % len(executors) for turn in range(len(executors))]
            for at, own in zip(order, self._timed([_Sample(executors[at], batches[at]) for at in order]), strict=True):
                samples[at].append(own)
        return samples

    def keep(self, plan: Plan) -> None:
        """Puts the winner in the binary cache, so that its first use compiles nothing."""
        self._device.launchers(plan, BinaryCache(cache_path()))

    def warm(self, plan: Plan) -> None:
        self._device.warm(plan, BinaryCache(cache_path()))

    def _timed(self, samples: Sequence[_Sample]) -> list[float]:
        """The seconds for one run in each sample. An agent is given all of them at once, with their limits."""
        if isinstance(self._device, AgentDevice):
            return self._device.timings(
                [Timing(own._each_call, self._turns(own, runs), runs, limit) for own, runs, limit in samples]
            )
        found: list[float] = []
        for executor, runs, limit in samples:
            if min(found, default=0) <= limit:
                found.append(executor.seconds(self._turns(executor, runs)) / runs)
        return found

    def _turns(self, executor: Executor, runs: int) -> Iterator[None]:
        """Binds the next set of tensors for each run."""
        sets = self._sets
        executor.bind(sets[0])

        def turns() -> Iterator[None]:
            for _ in range(runs):
                self._turn = (self._turn + 1) % len(sets)
                if len(sets) > 1:
                    executor.bind(sets[self._turn])
                yield

        return turns()


def _batch_size(seconds: float) -> int:
    return min(math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)), _LONGEST_BATCH)


def _copies_to_stay_cold(footprint: int, device: DeviceInfo) -> int:
    """How many sets of tensors to take in turn, so that a run does not find the last one's data in cache.

    Tensors far smaller than the cache get one set: in a network they are still there from the layer before.
    """
    # GPU drivers report the first level of cache, if any. The last is nearer half a megabyte for each compute unit.
    cache = device.cache if device.kind == "cpu" else max(device.cache, device.compute_units << 19)
    cache = min(cache, device.memory // 16) if device.memory else cache
    return 1 if footprint * 8 <= cache else max(1, ceil_div(2 * cache, max(footprint, 1)))
