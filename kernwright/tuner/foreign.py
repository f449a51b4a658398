"""What the tuner needs to know about an operator that is not part of the package."""

from abc import abstractmethod

from kernwright.core.device_info import DeviceInfo
from kernwright.core.problem import Op, Problem
from kernwright.core.space import Config


class ForeignOp(Op):
    built_in = False
    #: The seconds that one run may take, if its author has said.
    timeout: float | None = None

    @abstractmethod
    def explain(self, problem: Problem, device: DeviceInfo, config: Config, log: str) -> str:
        """Adds to a compiler's log where the fault lies in what the author wrote."""


def explained(problem: Problem, device: DeviceInfo, config: Config, log: str) -> str:
    return problem.op.explain(problem, device, config, log) if isinstance(problem.op, ForeignOp) else log
