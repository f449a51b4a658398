"""Files in the formats that users already have. A new format gets new samples, and these stay as they are."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from kernwright.store.database import Database
from tests.examples import CPU, GPU
from tests.records import add_trial, attached, chosen, custom_layer, layer, run, run_json  # noqa: F401

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(params=["database-1.sql", "records-1.json"], autouse=True)
def _sample(request, home):
    path = SAMPLES / request.param
    if path.suffix == ".json":
        run("db", "import", path)
        return
    home.mkdir()
    with contextlib.closing(sqlite3.connect(home / "tuning.db")) as connection:
        connection.executescript(path.read_text(encoding="utf-8"))


def test_format_1_still_serves():
    assert chosen(custom_layer(), CPU).config["word"] == "b"
    [shown] = run_json("db", "show", layer().config_id)
    assert (shown["config"]["local_size"], shown["seconds"], shown["default_seconds"]) == (512, 1e-5, 4e-5)
    assert shown["ceilings"] == {"bandwidth": 1e11, "flops": 1e12}
    assert shown["failures"][0]["reason"] == "1 of 4096 elements is wrong"


def test_format_1_takes_more_trials():
    add_trial(layer(), status="timeout")
    assert sorted(trial.status for trial in Database().trials(layer().config_id, GPU.key)) == ["ok", "timeout", "wrong"]
