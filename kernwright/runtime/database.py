"""The tuning database: every trial, and the winner for each problem and device. docs/records.md has the format."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import canonical_json
from kernwright.core.errors import DatabaseError
from kernwright.core.problem import Problem
from kernwright.core.records import Record, Trial
from kernwright.runtime.home import database_path

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"KWRT")
_BUSY_SECONDS = 120

_SCHEMA = (
    "CREATE TABLE problems (config_id TEXT PRIMARY KEY, family TEXT NOT NULL, problem TEXT NOT NULL)",
    "CREATE INDEX problems_by_family ON problems (family)",
    "CREATE TABLE devices (device TEXT PRIMARY KEY, info TEXT NOT NULL)",
    """CREATE TABLE trials (
        config_id TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL, config TEXT NOT NULL,
        plan_hash TEXT NOT NULL, status TEXT NOT NULL, seconds REAL, samples TEXT NOT NULL, reason TEXT NOT NULL,
        generator TEXT NOT NULL, set_aside INTEGER NOT NULL, created REAL NOT NULL, uid TEXT NOT NULL UNIQUE)""",
    "CREATE INDEX trials_by_problem ON trials (config_id, device)",
    """CREATE TABLE records (
        config_id TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL, config TEXT NOT NULL,
        plan_hash TEXT NOT NULL, seconds REAL NOT NULL, default_seconds REAL, trials INTEGER NOT NULL,
        created REAL NOT NULL, PRIMARY KEY (config_id, device))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


class Database:
    """Opens the file anew for each operation, so threads and processes need share nothing.

    Reading never creates it. It keeps SQLite's rollback journal, with which a file in a read-only folder still serves.
    """

    #: Counts this process's changes to any record, so that kernels chosen before one can be chosen again.
    changes = 0

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or database_path()).absolute()

    def record(self, config_id: str, device: str) -> Record | None:
        rows = self.query("SELECT * FROM records WHERE config_id = ? AND device = ?", config_id, device)
        return self.to_record(rows[0]) if rows else None

    def relatives(self, family: str) -> list[tuple[Record, Any, DeviceInfo]]:
        """The records of a family of problems, each with its problem's JSON and its device."""
        rows = self.query(
            "SELECT records.*, problem, info FROM problems JOIN records USING (config_id) JOIN devices USING (device)"
            " WHERE family = ?",
            family,
        )
        with self._explained():
            return [
                (self.to_record(row), json.loads(row["problem"]), DeviceInfo.from_json(json.loads(row["info"])))
                for row in rows
            ]

    def trials(self, config_id: str, device: str) -> list[Trial]:
        """Those that still count, oldest first."""
        sql = "SELECT * FROM trials WHERE config_id = ? AND device = ? AND NOT set_aside ORDER BY created"
        return [self.to_trial(row) for row in self.query(sql, config_id, device)]

    def add(self, problem: Problem, device: DeviceInfo, entry: Trial | Record) -> None:
        """Commits one trial, or one record in place of the last."""
        with self.writing() as connection:
            described = (problem.config_id, problem.family, canonical_json(problem.to_json()))
            connection.execute("INSERT OR IGNORE INTO problems VALUES (?, ?, ?)", described)
            connection.execute("REPLACE INTO devices VALUES (?, ?)", (device.key, canonical_json(device.to_json())))
            insert(connection, [entry])
        Database.changes += isinstance(entry, Record)

    def set_aside(self, config_id: str, device: str) -> None:
        """Starts a problem's search afresh. Its record serves until the new search replaces it."""
        with self.writing() as connection:
            connection.execute(
                "UPDATE trials SET set_aside = 1 WHERE config_id = ? AND device = ?", (config_id, device)
            )
            connection.execute("UPDATE records SET trials = 0 WHERE config_id = ? AND device = ?", (config_id, device))

    def query(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        """A database that does not exist yet has no rows."""
        if not os.path.exists(self.path):  # noqa: PTH110 (Path.exists raises where a folder cannot be entered)
            return []
        with self._connection("rw") as connection:
            connection.execute("BEGIN")
            return connection.execute(sql, values).fetchall() if self._has_tables(connection) else []

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction, which holds the write lock from its start. It creates the database if need be."""
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connection("rwc") as connection:
            connection.execute("BEGIN IMMEDIATE")
            if not self._has_tables(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
            yield connection
            connection.execute("COMMIT")

    def to_record(self, row: sqlite3.Row) -> Record:
        with self._explained():
            return Record(**{**_columns(row, Record), "config": json.loads(row["config"])})

    def to_trial(self, row: sqlite3.Row) -> Trial:
        with self._explained():
            decoded = {"config": json.loads(row["config"]), "samples": tuple(json.loads(row["samples"]))}
            return Trial(**{**_columns(row, Trial), **decoded, "set_aside": bool(row["set_aside"])})

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        address = f"{self.path.as_uri()}?mode={mode}"
        with (
            self._explained(),
            contextlib.closing(sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)) as connection,
        ):
            connection.row_factory = sqlite3.Row
            yield connection

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        owner, version = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if version > VERSION:
            raise DatabaseError(
                f"the tuning database {self.path} has format version {version}, from a newer Kernwright; this one "
                f"reads up to version {VERSION}. It was left as it is: upgrade, or set KERNWRIGHT_HOME to another folder"
            )
        if (owner, version) == (_APPLICATION_ID, VERSION):
            return True
        if connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it belongs to another program")
        return False

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, json.JSONDecodeError, OSError) as error:
            name = getattr(error, "sqlite_errorname", "")
            unusable = (
                isinstance(error, OSError) or isinstance(error, sqlite3.OperationalError) and name != "SQLITE_ERROR"
            )
            problem = "cannot be used" if unusable else "is damaged"
            raise DatabaseError(
                f"the tuning database {self.path} {problem} ({error}). "
                "It was left as it is: move it away, or set KERNWRIGHT_HOME to another folder"
            ) from None


def insert(connection: sqlite3.Connection, entries: Iterable[Trial | Record]) -> None:
    """Adds trials that are not there yet, and puts records in place of those for the same problem and device."""
    for entry in entries:
        row = {**asdict(entry), "config": json.dumps(entry.config)}
        if isinstance(entry, Trial):
            row["samples"] = canonical_json(entry.samples)
        verb = "INSERT OR IGNORE INTO trials" if isinstance(entry, Trial) else "REPLACE INTO records"
        connection.execute(f"{verb} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", list(row.values()))


def _columns(row: sqlite3.Row, kind: type[Trial] | type[Record]) -> dict[str, Any]:
    return {field.name: row[field.name] for field in fields(kind)}
