"""Puts a network on a device."""

import contextlib
from typing import NamedTuple

from kernwright.backends.device import Device
from kernwright.core.device_info import Feature
from kernwright.core.errors import RefusedError
from kernwright.core.plan import Plan
from kernwright.graph.compiling import Compiler
from kernwright.graph.linking import Program, link, persistent_plan
from kernwright.graph.passes.lowering import Schedule
from kernwright.graph.refusals import refuse_culprits
from kernwright.runtime.network_executor import NetworkExecutor
from kernwright.runtime.shared_weights import SharedWeights
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path


class Loaded(NamedTuple):
    program: Program
    #: What runs: the program's plan, or that with its launches joined into persistent kernels.
    plan: Plan
    executor: NetworkExecutor

    @staticmethod
    def on(device: Device, schedule: Schedule, shared: SharedWeights | None = None) -> "Loaded":
        """With the best known variants that the driver builds."""
        while True:
            with Compiler(device, len({step.problem for step in schedule.steps})) as compiler:
                program = link(schedule, device.info, compiler.add_layer)
                if device.info.has(Feature.PERSISTENT_KERNELS):
                    with contextlib.suppress(RefusedError):
                        return _built(program, persistent_plan(program, device.info), compiler, shared)
                try:
                    return _built(program, program.plan, compiler, shared)
                except RefusedError as error:
                    refuse_culprits(program, device, error)

    def moved_to(self, device: Device) -> "Loaded":
        """With the same variants, whatever has been tuned since."""
        if device is self.executor.device:
            return self
        return self._replace(executor=_executor(device, self.plan, self.program))

    def layer_by_layer(self, shared: SharedWeights) -> "Loaded":
        """With the launches that the program's layers name."""
        if self.plan is self.program.plan:
            return self
        with Compiler(self.executor.device, len(self.program.layers)) as compiler:
            return _built(self.program, self.program.plan, compiler, shared)


def _built(program: Program, plan: Plan, compiler: Compiler, shared: SharedWeights | None) -> Loaded:
    compiler.add(plan)
    compiler.finish()
    return Loaded(program, plan, _executor(compiler.device, plan, program, shared))


def _executor(device: Device, plan: Plan, program: Program, shared: SharedWeights | None = None) -> NetworkExecutor:
    return NetworkExecutor(device, plan, program.weights, BinaryCache(cache_path()), shared)
