"""Puts a network on a device."""

import contextlib
from typing import NamedTuple

from kernwright.backends.device import Device
from kernwright.core.device_info import Feature
from kernwright.core.errors import RefusedError
from kernwright.core.plan import Plan
from kernwright.graph.compiling import Compiler, compile_layers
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
                    joined = persistent_plan(program, device.info)
                    compiler.add(joined)
                    compiler.finish()
                    with contextlib.suppress(RefusedError):
                        return _loaded(device, program, joined, shared)
                compiler.finish()
                try:
                    return _loaded(device, program, program.plan, shared)
                except RefusedError as error:
                    refuse_culprits(program, device, error)

    def moved_to(self, device: Device) -> "Loaded":
        """With the same variants, whatever has been tuned since."""
        return self if device is self.executor.device else _loaded(device, self.program, self.plan)

    def layer_by_layer(self, shared: SharedWeights) -> "Loaded":
        """With the launches that the program's layers name."""
        program, device = self.program, self.executor.device
        if self.plan is program.plan:
            return self
        compile_layers(device, [layer.choice.plan for layer in program.layers])
        return _loaded(device, program, program.plan, shared)


def _loaded(device: Device, program: Program, plan: Plan, shared: SharedWeights | None = None) -> Loaded:
    return Loaded(program, plan, NetworkExecutor(device, plan, program.weights, BinaryCache(cache_path()), shared))
