import os
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import kernwright
from kernwright.algorithms.variants import Variants
from kernwright.tuner.budget import Budget
from kernwright.tuner.measure import verifier
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.process import Process
from kernwright.tuner.measure.runner import LocalRunner
from kernwright.tuner.session import Session
from tests.faulty import TEMPLATE, eventually, problem_of, start_script, statuses, stored_trials, twice, workers_in

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

# With one worker, and a space that is swept, the hang comes after the trials before it.
ONE_AT_A_TIME = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
kernwright.tuner.measure.runner.usual_width = lambda *_: 1
kernwright.tune(problem_of({}, timeout=3600), trials=9)
"""
FAULTS = {
    "wrong": ("wrong", "1024 of 1024 elements are wrong"),
    "tail": ("wrong", "1 of 1024 elements are wrong; at (1023,)"),
    "idle": ("wrong", "gave nan"),
    "input": ("wrong", "wrote to its input x"),
    "at n": ("wrong", "past the end of the output"),
    "at -1": ("wrong", "before the start of the output"),
    "both_past": ("wrong", "past the end of the output"),
    "at n + 20000": ("crashed", "Segmentation fault"),
    "at -3000000": ("crashed", "Segmentation fault"),
    "crash": ("crashed", "the worker process ended"),
    "syntax": ("build_failed", "line 8: the compiler rejects this\n    this is not C;"),
}


def test_each_fault_is_recorded_with_its_reason_and_tuning_goes_on(cpu):
    x = np.arange(1024, dtype=np.float32)
    op = twice(*FAULTS, "right")
    result = kernwright.tune(kernwright.describe(op, x), trials=99)
    for trial in result.trials:
        status, reason = FAULTS.get(trial.config["fault"], ("ok", ""))
        assert (trial.status, reason in trial.reason) == (status, True), trial
    assert len(result.trials) == len(FAULTS) + 1
    assert (result.config, result.default_seconds) == ({"fault": "right"}, None)
    np.testing.assert_array_equal(op(x), 2 * np.arange(1024))


@pytest.mark.thorough
def test_a_default_that_hangs_is_passed_over(cpu):
    result = kernwright.tune(problem_of("hang", "right", timeout=2))
    assert statuses(result.trials) == {"hang": "timeout", "right": "ok"}


@linux_only
def test_seconds_end_a_search_that_waits_for_a_hang(cpu, home):
    problem = problem_of("right", "hang", timeout=3600)
    kernwright.tune(problem, trials=1)
    assert statuses(kernwright.tune(problem, seconds=0.5).trials) == {"right": "ok"}
    assert not workers_in(home)


def test_when_all_fail_the_error_shows_why(cpu):
    problem = problem_of("wrong", "tail", "syntax")
    for _ in range(2):
        with pytest.raises(
            kernwright.TuningError, match=r"(?s)^(?=.*2 wrong.*elements are)(?=.*1 build_failed.*not C)"
        ):
            kernwright.tune(problem)
    assert len(stored_trials(problem, cpu)) == 3
    assert kernwright.prepare(problem).origin == "default"


@linux_only
def test_ctrl_c_keeps_the_best_and_leaves_no_process(cpu, home, tmp_path):
    problem = problem_of("right", "hang")
    script = start_script(tmp_path, ONE_AT_A_TIME.format("'right', 'hang'"))
    try:
        eventually(lambda: stored_trials(problem, cpu))
        time.sleep(1.5)
        assert workers_in(home)
        os.killpg(script.pid, signal.SIGINT)
        assert b"KeyboardInterrupt" in script.communicate(timeout=10)[1]
    finally:
        script.kill()
    assert not workers_in(home)
    assert kernwright.prepare(problem, strict=True).config == {"fault": "right"}


@linux_only
def test_after_kill_9_no_worker_survives_and_nothing_is_repeated(cpu, home, tmp_path):
    problem = problem_of("right", "wrong", "hang")
    with start_script(tmp_path, ONE_AT_A_TIME.format("'right', 'wrong', 'hang'")) as script:
        try:
            eventually(lambda: len(stored_trials(problem, cpu)) == 2)
            time.sleep(1.5)
            assert workers_in(home)
        finally:
            script.kill()
    eventually(lambda: not workers_in(home), 10)
    before = {trial.uid for trial in stored_trials(problem, cpu)}
    result = kernwright.tune(problem_of("right", "new", "wrong"))
    assert statuses(result.trials) == {"right": "ok", "wrong": "wrong", "new": "ok"}
    assert before < {trial.uid for trial in result.trials}
    assert len(stored_trials(problem, cpu)) == 3


def test_builders_and_a_runner_survive_faults_and_the_runner_compiles_nothing(cpu, monkeypatch):
    """The way that a GPU is driven, on the CPU."""
    calls, call = [], Process.call
    monkeypatch.setattr(Process, "call", lambda own, *rest: calls.append((own, rest[1])) or call(own, *rest))
    posing = SimpleNamespace(info=replace(cpu.info, kind="gpu"), address=cpu.address)
    with LocalRunner(posing, 2) as runner:
        result = Session(problem_of("right", "wrong", "syntax", "crash", "slow"), runner, Budget(9)).run()
        again = Session(problem_of("right", "slow", size=512), runner, Budget(seconds=60)).run()
    expected = {"right": "ok", "wrong": "wrong", "syntax": "build_failed", "crash": "crashed", "slow": "ok"}
    assert statuses(result.trials) == expected
    assert result.config == again.config == {"fault": "right"}
    runners, builders = ({own for own, method in calls if method == wanted} for wanted in ("check", "build"))
    assert len(runners) == 2  # Only the crash cost one.
    assert not runners & builders
    assert "compile" not in {method for _, method in calls}


def test_a_finalist_that_fails_only_when_run_again_is_found_out(cpu):
    # The check runs it on a poisoned output, and the timing on its own answer.
    template = TEMPLATE.replace(
        "{% if fault ==", "{% if fault == 'late' %}if (y[i] == y[i]) __builtin_trap();{% elif fault ==", 1
    )
    problem = problem_of("right", "late", template=template)
    variants = Variants(problem, cpu.info)
    with LocalRunner(cpu, 1) as runner:
        runner.load(Fixture.of(problem))
        results = runner.race([variants.plan(config) for config in variants.configs()], 30, 0.1)
    assert [result.status for result in results] == ["ok", "crashed"]


def verdict(checker, problem, fault):
    plan = Variants(problem, checker.device.info).plan({"fault": fault})
    return checker.fault(*checker.load(plan))


def test_large_tensors_are_compared_on_the_device_and_can_fail(cpu, monkeypatch):
    problem = problem_of("right", "tail", "input", size=(1 << 19) + 3)
    screened, passes = [], verifier._Screen.passes
    monkeypatch.setattr(verifier._Screen, "passes", lambda *given: screened.append(passes(*given)) or screened[-1])
    checker = verifier.Verifier(cpu, Fixture.of(problem))
    assert verdict(checker, problem, "input") == "it wrote to its input x"
    assert verdict(checker, problem, "right") is None
    assert "1 of 524291 elements are wrong" in verdict(checker, problem, "tail")
    assert screened == [True, False]


def test_doing_nothing_fails_where_the_right_answer_is_nan(cpu):
    inputs = {"x": np.append(np.ones(1023), np.nan)}
    problem = problem_of("right", "tail", tuning_inputs=lambda: inputs)
    checker = verifier.Verifier(cpu, Fixture.of(problem))
    assert verdict(checker, problem, "right") is None
    assert "1 of 1024 elements are wrong" in verdict(checker, problem, "tail")
