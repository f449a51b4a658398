"""A device that an export is for, and the variants that its driver is known to take."""

from collections.abc import Mapping

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device
from kernwright.core.device_info import DeviceInfo
from kernwright.core.problem import Problem
from kernwright.graph.linking import Program
from kernwright.graph.refusals import try_alone
from kernwright.runtime.choice import Choice, choose


class Target:
    """A library cannot change one layer's variant, as Python does, so an attached device tries each of them now."""

    def __init__(self, device: Device | DeviceInfo) -> None:
        self.info = device if isinstance(device, DeviceInfo) else device.info
        self.attached = None if isinstance(device, DeviceInfo) else device
        self._taken: set[str] = set()

    def settle(self, problem: Problem) -> None:
        """Afterwards, `choose` gives a variant that the driver has not refused."""
        while self._may_refuse and not self._takes({problem: choose(Variants(problem, self.info))}):
            pass

    def takes(self, program: Program) -> bool:
        """If not, linking again gives the refused layers other variants."""
        return not self._may_refuse or self._takes({layer.step.problem: layer.choice for layer in program.layers})

    @property
    def _may_refuse(self) -> bool:
        """A driver refuses a kernel that overflows a GPU's registers. On a CPU, trying would only cost time."""
        return self.attached is not None and self.info.kind != "cpu"

    def _takes(self, choices: Mapping[Problem, Choice]) -> bool:
        """What was tuned has run already."""
        assert self.attached is not None
        untried = {own: choice for own, choice in choices.items() if choice.origin != "tuned"}
        for problem, choice in untried.items():
            if choice.plan.hash not in self._taken and try_alone(problem, choice, self.attached):
                self._taken.add(choice.plan.hash)
        return all(choice.plan.hash in self._taken for choice in untried.values())
