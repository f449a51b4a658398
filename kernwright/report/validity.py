"""Whether a record still holds."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from kernwright.algorithms.variants import Variants
from kernwright.backends import discovery
from kernwright.backends.device import Device
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import UnsupportedError
from kernwright.core.problem import Problem
from kernwright.core.records import Record
from kernwright.operators import ALL_OPERATORS
from kernwright.runtime.choice import legal_plan
from kernwright.store.entries import Build, StoredDevice, StoredProblem, seal_of
from kernwright.tuner.history import generator_of


class Validity(NamedTuple):
    state: Literal["current", "stale", "unchecked"]
    reason: str = ""
    #: False if `prepare` would pass it over.
    usable: bool = True


def rebuilt(stored: StoredProblem) -> Problem | None:
    """None for a user's operator, and for a description that this version makes no sense of."""
    op = ALL_OPERATORS.get(stored.problem["operator"]) if stored.built_in else None
    try:
        problem = op and Problem.from_json(stored.problem, op)
        return problem if problem and StoredProblem.of(problem).config_id == stored.config_id else None
    except Exception:  # An operator's code takes its parameters on trust, and may fail on foreign ones in any way.
        return None


class RecordChecker:
    """Holds records against the device as it is now if it is attached, and else as it was last seen."""

    def __init__(self, problems: Mapping[str, StoredProblem], known: Mapping[str, StoredDevice]) -> None:
        self._problems, self._known = problems, known

    @cached_property
    def _attached(self) -> list[Device]:
        return discovery.devices()

    def attached(self, key: str, driver: str) -> Device | None:
        """Two drivers may list one device under one name. Then the driver that is asked for is preferred."""
        named = (device for device in self._attached if device.info.key == key)
        return min(named, key=lambda device: device.info.driver != driver, default=None)

    def info(self, record: Record) -> DeviceInfo | None:
        source = self.attached(record.device, record.driver) or self._known.get(record.device)
        return source.info if source else None

    def validity(self, record: Record, seal: str, build: Callable[[Record], Build]) -> Validity:
        """`build` is asked for the record's sources only if its hash is not today's."""
        stored, info = self._problems.get(record.config_id), self.info(record)
        if stored is None or info is None:
            return Validity("unchecked", "its problem or its device is not described")
        problem = rebuilt(stored)
        unknown = "this version cannot read its problem" if stored.built_in else "a custom operator"
        found = _against_plan(record, seal, build, problem, info) if problem else Validity("unchecked", unknown)
        if record.driver == info.driver:
            return found
        if self.attached(record.device, record.driver):
            return Validity("stale", f"the driver was {record.driver}, and is now {info.driver}", found.usable)
        # Two boards of one model may well have different drivers.
        return Validity("unchecked", "its device is not attached, and was last seen with another driver", found.usable)


def _against_plan(
    record: Record, seal: str, build: Callable[[Record], Build], problem: Problem, info: DeviceInfo
) -> Validity:
    try:
        variants = Variants(problem, info)
        if seal and seal == seal_of(record, generator_of(variants)):
            return Validity("current")
        plan = legal_plan(variants, record.config)
    except UnsupportedError:
        plan = None
    except Exception:  # As in `rebuilt`.
        return Validity("unchecked", "this version cannot read its problem")
    if plan is None:
        return Validity("stale", "its config is not legal", usable=False)
    unchanged = plan.hash == record.plan_hash or plan.had_hash(record.plan_hash, build(record).sources)
    return Validity("current") if unchanged else Validity("stale", "its kernel has changed")
