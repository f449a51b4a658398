"""manifest.json: all that a program needs to run the exported kernels by itself. docs/export.md describes it."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.plan import SM_90A, Buffer, Launch, Plan
from kernwright.export.package import Package, Variant, first_element, is_constant, memory_bytes
from kernwright.export.weights import Weights

FILE_NAME = "manifest.json"
_FORMAT, _VERSION = "kernwright-export", 1
_SLOTS = {"buffer": "binding", "offset": "location", "texels": "binding"}


def needs_basic_plan(plan: Plan, device: DeviceInfo) -> bool:
    """Whether a launch is extended: the first readers of this version, which knew no Vulkan, could not run it.

    They would not know what to pass for a texture, and would get wrong results from a kernel that is built only once.
    """
    has_texels = any(own.kind == "texels" for launch in plan.launches for own in launch.arguments)
    return device.api != "vulkan" and (has_texels or any(SM_90A in launch.source for launch in plan.launches))


def basic_device(device: DeviceInfo) -> DeviceInfo:
    """The device without the features that lead to extended launches."""
    extended = Feature.TEXEL_BUFFERS, Feature.PTX_WGMMA
    return replace(device, features=tuple(own for own in device.features if own not in extended))


def manifest_text(package: Package, files: Sequence[str]) -> str:
    """The first variant's keys stand at the top, where readers that know of no other find them."""
    first, *others = (_variant(package, variant) for variant in package.variants)
    content = {"format": _FORMAT, "version": _VERSION, "name": package.name, **first}
    if package.basic:
        content["extended"] = {key: first[key] for key in ("buffers", "launches")}
        content.update(_plan(package, package.basic, package.basic_weights))
    content.update({"variants": others} if others else {}, files=list(files))
    return json.dumps(content, indent=2) + "\n"


def _variant(package: Package, variant: Variant) -> dict[str, Any]:
    return {
        "about": dict(variant.about),
        "device": variant.device.to_json(),
        **_plan(package, variant, package.weights),
    }


def _plan(package: Package, variant: Variant, weights: Weights) -> dict[str, Any]:
    return {
        "buffers": [_buffer(package, variant, buffer, weights) for buffer in variant.plan.buffers],
        "launches": [_launch(package, launch) for launch in variant.plan.launches],
    }


def _buffer(package: Package, variant: Variant, buffer: Buffer, weights: Weights) -> dict[str, Any]:
    entry = {"name": buffer.name, "role": buffer.role, **buffer.spec.to_json()}
    entry.update(bytes=memory_bytes(buffer), offset=first_element(buffer))
    if buffer.role == "input":
        entry.update(constant=is_constant(buffer, variant.plan.launches), in_place=buffer.name in package.in_place)
    if buffer.name in package.lengths:
        entry["length"] = dict(zip(("axis", "buffer"), package.lengths[buffer.name], strict=True))
    if buffer.role == "table":
        entry["values"] = list(buffer.values)
    if buffer.role == "weights":
        entry.update(file=weights.file_name, file_offset=weights.place(variant.weights[buffer.name]).start)
    if buffer.role == "view":
        entry["base"] = buffer.base
    return entry


def _launch(package: Package, launch: Launch) -> dict[str, Any]:
    arguments: list[dict[str, Any]] = [{"kind": each.kind, "buffer": each.buffer} for each in launch.arguments]
    entry = {
        "kernel": launch.name,
        "file": package.kernel_files[launch.source],
        "once": launch.once,
        "arguments": arguments,
        "grid": launch.grid,
        "local": launch.local,
    }
    if launch.flush:
        entry["flush"] = True
    if package.api == "opencl" and launch.offset_bytes != 8:
        entry["offset_bytes"] = launch.offset_bytes
    if package.api != "opencl":
        assert launch.local is not None
        entry["groups"] = [items // size for items, size in zip(launch.grid, launch.local, strict=True)]
        earlier: Counter[str] = Counter()
        for argument in arguments:
            slot = _SLOTS[argument["kind"]]
            argument[slot] = earlier[slot]
            earlier[slot] += 1
    return entry


def exported_files(folder: Path) -> set[str]:
    """The files in a folder that an earlier export wrote. Only names that the folder lists count, never paths."""
    try:
        content = json.loads((folder / FILE_NAME).read_bytes())
    except (OSError, ValueError, RecursionError):
        return set()
    if not isinstance(content, dict) or content.get("format") != _FORMAT or not isinstance(content.get("files"), list):
        return set()
    return {path.name for path in folder.iterdir() if path.name in (FILE_NAME, *content["files"])}
