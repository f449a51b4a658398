"""Renders, builds and verifies the configs of many problems in a worker process. It times nothing."""

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import BuildError, InvalidArgumentError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.space import Config
from kernwright.store.binaries import Overlay
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier

#: A verifier holds a problem's tensors, its answer, and what it fills the output with.
_COPIES = 3


class Checker:
    def __init__(self, device: Device) -> None:
        self._device = device
        #: From the least to the most recently used.
        self._held: dict[str, tuple[Variants, Verifier]] = {}

    def hold(self, problem: Problem, info: DeviceInfo, room: int) -> list[str]:
        """Sets up a problem's test data, and returns the ids of those that it keeps within `room` bytes."""
        held = self._held.pop(problem.config_id, None)
        while self._held and _COPIES * sum(own.fixture.nbytes for _, own in self._held.values()) > room:
            del self._held[next(iter(self._held))]
        self._held[problem.config_id] = held or (Variants(problem, info), Verifier(self._device, Fixture.of(problem)))
        return list(self._held)

    def render(self, config_id: str, config: Config) -> Plan:
        try:
            return self._held[config_id][0].plan(config)
        except InvalidArgumentError as error:
            raise BuildError(str(error)) from None

    def verify(self, config_id: str, plan: Plan) -> tuple[str | None, dict[str, bytes]]:
        """What is wrong with the plan, if anything, and what its build would add to the binary cache."""
        verifier, binaries = self._held[config_id][1], Overlay()
        self._device.warm(plan, binaries)
        return verifier.fault(*verifier.load(plan, binaries)), binaries.added
