"""Which earlier trials still count."""

from collections import Counter
from collections.abc import Sequence

from kernwright.algorithms.variants import Variants
from kernwright.core.digest import canonical_json, digest, package_digest
from kernwright.core.errors import InvalidArgumentError
from kernwright.core.records import Trial
from kernwright.core.space import Config
from kernwright.store.database import Database


def generator_of(variants: Variants) -> str:
    """Changes with anything that could change a built-in plan. A user's kernel has no such mark."""
    return digest([package_digest(), variants.device.to_json()]) if variants.problem.op.built_in else ""


def current_trials(variants: Variants, database: Database, verified_by: str | None = None) -> dict[str, Trial]:
    """The latest trial of each legal config, by its JSON, where the same driver ran the same plan as would run now.

    The trials of a user's kernel bear the mark of their test data in place of a generator's. Given that mark as
    `verified_by`, those that were held against another reference or tolerance do not count.
    """
    generator, hashes, counted = generator_of(variants), dict[str, str](), {}
    for trial in database.trials(variants.problem.config_id, variants.device.key):
        if trial.driver != variants.device.driver or trial.config not in variants:
            continue
        if verified_by not in (None, trial.generator):
            continue
        key = canonical_json(trial.config)
        if not (generator and trial.generator == generator):
            hashes[key] = hashes.get(key) or _plan_hash(variants, trial.config)
            if trial.plan_hash != hashes[key]:
                continue
        counted[key] = trial
    return counted


def refusal_hash(error: Exception) -> str:
    """Stands for the plan of a config that has none. The config is tried again once it fails in another way."""
    return digest(str(error))


def _plan_hash(variants: Variants, config: Config) -> str:
    try:
        return variants.plan(config).hash
    except InvalidArgumentError as error:
        return refusal_hash(error)


def why_all_failed(variants: Variants, trials: Sequence[Trial]) -> str:
    counts = Counter(trial.status for trial in trials)
    examples = {trial.status: trial for trial in reversed(trials)}
    lines = [f"  {counts[status]} {status}, such as {own.config}: {own.reason}" for status, own in examples.items()]
    if len(trials) < (size := len(variants.configs())):
        lines.append(f"That is {len(trials)} of {size} configs; a larger budget tries more of them.")
    return "\n".join([f"every candidate that was tried for {variants.problem.config_id} failed:", *lines])
