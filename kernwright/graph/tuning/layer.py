"""One distinct layer of a network that is being tuned."""

import math
from collections import deque
from dataclasses import dataclass

from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import canonical_json
from kernwright.core.errors import TuningError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Trial
from kernwright.core.space import Config
from kernwright.runtime.choice import lenders, without_barred
from kernwright.runtime.executor import Executor
from kernwright.store.binaries import Overlay
from kernwright.store.database import Database
from kernwright.tuner.history import current_trials, generator_of, why_all_failed
from kernwright.tuner.measure.runner import Measurement
from kernwright.tuner.session import TuneResult
from kernwright.tuner.strategy.shared import Options

_LOANS = 3
#: A stored trial that beat the present variant by this much lost its place only to an interruption.
_WORTH_A_RETRY = 0.95


@dataclass(eq=False)
class Contender:
    """A variant that is loaded in its layer's place."""

    config: Config
    plan: Plan
    binaries: Overlay
    executor: Executor
    #: At the pace that the device had when tuning began.
    seconds: float = math.inf
    verified: bool = False


class TunedLayer:
    def __init__(self, number: int, problem: Problem, count: int, device: DeviceInfo) -> None:
        self.number, self.problem, self.count = number, problem, count
        self.variants = without_barred(Variants(problem, device))
        #: What ran before tuning, and the fastest so far. The form of a block that is not in use starts with neither.
        self.first: Contender | None = None
        self.best: Contender | None = None
        self.was_in_use = False
        self.trials: dict[str, Trial] = {}
        #: Configs to try before any that the search proposes.
        self.openings: deque[Config] = deque()
        self.in_flight = self.searched = 0
        self.load_seconds = self.job_seconds = 0.0
        self._options: dict[str, Options] = {}
        # Earlier runs timed the layer at another pace, or by itself. Its trials stay on their scale.
        self._scale = 1.0

    @property
    def seconds(self) -> float:
        return self.best.seconds if self.best else math.inf

    @property
    def options(self) -> list[Options]:
        return list(self._options.values())

    @property
    def goal(self) -> float:
        """The fastest result so far, as the search counts."""
        return math.log(self.best.seconds / self.first.seconds) if self.first and self.best else 0.0

    def resume(self, database: Database, start: Config) -> None:
        """`start` is the config that a load would choose."""
        self.trials = current_trials(self.variants, database)
        own, default = self.trials.get(canonical_json(start)), self.variants.default
        if self.first and own and own.seconds:
            self.first.verified, self._scale = True, own.seconds / self.first.seconds
        else:
            self.openings.append(start)
        if default != start and canonical_json(default) not in self.trials:
            self.openings.append(default)
        fastest = min(self.trials.values(), key=lambda trial: trial.seconds or math.inf, default=None)
        to_beat = _WORTH_A_RETRY * own.seconds if own and own.seconds else math.inf
        if fastest and (fastest.seconds or math.inf) < to_beat and fastest.config not in self.openings:
            self.openings.append(fastest.config)

    def list_options(self, database: Database) -> None:
        variants, by_algorithm = self.variants, dict[str, list[Config]]()
        for config in variants.configs():
            by_algorithm.setdefault(config[ALGORITHM], []).append(config)
        for guess in variants.starting_points():
            name, configs = guess[ALGORITHM], by_algorithm[guess[ALGORITHM]]
            doubts, usual = list(map(variants.doubt, configs)), name == variants.default[ALGORITHM]
            self._options[name] = Options(self.number, (self.problem.op.name, name), configs, doubts, guess, usual)
        for lender in lenders(self.problem, variants.device, database)[:_LOANS]:
            if loan := variants.nearest(lender.config):
                self._options[loan[ALGORITHM]].lend(loan)
        for config in (variants.default, *self.openings, *([self.first.config] if self.first else [])):
            options = self._options[config[ALGORITHM]]
            options.untried[options.index_of(config)] = False
        for trial in self.trials.values():
            self._tell(trial)

    def note(self, config: Config, plan_hash: str, measured: Measurement, seconds: float | None) -> Trial:
        """Ends a trial that was in flight."""
        self.in_flight -= 1
        device, samples = self.variants.device, tuple(self._scale * own for own in measured.samples)
        trial = Trial(
            *(self.problem.config_id, device.key, device.driver, config, plan_hash, measured.status),
            *(seconds and self._scale * seconds, samples, measured.reason[:4000], generator_of(self.variants)),
        )
        self.trials[canonical_json(config)] = trial
        self._tell(trial)
        return trial

    def _tell(self, trial: Trial) -> None:
        if self._options and self.first:
            ratio = trial.seconds and trial.seconds / (self._scale * self.first.seconds)
            self._options[trial.config[ALGORITHM]].tell(trial.config, ratio)

    def has_failed(self, config: Config) -> bool:
        trial = self.trials.get(canonical_json(config))
        return trial is not None and trial.status != "ok"

    def record(self, winner: Contender, final: bool = True) -> Record:
        device, default = self.variants.device, self.trials.get(canonical_json(self.variants.default))
        default_seconds = default.seconds / self._scale if default and default.seconds else None
        if winner.config == self.variants.default:
            default_seconds = winner.seconds
        own = (winner.config, winner.plan.hash, winner.seconds, default_seconds, len(self.trials) * final)
        return Record(self.problem.config_id, device.key, device.driver, *own)

    def outcome(self, winner: Contender | None) -> TuneResult | TuningError | None:
        """None if the time did not reach it."""
        if winner is None or not winner.verified:
            failed = self.trials and not any(trial.seconds for trial in self.trials.values())
            return TuningError(why_all_failed(self.variants, list(self.trials.values()))) if failed else None
        trials = sorted(self.trials.values(), key=lambda trial: trial.config != self.variants.default)
        return TuneResult(
            self.problem.config_id, winner.config, winner.seconds, self.record(winner).default_seconds, trials
        )
