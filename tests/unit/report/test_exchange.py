import codecs
import csv
import gzip
import itertools
import json
from dataclasses import replace

import pytest

from kernwright.core.digest import digest
from kernwright.report import reading
from kernwright.store.database import Database, Tables
from kernwright.store.entries import StoredCeilings
from tests.examples import CPU, GPU
from tests.records import add_trial, add_winner, attached, chosen, custom_layer, layer, run, run_json  # noqa: F401


@pytest.fixture
def export(tmp_path):
    numbers = itertools.count()

    def write(suffix=".json", *options):
        path = tmp_path / f"{next(numbers)}{suffix}"
        run("db", "export", path, *options)
        return path

    return write


@pytest.fixture
def move_out(home, export):
    """Exports the database, and leaves an empty home."""

    def move(*arguments):
        path = export(*arguments)
        (home / "tuning.db").unlink()
        return path

    return move


def fill():
    add_trial(layer(), status="wrong", reason="=1+1", local_size=64)
    add_winner(layer(), local_size=32)
    add_winner(custom_layer(), device=CPU, word="b")
    with Database().writing() as tables:
        tables.put_ceilings(StoredCeilings(GPU.key, GPU.driver, 1e11, 1e12, 5.0))


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("suffix", [".json", ".json.gz"])
def test_a_round_trip_loses_nothing_and_a_second_import_adds_nothing(suffix, export, move_out):
    fill()
    path, changes = move_out(suffix), Database.changes
    first, second = (run_json("db", "import", path) for _ in range(2))
    assert (first["new_trials"], first["new_records"]) == (3, 2)
    assert second == {"new_trials": 0, "known_trials": 3, "new_records": 0, "replaced_records": 0, "kept_records": 2}
    assert export(suffix).read_bytes() == path.read_bytes()
    assert path.read_bytes().startswith(b"\x1f\x8b") == suffix.endswith(".gz")
    assert chosen(layer()).origin == chosen(custom_layer(), CPU).origin == "tuned"
    assert Database.changes > changes


def test_winners_alone_are_enough_to_run_tuned(move_out):
    fill()
    assert run_json("db", "import", move_out(".json", "--winners-only"))["new_trials"] == 0
    assert chosen(layer(), strict=True).config["local_size"] == 32


def test_an_empty_database_makes_a_round_trip(export, home):
    path = export()
    assert not home.exists()
    assert set(run_json("db", "import", path).values()) == {0}


def test_a_file_saved_on_windows_reads_the_same(export, move_out):
    fill()
    path = move_out()
    content = path.read_bytes()
    path.write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    run("db", "import", path)
    assert export().read_bytes() == content


@pytest.fixture
def merged(move_out):
    """The local size that wins when files are imported, after checking that their order makes no difference."""

    def merge(*paths, problem=None):
        results = set()
        for order in itertools.permutations(paths):
            for path in order:
                run("db", "import", path)
            winner = chosen(problem or layer()).config["local_size"]
            results.add(move_out().read_bytes())
        assert len(results) == 1
        return winner

    return merge


def test_the_fastest_of_separate_searches_wins(move_out, merged):
    paths = []
    for seconds, size in ((2e-5, 64), (1e-5, 32), (3e-5, 256)):
        add_winner(layer(), seconds, local_size=size)
        paths.append(move_out())
    assert merged(*paths) == 32


@pytest.mark.parametrize(
    "edits", [{"plan_hash": "0" * 16}, {"driver": "0.9"}, {"trials": 0}, {"config": {"algorithm": "gone"}}]
)
def test_a_stale_unfinished_or_illegal_record_loses_however_fast(edits, move_out, merged):
    add_winner(layer(), 3e-5, local_size=32)
    sound = move_out()
    add_winner(layer(), 1e-6, edits=edits, local_size=64)
    assert merged(sound, move_out()) == 32


@pytest.mark.parametrize("retune", [False, True])
def test_an_old_export_does_not_undo_later_tuning(retune, export, move_out, merged):
    add_winner(layer(), 1e-5, local_size=64)
    old = export()
    if retune:
        Database().set_aside(layer().config_id, GPU.key)
    add_winner(layer(), 2e-5, local_size=32)
    assert merged(old, move_out()) == 32


def test_the_later_record_of_a_custom_operator_wins(move_out, merged):
    add_winner(custom_layer("// a first try {{ word }}"), 1e-6, local_size=64)
    first = move_out()
    add_winner(custom_layer(), 1e-5, local_size=32)
    assert merged(first, move_out(), problem=custom_layer()) == 32


@pytest.mark.parametrize("value", ["4); evil(); //", "{{ 7 * 7 }}", 3, 4.0, True, -1, 2**40, [4], None])
def test_an_illegal_config_never_reaches_a_kernel(value, move_out):
    untuned = [chosen(problem) for problem in (layer(), layer(2, 16, 16, 16))]
    add_winner(layer(), vector_width=4)
    run("db", "import", edit(move_out(), lambda file: file["records"][0]["config"].update(vector_width=value)))
    assert [chosen(problem) for problem in (layer(), layer(2, 16, 16, 16))] == untuned
    assert [(row["state"], row["reason"]) for row in run_json("db", "list")] == [("stale", "its config is not legal")]


def test_imported_sources_are_never_run(move_out):
    add_winner(layer())
    tuned = chosen(layer())
    run("db", "import", edit(move_out(), lambda file: file["records"][0].update(sources={"lrn": "evil();"})))
    assert chosen(layer()) == tuned


@pytest.mark.parametrize("change", [{"operator": "future_op"}, {"params": {"size": "x"}}, {"epilogue": None}])
def test_a_problem_that_this_version_cannot_read_is_kept_unchecked(change, move_out, tmp_path):
    add_winner(layer())
    problem = {**layer().to_json(), **change}
    path = edit(move_out(), lambda file: file["problems"][0].update(problem=problem))
    path.write_text(path.read_text().replace(layer().config_id, f"{problem['operator']}_{digest(problem, 10)}"))
    run("db", "import", path)
    run("db", "prune")
    assert run_json("db", "show", problem["operator"])[0]["state"] == "unchecked"


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["version"], 2, "newer Kernwright"),
        (["version"], "1", "its version"),
        (["format"], "other", "not the JSON"),
        (["trials"], {}, "a list"),
        (["trials", -1], 5, "an object"),
        (["trials", -1, "status"], ["ok"], "status"),
        (["trials", -1, "seconds"], None, "seconds"),
        (["trials", -1, "samples"], ["1"], "samples"),
        (["trials", -1, "reason"], "\ud800", "reason"),
        (["trials", -1, "config_id"], "unknown", "one that the file describes"),
        (["records", 0, "seconds"], float("nan"), "seconds"),
        (["records", 0, "seconds"], -1, "seconds"),
        (["records", 0, "trials"], 2**70, "trials"),
        (["records", 0, "created"], 1e300, "created"),
        (["records", 0, "config"], {"a": {"b": 1}}, "config"),
        (["records", 0, "config"], {"a": "x" * 20_000}, "config"),
        (["records", 0, "device"], "unknown", "one that the file describes"),
        (["problems", 0, "problem", "params", "size"], 3, "config_id"),
        (["problems", 0, "problem", "output"], [], "problem"),
        (["devices", 0, "info", "max_local_size"], "many", "max_local_size"),
        (["devices", 0, "info", "memory"], 10**400, "memory"),
        (["ceilings", 0, "bandwidth"], 0, "bandwidth"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_entry_refuses_the_whole_file(where, value, message, move_out, home):
    def change(part):
        for step in where[:-1]:
            part = part[step]
        part[where[-1]] = value

    fill()
    stderr = run("db", "import", edit(move_out(), change), status=1).stderr
    assert message in stderr and len(stderr) < 500
    assert not (home / "tuning.db").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.json", b""),
        ("list.json", b"[]"),
        ("cut.json", b'{"format":"kernwright-records","version":1,'),
        ("deep.json", b"[" * 200_000),
        ("binary.json", bytes(range(256))),
        ("plain.gz", b"{}"),
        ("cut.gz", gzip.compress(b"{}" * 100)[:-9]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert f"{name} cannot be imported" in run("db", "import", tmp_path / name, status=1).stderr


@pytest.mark.parametrize(("name", "pack"), [("large.json", bytes), ("bomb.json.gz", gzip.compress)])
def test_a_file_past_the_limit_is_refused(name, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGEST_FILE", 1000)
    (tmp_path / name).write_bytes(pack(b" " * 100_000))
    assert "more than 1,000 bytes" in run("db", "import", tmp_path / name, status=1).stderr


def test_an_interrupted_import_changes_nothing(export, move_out, monkeypatch):
    fill()
    path = move_out()
    add_winner(layer(2, 16, 16, 16))
    before = export().read_bytes()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Tables, "put_record", interrupt)
    run("db", "import", path, status=1)
    assert export().read_bytes() == before


def test_export_does_not_overwrite_the_database(home):
    add_winner(layer())
    assert "tuning database itself" in run("db", "export", home / "tuning.db", status=2).stderr
    assert chosen(layer()).origin == "tuned"


def test_csv_has_winners_then_trials_and_no_formula(export):
    device = replace(GPU, name='@board, "one"')
    add_trial(layer(), device=device, status="wrong", reason="=1+1\nmore", local_size=64)
    record = add_winner(layer(), device=device)
    with export(".csv").open(newline="") as file:
        winner, failed, _ = csv.DictReader(file)
    assert (winner["kind"], float(winner["seconds"]), json.loads(winner["config"])) == ("winner", 1e-5, record.config)
    assert (failed["kind"], failed["status"], failed["seconds"]) == ("trial", "wrong", "")
    assert (failed["device"], failed["reason"]) == ('\'@board, "one"', "'=1+1\nmore")


def test_t4_names_each_failure_and_counts_milliseconds(export):
    for status in ("wrong", "build_failed", "launch_failed", "crashed", "timeout"):
        add_trial(layer(), status=status)
    record = add_winner(layer(), 0.25)
    document = json.loads(export(".t4.json").read_text())
    results = document["results"]
    assert document["schema_version"] == "1.0.0"
    assert [own["invalidity"] for own in results] == [
        "correctness",
        "compile",
        "runtime",
        "runtime",
        "timeout",
        "correct",
    ]
    assert [own["correctness"] for own in results] == [0, 0, 0, 0, 0, 1]
    assert (results[-1]["configuration"], results[-1]["times"]) == (record.config, {"runtimes": [250]})
    assert results[-1]["measurements"] == [{"name": "time", "value": 250, "unit": "ms"}]
    assert len(json.loads(export(".json", "--format", "t4", "--winners-only").read_text())["results"]) == 1
