"""Puts a network on a device."""

from typing import NamedTuple

from kernwright.backends.device import Device
from kernwright.core.errors import RefusedError
from kernwright.graph.compiling import Compiler
from kernwright.graph.linking import Program, link
from kernwright.graph.passes.lowering import Schedule
from kernwright.graph.refusals import refuse_culprits
from kernwright.runtime.network_executor import NetworkExecutor
from kernwright.runtime.shared_weights import SharedWeights
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path


class Loaded(NamedTuple):
    program: Program
    executor: NetworkExecutor

    @staticmethod
    def on(device: Device, schedule: Schedule, shared: SharedWeights | None = None) -> "Loaded":
        """With the best known variants that the driver builds."""
        cache = BinaryCache(cache_path())
        while True:
            with Compiler(device, len({step.problem for step in schedule.steps})) as compiler:
                program = link(schedule, device.info, compiler.add)
                compiler.finish()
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
