"""The tuning loop, on a runner that only pretends to measure."""

import itertools
import time
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright import TensorSpec, TuningError, ops
from kernwright.algorithms.variants import Variants
from kernwright.runtime.choice import choose
from kernwright.store.database import Database
from kernwright.tuner.budget import Budget
from kernwright.tuner.measure.runner import Measurement, Runner
from kernwright.tuner.session import Session
from kernwright.tuner.workload import tune_workload
from tests.examples import GLES, GPU


class Pretending(Runner):
    """Each kernel's source ends with its number, and `cost` gives that number's time, or None for a wrong answer."""

    info, width = GPU, 1

    def __init__(self, cost=lambda n: 1 + abs(n - 7), final=None, pause=0.0):
        self.cost, self.final, self.pause = cost, final or cost, pause
        self.tried, self.loads = [], 0

    def load(self, source):
        self.loads += 1

    def submit(self, plan, deadline, best):
        time.sleep(self.pause)
        self.tried.append(number_of(plan))
        future = Future()
        future.set_result(measured(self.cost(self.tried[-1])))
        return future

    def race(self, plans, deadline, seconds):
        return [measured(self.final(number_of(plan))) for plan in plans]

    def abandon(self, at_once=False):
        pass

    def keep(self, plan):
        pass

    def close(self):
        pass


def number_of(plan):
    return int(plan.launches[0].source.split()[-1])


def measured(cost):
    return Measurement("wrong", reason="pretended") if cost is None else Measurement("ok", (cost * 1e-6,) * 5)


def numbered(count=20, size=64, text="", **changes):
    arguments = {"grid": lambda x: x.size, "reference": lambda x: x, "local": 1, **changes}
    op = kernwright.custom_op(
        "numbered", f"kernel void f() {{}}{text} // {{{{ n }}}}", {"n": range(count)}, **arguments
    )
    return kernwright.describe(op, TensorSpec(size))


def tune(problem, runner=None, seed=0, retune=False, **budget):
    return Session(problem, runner or Pretending(), Budget(**budget), seed).run(retune)


def tried(problem, *arguments, **named):
    runner = Pretending()
    tune(problem, runner, *arguments, **named)
    return runner.tried


def origin(problem):
    return choose(Variants(problem, GPU)).origin


def test_a_space_that_fits_is_swept_from_the_default():
    runner = Pretending()
    result = tune(numbered(), runner, trials=50)
    assert runner.tried == list(range(20))
    assert (result.config, result.seconds, result.default_seconds) == ({"n": 7}, 1e-6, 8e-6)


def test_trials_count_earlier_runs():
    first, more = tried(numbered(), trials=5), tried(numbered(), trials=8)
    assert (len(first), len(more), len({*first, *more})) == (5, 3, 8)
    assert len(tune(numbered(), trials=3).trials) == 8


@pytest.mark.parametrize("budget", [{}, {"trials": 9}, {"trials": 999}])
def test_the_same_call_again_does_nothing(budget):
    first, runner = tune(numbered(200), **budget), Pretending()
    assert tune(numbered(200), runner, **budget) == first
    assert (runner.tried, runner.loads) == ([], 0)


def test_without_a_budget_it_stops_when_it_stops_improving():
    assert len(tune(numbered(500), Pretending(lambda n: 1)).trials) == 33


def test_without_a_budget_it_gives_up_on_a_kernel_that_never_works():
    with pytest.raises(TuningError, match=r"(?s)100 wrong.*pretended.*100 of 500 configs"):
        tune(numbered(500), Pretending(lambda n: None))


def test_seconds_are_used_and_kept_to_and_another_call_gets_further(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))
    counts = []
    for seconds in (10, 10, 0.1):
        started = clock[0]
        counts.append(len(tune(numbered(500), Pretending(pause=0.5), seconds=seconds, started=started).trials))
        assert 0.8 * seconds <= clock[0] - started <= max(seconds, 0.5)
    assert counts[0] < counts[1] < counts[2]


def test_a_seed_fixes_the_order(monkeypatch, tmp_path):
    orders = []
    for seed in (1, 1, 2):
        monkeypatch.setenv("KERNWRIGHT_HOME", str(tmp_path / str(len(orders))))
        orders.append(tried(numbered(200), seed, trials=20))
    assert orders[0] == orders[1] != orders[2]


def test_retune_sets_trials_aside_and_keeps_them():
    tune(numbered(), trials=20)
    result = tune(numbered(), Pretending(lambda n: 1 + abs(n - 3)), retune=True, trials=20)
    assert (result.config, len(result.trials)) == ({"n": 3}, 20)
    with Database().reading() as tables:
        assert len(list(tables.every_trial())) == 40


def test_a_new_shape_starts_from_the_winner_of_a_similar_one():
    tune(numbered(100), trials=100)
    assert tried(numbered(100, size=128), trials=2) == [0, 7]


def test_a_grown_space_keeps_its_trials_and_its_record():
    tune(numbered(5), trials=99)
    assert origin(numbered(9)) == "tuned"
    assert tried(numbered(9), trials=99) == [5, 6, 7, 8]


def test_an_edited_template_is_stale_and_its_trials_do_not_count():
    tune(numbered(5), trials=99)
    edited = numbered(5, text=";")
    assert origin(edited) == "stale"
    assert len(tried(edited, trials=99)) == 5
    assert origin(edited) == "tuned"
    assert tried(numbered(5), trials=99) == []


@pytest.mark.parametrize("change", [{"reference": lambda x: -x}, {"tolerance": 0.1}])
def test_trials_against_another_reference_do_not_count(change):
    with pytest.raises(TuningError):
        tune(numbered(5), Pretending(lambda n: None))
    assert len(tried(numbered(5, **change))) == 5


def test_a_template_that_fails_for_some_knobs_is_recorded_once():
    problem = numbered(3, text="{{ 1 // (n - 1) }}")
    for _ in range(2):
        assert [trial.status for trial in tune(problem, trials=9).trials] == ["ok", "build_failed", "ok"]
    assert len(Database().trials(problem.config_id, GPU.key)) == 3


def test_a_new_driver_measures_again():
    tune(numbered(5))
    runner = Pretending()
    runner.info = replace(GPU, driver="2.0")
    tune(numbered(5), runner)
    assert len(runner.tried) == 5


def test_the_final_round_has_the_last_word():
    lucky = Pretending(lambda n: 1 if n == 3 else 2, final=lambda n: 1.995 if n == 3 else 2)
    assert tune(numbered(5), lucky).config == {"n": 0}
    flaky = Pretending(final=lambda n: None if n == 7 else 1 + abs(n - 6))
    result = tune(numbered(), flaky, trials=20, retune=True)
    assert result.config == {"n": 6}
    assert [trial.config for trial in result.trials if trial.status == "wrong"] == [{"n": 7}]


def interrupted_at(number):
    def cost(n):
        if n == number:
            raise KeyboardInterrupt
        return 1 + abs(n - 7)

    return Pretending(cost)


def test_an_interrupt_keeps_the_best_so_far_but_never_loses_a_better_record():
    problem = numbered()
    with pytest.raises(KeyboardInterrupt):
        tune(problem, interrupted_at(4), trials=20)
    assert choose(Variants(problem, GPU), strict=True).config == {"n": 3}
    assert tried(problem, trials=20) == list(range(4, 20))
    with pytest.raises(KeyboardInterrupt):
        tune(problem, interrupted_at(7), trials=20, retune=True)
    assert choose(Variants(problem, GPU), strict=True).config == {"n": 7}


def test_a_winner_that_now_fails_loses_its_record():
    tune(numbered(5))
    with pytest.raises(TuningError):
        tune(numbered(5), Pretending(lambda n: None), retune=True)
    assert origin(numbered(5)) == "default"


def test_a_read_only_database_serves_what_is_done_and_refuses_more_at_once(home):
    first, runner = tune(numbered(), trials=5), Pretending()
    content = bytearray((home / "tuning.db").read_bytes())
    # SQLite only reads a file with a newer write version. Unlike permissions, that binds the superuser too.
    content[18] = 3
    (home / "tuning.db").write_bytes(content)
    assert tune(numbered(), runner, trials=5) == first
    with pytest.raises(kernwright.DatabaseError, match="readonly"):
        tune(numbered(), runner, trials=6)
    assert (runner.loads, (home / "tuning.db").read_bytes()) == (0, content)


def test_a_reference_without_finite_values_is_refused():
    with pytest.raises(TuningError, match="no finite value"):
        tune(numbered(reference=lambda x: np.log(x - 5)))


def test_a_workload_tunes_each_problem_once_and_goes_on_after_a_failure():
    small, large = numbered(size=8), numbered(size=4096)
    huge = kernwright.describe(ops.reorg, TensorSpec((64, 1024, 512, 512)), stride=2)
    outcomes = dict(tune_workload([small, large, huge, small], Pretending(), Budget(4)))
    assert list(outcomes) == [huge, large, small]
    assert "too large" in str(outcomes[huge])
    assert len(outcomes[small].trials) == 4


def test_a_users_kernel_is_refused_on_gles_by_name():
    with pytest.raises(kernwright.UnsupportedError, match="numbered is written in OpenCL C"):
        Variants(numbered(), GLES)


@pytest.mark.parametrize(
    "budget", [{"trials": 0}, {"trials": 1.5}, {"trials": True}, {"seconds": 0}, {"seconds": np.nan}, {"seed": -1}]
)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match=next(iter(budget))):
        kernwright.tune(numbered(), **budget)


def test_a_device_that_slows_down_picks_no_winner(monkeypatch):
    """From the fourth run on everything takes twice as long, and the best config comes after that."""
    monkeypatch.setattr("kernwright.tuner.pace.Pace.take_turn", every_other_turn())
    costs = [1.0] * 19 + [0.8]
    runner = Pretending(lambda n: costs[n] * (2 if len(runner.tried) > 4 else 1) * (1 + n / 1000), lambda n: costs[n])
    assert tune(numbered(), runner, trials=20).config == {"n": 19}


def every_other_turn():
    turns = itertools.count()

    def take_turn(pace, first):
        pace._first = first
        return next(turns) % 2

    return take_turn
