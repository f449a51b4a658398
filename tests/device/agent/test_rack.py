"""A cluster whose workers each own an agent, as for a rack of phones."""

import shlex

import pytest

from tests.agents import Cable, after_two_trials, processes_of
from tests.clusters import cluster_at
from tests.faulty import eventually, problem_of, statuses


@pytest.mark.slow
def test_two_share_the_trials_and_one_goes_on_when_the_others_cable_is_pulled(cpu, agent, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cables = [Cable(agent, tmp_path / name) for name in ("first", "second")]

    def pull_one():
        eventually(lambda: all(processes_of(own.program) for own in cables))
        cables[0].pull()

    after_two_trials(monkeypatch, pull_one)
    with cluster_at(tmp_path / "remote") as cluster:
        for own in cables:
            cluster.add(("rack", "", ""), KERNWRIGHT_AGENT=shlex.join(own.command))
        with pytest.warns(UserWarning, match="passing over .*device offline"):
            [(info, _, result)] = cluster.tune([problem_of(*"abcdefgh", "crash")], "opencl", trials=9)
    assert info == cpu.info
    assert statuses(result.trials) == dict.fromkeys("abcdefgh", "ok") | {"crash": "crashed"}
    eventually(lambda: not processes_of(cables[1].program))
