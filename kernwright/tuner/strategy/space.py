"""A list of configs as arrays, and the ways in which two configs can differ."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Config = Mapping[str, Any]
ConfigT = TypeVar("ConfigT", bound=Config)
Indices = NDArray[np.intp]
Floats = NDArray[np.floating[Any]]

_ABSENT = object()


class Knob:
    """The values of one knob, numbered in order. A value's number is its level; being absent is a level too."""

    def __init__(self, column: Sequence[Any]) -> None:
        seen = dict.fromkeys(column)
        numbers = sorted(value for value in seen if _is_number(value))
        values = numbers + [value for value in seen if not _is_number(value)]
        level_of = {value: level for level, value in enumerate(values)}
        self.size = len(values)
        # The narrowest type makes comparing whole columns several times faster.
        self.levels = np.fromiter(map(level_of.__getitem__, column), dtype=np.min_scalar_type(self.size))
        self.present = np.array([value is not _ABSENT for value in values])[self.levels]
        self.is_label = any(isinstance(value, str) for value in values) and not numbers
        self.irregular = _irregular(numbers, self.size)
        self._traits = _traits(numbers, self.irregular)
        self.aspects = 1 + len(self._traits)

    def gaps(self, first: NDArray[np.integer[Any]], second: NDArray[np.integer[Any]]) -> Floats:
        """How far apart levels are, from 0 to 1, as [aspect, first, second]: unequal at all, then each trait."""
        unequal = first[:, None] != second
        apart = np.abs(self._traits[:, first, None] - self._traits[:, None, second])
        return np.concatenate([unequal[None], apart], dtype=np.float32)


class Candidates:
    """The legal configs. Everything else in the search refers to one by its index."""

    def __init__(self, configs: Sequence[Config]) -> None:
        knobs = (Knob([config.get(name, _ABSENT) for config in configs]) for name in _names(configs))
        self.size = len(configs)
        self.knobs = [knob for knob in knobs if knob.size > 1]
        # For each config, how many of its values are not powers of two.
        self.irregularity = np.zeros(self.size)
        for knob in self.knobs:
            self.irregularity += knob.irregular[knob.levels]

    def levels(self, index: int) -> list[int]:
        return [int(knob.levels[index]) for knob in self.knobs]

    def differences(self, levels: Sequence[int]) -> NDArray[np.int16]:
        """In how many knobs each config differs from the given levels."""
        count = np.zeros(self.size, dtype=np.int16)
        for knob, level in zip(self.knobs, levels, strict=True):
            count += knob.levels != level
        return count

    def families(self) -> list[Indices]:
        """Groups that may behave nothing like the rest: those with one set of keys, those with one string value."""
        key_set = np.zeros(self.size, dtype=np.intp)
        for knob in self.knobs:
            if not knob.present.all():
                key_set = np.unique(2 * key_set + knob.present, return_inverse=True)[1]
        partitions = [key_set, *(knob.levels for knob in self.knobs if knob.is_label)]
        groups = (group for partition in partitions for group in _split(partition))
        return list({group.tobytes(): group for group in groups if len(group) < self.size}.values())


def distinct(configs: Sequence[ConfigT]) -> list[ConfigT]:
    """The first of each set of equal configs, in order."""
    names = _names(configs)
    first: dict[tuple[Any, ...], ConfigT] = {}
    for config in configs:
        first.setdefault(tuple(map(config.get, names, repeat(_ABSENT))), config)
    return list(first.values())


def _names(configs: Sequence[Config]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(configs)))


def _split(labels: NDArray[np.integer[Any]]) -> list[Indices]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not math.isnan(value)


def _irregular(numbers: Sequence[float], size: int) -> NDArray[np.bool_]:
    """The levels that are neither a power of two nor zero, on a knob with enough of both kinds to tell them apart."""
    irregular = np.zeros(size, dtype=bool)
    flags = [math.frexp(number)[0] not in (0, 0.5) for number in numbers]
    if flags.count(False) > 1:
        irregular[: len(flags)] = flags
    return irregular


def _traits(numbers: Sequence[float], irregular: NDArray[np.bool_]) -> Floats:
    """Each level's rank, with values that have none midway, and then whether it is irregular."""
    if len(numbers) <= 2:
        return np.zeros((0, len(irregular)), dtype=np.float32)
    rank = np.full(len(irregular), 0.5)
    rank[: len(numbers)] = np.linspace(0, 1, len(numbers))
    return np.array([rank, irregular] if irregular.any() else [rank], dtype=np.float32)
