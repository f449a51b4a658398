"""configs, tune, prepare and autotune. The tuner loads only when something is tuned."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import TYPE_CHECKING, Any

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device
from kernwright.backends.discovery import get_device
from kernwright.core.errors import BuildError, invalid
from kernwright.core.problem import Problem
from kernwright.core.space import Config
from kernwright.runtime.choice import choose
from kernwright.runtime.kernel import Kernel
from kernwright.tuner.budget import Budget
from kernwright.tuner.foreign import explained

if TYPE_CHECKING:
    from kernwright.tuner.measure.runner import Runner
    from kernwright.tuner.session import TuneResult

DeviceLike = Device | str | int | None


def configs(problem: Problem, device: DeviceLike = None) -> list[Config]:
    """Every legal config, the default first."""
    return Variants(_checked(problem), get_device(device).info).configs()


def tune(
    problem: Problem,
    device: DeviceLike = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    retune: bool = False,
) -> "TuneResult":
    """Finds the fastest right variant, and records it.

    `trials` counts the distinct configs measured, earlier runs included. `seconds` bounds this call. With neither, the
    search ends when it stops improving. `retune` sets earlier trials aside.
    """
    from kernwright.tuner.measure.runner import LocalRunner

    budget = Budget(trials, seconds)
    seed = checked_seed(seed)
    _checked(problem)
    with LocalRunner(get_device(device)) as runner:
        return _tune_on(runner, problem, budget, seed, retune)


def _tune_on(runner: "Runner", problem: Problem, budget: Budget, seed: int = 0, retune: bool = False) -> "TuneResult":
    from kernwright.tuner.progress import progress_bar
    from kernwright.tuner.session import Session

    with progress_bar(problem.config_id) as progress:
        return Session(problem, runner, budget, seed, progress).run(retune)


def prepare(problem: Problem, device: DeviceLike = None, config: Config | None = None, strict: bool = False) -> Kernel:
    """Builds the best known variant, or the one that `config` names. `strict` raises unless a tuned record exists."""
    chosen, tuner = get_device(device), AUTOTUNER.get()
    if tuner is not None and config is None:
        tuner.ensure_tuned(_checked(problem), chosen)
    try:
        return Kernel(_checked(problem), chosen, config, strict)
    except BuildError as error:
        used = choose(Variants(problem, chosen.info), config).config
        raise BuildError(explained(problem, chosen.info, used, str(error))) from None


class _Autotuner:
    """Keeps its workers from one problem to the next."""

    def __init__(self, trials: int | None, seconds: float | None) -> None:
        Budget(trials, seconds)
        self._trials, self._seconds = trials, seconds
        self._runners: dict[Any, Runner] = {}
        self._lock = threading.Lock()

    def ensure_tuned(self, problem: Problem, device: Device) -> None:
        from kernwright.tuner.measure.runner import LocalRunner

        with self._lock:
            if choose(Variants(problem, device.info)).origin != "tuned":
                runner = self._runners.pop(device.address, None) or LocalRunner(device)
                try:
                    _tune_on(runner, problem, Budget(self._trials, self._seconds))
                except BaseException:
                    runner.close()
                    raise
                self._runners[device.address] = runner

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()


AUTOTUNER: ContextVar[_Autotuner | None] = ContextVar("autotuner", default=None)


@contextlib.contextmanager
def autotune(seconds: float | None = None, trials: int | None = None) -> Iterator[None]:
    """Calls in this block, on this thread, first tune what has no current record, each with the whole budget."""
    tuner = _Autotuner(trials, seconds)
    token = AUTOTUNER.set(tuner)
    try:
        yield
    finally:
        AUTOTUNER.reset(token)
        tuner.close()


def checked_seed(seed: Any) -> int:
    if not isinstance(seed, Integral) or seed < 0:
        raise invalid("seed", seed, "a whole number that is not negative")
    return int(seed)


def _checked(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise invalid("problem", problem, "what kernwright.describe returns")
    return problem
