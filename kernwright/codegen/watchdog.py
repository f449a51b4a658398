"""Cuts long launches into parts. A GPU that also drives a screen is reset if one submission takes a second or two."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.dialects import DIALECTS
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Launch

#: Each part is compiled by itself.
_MOST_PARTS = 32
#: In a plan of more launches than this, the work is taken to be spread evenly. In others, one launch may have it all.
_FEW_LAUNCHES = 4
#: Where the driver chooses the local size, a part is a multiple of this.
_NOMINAL_GROUP = 256


def submission_limit(device: DeviceInfo) -> float:
    return device.beliefs.submission_work * device.cores


def within_watchdog(launches: Sequence[Launch], work: float, device: DeviceInfo) -> Sequence[Launch]:
    """`work` is that of a whole call, in operations. Each of a call's launches gets an even share of it."""
    launches = _cut(launches, work, device)
    count = sum(not launch.once for launch in launches)
    return [launch if launch.once else replace(launch, work=work / count) for launch in launches]


def _cut(launches: Sequence[Launch], work: float, device: DeviceInfo) -> Sequence[Launch]:
    submissions = math.ceil(work / submission_limit(device))
    if submissions <= 1:
        return launches
    count = submissions if len(launches) <= _FEW_LAUNCHES else ceil_div(submissions, len(launches))
    parts = ([launch] if launch.once else _parts(launch, min(count, _MOST_PARTS), device) for launch in launches)
    return [replace(part, flush=True) for own in parts for part in own]


def _parts(launch: Launch, count: int, device: DeviceInfo) -> list[Launch]:
    """Each has its first work-item in its source, since only Vulkan can start a launch at a later group."""
    size = launch.local[0] if launch.local else _NOMINAL_GROUP
    items, dialect = math.prod(launch.grid), DIALECTS[device.api]
    groups = ceil_div(items, size)
    step = size * min(max(ceil_div(groups, count), device.cores), device.max_groups or groups)
    if step >= items:
        return [launch]
    parts = []
    for number, first in enumerate(range(0, items, step)):
        name = f"{launch.name}_part{number}"
        source = launch.source.replace(f"void {launch.name}(", f"void {name}(")
        for built_in, start in ((dialect.built_in_item, first), (dialect.built_in_group, first // size)):
            source = source.replace(built_in, f"({built_in} + {start}u)")
        grid = (min(step, items - first), *(1 for _ in launch.grid[1:]))
        parts.append(replace(launch, name=name, source=source, grid=grid))
    return parts
