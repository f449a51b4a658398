"""The search of all of a network's layers, in rounds: workers check candidates, and then the network times them."""

import functools
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from kernwright.backends.device import Device
from kernwright.core.device_info import Feature
from kernwright.core.errors import RefusedError, UnsupportedError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Trial
from kernwright.core.space import Config
from kernwright.graph.choices import choices_of
from kernwright.graph.compiling import compile_layers
from kernwright.graph.passes.blocks import blocks_of, steps_to_tune, with_blocks
from kernwright.graph.passes.lowering import Schedule
from kernwright.graph.tuning.contest import Contest
from kernwright.graph.tuning.layer import Contender, TunedLayer
from kernwright.graph.tuning.lifeline import Lifeline
from kernwright.graph.tuning.planner import Planner
from kernwright.graph.tuning.workbench import Workbench
from kernwright.runtime.choice import choose
from kernwright.store.binaries import Overlay
from kernwright.store.database import Database
from kernwright.tuner.budget import Budget
from kernwright.tuner.history import refusal_hash
from kernwright.tuner.measure.checking import Checked, Checkers, Job, Slot
from kernwright.tuner.measure.runner import Measurement
from kernwright.tuner.progress import Progress

#: Short rounds let each trial learn from more of those before it. Long ones keep the workers busier.
_ROUNDS, _SHORTEST_ROUND, _LONGEST_ROUND = 24, 1.0, 6.0
#: Test data that takes longer than this to set up stays with the worker that has it.
_CHEAP_LOAD_SECONDS = 0.5
#: Few loans are new kernels: together they take about as long to compile as this many trials.
_LOAN_TRIALS = 2
#: What a layer adds to the compiling of a persistent kernel.
_TRIALS_TO_JOIN = 0.15

_Entries = list[tuple[Problem, Trial | Record, Plan | None]]


class NetworkSearch:
    def __init__(self, schedule: Schedule, device: Device, seed: int, retune: bool) -> None:
        info, began = device.info, time.monotonic()
        self._device, self._database = device, Database.of(info)
        steps = [step for step in steps_to_tune(schedule, info) if step.problem.output.size]
        counts = Counter(step.problem for step in steps)
        self.layers = {own: TunedLayer(at, own, count, info) for at, (own, count) in enumerate(counts.items())}
        self._bench = Workbench(device, steps)
        self.contest = Contest(self._bench, self.layers.values())
        in_use = choices_of((step.problem for step in with_blocks(schedule, info).steps), info)
        if info.has(Feature.PERSISTENT_KERNELS):
            paused = time.monotonic()
            compile_layers(device, [choice.plan for choice in in_use.values()])
            began += time.monotonic() - paused  # Loading the network again will not take this time.
        starts = {own: self._loaded(own, *in_use[own][:2], {}) for own in counts if own in in_use}
        self.contest.time_newcomers(starts)
        for problem in starts:
            self.layers[problem].was_in_use = True
        #: About as long as it takes to load the network again.
        self.load_seconds = time.monotonic() - began
        with self._database.writing() as tables:  # One that cannot be written is found out before any process starts.
            ceilings = tables.ceilings().get(info.key)
            for problem in (own for own in counts if retune and own.op.built_in):
                tables.set_aside(problem.config_id, info.key)
        self._unread = [layer for layer in self.layers.values() if layer.problem.op.built_in]
        self._unread.sort(key=lambda layer: layer.count * layer.seconds if layer.best else 0)
        self._unlisted: list[TunedLayer] = []
        self._planner = Planner(list(self.layers.values()), list(blocks_of(schedule)), ceilings, seed)
        self._latencies: list[float] = []
        self._timing_seconds = 0.0

    def run(self, budget: Budget, lifeline: Lifeline, show: Progress) -> None:
        length = min(max((budget.seconds or math.inf) / _ROUNDS, _SHORTEST_ROUND), _LONGEST_ROUND)
        while self._unread and budget.seconds_left > 0:
            self._resume(self._unread.pop())
        with Checkers(self._device) as checkers:
            while budget.seconds_left > 0:
                had_news = bool(self._unlisted)
                checked = self._round(checkers, budget, length, show)
                began = time.monotonic()
                lifeline.run(functools.partial(self._judge, checked, began + budget.seconds_left))
                is_late = budget.seconds_left < self._latency + self._closing_seconds
                if is_late or not (checked or had_news or checkers.is_busy):
                    break
                self._planner.refresh()
                self._timing_seconds = time.monotonic() - began

    @property
    def _latency(self) -> float:
        return statistics.median(self._latencies[-20:]) if self._latencies else 0.0

    @property
    def _closing_seconds(self) -> float:
        """What the tuned network has yet to compile: its persistent kernels, or else the loans of unreached layers."""
        in_use = [own for own in self.layers.values() if own.was_in_use]
        if self._device.info.has(Feature.PERSISTENT_KERNELS):
            return _TRIALS_TO_JOIN * len(in_use) * self._latency
        return _LOAN_TRIALS * self._latency * any(own.best and not own.best.verified for own in in_use)

    def _resume(self, layer: TunedLayer) -> None:
        try:
            layer.resume(self._database, layer.first.config if layer.first else choose(layer.variants).config)
        except (UnsupportedError, RefusedError):  # It is a form of a block that the device cannot run.
            return
        self._unlisted.insert(0, layer)

    def _round(self, checkers: Checkers, budget: Budget, length: float, show: Progress) -> list[Checked]:
        """A CPU waits for its last jobs, which would disturb the timing. A GPU waits only so long for a straggler."""
        now, checked = time.monotonic(), list[Checked]()
        end = now + budget.seconds_left - self._timing_seconds - self._closing_seconds
        last_start = min(now + length, end - self._latency)
        if self._device.info.kind != "cpu":
            end = min(end, last_start + max(2 * self._latency, length / 2))
        while (now := time.monotonic()) < end:
            for slot in checkers.idle if now < last_start else ():
                self._start(checkers, slot, budget)
            if self._unlisted and now < last_start:
                self._unlisted.pop().list_options(self._database)
            elif not checkers.is_busy:
                break
            for result in checkers.collect(0 if self._unlisted and now < last_start else min(end - now, 0.25)):
                self._receive(result)
                checked.append(result)
            show(self._share_done(budget), f"{sum(len(own.trials) for own in self.layers.values())} trials")
        return checked

    def _share_done(self, budget: Budget) -> float:
        return statistics.fmean(budget.fraction_spent(list(own.trials.values())) for own in self.layers.values())

    def _start(self, checkers: Checkers, slot: Slot, budget: Budget) -> None:
        elsewhere = {held for other in checkers.slots for held in other.held} - slot.held

        def is_at_hand(layer: TunedLayer) -> bool:
            return layer.problem.config_id not in elsewhere or 0 < layer.load_seconds < _CHEAP_LOAD_SECONDS

        def is_worth_loading(layer: TunedLayer) -> bool:
            return 0 < 5 * layer.load_seconds < budget.seconds_left

        if job := self._planner.next_job(budget, is_at_hand) or self._planner.next_job(budget, is_worth_loading):
            layer, config = job
            layer.in_flight += 1
            checkers.start(slot, Job(layer.problem, config, self._device.info))

    def _receive(self, result: Checked) -> None:
        """A trial that has failed is finished, and is stored before anything can interrupt the round."""
        self._note_costs(self.layers[result.job.problem], result)
        if result.outcome.status != "ok":
            self._database.add_all(self._device.info, [self._failure(result)])

    def _failure(self, result: Checked) -> tuple[Problem, Trial, None]:
        layer, outcome = self.layers[result.job.problem], result.outcome
        plan_hash = result.plan.hash if result.plan else refusal_hash(Exception(outcome.reason))
        return layer.problem, layer.note(result.job.config, plan_hash, outcome, None), None

    def _judge(self, results: Sequence[Checked], deadline: float, device: Device) -> None:
        """Times what was found right, and stores those trials. It notes none before the device's last answer."""
        if device is not self._bench.device:
            self._move_to(device)
        passed: dict[Problem, list[Contender]] = defaultdict(list)
        refused: list[Checked] = []
        for result in results:
            layer = self.layers[result.job.problem]
            if result.outcome.status == "ok" and result.plan:
                try:
                    contender = self._contender(layer, result, result.plan)
                except RefusedError as error:
                    refused.append(result._replace(outcome=Measurement("launch_failed", reason=str(error))))
                else:
                    passed[layer.problem].append(contender)
        self._database.add_all(device.info, [*self._timed(passed, deadline), *map(self._failure, refused)])

    def _move_to(self, device: Device) -> None:
        self._bench.set_up(device)
        for problem, layer in self.layers.items():
            for own in filter(None, {layer.first, layer.best}):
                own.executor = self._bench.load(problem, own.plan, own.binaries)
            if layer.best:
                self._bench.install(problem, layer.best.executor, layer.best.binaries)

    def _note_costs(self, layer: TunedLayer, result: Checked) -> None:
        layer.load_seconds = max(layer.load_seconds, result.load_seconds)
        if not layer.first or result.job.config != layer.first.config:  # That one was compiled before.
            layer.job_seconds = statistics.fmean([layer.job_seconds or result.seconds, result.seconds])
            self._latencies.append(result.seconds)

    def _contender(self, layer: TunedLayer, result: Checked, plan: Plan) -> Contender:
        known = layer.first if layer.first and layer.first.config == result.job.config else None
        contender = known or self._loaded(layer.problem, result.job.config, plan, result.binaries)
        contender.verified = True
        return contender

    def _loaded(self, problem: Problem, config: Config, plan: Plan, built: dict[str, bytes]) -> Contender:
        binaries = Overlay(built)
        return Contender(config, plan, binaries, self._bench.load(problem, plan, binaries))

    def _timed(self, passed: dict[Problem, list[Contender]], deadline: float) -> _Entries:
        layers, contest = self.layers, self.contest
        contest.time_newcomers({problem: some[0] for problem, some in passed.items() if not layers[problem].best})
        challengers = {
            problem: [own for own in some if own is not layers[problem].first] for problem, some in passed.items()
        }
        ratios = contest.hold({problem: some for problem, some in challengers.items() if some}, deadline)
        entries: _Entries = []
        for problem, some in passed.items():
            layer = layers[problem]
            if layer.best and not layer.best.verified:  # It was wrong, so any right variant is better.
                contest.promote(problem, min(some, key=lambda own: own.seconds))
            for own in some:
                spread = ratios.get(own, [1.0])
                samples = tuple(own.seconds * ratio / statistics.median(spread) for ratio in spread)
                entries.append(
                    (problem, layer.note(own.config, own.plan.hash, Measurement("ok", samples), own.seconds), None)
                )
        return entries
