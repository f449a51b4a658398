"""Lets networks with equal weights, such as one model at several input shapes, keep one copy of them on a device."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kernwright.backends.device import DeviceArray
from kernwright.core.digest import digest
from kernwright.core.dtypes import HostArray
from kernwright.core.plan import Buffer, Launch, Plan

#: Arrays on one device, by keys that stand for their contents.
SharedWeights = MutableMapping[Hashable, DeviceArray]


def content_keys(plan: Plan, weights: Mapping[str, HostArray]) -> dict[str, str]:
    """For each buffer of weights and each prepared one, a key that is equal only where the contents are."""
    with ThreadPoolExecutor() as threads:  # hashlib lets go of the interpreter's lock.
        keys = dict(zip(weights, threads.map(_weights_key, weights.values()), strict=True))
    buffers = {buffer.name: buffer for buffer in plan.buffers}
    for packing in _packings(plan):
        # Names differ between plans, so a buffer is known by its place among those of the packing.
        names = list(dict.fromkeys(argument.buffer for launch in packing for argument in launch.arguments))
        steps = [
            [launch.code, launch.grid, launch.local, [(own.kind, names.index(own.buffer)) for own in launch.arguments]]
            for launch in packing
        ]
        key = digest([steps, [_contents(buffers[name], keys) for name in names]], 64)
        keys.update({name: f"{key}/{at}" for at, name in enumerate(names) if buffers[name].role == "prepared"})
    return keys


def without_finished_packing(plan: Plan, found: Iterable[str]) -> Plan:
    """The plan less the packing whose results were found, and less the weights that nothing then reads."""
    missing = used_by(plan, each_call(plan)) - set(found)
    missing &= {buffer.name for buffer in plan.with_role("prepared")}
    wanted = {id(launch) for packing in _packings(plan) if missing & used_by(plan, packing) for launch in packing}
    launches = tuple(launch for launch in plan.launches if not launch.once or id(launch) in wanted)
    used = used_by(plan, launches)
    buffers = (own for own in plan.buffers if own.name in used or own.role not in ("weights", "prepared", "table"))
    return Plan(tuple(buffers), launches)


def each_call(plan: Plan) -> list[Launch]:
    return [launch for launch in plan.launches if not launch.once]


def used_by(plan: Plan, launches: Sequence[Launch]) -> set[str]:
    """The buffers that launches name, and those in which the views among them lie."""
    names = {argument.buffer for launch in launches for argument in launch.arguments}
    return names | {buffer.base for buffer in plan.buffers if buffer.base and buffer.name in names}


def _weights_key(values: HostArray) -> str:
    content = hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return f"{values.dtype.str}{values.shape}{content.hexdigest()}"


def _contents(buffer: Buffer, keys: Mapping[str, str]) -> list[object]:
    """What a packing finds in a buffer. One that it only writes has no more than a layout."""
    return [buffer.role, keys.get(buffer.base or buffer.name), buffer.start, buffer.values, buffer.spec.to_json()]


def _packings(plan: Plan) -> list[list[Launch]]:
    """The launches that run once, in groups that hand nothing to one another."""
    roles = {buffer.name: buffer.role for buffer in plan.buffers}
    written = {own.name for own in plan.buffers if roles[own.base or own.name] not in ("weights", "table")}
    groups: list[tuple[set[str], list[int]]] = []
    for at, launch in enumerate(plan.launches):
        if launch.once:
            names, members = written & {argument.buffer for argument in launch.arguments}, [at]
            for joined in [group for group in groups if group[0] & names]:
                groups.remove(joined)
                names, members = names | joined[0], members + joined[1]
            groups.append((names, members))
    return [[plan.launches[at] for at in sorted(members)] for _, members in groups]
