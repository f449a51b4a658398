"""Tuning one operator through the agent: what crosses the link, and what faults on either side of it do."""

import itertools
import signal

import numpy as np
import pytest

import kernwright
from kernwright import ops
from kernwright.algorithms.variants import Variants
from kernwright.core.accuracy import mismatch
from kernwright.graph.network import Network
from kernwright.graph.tuning.contest import Contest
from kernwright.graph.tuning.session import tune_networks
from kernwright.store.database import Database
from kernwright.tuner.budget import Budget
from kernwright.tuner.measure.fixture import Answer
from kernwright.tuner.measure.harness import Harness
from kernwright.tuner.measure.process import Process
from kernwright.tuner.measure.remote_screen import bounds_of
from tests.agents import after_two_trials, processes_of
from tests.faulty import eventually, problem_of, statuses, stored_trials
from tests.graphs import Sketch


def test_a_trial_takes_three_round_trips_and_no_tensor_crosses_for_it(remote):
    problem = kernwright.describe(ops.softmax, kernwright.TensorSpec((256, 1024), np.float32))
    variants, harness, link = Variants(problem, remote.info), Harness(remote), remote.connection
    harness.load(problem)
    harness.ping()
    before = np.array([link.round_trips, link.bytes_sent + link.bytes_received])
    plan = variants.plan(variants.default)
    harness.compile(plan)
    assert harness.check(plan, []) is None
    assert min(harness.time(plan.hash, best=1e-4)) > 0
    trips, crossed = np.array([link.round_trips, link.bytes_sent + link.bytes_received]) - before
    assert trips == 3
    assert crossed < problem.output.nbytes / 10


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("tail", "1 of 1024 elements are wrong; at (1023,)"),
        ("input", "wrote to its input x"),
        ("at n", "past the end of the output"),
        ("at -1", "before the start of the output"),
    ],
)
def test_the_comparison_on_the_device_can_fail(cpu, fault, reason):
    problem, harness = problem_of("right", fault), Harness(cpu)
    harness.load(problem)
    wrong, right = (Variants(problem, cpu.info).plan({"fault": own}) for own in (fault, "right"))
    assert reason in harness.check(wrong, [])
    assert harness.check(right, []) is None


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 2e-3), ("f4", 0), ("i1", 0)])
def test_the_bounds_admit_only_what_the_host_would(dtype, tolerance):
    expected = np.random.default_rng(0).standard_normal(500) * 30
    expected = np.append(expected, [0, 65504, np.inf, -np.inf]) if tolerance else expected.astype(dtype)
    for bound in bounds_of(Answer(expected, kernwright.TensorSpec(expected.shape, np.dtype(dtype)), tolerance)):
        assert mismatch(bound, expected, tolerance) is None
        assert not tolerance or (bound[:500] != expected[:500].astype(dtype)).all()


@pytest.mark.slow
def test_a_crash_or_a_hang_is_its_trials_status_and_another_agent_goes_on(cpu, cable):
    problem = problem_of("crash", "hang", "syntax", "wrong", "right", timeout=10)
    trials = kernwright.tune(problem, trials=9, device=cpu).trials
    expected = {"crash": "crashed", "hang": "timeout", "syntax": "build_failed", "wrong": "wrong", "right": "ok"}
    assert statuses(trials) == expected
    assert "the agent ended (" in trials[0].reason
    cpu.close()
    eventually(lambda: not processes_of(cable.program))


@pytest.mark.slow
def test_agents_that_are_killed_cost_no_trial(cpu, cable, monkeypatch):
    problem = problem_of(*"abcdefgh")
    after_two_trials(monkeypatch, cable.end_agents)
    assert statuses(kernwright.tune(problem, trials=9, device=cpu).trials) == dict.fromkeys("abcdefgh", "ok")


def close_the_link(cable, monkeypatch):
    after_two_trials(monkeypatch, cable.pull)


def silence_the_link(cable, monkeypatch):
    """As a kernel starts, in the only worker. No other deadline is shortened, so a slow machine misses none."""
    call, due = Process.call, []

    def calling(process, seconds, method, *arguments):
        if method == "check" and due:
            cable.pull(due.pop())
            seconds = 0.5
        return call(process, seconds, method, *arguments)

    monkeypatch.setattr("kernwright.tuner.measure.runner.usual_width", lambda *_: 1)
    monkeypatch.setattr(Process, "call", calling)
    after_two_trials(monkeypatch, lambda: due.append(signal.SIGSTOP))


@pytest.mark.slow
@pytest.mark.parametrize("arrange", [close_the_link, silence_the_link])
def test_a_pulled_cable_loses_no_finished_trial_and_blames_no_config(cpu, cable, arrange, monkeypatch):
    problem = problem_of(*"abcdefgh")
    arrange(cable, monkeypatch)
    with pytest.raises(kernwright.DeviceError, match=r"device offline\nThe finished trials are kept"):
        kernwright.tune(problem, trials=9, device=cpu)
    before = stored_trials(problem, cpu)
    assert {trial.status for trial in before} == {"ok"}
    assert Database().record(problem.config_id, cpu.info.key)
    cable.plug()
    after = kernwright.tune(problem, trials=9, device=cpu).trials
    assert {trial.uid for trial in before} < {trial.uid for trial in after}
    assert len(after) == len(stored_trials(problem, cpu)) == 8


@pytest.mark.slow
def test_a_network_goes_on_when_its_agents_are_killed_as_it_is_timed(cpu, cable, monkeypatch):
    net, hold, held = Sketch(64, 96), Contest.hold, itertools.count()

    def holding(*given):
        if next(held) == 0:
            cable.end_agents()
        return hold(*given)

    monkeypatch.setattr(Contest, "hold", holding)
    network = Network.read(net.model(net("Softmax", net.x)))
    [tuned] = tune_networks([network], cpu, Budget(trials=4), 0, False)
    [result] = tuned.outcomes.values()
    assert [trial.status for trial in result.trials] == ["ok"] * 4
    assert next(held) > 1
    assert Database().record(result.config_id, cpu.info.key).config == result.config
