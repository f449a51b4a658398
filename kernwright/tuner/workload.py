"""Tuning several problems on one budget."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from kernwright.core.errors import TuningError, UnsupportedError
from kernwright.core.problem import Problem
from kernwright.tuner.budget import Budget
from kernwright.tuner.measure.runner import Runner
from kernwright.tuner.progress import progress_bar
from kernwright.tuner.session import Session, TuneResult


def tune_workload(
    problems: Sequence[Problem],
    runner: Runner,
    budget: Budget,
    seed: int = 0,
    retune: bool = False,
    show_progress: bool = True,
) -> Iterator[tuple[Problem, TuneResult | TuningError | None]]:
    """Tunes each distinct problem once, the costliest first. One that the time did not reach gets None.

    `trials` are for each problem. `seconds` are for all, and are shared out by the time that each is likely to take
    in the workload, after setting aside the least that a problem has been seen to need.
    """
    costs = {problem: count * problem.op.work(problem) for problem, count in Counter(problems).items()}
    waiting = sorted(costs, key=costs.__getitem__, reverse=True)
    least = 2.0
    for position, problem in enumerate(waiting):
        left, rest = budget.seconds_left, waiting[position:]
        if left <= 0 < position:
            yield problem, None
            continue
        spare = max(left - least * len(rest), 0)
        share = max(min(least, left), 1e-3) + spare * costs[problem] / sum(costs[other] for other in rest)
        own = Budget(budget.trials, None if budget.seconds is None else share)
        try:
            with progress_bar(f"{position + 1}/{len(waiting)} {problem.config_id}", show_progress) as progress:
                outcome: TuneResult | TuningError = Session(problem, runner, own, seed, progress).run(retune)
        except TuningError as error:
            outcome = error
        except UnsupportedError as error:
            outcome = TuningError(str(error))
        least = min(least, time.monotonic() - own.started) if isinstance(outcome, TuneResult) and position else least
        least = max(least, 0.5)
        yield problem, outcome
