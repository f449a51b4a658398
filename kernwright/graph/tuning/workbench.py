"""A network on its device, in which any layer can be swapped for another variant and timed where it stands."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kernwright.backends.device import Device, DeviceArray
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.core.dtypes import U32
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.sampling import sample_input
from kernwright.core.tensor import TensorSpec
from kernwright.graph.passes.lowering import Step
from kernwright.graph.passes.memory import shared_memory
from kernwright.graph.passes.places import Storage
from kernwright.runtime.executor import Executor
from kernwright.store.binaries import Binaries

#: A layer that is shorter than this is repeated, so that the wait for it counts for less.
_SAMPLE_SECONDS, _MOST_REPEATS = 3e-4, 16
#: In a network that takes longer, layers are too long for the caches to matter, and only those of interest run.
_LONGEST_WHOLE_RUN = 0.05


class Workbench:
    def __init__(self, device: Device, steps: Sequence[Step]) -> None:
        self._steps = steps
        #: A problem is timed at its first step.
        self._stands = {step.problem: step for step in reversed(steps)}
        self._seconds: dict[Problem, float] = {}
        self.set_up(device)

    def set_up(self, device: Device) -> None:
        """Afterwards no variant is loaded."""
        self.device, self._memory = device, _memory(device, self._steps)
        self._running: dict[Step, Executor] = {}

    def load(self, problem: Problem, plan: Plan, binaries: Binaries, step: Step | None = None) -> Executor:
        """Packs the layer's weights and runs it once, and leaves the executor bound."""
        places = (step or self._stands[problem]).places
        own = [places[buffer.name] for buffer in plan.with_role("input", "output")]
        executor = Executor(self.device, plan, binaries)
        executor.run([self.device.view(self._memory[place.storage], place.spec, place.start) for place in own])
        return executor

    def install(self, problem: Problem, executor: Executor, binaries: Binaries) -> None:
        """Makes a variant the one that runs. The layer's other steps only fill the caches, and keep their first."""
        self._running[self._stands[problem]] = executor
        for step in self._steps:
            if step.problem == problem and step not in self._running:
                self._running[step] = self.load(problem, executor.plan, binaries, step)

    def run(self, swaps: Mapping[Problem, Executor], wanted: Collection[Problem]) -> dict[Problem, float]:
        """Runs the network once with some variants swapped in, and gives the time of each wanted layer."""
        executors = {**self._running, **{self._stands[problem]: own for problem, own in swaps.items()}}
        timed = {self._stands[problem] for problem in wanted}
        whole = sum(self._seconds.get(step.problem, 0) for step in executors) <= _LONGEST_WHOLE_RUN
        runs = {
            step: (executors[step], self._repeats(step.problem) if step in timed else 1)
            for step in self._steps
            if step in executors and (whole or step in timed)
        }
        totals = dict(zip(runs, Executor.seconds_in_turn(self.device, list(runs.values())), strict=True))
        return {step.problem: max(totals[step] / runs[step][1], 1e-9) for step in runs if step in timed}

    def expect(self, seconds: Mapping[Problem, float]) -> None:
        """Fixes how often each layer is repeated. It must not change between times that are compared."""
        self._seconds = {**seconds, **self._seconds}

    def _repeats(self, problem: Problem) -> int:
        return min(math.ceil(_SAMPLE_SECONDS / self._seconds.get(problem, 1)), _MOST_REPEATS)


def _memory(device: Device, steps: Sequence[Step]) -> dict[Storage, DeviceArray]:
    """Activations share memory as they do in the network itself."""
    uses, rng = [[place.storage for place in step.places.values()] for step in steps], np.random.default_rng(0)
    sizes, numbers = shared_memory(uses)
    blocks = [device.allocate(TensorSpec(ceil_div(size, WORD), U32)) for size in sizes]
    memory = {storage: blocks[number] for storage, number in numbers.items()}
    for storage in (own for storages in uses for own in storages if own not in memory):
        if storage.role == "output":
            memory[storage] = device.allocate(storage.spec)
        else:
            memory[storage] = device.to_device(
                sample_input(storage.spec, rng) if storage.data is None else storage.data
            )
    return memory
