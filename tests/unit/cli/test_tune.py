"""What `tune` makes of the tuner's outcomes. The tuner itself is replaced."""

import contextlib
import json
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from kernwright import TuningError
from kernwright.cli import output
from kernwright.cli import tune as tune_module
from kernwright.tuner import workload
from kernwright.tuner.measure import runner
from kernwright.tuner.session import TuneResult
from tests.commands import run
from tests.examples import CPU, GPU

LAYER = '[[layer]]\nname = "{}"\nop = "reorg"\nx = "Nx{}x4x4"\nstride = 2\ncount = {}\n'
FAST = TuneResult("id", {"algorithm": "direct", "vector_width": 4}, 1e-3, 3e-3, [None] * 5)
SAME = TuneResult("id", {"algorithm": "direct", "vector_width": 1}, 2e-3, 2e-3, [None])


@pytest.fixture
def tuner(tmp_path, monkeypatch):
    """Gives the distinct problems, last first, the `outcomes` in turn."""
    state = SimpleNamespace(outcomes=[], calls=[])

    def tune_workload(problems, _, budget, seed, retune):
        state.calls.append((len(problems), budget.trials, budget.seconds, seed, retune))
        for problem, outcome in zip(reversed(dict.fromkeys(problems)), state.outcomes, strict=True):
            if outcome is KeyboardInterrupt:
                raise outcome
            yield problem, outcome

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workload, "tune_workload", tune_workload)
    monkeypatch.setattr(runner, "LocalRunner", contextlib.nullcontext)
    monkeypatch.setattr(tune_module, "get_device", lambda _: SimpleNamespace(info=GPU))
    (tmp_path / "w.toml").write_text(LAYER.format("[b]one", 1, 1) + LAYER.format("two", 2, 2))
    return state


def cells(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_the_table_is_in_the_workloads_order_and_totals_by_count(tuner):
    tuner.outcomes = [FAST, SAME]
    result = run("tune --trials 5 w.toml --seconds 9 --seed 3 --retune")
    assert tuner.calls == [(3, 5, 9.0, 3, True)]
    assert cells(result)[0] == GPU.name
    assert cells(result)[3:] == [
        "[b]one 1x1x4x4 1 2.00 ms 2.00 ms 1.00x 1 direct vector_width=1 (not searched)",
        "two 1x2x4x4 2 3.00 ms 1.00 ms 3.00x 5 direct vector_width=4",
        "total 3 8.00 ms 4.00 ms 2.00x",
    ]
    assert result.stderr.startswith("[1/2] reorg_nchw_f32_1x2x4x4")


def test_a_narrow_terminal_gets_the_configs_apart(tuner, monkeypatch):
    tuner.outcomes = [FAST, SAME]
    monkeypatch.setattr(output, "Console", lambda: Console(force_terminal=True, color_system=None, width=80, height=25))
    lines = cells(run("tune w.toml"))
    assert "two 1x2x4x4 2 3.00 ms 1.00 ms 3.00x 5" in lines and lines[-1] == "two direct vector_width=4"


def test_each_batch_has_its_own_rows(tuner):
    tuner.outcomes = [FAST] * 4
    rows = json.loads(run("tune w.toml --batch 1,8 --dtype f16 --layout nhwc --json").stdout)
    assert [(row["batch"], row["input"]) for row in rows] == [(n, [n, 4, 4, c]) for n in (1, 8) for c in (1, 2)]
    assert all(row["config_id"].startswith("reorg_nhwc_f16") and row["gain"] == 3 for row in rows)
    assert f"{GPU.name}, batch 8" in run("tune w.toml --batch 1,8").stdout


def test_a_failed_layer_stops_no_other(tuner):
    tuner.outcomes = [TuningError("all wrong"), FAST]
    result = run("tune w.toml --json", status=1)
    assert [row["status"] for row in json.loads(result.stdout)] == ["tuned", "failed"]
    assert "1 of 2 layers failed\ntwo: all wrong" in result.stderr


def test_layers_that_the_time_did_not_reach_are_no_failure(tuner):
    tuner.outcomes = [FAST, None]
    result = run("tune w.toml --seconds 1")
    assert cells(result)[3].endswith("skipped") and "did not reach 1 of 2 layers" in result.stderr


def test_an_interrupt_prints_what_was_finished(tuner):
    tuner.outcomes = [FAST, KeyboardInterrupt]
    assert [row["layer"] for row in json.loads(run("tune w.toml --json", status=1).stdout)] == ["two"]


def test_a_cluster_needs_no_local_device_and_gives_a_table_for_each_of_its_own(monkeypatch):
    def tune_on_cluster(problems, address, device, budget, seed, retune):
        assert (address, device, budget.trials) == ("somewhere", "gpu", 2)
        return iter([(GPU, problems[0], FAST), (CPU, problems[0], SAME)])

    monkeypatch.setitem(
        sys.modules, "kernwright.tuner.cluster.client", SimpleNamespace(tune_on_cluster=tune_on_cluster)
    )
    monkeypatch.delattr(tune_module, "get_device")
    lines = cells(run("tune reorg --x 1x1x4x4 --stride 2 --scheduler somewhere --device gpu --trials 2"))
    assert (lines[0], lines[4]) == (GPU.name, CPU.name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mobilenet", "mobilenet_v2"),
        ("missing.toml", "a TOML file that exists"),
        ("model.onnx --batch 8", "model.onnx does not exist"),
        ("w.toml --batch 1,0", "batch is 0"),
        ("w.toml --batch []", "batch is"),
        ("w.toml --layout chwn", "layout is 'chwn'"),
        ("w.toml --trials 0", "trials is 0"),
        ("w.toml --seconds nan", "seconds is nan"),
        ("w.toml --seed -1", "--seed"),
        ("alexnet --dtype u8", "alexnet: layer 1 (lrn1): the dtype of x"),
        ("reorg --x 1x1073741824x4x4 --stride 2", "too large"),
    ],
)
def test_usage_errors_come_before_any_tuning(tuner, line, message):
    assert message in run(f"tune {line}", status=2).stderr
    assert not tuner.calls
