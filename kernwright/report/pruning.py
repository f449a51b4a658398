"""Finds what is stale, and drops it."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernwright.report.survey import Summary, Survey
from kernwright.store.binaries import BinaryCache
from kernwright.store.database import Database
from kernwright.store.home import cache_path

# A younger unfinished file may still be being written.
_ABANDONED_SECONDS = 3600


class Leftover(NamedTuple):
    path: Path
    size: int
    reason: str


class Pruning(NamedTuple):
    records: list[Summary]
    binaries: list[Leftover]
    #: Kept, since nothing here can tell whether they are stale.
    unchecked: list[Summary]


def find_stale(database: Database, unused: bool = False) -> Pruning:
    """With `unused`, also every binary that no remaining record runs, such as those of untuned kernels."""
    summaries = Survey(database).summaries()
    stale_keys: set[str] = set()
    needed_keys: set[str] = set()
    with database.reading() as tables:
        tables.check()
        for summary in summaries:
            keys = stale_keys if summary.validity.state == "stale" else needed_keys
            keys.update(tables.build(summary.record).binaries)
    return Pruning(
        [summary for summary in summaries if summary.validity.state == "stale"],
        list(_leftovers(BinaryCache(cache_path()), stale_keys, needed_keys, unused)),
        [summary for summary in summaries if summary.validity.state == "unchecked"],
    )


def drop(pruning: Pruning, database: Database) -> None:
    """The trials stay: those whose kernels are unchanged will spare the next search some work."""
    if pruning.records:
        with database.writing() as tables:
            for summary in pruning.records:
                tables.drop_record(summary.record)
        Database.changes += 1
    for leftover in pruning.binaries:
        leftover.path.unlink(missing_ok=True)


def _leftovers(cache: BinaryCache, stale: set[str], needed: set[str], unused: bool) -> Iterator[Leftover]:
    # Stored keys may have been imported, so they are only compared with names that the folder lists.
    for path in sorted(cache.folder.glob("?" * 32 + ".*")):
        try:
            status = path.stat()
        except FileNotFoundError:  # another process finished it, or dropped it
            continue
        reasons = {}
        if path.suffix == ".tmp":
            reasons = {"unfinished": time.time() - status.st_mtime > _ABANDONED_SECONDS}
        elif path.suffix == ".bin" and path.is_file():
            spare = path.stem not in needed
            damaged = cache.get(path.stem) is None
            reasons = {"stale": spare and path.stem in stale, "damaged": damaged, "unused": spare and unused}
        if reason := next((name for name, holds in reasons.items() if holds), None):
            yield Leftover(path, status.st_size, reason)
