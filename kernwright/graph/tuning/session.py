"""Tuning one network: its layout, its layers, and last the whole of it against what it was before."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernwright.backends.device import Device, LinkLostError
from kernwright.core.errors import DatabaseError, TuningError
from kernwright.core.problem import Problem
from kernwright.graph.building import Loaded
from kernwright.graph.choices import remember
from kernwright.graph.network import Network
from kernwright.graph.passes.layouts import remembered
from kernwright.graph.passes.lowering import Schedule
from kernwright.graph.tuning.layer import Contender, TunedLayer
from kernwright.graph.tuning.layouts import faster_layout
from kernwright.graph.tuning.lifeline import Lifeline
from kernwright.graph.tuning.race import Race, race
from kernwright.graph.tuning.search import NetworkSearch
from kernwright.store.database import Database
from kernwright.tuner.budget import Budget
from kernwright.tuner.measure.runner import LocalRunner
from kernwright.tuner.progress import progress_bar
from kernwright.tuner.session import TuneResult
from kernwright.tuner.workload import tune_workload

#: If the network is slower with every winner, it is tried with those that gained this much, and then with none.
_CLEAR_GAIN = 1.08
_RACE_SECONDS, _FEWEST_RACE_RUNS = 1.5, 10
_LEAST_CUSTOM_SHARE = 0.2

Outcome = TuneResult | TuningError | None
_Winners = Mapping[TunedLayer, Contender]


@dataclass(frozen=True)
class TunedNetwork:
    schedule: Schedule
    #: None for a layer that the time did not reach, or whose winner was given up.
    outcomes: dict[Problem, Outcome]
    #: One run of the whole network, timed in turns.
    seconds_before: float
    seconds_after: float
    #: How many winners were given up because the network was slower with them.
    undone: int
    #: How many times as long as at first the same kernels took, at worst.
    slowest_pace: float


def tune_networks(
    networks: Sequence[Network], device: Device, budget: Budget, seed: int, retune: bool
) -> Iterator[TunedNetwork]:
    """They share the budget's seconds evenly, and those count from when all of them have been loaded."""
    with contextlib.closing(Lifeline(device)) as lifeline:
        try:
            loaded = [lifeline.run(functools.partial(_as_now_tuned, network)) for network in networks]
            whole = Budget(budget.trials, budget.seconds)
            for position, network in enumerate(networks):
                own = whole.share(1 / (len(networks) - position))
                yield _Session(network, loaded.pop(0), lifeline, own).run(seed, retune)
        except LinkLostError as error:
            raise error.ending_tuning() from None


def _as_now_tuned(network: Network, device: Device) -> Loaded:
    return Loaded.on(device, remembered(network.schedules, device.info))


class _Session:
    def __init__(self, network: Network, before: Loaded, lifeline: Lifeline, budget: Budget) -> None:
        self._network, self._before, self._lifeline, self._budget = network, before, lifeline, budget
        self._info, self._database = lifeline.info, Database.of(lifeline.info)
        #: About as long as the final timing takes, with its load.
        self._ending_seconds = 0.0

    def run(self, seed: int, retune: bool) -> TunedNetwork:
        """The layout that seemed faster may lose at the end. The one that stays then gets the rest of the budget."""
        network, budget = self._network, self._budget
        faster = self._lifeline.run(lambda own: faster_layout(network, self._before.moved_to(own), own, budget))
        tuned = self._tune(faster, seed, retune)
        in_use = remembered(network.schedules, self._info)
        if in_use is faster or budget.seconds_left < 2 * self._ending_seconds:
            return tuned
        return self._tune(in_use, seed, retune)

    def _tune(self, schedule: Schedule, seed: int, retune: bool) -> TunedNetwork:
        lifeline = self._lifeline
        search = lifeline.run(lambda own: NetworkSearch(schedule, own, seed, retune))
        layers = list(search.layers.values())
        custom = self._tune_custom(layers, seed, retune)
        with self._database.reading() as tables:
            found = (tables.record(layer.problem.config_id, self._info.key) for layer in layers)
            self._earlier = {own.config_id: (own, tables.build(own)) for own in found if own}
        racing = max(_FEWEST_RACE_RUNS * _total_seconds(layers), min(_RACE_SECONDS, self._budget.seconds_left / 50))
        self._ending_seconds = 1.5 * search.load_seconds + racing
        try:
            with progress_bar("Tuning") as show:
                search.run(self._budget.share(1, spare=self._ending_seconds), lifeline, show)
        except BaseException:
            with contextlib.suppress(DatabaseError):
                self._store(_winners(layers, 1), layers, final=False)
            raise
        winners, times = lifeline.run(functools.partial(self._settle, layers))
        outcomes = {layer.problem: layer.outcome(winners.get(layer)) for layer in layers} | custom
        undone = sum(
            winners.get(layer) is not best for layer, best in _winners(layers, 1).items() if best is not layer.first
        )
        return TunedNetwork(schedule, outcomes, *times, undone, search.contest.slowest_pace)

    def _tune_custom(self, layers: Sequence[TunedLayer], seed: int, retune: bool) -> dict[Problem, Outcome]:
        """A user's kernel may hang or crash at any run, so it is only ever tried in a worker, by itself."""
        custom = [layer for layer in layers if not layer.problem.op.built_in]
        if not custom:
            return {}
        budget = self._budget.share(max(_total_seconds(custom) / _total_seconds(layers), _LEAST_CUSTOM_SHARE))
        with LocalRunner(self._lifeline.device) as runner:
            return dict(tune_workload([layer.problem for layer in custom], runner, budget, seed, retune))

    def _settle(self, layers: Sequence[TunedLayer], device: Device) -> tuple[_Winners, Race]:
        """Stores the most winners with which the whole network is no slower than it was."""
        before, times = self._before.moved_to(device), None
        # Records for the other form of a block could change the network, even with every first variant kept.
        as_it_was = _winners([layer for layer in layers if layer.was_in_use], math.inf)
        for winners in (_winners(layers, 1), _winners(layers, _CLEAR_GAIN), as_it_was, {}):
            self._store(winners, layers)
            after = _as_now_tuned(self._network, device)
            unchanged = after.program.plan.hash == before.program.plan.hash
            if times is None or not unchanged:
                times = race(before, after, device, min(_RACE_SECONDS, self._budget.seconds_left / 2))
            if unchanged or times.second <= times.first:
                return winners, Race(times.first, times.first) if unchanged else times
        assert times is not None  # Only a user's kernel is left that differs, and it won its own final round.
        return {}, times

    def _store(self, winners: _Winners, layers: Sequence[TunedLayer], final: bool = True) -> None:
        """The other layers get back the records that they had, unless those have just been found wrong."""
        info = self._info
        with self._database.writing() as tables:
            for layer in (own for own in layers if own not in winners and own.problem.op.built_in):
                if present := tables.record(layer.problem.config_id, info.key):
                    tables.drop_record(present)
                if (earlier := self._earlier.get(layer.problem.config_id)) and not layer.has_failed(earlier[0].config):
                    tables.put_record(*earlier)
        Database.changes += 1
        records = {layer: layer.record(winner, final) for layer, winner in winners.items()}
        self._database.add_all(info, [(layer.problem, own, winners[layer].plan) for layer, own in records.items()])
        for layer, winner in winners.items():
            winner.binaries.commit()
            remember(layer.variants, records[layer], winner.plan)


def _winners(layers: Sequence[TunedLayer], least_gain: float) -> _Winners:
    """A layer keeps its first variant unless its best gained this much. Only what was proved right can win."""
    winners = {}
    for layer in layers:
        if layer.first and layer.best and layer.best.verified:
            stays = layer.first.verified and layer.first.seconds < least_gain * layer.best.seconds
            winners[layer] = layer.first if stays else layer.best
    return winners


def _total_seconds(layers: Sequence[TunedLayer]) -> float:
    return sum(layer.count * layer.seconds for layer in layers if layer.best)
