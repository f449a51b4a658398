"""The tuning loop for one problem on one device."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernwright.algorithms.variants import Variants
from kernwright.core.digest import canonical_json
from kernwright.core.errors import DatabaseError, InvalidArgumentError, TuningError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Trial
from kernwright.core.space import Config
from kernwright.core.units import duration_text
from kernwright.runtime.choice import is_current, lenders, without_barred
from kernwright.store.database import Database
from kernwright.tuner import finals
from kernwright.tuner.budget import Budget
from kernwright.tuner.foreign import ForeignOp, explained
from kernwright.tuner.history import current_trials, generator_of, refusal_hash, why_all_failed
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.runner import Measurement, Runner
from kernwright.tuner.pace import Pace
from kernwright.tuner.progress import Progress, no_progress
from kernwright.tuner.strategy import Search

_LOANS = 4
# A call that has measured nothing yet may run over by this long, so that calling again always gets further.
_OVERTIME = 2.0
# For what a run needs besides itself: a CPU driver's last compiling, and the comparison.
_SPARE_SECONDS = 3


@dataclass(frozen=True)
class TuneResult:
    """The winner and the default, as timed in the final round, and every trial that counts. The default is first."""

    config_id: str
    config: Config
    seconds: float
    #: None if the default failed.
    default_seconds: float | None
    trials: list[Trial]


class _Flight(NamedTuple):
    #: None for the yardstick.
    position: int | None
    plan: Plan
    started: float


class Session:
    def __init__(
        self, problem: Problem, runner: Runner, budget: Budget, seed: int = 0, progress: Progress = no_progress
    ) -> None:
        self._problem, self._runner, self._budget, self._seed, self._show = problem, runner, budget, seed, progress
        self._variants = without_barred(Variants(problem, runner.info))
        self._database = Database.of(runner.info)
        self._generator = generator_of(self._variants)
        self._trials: dict[str, Trial] = {}
        self._flights: dict[Future[Measurement], _Flight] = {}
        self._latencies: list[float] = []
        self._slowest_check = 0.0
        self._source: Problem | Fixture = problem
        self._loaded = False
        self._measured = 0
        self._pace = Pace()

    def run(self, retune: bool = False) -> TuneResult:
        problem, device = self._problem, self._runner.info
        if not problem.output.size:
            return TuneResult(problem.config_id, dict(self._variants.default), 0.0, 0.0, [])
        _ = self._variants.default  # Refuses what the device cannot run, before any reference is computed.
        verified_by = None
        if not problem.op.built_in:
            # A worker can make a built-in operator's data itself, but cannot call a user's reference.
            self._source = _fixture(problem)
            verified_by = self._generator = self._source.mark()
        if retune:
            self._database.set_aside(problem.config_id, device.key)
        self._trials = current_trials(self._variants, self._database, verified_by)
        record = self._database.record(problem.config_id, device.key)
        current = record if record and self._is_current(record) else None
        try:
            self._search(record)
            # The record stands only if it came from a final round over all of the trials that there are.
            covered = current and not self._measured and current.trials >= len(self._trials) > 0
            settled = current if current and covered else self._final_round(record)
        except BaseException:
            with contextlib.suppress(DatabaseError):
                self._keep_best_so_far(current)
            if self._flights:
                self._runner.abandon(at_once=True)
            raise
        default_first = sorted(self._trials.values(), key=lambda trial: trial.config != self._variants.default)
        return TuneResult(problem.config_id, settled.config, settled.seconds, settled.default_seconds, default_first)

    def _is_current(self, record: Record) -> bool:
        try:
            return record.config in self._variants and is_current(
                record, self._variants.plan(record.config), self._runner.info, self._database
            )
        except InvalidArgumentError:
            return False

    def _search(self, record: Record | None) -> None:
        if self._default_trial() and not self._budget.wants_more(list(self._trials.values()), 0):
            return
        configs = self._variants.configs()
        index_of = {canonical_json(config): index for index, config in enumerate(configs)}
        search = Search(configs, self._seed, list(map(self._variants.doubt, configs)))
        for key, trial in self._trials.items():
            search.tell(index_of[key], trial.seconds)
        proposals = self._proposals(search, index_of, record)
        while True:
            while self._has_room():
                with self._runner.host_work():
                    if self._time_yardstick():
                        continue
                    if (index := next(proposals, None)) is None:
                        break
                    self._start(index, configs[index], search)
                self._collect(configs, search, timeout=0)
            if not self._flights:
                return
            if (left := self._seconds_to_wait()) <= 0:
                self._runner.abandon()
                self._flights.clear()
                return
            self._collect(configs, search, timeout=min(left, 0.2))

    def _seconds_to_wait(self) -> float:
        """For the trials in flight. There is no result without the default's trial, or without one right answer."""
        if not self._default_trial() or self._best_seconds() == math.inf:
            return math.inf
        return self._budget.seconds_left + (-self._final_seconds() if self._measured else _OVERTIME)

    def _proposals(self, search: Search, index_of: dict[str, int], record: Record | None) -> Iterator[int]:
        """The default, then what won before and on similar problems, then each algorithm's guess, then the search."""
        variants = self._variants
        loans = [lender.config for lender in lenders(self._problem, self._runner.info, self._database)[:_LOANS]]
        similar = map(variants.nearest, [record.config, *loans] if record else loans)
        guesses = [variants.default, *filter(None, similar), *variants.starting_points()]
        sweep = self._budget.seconds is None and (self._budget.trials or 0) >= len(index_of)
        for key in dict.fromkeys([*map(canonical_json, guesses), *(index_of if sweep else ())]):
            if key not in self._trials:
                search.reserve(index_of[key])
                yield index_of[key]
        while not sweep and (index := search.ask()) is not None:
            yield index

    def _has_room(self) -> bool:
        if not self._default_trial() and not self._flights:
            return True
        latency = statistics.median(self._latencies[-16:]) if self._latencies else 0.0
        needed = latency + self._final_seconds() if self._measured or self._flights else 0.0
        return (
            len(self._flights) < self._runner.width
            and self._budget.wants_more(list(self._trials.values()), len(self._flights))
            and self._budget.seconds_left > needed
        )

    def _start(self, index: int, config: Config, search: Search) -> None:
        try:
            plan = self._variants.plan(config)
        except InvalidArgumentError as error:
            self._note(config, refusal_hash(error), Measurement("build_failed", reason=str(error)))
            search.tell(index, None)
            return
        self._submit(index, plan, self._best_seconds() * self._pace.slowdown)

    def _time_yardstick(self) -> bool:
        """It is the default."""
        default = self._default_trial()
        if not (default and default.seconds and self._pace.take_turn(default.seconds)):
            return False
        self._submit(None, self._variants.plan(default.config), math.inf)
        return True

    def _submit(self, index: int | None, plan: Plan, to_beat: float) -> None:
        self._load()
        self._flights[self._runner.submit(plan, self._deadline(), to_beat)] = _Flight(index, plan, time.monotonic())

    def _load(self) -> None:
        if not self._loaded:
            with self._database.writing():
                pass  # One that cannot be written is found out before any process starts.
            self._runner.load(self._source)
            self._loaded = True

    def _collect(self, configs: list[Config], search: Search, timeout: float) -> None:
        for future in wait(self._flights, timeout, FIRST_COMPLETED).done:
            flight = self._flights.pop(future)
            if flight.position is None:
                self._pace.note(future.result())
                continue
            trial = self._note(configs[flight.position], flight.plan.hash, self._pace.corrected(future.result()))
            search.tell(flight.position, trial.seconds)
            # The first plans also waited for the workers and the reference.
            if self._measured > self._runner.width and future.result().status == "ok":
                self._latencies.append(time.monotonic() - flight.started)
        best = f", best {duration_text(self._best_seconds())}" if self._ranked() else ""
        self._show(self._budget.fraction_spent(list(self._trials.values())), f"{len(self._trials)} trials{best}")

    def _note(self, config: Config, plan_hash: str, measured: Measurement) -> Trial:
        device, seconds = self._runner.info, statistics.median(measured.samples) if measured.samples else None
        reason = measured.reason
        if measured.status == "build_failed":
            reason = explained(self._problem, self._runner.info, config, reason)
        trial = Trial(
            *(self._problem.config_id, device.key, device.driver, config, plan_hash),
            *(measured.status, seconds, measured.samples, reason[:4000], self._generator),
        )
        self._database.add(self._problem, device, trial)
        self._trials[canonical_json(config)] = trial
        self._measured += 1
        self._slowest_check = max(self._slowest_check, measured.check_seconds)
        return trial

    def _default_trial(self) -> Trial | None:
        return self._trials.get(canonical_json(self._variants.default))

    def _ranked(self) -> list[Trial]:
        return sorted((trial for trial in self._trials.values() if trial.seconds), key=lambda trial: trial.seconds or 0)

    def _best_seconds(self) -> float:
        return min((trial.seconds for trial in self._trials.values() if trial.seconds), default=math.inf)

    def _deadline(self) -> float:
        """For one step on the device. Built-in kernels never hang, and a CPU driver is slow to launch large ones."""
        op = self._problem.op
        if isinstance(op, ForeignOp) and op.timeout:
            return _SPARE_SECONDS + op.timeout
        unknown = 5 + (op.bytes_moved(self._problem) + op.flops(self._problem)) / (1e8 if op.built_in else 1e7)
        return (60 if op.built_in else _SPARE_SECONDS) + (10 * self._slowest_check or unknown)

    def _final_seconds(self) -> float:
        """The time to keep back for the final round and for caching the winner."""
        if self._budget.seconds is None:
            return 0.0
        best, default = self._best_seconds(), self._default_trial()
        running = (30 * best if best < math.inf else 0) + finals.running_time([default] if default else [])
        return min(0.3 * self._budget.seconds, (0.85 if self._runner.info.kind == "cpu" else 0.35) + running)

    def _final_round(self, record: Record | None) -> Record:
        """Checks and times the best few and the default afresh. A lucky sample wins nothing here."""
        default = self._variants.default
        while ranked := self._ranked():
            holders = [default, record.config] if record else [default]
            configs = [trial.config for trial in finals.finalists(ranked, holders, max(self._budget.seconds_left, 0.5))]
            plans = [self._variants.plan(config) for config in configs]
            self._load()
            results = self._runner.race(plans, self._deadline(), min(max(self._budget.seconds_left / 2, 0.1), 2.0))
            for config, plan, result in zip(configs, plans, results, strict=True):
                if result.status != "ok":
                    self._note(config, plan.hash, result)
            if all(result.status == "ok" for result in results):
                winner, seconds, default_seconds = finals.winner(
                    results, configs.index(default) if default in configs else None
                )
                settled = self._record(configs[winner], plans[winner].hash, seconds, default_seconds, len(self._trials))
                self._runner.keep(plans[winner])
                return settled
        if record and canonical_json(record.config) in self._trials:
            # The last winner has failed too, and must not go on being served as tuned.
            with self._database.writing() as tables:
                tables.drop_record(record)
            Database.changes += 1
        raise TuningError(why_all_failed(self._variants, list(self._trials.values())))

    def _keep_best_so_far(self, current: Record | None) -> None:
        """Records the best trial without a final round, which the next call will run. A better record is kept."""
        ranked, default = self._ranked(), self._default_trial()
        own = self._trials.get(canonical_json(current.config)) if current else None
        to_beat = 0.95 * current.seconds if current and (own is None or own.seconds) else math.inf
        if ranked and (best := ranked[0]).seconds and best.seconds < to_beat:
            self._record(best.config, best.plan_hash, best.seconds, default.seconds if default else None, 0)

    def _record(
        self, config: Config, plan_hash: str, seconds: float, default_seconds: float | None, trials: int
    ) -> Record:
        device = self._runner.info
        record = Record(
            self._problem.config_id, device.key, device.driver, config, plan_hash, seconds, default_seconds, trials
        )
        self._database.add(self._problem, device, record)
        return record


def _fixture(problem: Problem) -> Fixture:
    fixture = Fixture.of(problem)
    if not np.isfinite(fixture.answers[0].expected).any():
        raise TuningError(
            f"the reference of {problem.op.name} gives no finite value on the tuning inputs, so it cannot tell right "
            "from wrong; give custom_op `tuning_inputs` that suit it"
        )
    return fixture
