"""Which layout a network runs in. The tuning records of its layers say that, so nothing else is stored."""

from collections.abc import Mapping
from typing import NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F16
from kernwright.core.problem import Problem
from kernwright.core.records import Record
from kernwright.graph.choices import records_of
from kernwright.graph.lowering import Schedule

#: A launch takes about as long as moving this many bytes for each compute unit.
_LAUNCH_BYTES = 64 << 10
_FLOPS_PER_BYTE = 10


class Twins(NamedTuple):
    """A layer in each of two layouts."""

    one: Problem
    other: Problem


def twins_of(one: Schedule, other: Schedule) -> list[Twins]:
    """The layers that the layout matters to, in the order in which they run."""
    problems = {step.node: step.problem for step in other.steps if step.node}
    pairs = (Twins(step.problem, problems[step.node]) for step in one.steps if step.node)
    return [pair for pair in pairs if pair.one != pair.other]


def cost(problem: Problem, device: DeviceInfo) -> float:
    """A guess at a layer's time, in bytes moved."""
    work = max(problem.op.bytes_moved(problem), problem.op.flops(problem) / _FLOPS_PER_BYTE)
    return work + _LAUNCH_BYTES * device.compute_units


def remembered(schedules: Mapping[str, Schedule], device: DeviceInfo) -> Schedule:
    """Tuning goes on only in the layout that won, so that one has more records. With as many, it has faster ones."""
    if len(schedules) == 1:
        return next(iter(schedules.values()))
    one, other = schedules.values()
    records = records_of((step.problem for step in (*one.steps, *other.steps)), device)
    lead = sum((pair.one in records) - (pair.other in records) for pair in set(twins_of(one, other)))
    return faster(schedules, records, device) if lead == 0 else one if lead > 0 else other


def faster(schedules: Mapping[str, Schedule], records: Mapping[Problem, Record], device: DeviceInfo) -> Schedule:
    """By the layers that were measured in both layouts. Without any, it is the better guess for the device."""
    one, other = schedules.values()
    if all(step.problem in records for step in (*one.steps, *other.steps)):
        return min(one, other, key=lambda own: sum(records[step.problem].seconds for step in own.steps))
    measured = [pair for pair in dict.fromkeys(twins_of(one, other)) if pair.one in records and pair.other in records]
    if not measured:
        halves = any(step.problem.output.dtype == F16 for step in one.steps)
        return schedules["NHWC" if halves or device.kind == "cpu" else "NCHW"]

    def estimate(side: int) -> float:
        # Layers were sampled in proportion to their cost, so each one's pace counts the same.
        pace = sum(records[pair[side]].seconds / cost(pair[side], device) for pair in measured)
        return pace * sum(cost(step.problem, device) for step in (one, other)[side].steps)

    return (one, other)[min((0, 1), key=estimate)]
