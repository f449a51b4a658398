"""The tuning database: every trial, and the winner for each problem and device. docs/records.md has the format."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import MALI_RELEASE, DeviceInfo
from kernwright.core.errors import DatabaseError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Trial
from kernwright.store import entries
from kernwright.store.binaries import binary_key
from kernwright.store.entries import Build, StoredCeilings, StoredDevice, StoredProblem
from kernwright.store.home import database_path, sqlite_uri

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"KWRT")
_BUSY_SECONDS = 120
_SMALLEST_PAGE = 512

_SCHEMA = (
    """CREATE TABLE problems (
        config_id TEXT PRIMARY KEY, family TEXT NOT NULL, built_in INTEGER NOT NULL, bytes_moved REAL NOT NULL,
        flops REAL NOT NULL, problem TEXT NOT NULL)""",
    "CREATE INDEX problems_by_family ON problems (family)",
    "CREATE TABLE devices (device TEXT PRIMARY KEY, info TEXT NOT NULL, seen REAL NOT NULL)",
    """CREATE TABLE ceilings (
        device TEXT PRIMARY KEY, driver TEXT NOT NULL, bandwidth REAL NOT NULL, flops REAL NOT NULL,
        created REAL NOT NULL)""",
    """CREATE TABLE trials (
        config_id TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL, config TEXT NOT NULL,
        plan_hash TEXT NOT NULL, status TEXT NOT NULL, seconds REAL, samples TEXT NOT NULL, reason TEXT NOT NULL,
        generator TEXT NOT NULL, set_aside INTEGER NOT NULL, created REAL NOT NULL, uid TEXT NOT NULL UNIQUE)""",
    "CREATE INDEX trials_by_problem ON trials (config_id, device)",
    # The sources come last, so that reading the other columns never walks their pages.
    """CREATE TABLE records (
        config_id TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL, config TEXT NOT NULL,
        plan_hash TEXT NOT NULL, seconds REAL NOT NULL, default_seconds REAL, trials INTEGER NOT NULL,
        created REAL NOT NULL, seal TEXT NOT NULL, binaries TEXT NOT NULL, sources TEXT NOT NULL,
        PRIMARY KEY (config_id, device))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
#: All that a description without a model has to tell GPUs of one name apart.
_TELLING_SIZES = ("compute_units", "memory", "cache", "local_memory", "max_local_size")
_JSON_COLUMNS = frozenset(("problem", "info", "config", "samples", "binaries", "sources"))
_RECORD = "config_id, device, driver, config, plan_hash, seconds, default_seconds, trials, created"
_OWN = "WHERE config_id = ? AND device = ?"

T = TypeVar("T")


class Tables:
    """The database within one transaction. Every row is checked as it is read."""

    def __init__(self, connection: sqlite3.Connection | None) -> None:
        self._connection = connection

    def record(self, config_id: str, device: str) -> Record | None:
        return next(self._read(entries.read_record, f"SELECT {_RECORD} FROM records {_OWN}", config_id, device), None)

    def records(self) -> list[tuple[Record, str]]:
        """Each with its seal."""
        orphans = "config_id NOT IN (SELECT config_id FROM problems) OR device NOT IN (SELECT device FROM devices)"
        if any(self._run(f"SELECT 1 FROM records WHERE {orphans}")):
            raise sqlite3.DatabaseError("a record has lost its problem or its device")
        sql = f"SELECT {_RECORD}, seal FROM records ORDER BY device, config_id"
        return list(self._read(lambda row: (entries.read_record(row), row["seal"]), sql))

    def build(self, record: Record) -> Build:
        sql = f"SELECT seal, binaries, sources FROM records {_OWN}"
        return next(self._read(entries.read_build, sql, record.config_id, record.device), Build("", [], {}))

    def relatives(self, family: str) -> list[tuple[Record, StoredProblem]]:
        sql = f"SELECT {_RECORD}, problems.* FROM problems JOIN records USING (config_id) WHERE family = ?"
        return list(self._read(lambda row: (entries.read_record(row), entries.read_problem(row)), sql, family))

    def trials(self, config_id: str, device: str) -> list[Trial]:
        sql = f"SELECT * FROM trials {_OWN} AND NOT set_aside ORDER BY created, rowid"
        return list(self._read(entries.read_trial, sql, config_id, device))

    def every_trial(self) -> Iterator[Trial]:
        """With those that were set aside, in an order that does not depend on how they got here."""
        return self._read(entries.read_trial, "SELECT * FROM trials ORDER BY config_id, device, created, uid")

    def was_retuned(self, record: Record) -> bool:
        """Whether the trials of the record's winner have since been set aside."""
        sql = f"SELECT min(set_aside) FROM trials {_OWN} AND plan_hash = ? AND created <= ?"
        return any(row[0] for row in self._run(sql, record.config_id, record.device, record.plan_hash, record.created))

    def problems(self) -> dict[str, StoredProblem]:
        found = self._read(entries.read_problem, "SELECT * FROM problems ORDER BY config_id")
        return {problem.config_id: problem for problem in found}

    def devices(self) -> dict[str, StoredDevice]:
        found = self._read(entries.read_device, "SELECT * FROM devices ORDER BY device")
        return {device.info.key: device for device in found}

    def ceilings(self) -> dict[str, StoredCeilings]:
        return {own.device: own for own in self._read(entries.read_ceilings, "SELECT * FROM ceilings ORDER BY device")}

    def check(self) -> None:
        """Reads the whole file, for a change that might otherwise be written around some damage."""
        for (finding,) in self._run("PRAGMA quick_check(1)"):
            if finding != "ok":
                raise sqlite3.DatabaseError(finding.splitlines()[-1])

    def put_problem(self, problem: StoredProblem) -> None:
        self._put("REPLACE INTO problems", problem._asdict())

    def put_device(self, device: StoredDevice) -> None:
        self._put(
            "REPLACE INTO devices", {"device": device.info.key, "info": device.info.to_json(), "seen": device.seen}
        )

    def rename_device(self, old: DeviceInfo, device: StoredDevice) -> None:
        """Where both keys have a record, the one under the new key is the later, and stays."""
        key, driver = device.info.key, device.info.driver
        for table in ("trials", "records", "ceilings"):
            self._run(f"UPDATE {table} SET driver = ? WHERE device = ? AND driver = ?", driver, old.key, old.driver)
            self._run(f"UPDATE OR IGNORE {table} SET device = ? WHERE device = ?", key, old.key)
            self._run(f"DELETE FROM {table} WHERE device = ? AND device != ?", old.key, key)
        self._run("DELETE FROM devices WHERE device = ?", old.key)
        self.put_device(device)

    def put_ceilings(self, ceilings: StoredCeilings) -> None:
        self._put("REPLACE INTO ceilings", ceilings._asdict())

    def put_record(self, record: Record, build: Build) -> None:
        self._put("REPLACE INTO records", {**vars(record), **build._asdict()})

    def put_trial(self, trial: Trial) -> bool:
        """Whether it is new. If either copy of a trial was set aside, it stays so."""
        new = self._put("INSERT OR IGNORE INTO trials", vars(trial))
        if trial.set_aside and not new:
            self._run("UPDATE trials SET set_aside = 1 WHERE uid = ?", trial.uid)
        return new

    def drop_record(self, record: Record) -> None:
        """Leaves alone one that has taken its place meanwhile."""
        self._run(f"DELETE FROM records {_OWN} AND created = ?", record.config_id, record.device, record.created)

    def set_aside(self, config_id: str, device: str) -> None:
        self._run(f"UPDATE trials SET set_aside = 1 {_OWN}", config_id, device)
        self._run(f"UPDATE records SET trials = 0 {_OWN}", config_id, device)

    def generator(self, record: Record) -> str:
        """The last one that is known to render the record's plan."""
        sql = f"SELECT generator FROM trials {_OWN} AND plan_hash = ? ORDER BY created DESC LIMIT 1"
        return next((str(row[0]) for row in self._run(sql, record.config_id, record.device, record.plan_hash)), "")

    def _run(self, sql: str, *values: Any) -> Iterator[sqlite3.Row]:
        return self._connection.execute(sql, values) if self._connection else iter(())

    def _read(self, reader: Callable[[dict[str, Any]], T], sql: str, *values: Any) -> Iterator[T]:
        for row in self._run(sql, *values):
            try:
                cells = dict(row)
                entry = reader({**cells, **{name: json.loads(cells[name]) for name in _JSON_COLUMNS & cells.keys()}})
            except (ValueError, TypeError, RecursionError) as error:
                raise sqlite3.DatabaseError(f"in one of its rows, {error}") from None
            yield entry

    def _put(self, verb: str, row: Mapping[str, Any]) -> bool:
        assert self._connection
        cells = [
            json.dumps(cell, separators=(",", ":")) if name in _JSON_COLUMNS else cell for name, cell in row.items()
        ]
        sql = f"{verb} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self._connection.execute(sql, cells).rowcount > 0


class Database:
    """Opens the file anew for each operation, so threads and processes need share nothing.

    Reading never creates it. It keeps SQLite's rollback journal, with which a file in a read-only folder still serves.
    """

    #: Counts this process's changes to any record, so that kernels chosen before one can be chosen again.
    changes = 0

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or database_path()).absolute()

    @staticmethod
    def of(device: DeviceInfo) -> "Database":
        """The user's database. What version 0.1 recorded for this device first moves to its fuller identity.

        A database that cannot be written stays as it is, and those records then serve as a sibling's, or as stale.
        """
        database, old = Database(), replace(device, model="", driver=MALI_RELEASE.sub("", device.driver).rstrip())
        if (old.key, old.driver) != (device.key, device.driver.rstrip()):
            with database.reading() as tables:
                known = tables.devices().get(old.key)
            alike = known and all(getattr(known.info, size) == getattr(device, size) for size in _TELLING_SIZES)
            if known and alike and (old.key != device.key or known.info.driver == old.driver):
                with contextlib.suppress(DatabaseError), database.writing() as tables:
                    tables.rename_device(old, StoredDevice(device, known.seen))
        return database

    def record(self, config_id: str, device: str) -> Record | None:
        with self.reading() as tables:
            return tables.record(config_id, device)

    def trials(self, config_id: str, device: str) -> list[Trial]:
        """Those that still count, oldest first."""
        with self.reading() as tables:
            return tables.trials(config_id, device)

    def add(self, problem: Problem, device: DeviceInfo, entry: Trial | Record) -> None:
        """Commits one trial, or one record in place of the last."""
        self.add_all(
            device, [(problem, entry, _plan_of(problem, device, entry) if isinstance(entry, Record) else None)]
        )

    def add_all(self, device: DeviceInfo, added: Sequence[tuple[Problem, Trial | Record, Plan | None]]) -> None:
        """Commits them together. A record's plan is stored with it, since later it may be beyond rendering."""
        rows = [(StoredProblem.of(problem), _storable(entry), plan) for problem, entry, plan in added]
        if not rows:
            return
        with self.writing() as tables:
            tables.put_device(StoredDevice(device, rows[-1][1].created))
            for stored, entry, plan in rows:
                tables.put_problem(stored)
                if isinstance(entry, Trial):
                    tables.put_trial(entry)
                elif plan is None:
                    tables.put_record(entry, Build("", [], {}))
                else:
                    binaries = [binary_key(device, launch) for launch in plan.launches]
                    seal = entries.seal_of(entry, tables.generator(entry)) if plan.launches else ""
                    tables.put_record(entry, Build(seal, binaries, plan.sources))
        Database.changes += any(isinstance(entry, Record) for _, entry, _ in rows)

    def set_aside(self, config_id: str, device: str) -> None:
        """Starts a problem's search afresh. Its record serves until the new search replaces it."""
        with self.writing() as tables:
            tables.set_aside(config_id, device)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tables]:
        """One unchanging view. A database that does not exist yet has no rows."""
        if not os.path.exists(self.path):  # noqa: PTH110 (Path.exists raises where a folder cannot be entered)
            yield Tables(None)
            return
        with self._connection("rw") as connection:
            connection.execute("BEGIN")
            yield Tables(connection if self._has_tables(connection) else None)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Tables]:
        """One transaction, which holds the write lock from its start. It creates the database if need be."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._error(f"cannot be made ({error})") from None
        with self._connection("rwc") as connection:
            connection.execute("BEGIN IMMEDIATE")
            if not self._has_tables(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
            yield Tables(connection)
            connection.execute("COMMIT")

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        address = f"{sqlite_uri(self.path)}?mode={mode}"
        try:
            with contextlib.closing(sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)) as opened:
                opened.row_factory = sqlite3.Row
                yield opened
        except sqlite3.DatabaseError as error:
            # A missing table and text that is not UTF-8 are operational errors too.
            name = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
            if isinstance(error, sqlite3.OperationalError) and name != "SQLITE_ERROR":
                raise self._error(f"cannot be used ({error})") from None
            raise self._error(f"is damaged ({str(error)[:200]})", "move it away") from None

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        owner, version = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if (owner, version) == (_APPLICATION_ID, VERSION):
            return True
        if owner == _APPLICATION_ID and version > VERSION:
            fault = f"has format version {version}, from a newer Kernwright; this one reads up to version {VERSION}"
            raise self._error(fault, "upgrade")
        # SQLite takes a file of one byte for an empty database.
        scrap = 0 < self.path.stat().st_size < _SMALLEST_PAGE
        if owner or version or scrap or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise self._error("is damaged, or belongs to another program", "move it away")
        return False

    def _error(self, fault: str, cure: str = "mend that") -> DatabaseError:
        return DatabaseError(
            f"the tuning database {self.path} {fault}. "
            f"It was left as it is: {cure}, or set KERNWRIGHT_HOME to another folder"
        )


def _storable(entry: Trial | Record) -> Trial | Record:
    """Refuses now what would read as damage later."""
    row = json.loads(json.dumps(vars(entry)))
    if isinstance(entry, Record):
        return entries.read_record(row)
    # A compiler's log may hold bytes that are no text.
    return entries.read_trial({**row, "reason": entry.reason.encode(errors="replace").decode()})


def _plan_of(problem: Problem, device: DeviceInfo, record: Record) -> Plan | None:
    variants = Variants(problem, device)
    plan = variants.plan(record.config) if record.config in variants else None
    return plan if plan and plan.hash == record.plan_hash else None
