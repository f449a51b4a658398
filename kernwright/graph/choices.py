"""Each layer's variant. Rendering a network takes seconds, so rendered plans are kept in the disposable cache."""

import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.errors import DatabaseError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record
from kernwright.runtime.choice import Choice, choose, is_refused, lenders
from kernwright.store.binaries import BinaryCache
from kernwright.store.database import Database
from kernwright.store.home import cache_path
from kernwright.store.verdicts import Verdict
from kernwright.tuner.history import generator_of

_VERSION = 2

#: Is given each plan as soon as it is known, so that compiling need not wait for the last.
Chosen = Callable[[Plan], None]


def records_of(problems: Iterable[Problem], device: DeviceInfo) -> dict[Problem, Record]:
    """None of them if the database is damaged: a network then runs untuned."""
    try:
        with Database.of(device).reading() as tables:
            found = {problem: tables.record(problem.config_id, device.key) for problem in set(problems)}
    except DatabaseError as error:
        warnings.warn(f"{error}. Running untuned.", stacklevel=2)
        return {}
    return {problem: record for problem, record in found.items() if record}


def choices_of(problems: Iterable[Problem], device: DeviceInfo, chosen: Chosen | None = None) -> dict[Problem, Choice]:
    """What `prepare` would choose for each."""
    distinct, choices = dict.fromkeys(problems), {}
    records, cache = records_of(distinct, device), BinaryCache(cache_path())
    for problem in distinct:
        choices[problem] = _choice(Variants(problem, device), records.get(problem), cache)
        if chosen:
            chosen(choices[problem].plan)
    return choices


def _choice(variants: Variants, record: Record | None, cache: BinaryCache) -> Choice:
    if not variants.problem.op.built_in:
        return choose(variants)
    try:
        key = _key(variants, record)
    except DatabaseError:
        return choose(variants)
    if stored := cache.get(key):
        config, plan, origin = json.loads(stored)
        choice = Choice(config, Plan.from_json(plan), origin)
        return choose(variants) if is_refused(choice.plan, variants.device) else choice
    choice = choose(variants)
    # A record that is no longer legal gives way to a loan, which the key says nothing of.
    if (record is not None) == (choice.origin in ("tuned", "stale")):
        cache[key] = _encoded(choice)
    return choice


def remember(variants: Variants, record: Record, plan: Plan) -> None:
    """Spares the next load the rendering of a new record's plan."""
    BinaryCache(cache_path())[_key(variants, record)] = _encoded(Choice(record.config, plan, "tuned"))


def _key(variants: Variants, record: Record | None) -> str:
    """It holds all that the choice depends on."""
    grounds = [record.config, record.plan_hash, record.driver] if record else _loans(variants)
    barred = Verdict.of(variants.device).barred(variants.problem)
    return digest(["plan", _VERSION, generator_of(variants), variants.problem.config_id, grounds, barred], 32)


def _encoded(choice: Choice) -> bytes:
    return json.dumps([choice.config, choice.plan.to_json(), choice.origin]).encode()


def _loans(variants: Variants) -> list[Any]:
    return [lender.config for lender in lenders(variants.problem, variants.device, Database()) if lender.near]
