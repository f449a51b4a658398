"""What the trials of one problem on one device say."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kernwright.algorithms.variants import ALGORITHM
from kernwright.core.digest import canonical_json
from kernwright.core.records import Trial
from kernwright.core.space import Config
from kernwright.core.units import duration_text
from kernwright.report.formats import time_text
from kernwright.report.survey import Summary
from kernwright.report.wording import count_text, gain_text, knobs_text, printable, share_text
from kernwright.store.database import Database
from kernwright.store.entries import StoredCeilings

_REASON_SHOWN = 300


class Failure(NamedTuple):
    """The trials that failed in one way, with the first as an example."""

    status: str
    trials: int
    config: Config
    reason: str


class Effect(NamedTuple):
    knob: str
    #: The share of the variance of the log times that goes with this knob, beyond what chance would give.
    #: None where there are too few trials to tell.
    importance: float | None
    #: Each value with the best time that it reached, the fastest first.
    values: list[tuple[Any, float]]


@dataclass(frozen=True)
class Explanation:
    config_id: str
    device: str
    #: None if every candidate failed, or if tuning was killed.
    summary: Summary | None
    ceilings: StoredCeilings | None
    #: The latest of each config under one driver, oldest first.
    trials: list[Trial]
    sources: dict[str, str]

    @cached_property
    def failures(self) -> list[Failure]:
        failed = [trial for trial in self.trials if trial.status != "ok"]
        first = {trial.status: trial for trial in reversed(failed)}
        counts = Counter(trial.status for trial in failed).most_common()
        return [Failure(status, count, first[status].config, first[status].reason) for status, count in counts]

    @cached_property
    def rivals(self) -> list[tuple[Config, float]]:
        """The timed configs of the best algorithm. In another, a knob of the same name may mean something else."""
        timed = self._timed()
        best = self.summary.record.config if self.summary else min(timed, key=lambda own: own[1], default=({}, 0))[0]
        return [(config, seconds) for config, seconds in timed if config.get(ALGORITHM) == best.get(ALGORITHM)]

    @cached_property
    def effects(self) -> list[Effect]:
        """Of the knobs that were tried at several values, the most important first."""
        knobs = dict.fromkeys(knob for config, _ in self.rivals for knob in config)
        found = (_effect(knob, self._timed() if knob == ALGORITHM else self.rivals) for knob in knobs)
        return sorted(
            (effect for effect in found if len(effect.values) > 1), key=lambda effect: -(effect.importance or 0)
        )

    def facts(self) -> list[tuple[str, str]]:
        failed = sum(failure.trials for failure in self.failures)
        tried = ("trials", f"{len(self.trials):,}, of which {failed:,} failed" if self.trials else "none is stored")
        if self.summary is None:
            return [("winner", "none: tuning ended without one"), tried]
        summary, record, ceilings = self.summary, self.summary.record, self.ceilings
        default = f"the default's {duration_text(record.default_seconds)}, a gain of {gain_text(summary.gain)}"
        bandwidth = share_text(summary.bandwidth, ceilings and ceilings.bandwidth, "B")
        cached = ceilings and summary.bandwidth > ceilings.bandwidth
        arithmetic = ("arithmetic", share_text(summary.flops, ceilings and ceilings.flops, "FLOP"))
        return [
            ("winner", knobs_text(record.config)),
            ("time", f"{duration_text(record.seconds)}; " + (default if summary.gain else "the default failed")),
            ("bandwidth", bandwidth + (" (a cache holds some of the data)" if cached else "")),
            *([arithmetic] if summary.flops else []),
            tried,
            ("state", printable(": ".join(filter(None, (summary.validity.state, summary.validity.reason))))),
            ("tuned", f"{time_text(record.created)}, with {printable(record.driver)}"),
        ]

    def failure_rows(self) -> list[tuple[str, ...]]:
        return [
            (own.status, f"{own.trials:,}", knobs_text(own.config), printable(own.reason[:_REASON_SHOWN]))
            for own in self.failures
        ]

    def effect_rows(self) -> list[tuple[str, ...]]:
        return [
            (printable(knob), "too few trials" if importance is None else f"{importance:.0%}", _values_text(values))
            for knob, importance, values in self.effects
        ]

    def to_json(self) -> dict[str, Any]:
        summary, ceilings = self.summary, self.ceilings
        return {
            **(summary.to_json() if summary else {"config_id": self.config_id, "device": self.device, "config": None}),
            "bandwidth": summary and summary.bandwidth,
            "flops": summary and summary.flops,
            "bandwidth_share": summary and ceilings and summary.bandwidth / ceilings.bandwidth,
            "flops_share": summary and ceilings and summary.flops / ceilings.flops,
            "ceilings": ceilings and {"bandwidth": ceilings.bandwidth, "flops": ceilings.flops},
            "failures": [failure._asdict() for failure in self.failures],
            "knobs": [effect._asdict() for effect in self.effects],
        }

    def _timed(self) -> list[tuple[Config, float]]:
        return [(trial.config, trial.seconds) for trial in self.trials if trial.seconds]


def explain(
    database: Database,
    config_id: str,
    device: str,
    summary: Summary | None,
    ceilings: Callable[[], StoredCeilings | None],
) -> Explanation:
    """`ceilings` is called only if there is a winner to hold against them."""
    with database.reading() as tables:
        trials = tables.trials(config_id, device)
        sources = tables.build(summary.record).sources if summary else {}
    driver = summary.record.driver if summary else trials[-1].driver if trials else ""
    latest = {canonical_json(trial.config): trial for trial in trials if trial.driver == driver}
    in_order = sorted(latest.values(), key=lambda trial: trial.created)
    return Explanation(config_id, device, summary, ceilings() if summary else None, in_order, sources)


def _effect(knob: str, timed: Iterable[tuple[Config, float]]) -> Effect:
    groups: dict[str, tuple[Any, list[float]]] = {}
    for config, seconds in timed:
        groups.setdefault(canonical_json(config.get(knob)), (config.get(knob), []))[1].append(seconds)
    values = sorted(((value, min(times)) for value, times in groups.values()), key=lambda own: own[1])
    return Effect(knob, _explained([[*map(math.log, times)] for _, times in groups.values()]), values)


def _explained(groups: Sequence[Sequence[float]]) -> float | None:
    """The adjusted R² of the groups' means. Unadjusted, a knob would matter just for having many values."""
    every = [value for group in groups for value in group]
    if len(every) < 2 * len(groups):
        return None
    if not (total := statistics.variance(every)):
        return 0.0
    within = sum(statistics.pvariance(group) * len(group) for group in groups) / (len(every) - len(groups))
    return max(0.0, 1 - within / total)


def _values_text(values: Sequence[tuple[Any, float]], most: int = 8) -> str:
    shown = [f"{value}: {duration_text(seconds)}" for value, seconds in values[:most]]
    rest = [f"and {count_text(len(values) - most, 'slower value')}"] if len(values) > most else []
    return printable(", ".join([*shown, *rest]))
