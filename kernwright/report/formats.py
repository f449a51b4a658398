"""The forms in which `db export` writes the database. docs/records.md describes each."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from kernwright.core.records import Record, Trial
from kernwright.report.files import is_gzipped
from kernwright.report.validity import rebuilt
from kernwright.store import shipped
from kernwright.store.database import Tables
from kernwright.store.similarity import Outline

FORMAT, VERSION = "kernwright-records", 1

_CSV_COLUMNS = (
    *("config_id", "device", "driver", "kind", "status"),
    *("seconds", "default_seconds", "config", "reason", "created"),
)
_T4_INVALIDITY = {
    "ok": "correct",
    "wrong": "correctness",
    "build_failed": "compile",
    "launch_failed": "runtime",
    "crashed": "runtime",
    "timeout": "timeout",
}


def format_of(path: Path) -> str:
    name = (path.stem if is_gzipped(path) else path.name).lower()
    return "csv" if name.endswith(".csv") else "t4" if name.endswith((".t4", ".t4.json", "_t4.json")) else "json"


def time_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def _write_json(tables: Tables, file: TextIO, with_trials: bool) -> None:
    records = [record for record, _ in tables.records()]
    wanted = {record.config_id for record in records}
    lists: dict[str, Iterable[Any]] = {
        "devices": ({"info": own.info.to_json(), "seen": own.seen} for own in tables.devices().values()),
        "ceilings": (own._asdict() for own in tables.ceilings().values()),
        "problems": (own._asdict() for own in tables.problems().values() if with_trials or own.config_id in wanted),
        "records": ({**vars(record), **tables.build(record)._asdict()} for record in records),
        "trials": map(vars, tables.every_trial()) if with_trials else (),
    }
    _write_document(file, {"format": FORMAT, "version": VERSION}, lists)


def _write_csv(tables: Tables, file: TextIO, with_trials: bool) -> None:
    writer = csv.DictWriter(file, _CSV_COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for entry in _measurements(tables, with_trials):
        kind = "trial" if isinstance(entry, Trial) else "winner"
        shown = {"kind": kind, "config": json.dumps(entry.config), "created": time_text(entry.created)}
        writer.writerow({name: _inert(cell) for name, cell in {"status": "ok", **vars(entry), **shown}.items()})


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_t4(tables: Tables, file: TextIO, with_trials: bool) -> None:
    measured = (entry for entry in _measurements(tables, with_trials) if isinstance(entry, Trial) == with_trials)
    head = {"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}}
    _write_document(file, head, {"results": map(_t4_result, measured)})


def _t4_result(entry: Trial | Record) -> dict[str, Any]:
    status, samples = (entry.status, entry.samples) if isinstance(entry, Trial) else ("ok", (entry.seconds,))
    return {
        "config_id": entry.config_id,
        "device": entry.device,
        "timestamp": time_text(entry.created),
        "configuration": entry.config,
        "objectives": ["time"],
        "times": {"runtimes": [1e3 * sample for sample in samples]},
        "invalidity": _T4_INVALIDITY[status],
        "correctness": int(status == "ok"),
        "measurements": [] if entry.seconds is None else [{"name": "time", "value": 1e3 * entry.seconds, "unit": "ms"}],
    }


def _write_winners(tables: Tables, file: TextIO, with_trials: bool) -> None:
    """Only built-in operators' winners: no other is ever borrowed."""
    problems, devices = tables.problems(), tables.devices()
    by_device: dict[str, shipped.Families] = {}
    for record, _ in tables.records():
        stored = problems[record.config_id]
        if problem := rebuilt(stored):
            winner = {"config_id": record.config_id, "outline": Outline.of(stored.problem), "config": record.config}
            by_device.setdefault(record.device, {}).setdefault(problem.family, []).append(winner)
    listed = [{"device": devices[key].info.to_json(), "families": families} for key, families in by_device.items()]
    text = _compact({"format": shipped.FORMAT, "version": shipped.VERSION, "devices": listed})
    file.write(text.replace('{"config_id":', '\n{"config_id":') + "\n")


def _measurements(tables: Tables, with_trials: bool) -> Iterator[Trial | Record]:
    yield from (record for record, _ in tables.records())
    if with_trials:
        yield from (trial for trial in tables.every_trial() if not trial.set_aside)


def _write_document(file: TextIO, head: Mapping[str, Any], lists: Mapping[str, Iterable[Any]]) -> None:
    """One entry a line, so that a million trials need not be in memory, and so that two files can be compared."""
    file.write(_compact(head).removesuffix("}"))
    for name, listed in lists.items():
        file.write(f',\n"{name}":[')
        for position, entry in enumerate(listed):
            file.write(f"{',' if position else ''}\n{_compact(entry)}")
        file.write("\n]")
    file.write("}\n")


_compact = json.JSONEncoder(separators=(",", ":")).encode

WRITERS: dict[str, Callable[[Tables, TextIO, bool], None]] = {
    "json": _write_json,
    "csv": _write_csv,
    "t4": _write_t4,
    "winners": _write_winners,
}
