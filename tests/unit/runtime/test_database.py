import contextlib
import ctypes
import os
import sqlite3
import subprocess
import sys
from dataclasses import replace

import pytest

from kernwright.backends.discovery import child_environment
from kernwright.core.errors import DatabaseError
from kernwright.store.database import Database, Tables
from tests.examples import GPU
from tests.records import add_trial, add_winner, attached, chosen, layer, run  # noqa: F401

_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def python(script, **options):
    done = subprocess.run(
        [sys.executable, "-c", script], env=child_environment(), capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_trials_and_records_come_back_as_they_were_stored():
    failed = add_trial(layer(), status="build_failed", reason="'); DROP TABLE trials; -- é\n", local_size=64)
    record = add_winner(layer())
    assert Database().trials(record.config_id, GPU.key)[0] == failed
    assert Database().record(record.config_id, GPU.key) == record
    assert Database().record(record.config_id, "another device") is None


def test_a_reason_that_is_not_text_is_still_stored():
    add_trial(layer(), status="build_failed", reason="log \udcff")
    assert Database().trials(layer().config_id, GPU.key)[0].reason == "log ?"


def test_what_would_read_as_damage_is_not_stored():
    with pytest.raises(ValueError, match="seconds is nan"):
        add_winner(layer(), edits={"seconds": float("nan")})
    assert Database().record(layer().config_id, GPU.key) is None


def test_trials_that_are_set_aside_stop_counting_and_the_record_serves():
    record = add_winner(layer())
    Database().set_aside(record.config_id, GPU.key)
    assert Database().trials(record.config_id, GPU.key) == []
    assert Database().record(record.config_id, GPU.key) == replace(record, trials=0)


def test_a_home_with_odd_characters_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWRIGHT_HOME", str(tmp_path / "a b?mode=ro#%41é"))
    add_winner(layer())
    assert chosen(layer()).origin == "tuned"
    assert (tmp_path / "a b?mode=ro#%41é" / "tuning.db").exists()


_WRITERS = """
import multiprocessing
from kernwright.core.records import Trial
from kernwright.store.database import Database
from tests.records import GPU, layer

def write(number):
    start.wait()
    for step in range(5):
        trial = Trial(problem.config_id, GPU.key, GPU.driver, {"number": number, "step": step}, "", "ok", 1.0)
        Database().add(problem, GPU, trial)
        assert trial in Database().trials(problem.config_id, GPU.key)

context = multiprocessing.get_context("fork")
problem, start = layer(), context.Barrier(32)
writers = [context.Process(target=write, args=(number,)) for number in range(32)]
for writer in writers:
    writer.start()
for writer in writers:
    writer.join()
assert [writer.exitcode for writer in writers] == [0] * 32
"""


def test_32_processes_create_and_write_one_database(home):
    assert not home.exists()
    python(_WRITERS)
    stored = sorted(tuple(trial.config.values()) for trial in Database().trials(layer().config_id, GPU.key))
    assert stored == [(number, step) for number in range(32) for step in range(5)]


_READER = """
import pytest
from kernwright.core.errors import DatabaseError
from kernwright.backends import discovery
from tests.records import *

discovery.devices = list
with pytest.raises(DatabaseError, match="cannot be used .*readonly"):
    add_trial(layer())
print(chosen(layer()).origin, chosen(layer(2, 16, 16, 16)).origin, run_json("db", "list")[0]["state"])
"""


def _obey_permissions():
    """Root ignores a file's mode, until it gives up the capability to."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0) == 0


def test_a_read_only_database_in_a_read_only_folder_serves(home):
    add_winner(layer())
    (home / "tuning.db").chmod(0o444)
    home.chmod(0o555)
    try:
        assert python(_READER, preexec_fn=_obey_permissions).split() == ["tuned", "borrowed", "current"]
    finally:
        home.chmod(0o755)


_KILLED = """
import os
from kernwright.store.database import Database

with Database().writing() as tables:
    tables._run("PRAGMA cache_size = 1")
    tables._run("UPDATE records SET seconds = 9, sources = zeroblob(1000000)")
    os._exit(0)
"""


def test_a_writer_that_dies_in_a_transaction_changes_nothing(home):
    record = add_winner(layer())
    python(_KILLED)
    assert (home / "tuning.db-journal").exists()
    assert Database().record(record.config_id, GPU.key) == record


def _foreign(script):
    return lambda path: (path.unlink(), execute(path, script))


_FILE_FAULTS = {
    "garbage": (lambda path: path.write_bytes(bytes(range(256)) * 40), "damaged"),
    "one byte": (lambda path: path.write_bytes(b"\n"), "damaged"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:10_000]), "damaged"),
    "zeroed": (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0")), "damaged"),
    "foreign": (_foreign("CREATE TABLE notes (text)"), "another program"),
    "foreign with a version": (_foreign("CREATE TABLE records (a); PRAGMA user_version = 7"), "another program"),
    "newer": (lambda path: execute(path, "PRAGMA user_version = 2"), "version 2, from a newer Kernwright"),
}


def _assert_reported_and_untouched(path, exported, message):
    content = path.read_bytes()
    with pytest.warns(UserWarning, match=message):
        assert chosen(layer()).origin == "default"
    with pytest.raises(DatabaseError, match=message):
        chosen(layer(), strict=True)
    for command in (["list"], ["show", "lrn"], ["prune"], ["import", exported], ["export", exported]):
        stderr = run("db", *command, status=1).stderr
        assert message in stderr and str(path) in stderr
    assert path.read_bytes() == content


@pytest.fixture
def exported(tmp_path):
    add_winner(layer())
    run("db", "export", tmp_path / "records.json")
    return tmp_path / "records.json"


@pytest.mark.parametrize("fault", _FILE_FAULTS)
def test_a_damaged_or_newer_file_is_reported_and_never_overwritten(fault, home, exported):
    cause, message = _FILE_FAULTS[fault]
    path, backup = home / "tuning.db", exported.read_bytes()
    cause(path)
    content = path.read_bytes()
    with pytest.raises(DatabaseError, match=message):
        add_trial(layer())
    _assert_reported_and_untouched(path, exported, message)
    assert (path.read_bytes(), exported.read_bytes()) == (content, backup)


@pytest.mark.parametrize(
    "change",
    ["config = '{'", "config = '[1]'", "config = 7", "seconds = 'fast'", "seconds = 0", "driver = CAST(x'ff' AS TEXT)"],
)
def test_a_damaged_row_is_reported_and_never_overwritten(change, home, exported):
    execute(home / "tuning.db", f"UPDATE records SET {change}")
    _assert_reported_and_untouched(home / "tuning.db", exported, "damaged")


@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM problems",
        "UPDATE devices SET info = '{}'",
        "UPDATE trials SET status = 'fine'",
        "DROP TABLE trials",
    ],
)
def test_damage_to_other_tables_is_reported(script, home, exported):
    execute(home / "tuning.db", script)
    assert "damaged" in run("db", "show", "lrn", status=1).stderr


def test_look_ups_use_indexes_and_so_do_not_slow_with_the_number_of_trials(home):
    record = add_winner(layer())
    statements = []
    with contextlib.closing(sqlite3.connect(home / "tuning.db")) as connection:
        connection.row_factory = sqlite3.Row
        connection.set_trace_callback(statements.append)
        tables = Tables(connection)
        tables.record(record.config_id, GPU.key)
        tables.trials(record.config_id, GPU.key)
        tables.relatives(layer().family)
        tables.generator(record)
        connection.set_trace_callback(None)
        steps = [row["detail"] for sql in statements for row in connection.execute(f"EXPLAIN QUERY PLAN {sql}")]
    assert sum(step.startswith("SEARCH") for step in steps) == 5
    assert not any(step.startswith("SCAN") for step in steps)
