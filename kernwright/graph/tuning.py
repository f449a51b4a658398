"""Tunes a network: a sample of its layers in both layouts, then every layer in the one that won."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import TuningError
from kernwright.core.problem import Problem
from kernwright.graph.choices import records_of
from kernwright.graph.layouts import Twins, cost, faster, twins_of
from kernwright.graph.lowering import Schedule
from kernwright.tuner.budget import Budget
from kernwright.tuner.rig import Rig
from kernwright.tuner.session import TuneResult
from kernwright.tuner.workload import tune_workload

#: None if the time ran out before the layer's turn.
Outcome: TypeAlias = TuneResult | TuningError | None

_COMPARING_SHARE = 0.25
_MOST_SAMPLES = 12
#: The least time in which a search gets past its starting points.
_SAMPLE_SECONDS = {"cpu": 5.0, "gpu": 2.0, "accelerator": 2.0}


def compare_layouts(
    schedules: Mapping[str, Schedule], rig: Rig, budget: Budget, seed: int = 0, retune: bool = False
) -> Schedule:
    """Gives each sampled layer the same time in either layout, and returns the schedule that came out faster."""
    if len(schedules) == 1:
        return next(iter(schedules.values()))
    device, each = rig.info, _SAMPLE_SECONDS[rig.info.kind]
    share = Budget(seconds=budget.seconds and _COMPARING_SHARE * budget.seconds)
    count = int(min(_MOST_SAMPLES, (share.seconds or math.inf) / (2 * each)))
    problems = [step.problem for schedule in schedules.values() for step in schedule.steps]
    known = {} if retune else records_of(problems, device)
    pairs = sample(twins_of(*schedules.values()), count, device)
    # Large references overrun their time. A sample that is cut short should still span the network.
    for pair in (*pairs[1::3], *pairs[2::3], *pairs[::3]):
        if not all(problem in known for problem in pair) and share.seconds_left > each:
            for problem in pair:
                own = Budget(budget.trials, None if budget.seconds is None else each)
                list(tune_workload([problem], rig, own, seed, retune))
    return faster(schedules, records_of(problems, device), device)


def sample(pairs: list[Twins], count: int, device: DeviceInfo) -> list[Twins]:
    """The layers that would be running at evenly spaced moments of a run: large and small planes get their share."""
    ends = list(itertools.accumulate(cost(pair.one, device) for pair in pairs))
    moments = ((at + 0.5) * ends[-1] / count for at in range(count if pairs else 0))
    return list(dict.fromkeys(pairs[bisect.bisect(ends, moment)] for moment in moments))


def tune_schedule(
    schedule: Schedule, rig: Rig, budget: Budget, seed: int = 0, retune: bool = False
) -> Iterator[tuple[Problem, Outcome]]:
    return tune_workload([step.problem for step in schedule.steps], rig, budget, seed, retune)
