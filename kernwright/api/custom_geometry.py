"""The grids and local sizes of a user's kernel."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kernwright.algorithms.knobs import DRIVER_CHOICE, local_sizes, lockstep
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.errors import invalid
from kernwright.core.space import Config, Space
from kernwright.operators.common.arguments import plain

#: The knobs for the local size along each axis of the grid.
LOCAL_KNOBS = ("local_size", "local_size_y", "local_size_z")
# Most GPUs allow no more along the third axis.
_DEEPEST = 64

Extents = tuple[int, ...]


def extents(argument: str, value: Any) -> Extents:
    given = plain(value)
    sizes = given if isinstance(given, tuple) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise invalid(argument, value, "one to three whole numbers, none negative (divide with //)")
    return sizes


def fits(local: Extents, grid: Extents, device: DeviceInfo) -> bool:
    if local[0] == DRIVER_CHOICE:
        return device.has(Feature.DRIVER_LOCAL_SIZE)
    divides = all(size and extent % size == 0 for size, extent in zip(local, grid, strict=True))
    return divides and math.prod(local) <= device.max_local_size and _has_few_groups(local, grid, device)


def _has_few_groups(local: Extents, grid: Extents, device: DeviceInfo) -> bool:
    return not any(0 < device.max_groups < extent // size for size, extent in zip(local, grid, strict=True))


@lru_cache(maxsize=1024)
def local_options(grid: Extents, device: DeviceInfo, driver_may_choose: bool) -> list[Extents]:
    """Local sizes that divide the grid, the best guess first. The driver's choice is all zeros."""
    usual = [size for size in local_sizes(device) if size != DRIVER_CHOICE]
    step, guess = (2, 128) if lockstep(device) else (4, 16)
    limits = [step**power for power in range(11) if step**power <= max(usual)]
    along = [
        sorted({_largest_divisor(extent, limit) for limit in limits if axis < 2 or limit <= _DEEPEST})
        for axis, extent in enumerate(grid)
    ]
    options = [local for local in itertools.product(*along) if math.prod(local) <= max(usual)]
    # With none left, the launch says what the limit is.
    options = [local for local in options if _has_few_groups(local, grid, device)] or options
    # Groups too small to fill the lanes of a GPU are worth a trial only where the grid allows nothing larger.
    options = [local for local in options if math.prod(local) > min(usual) // 2] or options
    options.sort(key=lambda local: (abs(math.log2(math.prod(local) / guess)), abs(math.log2(local[0] / 32))))
    return [(DRIVER_CHOICE,) * len(grid)] * (driver_may_choose and device.has(Feature.DRIVER_LOCAL_SIZE)) + options


def _largest_divisor(extent: int, limit: int) -> int:
    return next(size for size in range(min(limit, extent), 0, -1) if extent % size == 0)


@dataclass(frozen=True)
class ListedSpace(Space):
    """A space given by its members. Local sizes depend on the other knobs, so their product is mostly illegal."""

    members: Sequence[Config] = ()

    @classmethod
    def of(cls, members: Sequence[Config]) -> "ListedSpace":
        knobs = {name: list(dict.fromkeys(member[name] for member in members)) for name in members[0]}
        legal = {tuple(member[name] for name in knobs) for member in members}
        return cls(knobs, members[0], lambda config: tuple(config[name] for name in knobs) in legal, members=members)

    def _product(self, knobs: Mapping[str, Sequence[Any]]) -> Iterator[Config]:
        return (dict(member) for member in self.members if all(member[name] in knobs[name] for name in knobs))

    def _given(self, config: Config) -> Config:
        """For a user's knob, None is a value like any other."""
        return config
