"""The one way in which ours, the peers and the ceiling are timed."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kernwright.backends.device import Device
from kernwright.core.dtypes import HostArray

CALLS, ROUNDS = 20, 7


class Contender(NamedTuple):
    #: Starts one computation on data that is already on the device.
    call: Callable[[], object]
    #: Returns when all that was started has ended.
    wait: Callable[[], object]
    #: Fetches the last result, where the benchmark has no other way to check it.
    result: Callable[[], HostArray] | None = None
    #: Returns when its threads have let go of the cores. It is not timed.
    settle: Callable[[], object] = lambda: None
    #: Times some calls in place of the host's clock.
    stopwatch: Callable[[Callable[[], object], int], float] | None = None

    @staticmethod
    def on(device: Device, call: Callable[[], object], result: Callable[[], HostArray] | None = None) -> "Contender":
        return Contender(call, device.finish, result, stopwatch=device.stopwatch)


def time_interleaved(contenders: Mapping[str, Contender], rounds: int = ROUNDS) -> dict[str, float]:
    """Seconds for one call: the wall clock over 20 calls and one wait, the median of the rounds, after a warm-up."""
    for contender in contenders.values():
        _seconds(contender, 3)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    # Whoever follows another library finds the caches cold and the device in another context. So the order changes
    # from round to round, and each turn starts with a call that is not timed.
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name, contender in shuffler.sample(list(contenders.items()), len(contenders)):
            _seconds(contender, 1)
            samples[name].append(_seconds(contender, CALLS))
            contender.settle()
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(contender: Contender, calls: int) -> float:
    call = contender.call
    if contender.stopwatch:
        return contender.stopwatch(call, calls)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    contender.wait()
    return (time.perf_counter() - start) / calls
