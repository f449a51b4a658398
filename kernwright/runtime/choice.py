"""Which variant runs: tuned, else stale, else borrowed, else the first on the ladder that the device takes."""

import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import canonical_json
from kernwright.core.errors import DatabaseError, NotTunedError, UnsupportedError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.records import Record
from kernwright.core.space import Config
from kernwright.store.database import Database
from kernwright.store.shipped import shipped_winners
from kernwright.store.similarity import Outline, are_siblings
from kernwright.store.verdicts import Verdict

Origin = Literal["tuned", "stale", "borrowed", "default", "explicit"]

# In doublings of an extent. Farther off, the default is the better guess, since it knows the shape.
_OWN_REACH = 5.0
_DOUBTED_REACH = 0.5
# What was shipped was measured on another machine, so it reaches less far, and yields to the user's own records.
_SHIPPED_REACH = 2.0
_SHIPPED_DISTANCE = 1.0
_SIBLING_DISTANCE = 1.0
# Of two lenders with the same shapes, the one with the same parameters and epilogue comes first.
_OTHER_PROBLEM_DISTANCE = 0.1

#: By device and plan hash.
_refusals: dict[tuple[str, str], Exception] = {}


class Choice(NamedTuple):
    config: Config
    plan: Plan
    origin: Origin


class Lender(NamedTuple):
    distance: float
    config: Config
    #: Near enough to be run untried. The others are only starting points for a search.
    near: bool
    #: The part of the distance that is between the shapes.
    apart: float


class _Winner(NamedTuple):
    config_id: str
    device: DeviceInfo
    outline: Outline
    config: Config
    shipped: bool


def choose(variants: Variants, config: Config | None = None, strict: bool = False) -> Choice:
    """Needs only the device's description, so it also serves one that is not attached."""
    if config is not None:
        config = variants.completed(config)
        return Choice(config, variants.plan(config), "explicit")
    trusted = without_barred(variants)
    if strict:
        return _tuned(trusted, Database.of(variants.device))
    try:
        database = Database.of(variants.device)
        choice = _recorded(trusted, database) or _borrowed(trusted, database)
    except DatabaseError as error:
        warnings.warn(f"{error}. Running untuned.", stacklevel=2)
        choice = _borrowed(trusted, None)
    return choice or _from_ladder(variants.without(Verdict.of(variants.device).barred(variants.problem)))


def without_barred(variants: Variants) -> Variants:
    """Without the algorithms that failed the device's check. If that leaves none, only tuning can vouch for one."""
    if not (barred := Verdict.of(variants.device).barred(variants.problem)):
        return variants
    return trusted if (trusted := variants.without(barred)).starting_points() else variants


def refuse(problem: Problem, choice: Choice, device: DeviceInfo, error: Exception) -> None:
    """Notes that the driver will not run a variant, so that `choose` passes it over for the rest of the process."""
    _refusals[device.key, choice.plan.hash] = error
    cause = " ".join(str(error).split())[:200]
    warnings.warn(
        f"{problem.config_id} cannot run as {choice.config}, and tries another variant: {cause}", stacklevel=3
    )


def is_refused(plan: Plan, device: DeviceInfo) -> bool:
    return bool(_refusals) and (device.key, plan.hash) in _refusals


def _from_ladder(variants: Variants) -> Choice:
    """If no rung will do, the error is that of the first."""
    device, errors = variants.device, list[Exception]()
    for config in variants.ladder():
        try:
            plan = variants.plan(config)
        except UnsupportedError as error:
            errors.append(error)
            continue
        if not is_refused(plan, device):
            return Choice(config, plan, "default")
        errors.append(_refusals[device.key, plan.hash])
    if errors:
        raise errors[0]
    if Verdict.of(device).barred(variants.problem):
        raise UnsupportedError(
            f"every algorithm for {variants.problem.config_id} failed `kernwright check` on {device.key}; "
            "tune it, which tests each variant on this very problem"
        )
    raise UnsupportedError(f"{variants.problem.config_id} has no legal config on {device.name}")


def is_current(record: Record, plan: Plan, device: DeviceInfo, database: Database) -> bool:
    if record.driver != device.driver or record.plan_hash == plan.hash:
        return record.driver == device.driver
    with database.reading() as tables:
        return plan.had_hash(record.plan_hash, tables.build(record).sources)


def legal_plan(variants: Variants, config: Any) -> Plan | None:
    """The only way from a stored config to a kernel: nothing is rendered unless the space holds every value."""
    try:
        return variants.plan(config) if config in variants else None
    except UnsupportedError:
        return None


def lenders(problem: Problem, device: DeviceInfo, database: Database | None) -> list[Lender]:
    """The distinct winners of similar problems on this device and its siblings, the nearest first."""
    outline, found = Outline.of(problem.to_json()), []
    for winner in (*_own_winners(problem, device, database), *_shipped_winners(problem)):
        if are_siblings(winner.device, device):
            apart = outline.distance(winner.outline)
            distance = (
                apart
                + _OTHER_PROBLEM_DISTANCE * (winner.config_id != problem.config_id)
                + _SIBLING_DISTANCE * (winner.device.key != device.key)
                + _SHIPPED_DISTANCE * winner.shipped
            )
            near = apart <= (_SHIPPED_REACH if winner.shipped else _OWN_REACH)
            found.append(Lender(distance, dict(winner.config), near, apart))
    distinct: dict[str, Lender] = {}
    for lender in sorted(found, key=lambda lender: (not lender.near, lender.distance)):
        distinct.setdefault(canonical_json(lender.config), lender)
    return list(distinct.values())


def _tuned(variants: Variants, database: Database) -> Choice:
    # An empty output runs no kernel, so tuning leaves no record of it, and none is needed.
    if not variants.problem.output.size:
        return Choice(dict(variants.default), variants.plan(variants.default), "default")
    choice = _recorded(variants, database)
    if choice is None or choice.origin != "tuned":
        state = "has only a stale record" if choice else "has no tuned record"
        raise NotTunedError(f"{variants.problem.config_id} {state} on {variants.device.key}; tune it, or drop strict")
    return choice


def _recorded(variants: Variants, database: Database) -> Choice | None:
    record = database.record(variants.problem.config_id, variants.device.key)
    if record is None or (plan := legal_plan(variants, record.config)) is None or is_refused(plan, variants.device):
        return None
    return Choice(record.config, plan, "tuned" if is_current(record, plan, variants.device, database) else "stale")


def _borrowed(variants: Variants, database: Database | None) -> Choice | None:
    # A user's kernel may be right under a config for one shape and wrong for another, and only tuning would tell.
    if not variants.problem.op.built_in:
        return None
    for lender in lenders(variants.problem, variants.device, database):
        if not lender.near or lender.config not in variants:
            continue
        # What was measured outweighs what is believed, but only for much the same shape.
        believable = lender.apart <= _DOUBTED_REACH or not variants.doubt(lender.config)
        if believable and (plan := legal_plan(variants, lender.config)) and not is_refused(plan, variants.device):
            return Choice(lender.config, plan, "borrowed")
    return None


def _own_winners(problem: Problem, device: DeviceInfo, database: Database | None) -> Iterator[_Winner]:
    if database is None:
        return
    with database.reading() as tables:
        relatives, devices = tables.relatives(problem.family), tables.devices()
    for record, stored in relatives:
        if record.device in devices and (record.config_id, record.device) != (problem.config_id, device.key):
            yield _Winner(
                record.config_id, devices[record.device].info, Outline.of(stored.problem), record.config, False
            )


def _shipped_winners(problem: Problem) -> Iterator[_Winner]:
    for info, families in shipped_winners():
        for entry in families.get(problem.family, ()):
            yield _Winner(entry["config_id"], info, Outline(*entry["outline"]), entry["config"], True)
