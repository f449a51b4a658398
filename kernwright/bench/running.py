"""Runs a suite: tunes each case, then checks and times it beside the copy ceiling and the peers."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device
from kernwright.bench import peers
from kernwright.bench.results import Case
from kernwright.bench.timing import Contender, time_interleaved
from kernwright.core.accuracy import mismatch
from kernwright.core.errors import TuningError
from kernwright.core.problem import Problem
from kernwright.core.space import Config
from kernwright.runtime.choice import choose
from kernwright.runtime.constant import constant
from kernwright.runtime.kernel import Kernel
from kernwright.tuner.budget import Budget
from kernwright.tuner.ceilings import fastest_copy
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.runner import LocalRunner
from kernwright.tuner.measure.verifier import Verifier
from kernwright.tuner.progress import progress_bar
from kernwright.tuner.session import Session

# A peer only has to show that it computes the same function. Some round more than Kernwright may.
_PEER_SLACK = 25
_PEER_SAMPLE = 1 << 20


def tune_cases(problems: Sequence[Problem], device: Device, seconds: float, more: bool) -> Iterator[Problem]:
    """Tunes the problems that have no current record, or with `more` all of them, and yields each when it is done."""
    with LocalRunner(device) as runner:
        for problem in problems:
            if more or choose(Variants(problem, device.info)).origin != "tuned":
                with progress_bar(problem.config_id) as progress:
                    Session(problem, runner, Budget(seconds=seconds), progress=progress).run()
                yield problem


def measure_cases(problems: Sequence[Problem], device: Device, peer_names: Sequence[str]) -> Iterator[Case]:
    """References are computed a few at a time, and never while something is timed."""
    together = 1 if device.info.kind == "cpu" else 4
    for first in range(0, len(problems), together):
        batch = problems[first : first + together]
        with ThreadPoolExecutor(together) as pool:
            fixtures = list(pool.map(functools.partial(Fixture.of, seed=1), batch))
        for problem, fixture in zip(batch, fixtures, strict=True):
            yield _measure(problem, fixture, device, peer_names)


def _measure(problem: Problem, fixture: Fixture, device: Device, peer_names: Sequence[str]) -> Case:
    variants, verifier = Variants(problem, device.info), Verifier(device, fixture)
    tuned = choose(variants)
    given = dict(zip(problem.inputs, verifier.arrays, strict=False))
    names = problem.op.tensors or problem.inputs
    tensors = [constant(given[name]) if name in problem.constants else given.get(name) for name in names]

    def ours(config: Config) -> Contender:
        kernel = Kernel(problem, device, config)
        return Contender.on(device, functools.partial(kernel, *tensors, out=verifier.arrays[-1]))

    resized = _other_local_sizes(variants)
    sizes = {str(config): ours(config) for config in resized}
    others = peers.contenders(peer_names, problem, fixture.inputs, device)
    wrong = [name for name, peer in others.items() if not _is_right(peer, fixture)]
    quick = time_interleaved(sizes, rounds=1)
    configs = {"tuned": tuned.config, "default": variants.default}
    configs["local size"] = min(resized, key=lambda config: quick[str(config)])
    contenders = {name: sizes.get(str(config)) or ours(config) for name, config in configs.items()}
    for name, config in configs.items():
        if fault := verifier.fault(*verifier.load(variants.plan(config))):
            raise TuningError(f"the {name} kernel of {problem.config_id} is wrong: {fault}")
    moved = problem.op.bytes_moved(problem)
    copy, copied = fastest_copy(device, moved)
    seconds = time_interleaved({**contenders, "copy": Contender.on(device, copy), **others})
    seconds["copy"] *= moved / copied
    return Case(problem.config_id, moved, problem.op.flops(problem), tuned.config, tuned.origin, seconds, wrong)


def _other_local_sizes(variants: Variants) -> list[Config]:
    """The default kernel at every local size, which is all that a library with fixed kernels can tune."""
    default = variants.default
    return [config for config in variants.configs() if {**config, "local_size": 0} == {**default, "local_size": 0}]


def _is_right(peer: Contender, fixture: Fixture) -> bool:
    assert peer.result is not None
    got = peer.result()
    [answer] = fixture.answers
    picked = np.random.default_rng(0).integers(answer.expected.size, size=min(answer.expected.size, _PEER_SAMPLE))
    where = np.unravel_index(picked, answer.expected.shape)
    return mismatch(got[where], answer.expected[where], answer.tolerance * _PEER_SLACK) is None
