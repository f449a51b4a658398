"""Tuning on a cluster, whose workers come and go."""

import math
import signal
import threading
import time

import numpy as np
import pytest

import kernwright
from kernwright import ops
from kernwright.store.database import Database
from kernwright.tuner import pace
from kernwright.tuner.cluster import client, remote
from tests.clusters import cluster_at
from tests.faulty import eventually, problem_of, statuses, stored_trials, workers_in

pytest.importorskip("distributed")


@pytest.fixture
def empty(cpu, home, tmp_path, monkeypatch):
    remote = tmp_path / "remote"
    remote.mkdir()
    (remote / "cache").symlink_to(home / "cache")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with cluster_at(remote) as cluster:
        yield cluster


@pytest.fixture
def orders(monkeypatch):
    """The worker that each trial was sent to. The default is not timed again meanwhile, which would look like one."""
    monkeypatch.setattr(pace, "_INTERVAL_SECONDS", math.inf)
    sent, call = [], client.Scheduler.call

    def noting(scheduler, worker, unwanted, function, *placed):
        if placed and function.args[0].method == "submit":
            sent.append(worker)
        return call(scheduler, worker, unwanted, function, *placed)

    monkeypatch.setattr(client.Scheduler, "call", noting)
    return sent


@pytest.mark.thorough
def test_identical_devices_share_and_each_distinct_one_gets_every_problem(cpu, empty, orders):
    empty.add(("a", "", ""), ("a", "", ""), ("b", "", ""), ("c", "Other", ""))
    custom = problem_of("right", "wrong", "crash")
    built_in = kernwright.describe(ops.reorg, np.zeros((1, 4, 8, 8), np.float32), stride=2)
    results = {(info.key, problem): result for info, problem, result in empty.tune([custom, built_in], trials=3)}
    assert results.keys() == {(key, problem) for key in (cpu.info.key, "Other") for problem in (custom, built_in)}
    for (key, problem), result in results.items():
        assert Database().record(problem.config_id, key).config == result.config
        assert len(Database().trials(problem.config_id, key)) == 3
    assert statuses(results["Other", custom].trials) == {"right": "ok", "wrong": "wrong", "crash": "crashed"}
    # Of the two workers that have the same device, one stood by.
    assert (len(orders), len(set(orders))) == (12, 3)
    assert not (empty.home / "tuning.db").exists()
    assert kernwright.prepare(built_in).origin == "tuned"
    eventually(lambda: not workers_in(empty.home), 10)


def test_a_lost_worker_costs_no_trial_but_the_one_in_flight(cpu, empty, orders):
    first, second = empty.add(("a", "", ""), ("b", "", ""))
    problem = problem_of(*"abcdef")
    killer = threading.Thread(target=lambda: (eventually(lambda: len(orders) >= 3), first.kill()))
    killer.start()
    [(_, _, result)] = empty.tune([problem], trials=9)
    killer.join()
    assert statuses(result.trials) == dict.fromkeys("abcdef", "ok")
    assert len(stored_trials(problem, cpu)) == 6
    assert 6 <= len(orders) <= 8
    assert (first.poll(), second.poll()) == (-9, None)


@pytest.mark.thorough
def test_losing_every_worker_keeps_the_best_so_far(cpu, empty, monkeypatch):
    monkeypatch.setattr(client, "_RETURN_SECONDS", 0.5)
    [worker] = empty.add(("a", "", ""))
    problem = problem_of("right", "hang", timeout=3600)
    with pytest.raises(kernwright.DeviceError, match=r"(?s)no worker has a device.*nonesuch"):
        empty.tune([problem], "nonesuch")
    threading.Thread(target=lambda: (eventually(lambda: stored_trials(problem, cpu)), worker.kill())).start()
    [(_, _, outcome)] = empty.tune([problem], trials=9)
    assert "lost every worker" in str(outcome)
    assert kernwright.prepare(problem).origin == "tuned"
    eventually(lambda: not workers_in(empty.home), 10)


def test_a_caller_that_is_interrupted_blames_no_candidate_and_leaves_no_process(cpu, empty):
    empty.add(("a", "", ""))
    problem, main = problem_of("right", "hang", timeout=3600), threading.get_ident()

    def interrupt():
        eventually(lambda: stored_trials(problem, cpu))
        time.sleep(1)
        signal.pthread_kill(main, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        empty.tune([problem], trials=9)
    signal.signal(signal.SIGUSR1, usual)
    eventually(lambda: not workers_in(empty.home) and kernwright.prepare(problem).origin == "tuned", 10)
    assert statuses(stored_trials(problem, cpu)) == {"right": "ok"}


def test_a_connection_that_has_closed_loses_its_workers(empty):
    scheduler = client.Scheduler(empty.address)
    scheduler.close()
    assert (scheduler.is_connected, scheduler.workers(), scheduler.mismatches([])) == (False, {}, {})
    with pytest.raises(client.WorkerLost):
        scheduler.call(empty.address, bool, int)
    with pytest.raises(client.WorkerLost):
        scheduler.place(empty.address, 1)


def test_no_workers_and_other_versions_are_refused(empty, monkeypatch):
    monkeypatch.setattr(client, "_ARRIVAL_SECONDS", 0.1)
    with pytest.raises(kernwright.DeviceError, match="has no workers"):
        empty.tune([problem_of("right")])
    empty.add(("a", "", "0.0.1"))
    with pytest.raises(kernwright.DeviceError, match=r"has Kernwright 0\.0\.1"):
        empty.tune([problem_of("right")])


def test_two_callers_take_turns_on_one_device(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(remote.tempfile, "tempdir", str(tmp_path))
    entered = threading.Event()

    def enter():
        with remote._HostLock(cpu.address).together():
            entered.set()

    with remote._HostLock(cpu.address).alone():
        threading.Thread(target=enter).start()
        assert not entered.wait(0.3)
    assert entered.wait(10)
