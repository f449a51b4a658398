"""Picks the layout to tune a network in, by running the whole network in both."""

import time

from kernwright.backends.device import Device, LinkLostError
from kernwright.core.device_info import Feature
from kernwright.core.errors import DeviceError, UnsupportedError
from kernwright.graph.building import Loaded
from kernwright.graph.choices import choices_of
from kernwright.graph.compiling import Compiler
from kernwright.graph.linking import link, persistent_plan
from kernwright.graph.network import Network
from kernwright.graph.passes.blocks import with_blocks
from kernwright.graph.passes.lowering import Schedule
from kernwright.graph.tuning.race import race
from kernwright.tuner.budget import Budget

_SHARE_OF_BUDGET = 0.15
#: The layout in use stays unless it loses by more than noise would explain.
_SMALLEST_WIN = 1.03
_RACE_SECONDS = 0.5
#: Compiling a persistent kernel cannot be given up half way, and takes up to five times as long as rendering it.
_RENDERING_SHARE = 1 / 6


def faster_layout(network: Network, usual: Loaded, device: Device, budget: Budget) -> Schedule:
    """Each runs with the best variants known. The usual one stays if the other would take too long to build."""
    own, deadline = network.schedules[usual.program.layout], time.monotonic() + _SHARE_OF_BUDGET * budget.seconds_left
    other = next((schedule for schedule in network.schedules.values() if schedule is not own), None)
    try:
        if other is None or not _is_built_by(deadline, other, device):
            return own
        times = race(usual, Loaded.on(device, other), device, min(_RACE_SECONDS, deadline - time.monotonic()))
    except LinkLostError:
        raise
    except (UnsupportedError, DeviceError):  # There is no room for both.
        return own
    return other if times.first > _SMALLEST_WIN * times.second else own


def _is_built_by(deadline: float, schedule: Schedule, device: Device) -> bool:
    joins, began = device.info.has(Feature.PERSISTENT_KERNELS), time.monotonic()
    last_render = began + (deadline - began) * (_RENDERING_SHARE if joins else 1)
    problems = dict.fromkeys(step.problem for step in with_blocks(schedule, device.info).steps)
    with Compiler(device, len(problems), deadline) as compiler:
        for problem in problems:
            if time.monotonic() > last_render:
                return False
            choices_of([problem], device.info, compiler.add_layer)
        if joins:
            compiler.add(persistent_plan(link(schedule, device.info), device.info))
        return compiler.finish()
