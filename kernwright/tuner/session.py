"""The tuning loop for one problem on one device."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple

from kernwright.core.digest import canonical_json
from kernwright.core.errors import InvalidArgumentError, TuningError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Trial
from kernwright.core.space import Config
from kernwright.operators.variants import Variants
from kernwright.runtime.choice import is_current, lenders
from kernwright.runtime.database import Database
from kernwright.tuner.budget import Budget
from kernwright.tuner.fixture import shippable
from kernwright.tuner.history import current_trials, generator_of
from kernwright.tuner.rig import Measurement, Rig
from kernwright.tuner.strategy import Search

_FINALISTS = 5
_LOANS = 4
# The default stays unless it is beaten by this much, and by more than the noise.
_SMALLEST_WIN = 0.01

#: Is told the share of the budget that is spent, the number of trials, and the best time so far.
Watcher = Callable[[float, int, float], None]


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
    index: int
    plan: Plan
    started: float


class Session:
    def __init__(
        self, problem: Problem, rig: Rig, budget: Budget, seed: int = 0, watcher: Watcher | None = None
    ) -> None:
        self._problem, self._rig, self._budget, self._seed, self._watcher = problem, rig, budget, seed, watcher
        self._variants = Variants(problem, rig.info)
        self._database = Database()
        self._generator = generator_of(self._variants)
        self._trials: dict[str, Trial] = {}
        self._flights: dict[Future[Measurement], _Flight] = {}
        self._latencies: list[float] = []
        self._slowest_check = 0.0
        self._loaded = False

    def run(self, retune: bool = False) -> TuneResult:
        problem, device = self._problem, self._rig.info
        if not problem.output.size:
            return TuneResult(problem.config_id, dict(self._variants.default), 0.0, 0.0, [])
        if retune:
            self._database.set_aside(problem.config_id, device.key)
        self._trials = current_trials(self._variants, self._database)
        record = self._database.record(problem.config_id, device.key)
        settled = record if record and self._is_settled(record) else None
        earlier = len(self._trials)
        try:
            self._search(record)
            if settled is None or len(self._trials) > earlier:
                settled = self._final_round(record)
        except KeyboardInterrupt:
            self._rig.close()
            self._keep_best_so_far(settled)
            raise
        default_first = sorted(self._trials.values(), key=lambda trial: trial.config != self._variants.default)
        return TuneResult(problem.config_id, settled.config, settled.seconds, settled.default_seconds, default_first)

    def _is_settled(self, record: Record) -> bool:
        """Whether the record is current, and came from a final round over all of the trials that there are."""
        return (
            0 < record.trials >= len(self._trials) > 0
            and record.config in self._variants
            and is_current(record, self._variants.plan(record.config), self._rig.info)
        )

    def _search(self, record: Record | None) -> None:
        if self._default_trial() and not self._budget.wants_more(list(self._trials.values()), 0):
            return
        configs = self._variants.configs()
        index_of = {canonical_json(config): index for index, config in enumerate(configs)}
        search = Search(configs, self._seed)
        for key, trial in self._trials.items():
            search.tell(index_of[key], trial.seconds)
        proposals = self._proposals(search, index_of, record)
        while True:
            while self._has_room():
                with self._rig.host_work():
                    if (index := next(proposals, None)) is None:
                        break
                    self._start(index, configs[index], search)
                self._collect(configs, search, timeout=0)
            if not self._flights:
                return
            # The default, and the first right answer, are waited for whatever the time: there is no result without them.
            patient = any(flight.index == 0 for flight in self._flights.values())
            left = self._budget.seconds_left - self._final_seconds()
            if left <= 0 and not patient:
                self._rig.abandon()
                self._flights.clear()
                return
            self._collect(configs, search, timeout=0.2 if patient else min(left, 0.2))

    def _proposals(self, search: Search, index_of: dict[str, int], record: Record | None) -> Iterator[int]:
        """The default, then what won before and on similar problems, then each algorithm's guess, then the search."""
        variants = self._variants
        loans = [lender.config for lender in lenders(self._problem, self._rig.info, self._database)[:_LOANS]]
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
        return (
            len(self._flights) < self._rig.width
            and self._budget.wants_more(list(self._trials.values()), len(self._flights))
            and self._budget.seconds_left > latency + self._final_seconds()
        )

    def _start(self, index: int, config: Config, search: Search) -> None:
        try:
            plan = self._variants.plan(config)
        except InvalidArgumentError as error:
            self._note(config, "", Measurement("build_failed", reason=str(error)))
            search.tell(index, None)
            return
        self._load()
        self._flights[self._rig.submit(plan, self._deadline(), self._best_seconds())] = _Flight(
            index, plan, time.monotonic()
        )

    def _load(self) -> None:
        if not self._loaded:
            self._rig.load(shippable(self._problem))
            self._loaded = True

    def _collect(self, configs: list[Config], search: Search, timeout: float) -> None:
        for future in wait(self._flights, timeout, FIRST_COMPLETED).done:
            flight = self._flights.pop(future)
            search.tell(flight.index, self._note(configs[flight.index], flight.plan.hash, future.result()).seconds)
            # The first plans also waited for the workers and the reference.
            if len(self._trials) > self._rig.width and future.result().status == "ok":
                self._latencies.append(time.monotonic() - flight.started)
        if self._watcher:
            self._watcher(
                self._budget.fraction_spent(list(self._trials.values())), len(self._trials), self._best_seconds()
            )

    def _note(self, config: Config, plan_hash: str, measured: Measurement) -> Trial:
        device, seconds = self._rig.info, statistics.median(measured.samples) if measured.samples else None
        trial = Trial(
            *(self._problem.config_id, device.key, device.driver, config, plan_hash),
            *(measured.status, seconds, measured.samples, measured.reason[:4000], self._generator),
        )
        self._database.add(self._problem, device, trial)
        self._trials[canonical_json(config)] = trial
        self._slowest_check = max(self._slowest_check, measured.check_seconds)
        return trial

    def _default_trial(self) -> Trial | None:
        return self._trials.get(canonical_json(self._variants.default))

    def _ranked(self) -> list[Trial]:
        return sorted((trial for trial in self._trials.values() if trial.seconds), key=lambda trial: trial.seconds or 0)

    def _best_seconds(self) -> float:
        return min((trial.seconds for trial in self._trials.values() if trial.seconds), default=math.inf)

    def _deadline(self) -> float:
        """For one step on the device. Built-in kernels never hang, and the largest take a CPU driver long to compile."""
        op = self._problem.op
        unknown = 5 + (op.bytes_moved(self._problem) + op.flops(self._problem)) / 1e8
        return (60 if op.built_in else 5) + (10 * self._slowest_check or unknown)

    def _final_seconds(self) -> float:
        """The time to keep back for the final round and for caching the winner."""
        if self._budget.seconds is None:
            return 0.0
        best, caching = self._best_seconds(), 0.6 if self._rig.info.kind == "cpu" else 0.1
        return min(0.3 * self._budget.seconds, caching + 0.25 + (40 * best if best < math.inf else 0))

    def _final_round(self, record: Record | None) -> Record:
        """Checks and times the best few and the default afresh. A lucky sample wins nothing here."""
        default = self._variants.default
        while ranked := self._ranked():
            close = [trial for trial in ranked[:_FINALISTS] if (trial.seconds or 0) < 1.2 * (ranked[0].seconds or 0)]
            holders = [trial for trial in ranked if trial.config in (default, record and record.config)]
            configs = [trial.config for trial in {trial.uid: trial for trial in (*close, *holders)}.values()]
            plans = [self._variants.plan(config) for config in configs]
            self._load()
            results = self._rig.race(plans, self._deadline(), min(max(self._budget.seconds_left / 2, 0.1), 2.0))
            for config, plan, result in zip(configs, plans, results, strict=True):
                if result.status != "ok":
                    self._note(config, plan.hash, result)
            if all(result.status == "ok" for result in results):
                winner, seconds, default_seconds = _winner(
                    results, configs.index(default) if default in configs else None
                )
                settled = self._record(configs[winner], plans[winner].hash, seconds, default_seconds, len(self._trials))
                self._rig.keep(plans[winner])
                return settled
        raise TuningError(self._why_all_failed())

    def _keep_best_so_far(self, settled: Record | None) -> None:
        """Records the best trial without a final round, which the next call will run."""
        ranked, default = self._ranked(), self._default_trial()
        if ranked and (best := ranked[0]).seconds and (settled is None or best.seconds < 0.95 * settled.seconds):
            self._record(best.config, best.plan_hash, best.seconds, default.seconds if default else None, 0)

    def _record(
        self, config: Config, plan_hash: str, seconds: float, default_seconds: float | None, trials: int
    ) -> Record:
        device = self._rig.info
        record = Record(
            self._problem.config_id, device.key, device.driver, config, plan_hash, seconds, default_seconds, trials
        )
        self._database.add(self._problem, device, record)
        return record

    def _why_all_failed(self) -> str:
        counts = Counter(trial.status for trial in self._trials.values())
        examples = {trial.status: trial for trial in reversed(self._trials.values())}
        lines = [
            f"  {counts[status]} {status}, such as {trial.config}: {trial.reason}" for status, trial in examples.items()
        ]
        return "\n".join([f"every candidate that was tried for {self._problem.config_id} failed:", *lines])


def _winner(results: list[Measurement], default: int | None) -> tuple[int, float, float | None]:
    """The winner's position and time, and the default's time."""
    medians = [statistics.median(result.samples) for result in results]
    fastest = medians.index(min(medians))
    if default is None:
        return fastest, medians[fastest], None
    gains = [usual / tuned - 1 for usual, tuned in zip(results[default].samples, results[fastest].samples, strict=True)]
    gain = statistics.median(gains)
    # About two standard errors of the median.
    noise = 3.7 * statistics.median(abs(each - gain) for each in gains) / len(gains) ** 0.5
    winner = fastest if gain > max(_SMALLEST_WIN, noise) else default
    return winner, medians[winner], medians[default]
