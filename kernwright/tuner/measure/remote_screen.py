"""Checks a run on the agent's side of the link, so that a problem's tensors cross only once.

It passes only runs that are right. The host has the last word on the others, and says what is wrong with them.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from kernwright.backends.agent.device import AgentDevice, Bounded
from kernwright.core.accuracy import largest_magnitude
from kernwright.core.dtypes import HostArray
from kernwright.tuner.measure.canaries import Guarded
from kernwright.tuner.measure.fixture import Answer

#: The host's comparison rounds too, so the bounds stay a little inside what it accepts.
_MARGIN = 0.999
_PIECE = 1 << 20


class RemoteScreen:
    """`watched` are the inputs whose values must not change. They hold those values already."""

    def __init__(self, device: AgentDevice, watched: Iterable[Guarded], answers: Mapping[Guarded, Answer]) -> None:
        self._device = device
        self._checks: dict[Guarded, Bounded] = {}
        for guarded in watched:
            original = device.allocate(guarded.whole_spec)
            device.copy(original, guarded.whole)
            self._checks[guarded] = Bounded(guarded.whole, original, original)
        for guarded, answer in answers.items():
            low, high = bounds_of(answer)
            lows = guarded.twin(low).whole
            self._checks[guarded] = Bounded(guarded.whole, lows, lows if high is low else guarded.twin(high).whole)

    def passes(self, run: Callable[[], None], buffers: Iterable[Guarded]) -> bool:
        """A tensor with bounds is compared whole, with its canaries and its gaps. Of the others, the canaries are."""
        unbounded = (guarded for guarded in buffers if guarded not in self._checks)
        canaries = [Bounded(part, pattern, pattern) for guarded in unbounded for part, pattern in guarded.canaries()]
        with self._device.connection.together():
            run()
            return self._device.all_within([*self._checks.values(), *canaries])


def bounds_of(answer: Answer) -> tuple[HostArray, HostArray]:
    """The least and the greatest value of the output's type that is right for each element. One array, if exact."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = np.array(answer.expected, answer.spec.dtype, order="C")
        if (not answer.tolerance and answer.slack is None) or nearest.dtype.kind == "b":
            return nearest, nearest
        low, high, floor = nearest, nearest.copy(), largest_magnitude(answer.expected) / 2
        slack = np.broadcast_to(0.0 if answer.slack is None else answer.slack, nearest.shape)
        for start in range(0, nearest.size, _PIECE):
            part = slice(start, start + _PIECE)
            exact = answer.expected.flat[part].astype(np.float64)
            reach = _MARGIN * answer.tolerance * (np.abs(exact) + floor) + slack.flat[part]
            _widen(low.reshape(-1)[part], exact - reach, (reach > 0) & np.isfinite(exact), np.less)
            _widen(high.reshape(-1)[part], exact + reach, (reach > 0) & np.isfinite(exact), np.greater)
    return low, high


def _widen(bound: HostArray, limit: HostArray, allowed: HostArray, is_beyond: np.ufunc) -> None:
    """Moves a bound outward to the last value of its type that is not beyond the limit."""
    if bound.dtype.kind == "f":
        largest = np.finfo(bound.dtype).max
        last = np.clip(limit, -largest, largest).astype(bound.dtype)
        last = np.where(is_beyond(last, limit), np.nextafter(last, bound), last)
    else:
        # Past 2**53 a float no longer tells integers apart.
        kind, allowed = np.iinfo(bound.dtype), allowed & (np.abs(bound.astype(np.float64)) < 2**52)
        whole = np.ceil(limit) if is_beyond is np.less else np.floor(limit)
        last = np.clip(whole, max(kind.min, -(2**52)), min(kind.max, 2**52)).astype(bound.dtype)
    np.copyto(bound, last, where=allowed & is_beyond(last, bound))
