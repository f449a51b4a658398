"""What the database stores, and the checks that it passes on the way in from a row or from a file."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.errors import invalid
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Status, Trial

STATUSES = get_args(Status)
_YEAR_9000 = 2.2e11
_SURROGATE = re.compile("[\ud800-\udfff]")


class StoredProblem(NamedTuple):
    """A problem, with enough about it to be shown by a process that does not have its operator."""

    config_id: str
    family: str
    built_in: bool
    bytes_moved: float
    flops: float
    problem: dict[str, Any]

    @classmethod
    def of(cls, problem: Problem) -> "StoredProblem":
        op = problem.op
        costs = float(op.bytes_moved(problem)), float(op.flops(problem))
        return cls(problem.config_id, problem.family, op.built_in, *costs, problem.to_json())


class StoredDevice(NamedTuple):
    info: DeviceInfo
    #: When something was last measured on it. The later of two descriptions is kept.
    seen: float


class StoredCeilings(NamedTuple):
    """The most that a device was measured to do, in bytes and in floating-point operations a second."""

    device: str
    driver: str
    bandwidth: float
    flops: float
    created: float


class Build(NamedTuple):
    """What a record's winner ran. It is shown and compared, and never compiled."""

    #: From `seal_of`. While it still comes out the same, the plan need not be rendered to know that it is unchanged.
    seal: str
    #: Its keys in the binary cache.
    binaries: list[str]
    sources: dict[str, str]


def seal_of(record: Record, generator: str) -> str:
    return digest([generator, record.config_id, record.config, record.plan_hash]) if generator else ""


class _Rule(NamedTuple):
    holds: Callable[[Any], object]
    expected: str


def _is_text(value: Any, limit: int) -> bool:
    return type(value) is str and len(value) <= limit and (value.isascii() or not _SURROGATE.search(value))


def _is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _is_knob_value(value: Any, depth: int = 0) -> bool:
    if type(value) is list:
        return depth < 4 and len(value) <= 256 and all(_is_knob_value(each, depth + 1) for each in value)
    return _is_number(value, -1e300, 1e300) or _is_text(value, 10_000) or value is None or type(value) is bool


def _is_config(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) <= 256
        and all(_is_text(name, 1000) and _is_knob_value(each) for name, each in value.items())
    )


def _is_spec(value: Any) -> bool:
    return type(value) is dict and all(
        type(numbers := value.get(part)) is list
        and len(numbers) <= 64
        and all(type(number) is int and abs(number) < 2**63 for number in numbers)
        for part in ("shape", "strides")
    )


def _is_problem(value: Any) -> bool:
    return (
        type(value) is dict
        and _is_text(value.get("operator"), 1000)
        and type(value.get("inputs")) is list
        and all(map(_is_spec, [*value["inputs"], value.get("output")]))
    )


def _is_sources(value: Any) -> bool:
    return type(value) is dict and all(_is_text(name, 1000) and _is_text(text, 1 << 26) for name, text in value.items())


def _list_of(rule: _Rule) -> _Rule:
    return _Rule(lambda value: type(value) is list and all(map(rule.holds, value)), f"a list, each {rule.expected}")


def _optional(rule: _Rule) -> _Rule:
    return _Rule(lambda value: value is None or rule.holds(value), f"{rule.expected}, or null")


_NAME = _Rule(lambda value: _is_text(value, 1000), "text of at most 1,000 characters")
_FLAG = _Rule(lambda value: type(value) in (bool, int) and value in (0, 1), "true or false")
_COUNT = _Rule(lambda value: type(value) is int and 0 <= value < 2**63, "a whole number from 0 up to 2**63")
_SECONDS = _Rule(lambda value: _is_number(value, 1e-15, 1e9), "a time in seconds, above 0")
_TIME = _Rule(lambda value: _is_number(value, 0, 1e9), "a time in seconds")
# A single sample may be the difference of two times.
_SAMPLE = _Rule(lambda value: _is_number(value, -1e9, 1e9), "a time in seconds")
_MOMENT = _Rule(lambda value: _is_number(value, 0, _YEAR_9000), "seconds since 1970")
_AMOUNT = _Rule(lambda value: _is_number(value, 0, 1e30), "a number, 0 or more")
_RATE = _Rule(lambda value: _is_number(value, 1, 1e30), "a number a second, 1 or more")

_MEASURED = {
    **dict.fromkeys(("config_id", "device", "driver", "plan_hash"), _NAME),
    "config": _Rule(_is_config, "an object of at most 256 knobs with plain values"),
    "created": _MOMENT,
}
_RECORD = {
    **_MEASURED,
    "seconds": _SECONDS,
    "default_seconds": _optional(_SECONDS),
    "trials": _COUNT,
}
_TRIAL = {
    **_MEASURED,
    **dict.fromkeys(("generator", "uid"), _NAME),
    "status": _Rule(STATUSES.__contains__, f"one of {', '.join(STATUSES)}"),
    "seconds": _optional(_TIME),
    "samples": _list_of(_SAMPLE),
    "reason": _Rule(lambda value: _is_text(value, 1 << 20), "text of at most a million characters"),
    "set_aside": _FLAG,
}
_PROBLEM = {
    **dict.fromkeys(("config_id", "family"), _NAME),
    **dict.fromkeys(("bytes_moved", "flops"), _AMOUNT),
    "built_in": _FLAG,
    "problem": _Rule(_is_problem, "an operator with its inputs and its output"),
}
_BUILD = {"seal": _NAME, "binaries": _list_of(_NAME), "sources": _Rule(_is_sources, "kernels' text by name")}
_CEILINGS = {"device": _NAME, "driver": _NAME, "bandwidth": _RATE, "flops": _RATE, "created": _MOMENT}


def _checked(data: Any, rules: Mapping[str, _Rule]) -> dict[str, Any]:
    """The fields that the rules name. Any others are passed over."""
    if not isinstance(data, dict):
        raise invalid("the entry", data, "an object")
    values = {name: data.get(name) for name in rules}
    for name, rule in rules.items():
        if not rule.holds(values[name]):
            raise invalid(name, values[name], rule.expected)
    return values


def read_record(data: Any) -> Record:
    return Record(**_checked(data, _RECORD))


def read_build(data: Any) -> Build:
    return Build(**_checked(data, _BUILD))


def read_trial(data: Any) -> Trial:
    values = _checked(data, _TRIAL)
    if (values["seconds"] is None) == (values["status"] == "ok"):
        raise invalid("seconds", values["seconds"], "a time if the status is ok, and null if not")
    return Trial(**{**values, "samples": tuple(values["samples"]), "set_aside": bool(values["set_aside"])})


def read_problem(data: Any) -> StoredProblem:
    values = _checked(data, _PROBLEM)
    return StoredProblem(**{**values, "built_in": bool(values["built_in"])})


def read_device(data: Any) -> StoredDevice:
    seen = _checked(data, {"seen": _MOMENT})["seen"]
    info = DeviceInfo.from_json(data.get("info"))
    rules = {str: _NAME, int: _COUNT, list: _list_of(_NAME)}
    _checked(info.to_json(), {name: rules[type(value)] for name, value in info.to_json().items()})
    return StoredDevice(info, seen)


def read_ceilings(data: Any) -> StoredCeilings:
    return StoredCeilings(**_checked(data, _CEILINGS))
