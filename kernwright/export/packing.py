"""Packs a network's weights ahead of time, so that the library has only to copy them to the device."""

from dataclasses import replace

import numpy as np

from kernwright.backends.device import Device
from kernwright.backends.discovery import get_device
from kernwright.core.device_info import Feature
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import Buffer, Plan
from kernwright.export.package import Variant
from kernwright.runtime.executor import Executor
from kernwright.runtime.shared_weights import each_call, used_by
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path

#: Where one of these is missing, a kernel that counts on it may crash rather than fail to build.
_UNCHECKED = {Feature.UNALIGNED_VECTORS, Feature.X86_VNNI, Feature.STORAGE_8BIT, Feature.STORAGE_16BIT}


def stand_in_for(variant: Variant) -> Device:
    """A device of this machine that can run another's packing kernels, which give the same bytes anywhere."""
    target = variant.device
    device = get_device(target.api)
    if any(launch.once and 0 < device.info.max_loop_steps < launch.loop_steps for launch in variant.plan.launches):
        raise UnsupportedError(f"{device.info.key} would silently cut a loop short")
    unchecked = {*_UNCHECKED, *[Feature.HALF_ARITHMETIC] * (target.api == "vulkan")}
    if missing := sorted(feature for feature in unchecked if target.has(feature) and not device.info.has(feature)):
        raise UnsupportedError(f"{device.info.key} lacks {', '.join(missing)}")
    return device


def needs_packing(variant: Variant) -> bool:
    return any(launch.once for launch in variant.plan.launches)


def packed(variant: Variant, device: Device) -> Variant:
    """Runs the launches that run once. Their results become weights, and what only they read is left out."""
    plan = variant.plan
    launches = each_call(plan)
    needed = used_by(plan, launches)
    results = _run_packing(variant, device, [own for own in plan.with_role("prepared") if own.name in needed])
    kept = (own for own in plan.buffers if own.name in needed or own.role in ("input", "output"))
    buffers = tuple(replace(own, role="weights") if own.name in results else own for own in kept)
    values = {**variant.weights, **results}
    weights = {own.name: values[own.name] for own in buffers if own.role == "weights"}
    return replace(variant, plan=Plan(buffers, tuple(launches)), weights=weights)


def _run_packing(variant: Variant, device: Device, results: list[Buffer]) -> dict[str, HostArray]:
    launches = tuple(launch for launch in variant.plan.launches if launch.once)
    used = used_by(variant.plan, launches)
    buffers = [
        replace(own, role="output") if own in results else own for own in variant.plan.buffers if own.name in used
    ]
    own = {name: device.to_device(values) for name, values in variant.weights.items() if name in used}
    # Padding that no kernel writes must not differ from one export to the next.
    outputs = {buffer.name: device.to_device(np.zeros(buffer.spec.shape, buffer.spec.dtype)) for buffer in results}
    executor = Executor(device, Plan(tuple(buffers), launches), BinaryCache(cache_path()), own)
    for view in (buffer for buffer in buffers if buffer.role == "view"):
        executor.own[view.name] = device.view({**executor.own, **outputs}[view.base], view.spec, view.start)
    if outputs:
        executor.run(list(outputs.values()))
    return {name: array.get() for name, array in outputs.items()}
