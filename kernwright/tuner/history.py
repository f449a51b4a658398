"""Which earlier trials still count."""

import hashlib
from functools import cache
from pathlib import Path

from kernwright.core.digest import canonical_json, digest
from kernwright.core.errors import InvalidArgumentError
from kernwright.core.records import Trial
from kernwright.operators.variants import Variants
from kernwright.runtime.database import Database


def generator_of(variants: Variants) -> str:
    """Changes with anything that could change a built-in plan. A user's kernel has no such mark."""
    return digest([_package_digest(), variants.device.to_json()]) if variants.problem.op.built_in else ""


@cache
def _package_digest() -> str:
    package, content = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("core", "codegen", "operators", "templates"):
        for path in sorted(path for pattern in ("*.py", "*.jinja") for path in (package / folder).rglob(pattern)):
            content.update(path.read_bytes())
    return content.hexdigest()


def current_trials(variants: Variants, database: Database) -> dict[str, Trial]:
    """The latest trial of each legal config, by its JSON, where the same driver ran the same plan as would run now."""
    latest = {
        canonical_json(trial.config): trial
        for trial in database.trials(variants.problem.config_id, variants.device.key)
        if trial.driver == variants.device.driver and trial.config in variants
    }
    generator = generator_of(variants)
    return {
        key: trial
        for key, trial in latest.items()
        if (generator and trial.generator == generator) or trial.plan_hash == _plan_hash(variants, trial)
    }


def _plan_hash(variants: Variants, trial: Trial) -> str:
    """Empty for a config that has no plan, as in the trial that recorded its failure."""
    try:
        return variants.plan(trial.config).hash
    except InvalidArgumentError:
        return ""
