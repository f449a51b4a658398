"""Which layout a network runs in. The tuning records of its layers say that, so nothing else is stored."""

from collections.abc import Mapping
from typing import NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F16
from kernwright.core.problem import Problem
from kernwright.graph.choices import records_of
from kernwright.graph.passes.blocks import blocks_of
from kernwright.graph.passes.lowering import Schedule
from kernwright.operators.block_tensor_cores import pays_on_tensor_cores

#: A layout may cost a few copies of inputs and outputs. One that needs more does not suit the network, as NCHW does not
#: suit convolutions between linear layers.
_COPIES_AT_THE_ENDS = 3


class Twins(NamedTuple):
    """A layer in each of two layouts."""

    one: Problem
    other: Problem


def twins_of(one: Schedule, other: Schedule) -> list[Twins]:
    """The layers that the layout matters to, in the order in which they run."""
    problems = {step.node: step.problem for step in other.steps if step.node}
    pairs = (Twins(step.problem, problems[step.node]) for step in one.steps if step.node and step.node in problems)
    return [pair for pair in pairs if pair.one != pair.other]


def remembered(schedules: Mapping[str, Schedule], device: DeviceInfo) -> Schedule:
    """Only the layout that won is tuned, so it has more records. Failing that, the faster, or else the better guess."""
    if len(schedules) == 1:
        return next(iter(schedules.values()))
    one, other = schedules.values()
    records = records_of((step.problem for step in (*one.steps, *other.steps)), device)
    lead = sum((pair.one in records) - (pair.other in records) for pair in set(twins_of(one, other)))
    if lead:
        return one if lead > 0 else other
    if all(step.problem in records for step in (*one.steps, *other.steps)):
        return min(one, other, key=lambda own: sum(records[step.problem].seconds for step in own.steps))
    halves = any(step.problem.output.dtype == F16 for step in one.steps)
    integers = any(step.problem.op.name == "integer_conv2d" for step in one.steps)
    fuses = (pays_on_tensor_cores(block.fused.problem, device) for block in blocks_of(schedules["NHWC"]))
    guess = schedules["NHWC" if halves or integers or device.kind == "cpu" or any(fuses) else "NCHW"]
    shortest = min(one, other, key=lambda own: len(own.steps))
    return shortest if len(guess.steps) - len(shortest.steps) > _COPIES_AT_THE_ENDS else guess
