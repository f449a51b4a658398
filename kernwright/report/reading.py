"""Reads a file of records. It comes from elsewhere, so all of it is checked before any of it is used."""

import gzip
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kernwright.core.digest import digest
from kernwright.core.errors import DatabaseError, invalid
from kernwright.core.records import Record, Trial
from kernwright.report.files import is_gzipped
from kernwright.report.formats import FORMAT, VERSION
from kernwright.report.validity import rebuilt
from kernwright.store import entries
from kernwright.store.entries import Build, StoredCeilings, StoredDevice, StoredProblem

#: In bytes, after any decompression.
LARGEST_FILE = 1 << 30

T = TypeVar("T")


class Contents(NamedTuple):
    devices: list[StoredDevice]
    ceilings: list[StoredCeilings]
    problems: list[StoredProblem]
    records: list[tuple[Record, Build]]
    trials: list[Trial]


def read_export(path: Path) -> Contents:
    try:
        return _contents(_document(path))
    except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DatabaseError(f"{path} cannot be imported: {error}. Nothing was changed") from None


def _document(path: Path) -> dict[str, Any]:
    too_large = ValueError(f"it holds more than {LARGEST_FILE:,} bytes; export it with --winners-only")
    if path.stat().st_size > LARGEST_FILE:
        raise too_large
    with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
        text = bytearray()
        while piece := file.read(1 << 20):
            text += piece
            if len(text) > LARGEST_FILE:
                raise too_large
    foreign = "it is not the JSON that `kernwright db export` writes by default"
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{foreign} ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(foreign)
    if type(version := document.get("version")) is not int or version < 1:
        raise invalid("its version", version, "a whole number")
    if version > VERSION:
        raise ValueError(f"it has format version {version}, from a newer Kernwright; this one reads up to {VERSION}")
    return document


def _contents(document: dict[str, Any]) -> Contents:
    devices = _listed(document, "devices", entries.read_device)
    problems = _listed(document, "problems", _problem)
    described = {"device": {own.info.key for own in devices}, "config_id": {own.config_id for own in problems}}

    def linked(entry: T) -> T:
        for field, names in described.items():
            if (name := getattr(entry, field, None)) is not None and name not in names:
                raise invalid(field, name, "one that the file describes")
        return entry

    return Contents(
        devices,
        _listed(document, "ceilings", lambda data: linked(entries.read_ceilings(data))),
        problems,
        _listed(document, "records", lambda data: (linked(entries.read_record(data)), entries.read_build(data))),
        _listed(document, "trials", lambda data: linked(entries.read_trial(data))),
    )


def _listed(document: dict[str, Any], name: str, reader: Callable[[Any], T]) -> list[T]:
    if not isinstance(listed := document.get(name), list):
        raise invalid(name, listed, "a list")
    # In place, so that a large file is in memory only once.
    for position, data in enumerate(listed):
        try:
            listed[position] = reader(data)
        except ValueError as error:
            raise ValueError(f"in entry {position + 1} of its {name}, {error}") from None
    return listed


def _problem(data: Any) -> StoredProblem:
    stored = entries.read_problem(data)
    start, end = f"{stored.problem['operator']}_", f"_{digest(stored.problem, 10)}"
    if not (stored.config_id.startswith(start) and stored.config_id.endswith(end)):
        raise invalid("config_id", stored.config_id, "the id of the problem that stands beside it")
    # What can be worked out here is not taken from the file.
    return StoredProblem.of(problem) if (problem := rebuilt(stored)) else stored
