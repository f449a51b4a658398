"""Knobs, and the configs that they span."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


def _anything(config: Config) -> bool:
    return True


def _no_doubt(config: Config) -> float:
    return 0.0


@dataclass(frozen=True)
class Space:
    """The configs of one algorithm for one problem and device.

    `preferred` is the best guess without tuning. It need not be legal: the nearest legal config stands in for it.

    Only `allows` takes configs out, and it knows only the device's limits. What is merely believed to be slow gets a
    `doubt`: roughly the doublings of time that it is expected to cost. An `unlikely` algorithm is doubted as a whole.

    A knob with the value None is left out of the config. So configs that were stored before it existed stay legal.
    """

    knobs: Mapping[str, Sequence[Any]]
    preferred: Config
    allows: Callable[[Config], bool] = _anything
    doubt: Callable[[Config], float] = _no_doubt
    unlikely: bool = False

    def __iter__(self) -> Iterator[Config]:
        return filter(self.allows, self._product(self.knobs))

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self._given({name: config.get(name) for name in self.knobs}).keys()
            and all(_is_among(config.get(name), values) for name, values in self.knobs.items())
            and self.allows(config)
        )

    def nearest(self, wanted: Config | None = None, fixed: Config | None = None) -> Config | None:
        """The legal config that has the `fixed` values and is closest to `wanted` in the other knobs.

        Where nothing is wanted, it is the guess, and one that is free of doubt comes before a closer one.
        """
        target = {**self.preferred, **(wanted or {})}
        knobs = dict(self.knobs)
        for name, value in (fixed or {}).items():
            if not _is_among(value, knobs.get(name, ())):
                return None
            knobs[name] = [value]
        gaps = {name: {value: _gap(value, target.get(name)) for value in values} for name, values in knobs.items()}
        closest = {name: min(gap, key=gap.__getitem__) for name, gap in gaps.items() if gap}
        doubt = _no_doubt if wanted else self.doubt
        if len(closest) == len(knobs) and self.allows(closest := self._given(closest)) and not doubt(closest):
            return closest
        ranked = sorted(self._product(knobs), key=lambda config: sum(gaps[name][config.get(name)] for name in knobs))
        sure = next((config for config in ranked if self.allows(config) and not doubt(config)), None)
        return next(filter(self.allows, ranked), None) if sure is None else sure

    def _product(self, knobs: Mapping[str, Sequence[Any]]) -> Iterator[Config]:
        configs = (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))
        return map(self._given, configs) if any(None in values for values in knobs.values()) else configs

    def _given(self, config: Config) -> Config:
        return {name: value for name, value in config.items() if value is not None}


def _is_among(value: Any, values: Sequence[Any]) -> bool:
    """Compares types too: 4.0 or True would pass for 4 or 1, and then reach the kernel's source."""
    return any(type(value) is type(member) and value == member for member in values)


def _gap(value: Any, target: Any) -> float:
    if target is None or value == target:
        return 0.0
    if isinstance(value, int) and isinstance(target, int) and value > 0 and target > 0:
        return abs(math.log2(value / target))
    return 8.0
