import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernwright.algorithms.variants import Variants
from kernwright.report import survey, validity
from kernwright.store.binaries import BinaryCache, binary_key
from kernwright.store.database import Database
from kernwright.tuner.ceilings import Ceilings
from tests.examples import CPU, GPU
from tests.records import add_trial, add_winner, attached, chosen, custom_layer, layer, run, run_json  # noqa: F401

UPDATED = replace(GPU, driver="2.0")


@pytest.fixture
def attach(attached):  # noqa: F811
    return lambda info: attached.append(SimpleNamespace(info=info))


def states():
    return {row["config_id"]: row["state"] for row in run_json("db", "list")}


def test_an_empty_database_lists_nothing_and_is_not_made(home):
    assert run_json("db", "list") == []
    assert "No record" in run("db", "list").stderr
    assert "Dropped 0 stale records" in run("db", "prune").stdout
    assert not home.exists()


def test_list_gives_each_winner_with_its_gain():
    record = add_winner(layer(), local_size=32)
    [row] = run_json("db", "list")
    assert (row["config_id"], row["device"], row["config"]) == (record.config_id, GPU.key, record.config)
    assert (row["seconds"], row["default_seconds"], row["gain"]) == (1e-5, 4e-5, 4)
    assert all(text in run("db", "list").stdout for text in (record.config_id, "4.00x", "current", "local_size=32"))


def test_list_narrows_by_prefix_and_by_device():
    add_winner(layer())
    add_winner(custom_layer(), device=CPU)
    assert [row["device"] for row in run_json("db", "list", "same")] == [CPU.key]
    assert [row["device"] for row in run_json("db", "list", "--device", "gpu")] == [GPU.key]
    assert CPU.key in run("db", "list", "--device", "mali", status=1).stderr


def test_a_record_is_stale_only_where_that_is_certain(attach):
    current, changed, custom = layer(), layer(size=3), custom_layer()
    add_winner(current)
    add_winner(changed, edits={"plan_hash": "0" * 16})
    add_winner(custom)
    assert states() == {current.config_id: "current", changed.config_id: "stale", custom.config_id: "unchecked"}
    add_trial(current, device=UPDATED)
    assert set(states().values()) == {"unchecked"}
    attach(UPDATED)
    assert set(states().values()) == {"stale"}
    attach(GPU)
    assert states()[current.config_id] == "current"


def test_list_renders_a_kernel_only_after_the_generator_changed(monkeypatch):
    add_winner(layer())
    rendered, plan = [], Variants.plan
    monkeypatch.setattr(Variants, "plan", lambda self, config: rendered.append(config) or plan(self, config))
    assert (list(states().values()), len(rendered)) == (["current"], 0)
    monkeypatch.setattr(validity, "generator_of", lambda variants: "another")
    assert (list(states().values()), len(rendered)) == (["current"], 1)


def test_show_takes_a_unique_prefix():
    add_winner(layer())
    add_winner(layer(2, 16, 16, 16))
    assert run_json("db", "show", "lrn_nchw_f32_1x")[0]["config_id"] == layer().config_id
    assert layer().config_id in run("db", "show", "lrn", status=2).stderr
    assert "no config id starts with '%'" in run("db", "show", "%", status=1).stderr


def test_show_finds_the_knob_that_mattered_and_the_failures():
    for size in (32, 64, 128, 256):
        add_trial(layer(), 4e-5 + size * 1e-9, vector_width=1, local_size=size)
        add_winner(layer(), 1e-5 + size * 1e-9, vector_width=4, local_size=size)
    for width in (1, 4):
        add_trial(layer(), status="timeout", reason=f"hung at {width}", vector_width=width, local_size=0)
    [shown] = run_json("db", "show", "lrn")
    effects = {effect["knob"]: effect for effect in shown["knobs"]}
    assert shown["knobs"][0]["importance"] > 0.99 and effects["local_size"]["importance"] == 0
    assert effects["vector_width"]["values"] == [[4, 1e-5 + 32e-9], [1, 4e-5 + 32e-9]]
    assert [(own["status"], own["trials"], own["reason"]) for own in shown["failures"]] == [("timeout", 2, "hung at 1")]
    assert all(
        text in run("db", "show", "lrn").stdout for text in ("10, of which 2 failed", "hung at 1", "not measured")
    )


def test_show_explains_a_problem_without_a_winner_and_obeys_no_control_character():
    add_trial(layer(), status="build_failed", reason="error\x1b]0;title\x07 [bold]")
    text = run("db", "show", "lrn").stdout
    assert "ended without one" in text and "error?]0;title? [bold]" in text
    assert run_json("db", "show", "lrn")[0]["config"] is None


def test_ceilings_from_a_busy_machine_are_raised_and_never_lowered(attach, monkeypatch):
    add_winner(layer())
    attach(GPU)
    busy, idle = Ceilings(1e9, 1e10), Ceilings(7e9, 7e10)
    for now, expected in ((busy, busy), (idle, idle), (busy, idle), (Ceilings(1e9, 9e10), Ceilings(7e9, 9e10))):
        monkeypatch.setattr(survey, "measure_ceilings", lambda device, now=now: now)
        monkeypatch.setattr(survey, "measure_flops", lambda device, now=now: now.flops)
        assert run_json("db", "show", "lrn")[0]["ceilings"] == expected._asdict()


def test_ceilings_are_measured_once_for_each_driver_and_travel(attach, attached, monkeypatch, home, tmp_path):  # noqa: F811
    measured = []
    monkeypatch.setattr(survey, "measure_ceilings", lambda device: measured.append(device) or Ceilings(1e10, 1e11))
    monkeypatch.setattr(survey, "measure_flops", lambda device: 1.1e11)
    add_winner(layer())
    assert run_json("db", "show", "lrn")[0]["bandwidth_share"] is None
    attach(GPU)
    run("db", "export", tmp_path / "records.json")
    assert len(measured) == 1
    assert "33% of the measured 10.0 GB/s" in run("db", "show", "lrn").stdout
    assert len(measured) == 1
    run("db", "show", "lrn", "--remeasure")
    attached[0].info = UPDATED
    run("db", "show", "lrn")
    assert len(measured) == 3
    attached.clear()
    (home / "tuning.db").unlink()
    run("db", "import", tmp_path / "records.json")
    [shown] = run_json("db", "show", "lrn")
    assert shown["bandwidth_share"] == pytest.approx(2 * 4 * 16**3 / 1e-5 / 1e10)
    assert shown["flops_share"] == pytest.approx(10 * 16**3 / 1e-5 / 1e11)


def test_prune_drops_only_what_is_stale_or_damaged(attach, home):
    attach(GPU)
    cache, paths = BinaryCache(home / "cache"), {}
    for name, problem, device in (
        ("stale", layer(size=3), replace(GPU, driver="0.9")),
        ("current", layer(), GPU),
        ("unchecked", custom_layer(), GPU),
    ):
        add_winner(problem, device=device)
        key = binary_key(device, chosen(problem, device).plan.launches[0])
        cache[key], paths[name] = b"binary", cache.path(key)
    cache["a" * 32], paths["unused"] = b"binary", cache.path("a" * 32)
    others = {"damaged": "b" * 32 + ".bin", "old": "c" * 32 + ".1.tmp", "young": "d" * 32 + ".1.tmp", "notes": "my.bin"}
    for name, file in others.items():
        paths[name] = cache.folder / file
        paths[name].write_bytes(b"half")
    os.utime(paths["old"], (0, 0))

    def left():
        return {name for name, path in paths.items() if path.exists()}

    assert "Would drop 1 stale record and 3 binaries" in run("db", "prune", "--dry-run").stdout
    assert (len(states()), left()) == (3, set(paths))
    text = run("db", "prune").stdout
    assert layer(size=3).config_id in text and "the driver was 0.9" in text and "Kept 1 record" in text
    assert (sorted(states().values()), left()) == (["current", "unchecked"], set(paths) - {"stale", "damaged", "old"})
    assert len(Database().trials(layer(size=3).config_id, GPU.key)) == 1
    assert [own["reason"] for own in run_json("db", "prune", "--unused")["binaries"]] == ["unused"]
    assert left() == {"current", "unchecked", "young", "notes"}
