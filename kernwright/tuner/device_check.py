"""Runs every algorithm and optional feature on a device against the reference, to find what its compiler gets wrong."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.backends.device import Device
from kernwright.backends.optional_features import OPTIONAL_FEATURES
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.errors import UnsupportedError
from kernwright.core.problem import Op, Problem
from kernwright.runtime.choice import legal_plan
from kernwright.store.verdicts import Verdict, kind_of
from kernwright.tuner.measure.checking import Checked, Checkers, Job
from kernwright.tuner.progress import Progress

#: The example calls of each operator that are looked through for an algorithm or a type that has not yet run.
_EXAMPLES = 80
#: A kernel with fewer results could be right by chance, and would have no whole tile.
_FEWEST_RESULTS = 16


@dataclass
class Fault:
    checked: Checked
    #: The optional feature without which the same algorithm is right.
    feature: str | None = None

    @property
    def is_refusal(self) -> bool:
        """The driver will not launch this config. A call then takes another, so there is nothing to bar."""
        return self.checked.outcome.status == "launch_failed"


@dataclass
class Findings:
    passed: list[Job] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def verdict(self, earlier: Verdict, ops: Sequence[Op], every_operator: bool) -> Verdict:
        """What an earlier check found of other operators still stands."""
        faults, names = [own for own in self.faults if not own.is_refusal], {op.name for op in ops}
        jobs = [own.checked.job for own in faults if not own.feature]
        features = {own.feature for own in faults if own.feature} | set(() if every_operator else earlier.features)
        algorithms: set[tuple[str, ...]] = {(*kind_of(job.problem), job.config[ALGORITHM]) for job in jobs}
        algorithms |= {own for own in earlier.algorithms if own[0] not in names}
        return Verdict(tuple(sorted(features)), tuple(sorted(algorithms)))


def check_device(device: Device, ops: Sequence[Op], show: Progress) -> Findings:
    """Each kernel runs in a worker process, since a wrong one may crash or hang."""
    findings = Findings()
    with Checkers(device) as checkers:
        for result in _results(checkers, _jobs(ops, device.info, findings, show)):
            if result.outcome.status == "ok":
                findings.passed.append(result.job)
            else:
                findings.faults.append(Fault(result))
        for fault in (own for own in findings.faults if not own.is_refusal):
            show(1, f"looking for the cause in {fault.checked.job.problem.op.name}")
            fault.feature = _feature_to_blame(checkers, fault.checked)
    return findings


def _jobs(ops: Sequence[Op], device: DeviceInfo, findings: Findings, show: Progress) -> Iterator[Job]:
    for position, op in enumerate(ops):
        jobs = list(_cases(op, device))
        if device.has(Feature.PERSISTENT_KERNELS):
            jobs += [own._replace(persistent=True) for own in jobs[:1]]
        for job in jobs:
            show(position / len(ops), f"{op.name}; {len(findings.passed)} right, {len(findings.faults)} not")
            yield job


def _cases(op: Op, device: DeviceInfo) -> Iterator[Job]:
    """Each algorithm once for each type, and once with each of its optional knobs. They are the same on every run."""
    seen: set[tuple[str, str]] = set()
    for problem in _examples(op):
        try:
            variants = Variants(problem, device)
        except UnsupportedError:
            continue
        dtype = kind_of(problem)[1]
        if not problem.allows_half:
            variants = variants.without([name for name in variants.algorithms if (name, dtype) in seen])
        for knob, config in variants.showcase():
            if (case := (config[ALGORITHM], knob or dtype)) not in seen and legal_plan(variants, config):
                seen |= {case, *((config[ALGORITHM], name) for name in config)}
                yield Job(problem, config, device)


def _examples(op: Op) -> list[Problem]:
    """The largest first: they have whole tiles as well as edges. A network's weights are constant, so these are."""
    generator = random.Random(op.name)
    problems = (op.problem(**op.example(lambda values: generator.choice(list(values)))) for _ in range(_EXAMPLES))
    kept = [own for own in problems if own.output.size]
    kept.sort(key=lambda own: (own.output.size < _FEWEST_RESULTS, -op.work(own)))
    return [replace(own, constants=tuple(name for name in op.packable if name in own.inputs)) for own in kept]


def _results(checkers: Checkers, jobs: Iterator[Job]) -> Iterator[Checked]:
    finished: deque[Checked] = deque()
    for job in jobs:
        while not checkers.idle:
            finished += checkers.collect(1)
        checkers.start(checkers.idle[0], job)
        while finished:
            yield finished.popleft()
    while checkers.is_busy:
        yield from checkers.collect(1)


def _feature_to_blame(checkers: Checkers, failed: Checked) -> str | None:
    """Tries the algorithm again without each feature that its kernels use."""
    problem, config, device, persistent = failed.job
    if persistent:
        [retried] = _results(checkers, iter([Job(problem, config, device)]))
        if retried.outcome.status == "ok":
            return str(Feature.PERSISTENT_KERNELS)
    for feature in (str(own) for own in reversed(OPTIONAL_FEATURES) if device.has(own)):
        plainer = replace(device, features=tuple(own for own in device.features if own != feature))
        try:
            variants = Variants(problem, plainer)
        except UnsupportedError:
            continue
        plan = legal_plan(variants, nearest := variants.nearest(config))
        if nearest and plan and (failed.plan is None or plan.hash != failed.plan.hash):
            [retried] = _results(checkers, iter([Job(problem, nearest, plainer)]))
            if retried.outcome.status == "ok":
                return feature
    return None
