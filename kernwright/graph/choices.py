"""Each layer's variant. Rendering a network takes seconds, so rendered plans are kept in the disposable cache."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.errors import DatabaseError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record
from kernwright.runtime.choice import Choice, choose, lenders
from kernwright.store.binaries import BinaryCache
from kernwright.store.database import Database
from kernwright.store.home import cache_path
from kernwright.tuner.history import generator_of

_VERSION = 2


def records_of(problems: Iterable[Problem], device: DeviceInfo) -> dict[Problem, Record]:
    """None of them if the database is damaged: a network then runs untuned."""
    try:
        with Database().reading() as tables:
            found = {problem: tables.record(problem.config_id, device.key) for problem in set(problems)}
    except DatabaseError as error:
        warnings.warn(f"{error}. Running untuned.", stacklevel=2)
        return {}
    return {problem: record for problem, record in found.items() if record}


def choices_of(problems: Iterable[Problem], device: DeviceInfo) -> dict[Problem, Choice]:
    """What `prepare` would choose for each."""
    distinct = dict.fromkeys(problems)
    records, cache = records_of(distinct, device), BinaryCache(cache_path())
    return {problem: _choice(Variants(problem, device), records.get(problem), cache) for problem in distinct}


def _choice(variants: Variants, record: Record | None, cache: BinaryCache) -> Choice:
    """The key holds all that the choice depends on."""
    problem = variants.problem
    if not problem.op.built_in:
        return choose(variants)
    try:
        grounds = [record.config, record.plan_hash, record.driver] if record else _loans(variants)
    except DatabaseError:
        return choose(variants)
    key = digest(["plan", _VERSION, generator_of(variants), problem.config_id, grounds], 32)
    if stored := cache.get(key):
        config, plan, origin = json.loads(stored)
        return Choice(config, Plan.from_json(plan), origin)
    choice = choose(variants)
    # A record that is no longer legal gives way to a loan, which the key says nothing of.
    if (record is not None) == (choice.origin in ("tuned", "stale")):
        cache[key] = json.dumps([choice.config, choice.plan.to_json(), choice.origin]).encode()
    return choice


def _loans(variants: Variants) -> list[Any]:
    return [lender.config for lender in lenders(variants.problem, variants.device, Database()) if lender.near]
