"""`kernwright check`. A driver that miscompiles is stood in for by spoiling the verifier's answer."""

import json

import pytest

import kernwright
from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import Feature
from kernwright.runtime.choice import choose
from kernwright.store.verdicts import Verdict
from kernwright.tuner.measure import checking
from kernwright.tuner.measure.runner import Measurement
from tests.commands import run


def miscompiling(monkeypatch, is_spoilt):
    def check(checkers, slot, job):
        outcome = Measurement("wrong", reason="it is 7\x1b") if is_spoilt(job) else Measurement("ok")
        return checking.Checked(job, outcome, Variants(job.problem, job.info).plan(job.config), {}, 0, 0)

    monkeypatch.setattr(checking.Checkers, "_check", check)


@pytest.mark.thorough
def test_a_sound_device_passes(device):
    report = json.loads(run("check cumsum --json").stdout)
    assert report["kernels"] > 1
    assert (report["failures"], Verdict.of(device.info)) == ([], Verdict())
    assert "the operator is 'sum'" in run("check sum", status=2).stderr


def test_a_wrong_algorithm_is_reported_and_not_chosen_until_it_passes(device, monkeypatch):
    problem = kernwright.describe("gemm", kernwright.TensorSpec((24, 16)), kernwright.TensorSpec((16, 24)))
    usual = choose(Variants(problem, device.info)).config["algorithm"]
    miscompiling(monkeypatch, lambda job: job.config["algorithm"] == usual)
    text = run("check gemm", status=1).stdout
    assert all(part in text for part in (device.info.driver, f"{usual} for gemm on float32", "### wrong: gemm_"))
    assert "\x1b" not in text
    miscompiling(monkeypatch, lambda job: False)
    run("check cumsum")
    assert choose(Variants(problem, device.info)).config["algorithm"] != usual
    run("check gemm")
    assert choose(Variants(problem, device.info)).config["algorithm"] == usual


def test_persistent_kernels_are_turned_off_where_only_they_are_wrong(device, monkeypatch):
    if not device.info.has(Feature.PERSISTENT_KERNELS):
        pytest.skip("the device has no persistent kernels")
    miscompiling(monkeypatch, lambda job: job.persistent)
    assert "1 of " in run("check cumsum", status=1).stderr
    assert Verdict.of(device.info) == Verdict((Feature.PERSISTENT_KERNELS,), ())


def test_a_feature_is_blamed_where_the_algorithm_is_right_without_it(device, monkeypatch):
    if not device.info.has(Feature.SIZED_INTEGERS):
        pytest.skip("the device has no 64-bit integers")
    miscompiling(monkeypatch, lambda job: job.info.has(Feature.SIZED_INTEGERS))
    report = json.loads(run("check cumsum --json", status=1).stdout)
    assert all(failure["sources"] for failure in report["failures"])
    assert Verdict.of(device.info) == Verdict((Feature.SIZED_INTEGERS,), ())
