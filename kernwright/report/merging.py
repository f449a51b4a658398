"""Merges a file's contents into the database. Of two rivals the same one is kept, whichever came first."""

from typing import Any, NamedTuple

from kernwright.core.digest import canonical_json
from kernwright.core.records import Record, Trial
from kernwright.report.reading import Contents
from kernwright.report.validity import RecordChecker
from kernwright.store.database import Database, Tables
from kernwright.store.entries import Build, StoredDevice


class Merged(NamedTuple):
    new_trials: int
    known_trials: int
    new_records: int
    replaced_records: int
    #: Those of the file for which the database had the same or a better one.
    kept_records: int


def merge(contents: Contents, database: Database) -> Merged:
    """In one transaction."""
    with database.writing() as tables:
        tables.check()
        _merge_descriptions(contents, tables)
        new_trials = sum(map(tables.put_trial, contents.trials))
        checker = RecordChecker(tables.problems(), tables.devices())
        outcomes = [_merge_record(record, build, tables, checker) for record, build in contents.records]
    Database.changes += 1
    return Merged(new_trials, len(contents.trials) - new_trials, *map(outcomes.count, ("new", "replaced", "kept")))


def _merge_descriptions(contents: Contents, tables: Tables) -> None:
    problems, devices, ceilings = tables.problems(), tables.devices(), tables.ceilings()
    for problem in contents.problems:
        if problem.config_id not in problems:
            tables.put_problem(problem)
    for device in contents.devices:
        key = device.info.key
        devices[key] = max(devices.get(key, device), device, key=_recency)
        tables.put_device(devices[key])
    for new in contents.ceilings:
        ceilings[new.device] = max(ceilings.get(new.device, new), new, key=lambda own: (own.created, own))
        tables.put_ceilings(ceilings[new.device])


def _recency(device: StoredDevice) -> tuple[float, str]:
    return device.seen, canonical_json(device.info.to_json())


def _merge_record(record: Record, build: Build, tables: Tables, checker: RecordChecker) -> str:
    held = tables.record(record.config_id, record.device)
    if held == record or (
        held
        and _merit(held, tables.build(held), record, tables, checker) >= _merit(record, build, held, tables, checker)
    ):
        return "kept"
    tables.put_record(record, build)
    return "replaced" if held else "new"


def _merit(record: Record, build: Build, rival: Record, tables: Tables, checker: RecordChecker) -> tuple[Any, ...]:
    """Times are compared only between separate searches whose winners are equally fit to run."""
    validity, info = checker.validity(record, "", lambda _: build), checker.info(record)
    return (
        validity.usable,
        validity.state == "current",
        info is not None and record.driver == info.driver,
        not tables.was_retuned(record),
        record.trials > 0,
        _continues(record, rival, tables.trials(record.config_id, record.device)),
        # Kernels that cannot be checked may be two versions of one template, and the later is the one in use.
        -record.seconds if validity.state == "current" else record.created,
        record.created,
        canonical_json(vars(record)),
    )


def _continues(later: Record, earlier: Record, trials: list[Trial]) -> bool:
    """Whether one record stands on all of the other's trials too. Then the two have already raced side by side."""
    behind = [trial for trial in trials if trial.driver == later.driver and trial.created <= later.created]
    return (
        earlier.created < later.created
        and len(behind) == later.trials
        and all(
            any(trial.plan_hash == record.plan_hash and trial.created <= record.created for trial in behind)
            for record in (later, earlier)
        )
    )
