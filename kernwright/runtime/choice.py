"""Which variant runs: tuned, else stale, else borrowed, else the default."""

import json
import math
import warnings
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, Literal, NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import DatabaseError, NotTunedError, UnsupportedError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record
from kernwright.core.space import Config
from kernwright.operators.variants import Variants
from kernwright.runtime.database import Database

Origin = Literal["tuned", "stale", "borrowed", "default", "explicit"]

# Distances count doublings of an extent. Beyond this one, the default is the better guess.
_FARTHEST_LOAN = 6.0
_SIBLING_DISTANCE = 1.0
# What was shipped was measured on another machine, so it yields to the user's own records and reaches less far.
_SHIPPED_DISTANCE = 4.0


class Choice(NamedTuple):
    config: Config
    plan: Plan
    origin: Origin


class Lender(NamedTuple):
    distance: float
    config: Config


def choose(variants: Variants, config: Config | None = None, strict: bool = False) -> Choice:
    """Needs only the device's description, so it also serves one that is not attached."""
    if config is not None:
        config = variants.completed(config)
        return Choice(config, variants.plan(config), "explicit")
    database = Database()
    try:
        record = database.record(variants.problem.config_id, variants.device.key)
        choice = (record and _recorded(variants, record)) or _borrowed(variants, database)
    except DatabaseError as error:
        if strict:
            raise
        warnings.warn(f"{error}. Running untuned.", stacklevel=2)
        choice = None
    choice = choice or Choice(dict(variants.default), variants.plan(variants.default), "default")
    if strict and choice.origin != "tuned":
        state = "has only a stale record" if choice.origin == "stale" else "has no tuned record"
        raise NotTunedError(f"{variants.problem.config_id} {state} on {variants.device.key}; tune it, or drop strict")
    return choice


def is_current(record: Record, plan: Plan, device: DeviceInfo) -> bool:
    return record.plan_hash == plan.hash and record.driver == device.driver


def _recorded(variants: Variants, record: Record) -> Choice | None:
    plan = _legal_plan(variants, record.config)
    return plan and Choice(record.config, plan, "tuned" if is_current(record, plan, variants.device) else "stale")


def _borrowed(variants: Variants, database: Database) -> Choice | None:
    # A user's kernel may be right under a config for one shape and wrong for another, and only tuning would tell.
    if not variants.problem.op.built_in:
        return None
    for lender in lenders(variants.problem, variants.device, database):
        if lender.distance <= _FARTHEST_LOAN and (plan := _legal_plan(variants, lender.config)):
            return Choice(dict(lender.config), plan, "borrowed")
    return None


def _legal_plan(variants: Variants, config: Any) -> Plan | None:
    try:
        return variants.plan(config) if config in variants else None
    except UnsupportedError:
        return None


def lenders(problem: Problem, device: DeviceInfo, database: Database) -> list[Lender]:
    """The winners of similar problems on this device and its siblings, the nearest first."""
    own = problem.to_json()
    stored = [
        Lender(_distance(own, other) + _SIBLING_DISTANCE * (info.key != device.key), record.config)
        for record, other, info in database.relatives(problem.family)
        if _are_siblings(info, device) and (record.config_id, info.key) != (problem.config_id, device.key)
    ]
    shipped = [Lender(_distance(own, other) + _SHIPPED_DISTANCE, config) for other, config in _shipped(problem, device)]
    return sorted([*stored, *shipped], key=lambda lender: lender.distance)


def _are_siblings(one: DeviceInfo, other: DeviceInfo) -> bool:
    traits = ("api", "kind", "vendor", "native_vector_width")
    return all(getattr(one, trait) == getattr(other, trait) for trait in traits)


def _distance(one: Any, other: Any) -> float:
    """Between two problems' JSON. An extent that allows other vector widths is farther than its size says."""
    total = 0.0
    for mine, theirs in ((one["inputs"][:1], other["inputs"][:1]), ([one["output"]], [other["output"]])):
        for spec, relative in zip(mine, theirs, strict=False):
            rank = max(len(spec["shape"]), len(relative["shape"]))
            shapes = [
                [1] * (rank - len(of["shape"])) + [max(extent, 1) for extent in of["shape"]] for of in (spec, relative)
            ]
            total += sum(abs(math.log2(a / b)) for a, b in zip(*shapes, strict=True)) / 2
            total += (
                sum(abs(math.log2(math.gcd(a, 8) / math.gcd(b, 8))) for a, b in [[s[-1] for s in shapes]] if rank) / 2
            )
    return total


def _shipped(problem: Problem, device: DeviceInfo) -> Iterator[tuple[Any, Config]]:
    for info, winners in _shipped_winners():
        if _are_siblings(info, device):
            yield from ((entry["problem"], entry["config"]) for entry in winners if entry["family"] == problem.family)


@cache
def _shipped_winners() -> list[tuple[DeviceInfo, list[Any]]]:
    files = (
        file for file in resources.files("kernwright").joinpath("winners").iterdir() if file.name.endswith(".json")
    )
    contents = (json.loads(file.read_text(encoding="utf-8")) for file in files)
    return [(DeviceInfo.from_json(content["device"]), content["winners"]) for content in contents]
