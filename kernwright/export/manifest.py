"""manifest.json: all that a program needs to run the exported kernels by itself. docs/export.md describes it."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernwright.core.plan import Buffer, Launch
from kernwright.export.package import Package, Variant, first_element, memory_bytes

FILE_NAME = "manifest.json"
_FORMAT, _VERSION = "kernwright-export", 1
_SLOTS = {"buffer": "binding", "offset": "location", "texels": "binding"}


def manifest_text(package: Package, files: Sequence[str]) -> str:
    """The first variant's keys stand at the top, where readers that know of no other find them."""
    first, *others = (_variant(package, variant) for variant in package.variants)
    content = {"format": _FORMAT, "version": _VERSION, "name": package.name, **first}
    content.update({"variants": others} if others else {}, files=list(files))
    return json.dumps(content, indent=2) + "\n"


def _variant(package: Package, variant: Variant) -> dict[str, Any]:
    return {
        "about": dict(variant.about),
        "device": variant.device.to_json(),
        "buffers": [_buffer(package, variant, buffer) for buffer in variant.plan.buffers],
        "launches": [_launch(package, launch) for launch in variant.plan.launches],
    }


def _buffer(package: Package, variant: Variant, buffer: Buffer) -> dict[str, Any]:
    entry = {"name": buffer.name, "role": buffer.role, **buffer.spec.to_json()}
    entry.update(bytes=memory_bytes(buffer), offset=first_element(buffer))
    if buffer.role == "input":
        entry.update(constant=package.is_constant(buffer), in_place=buffer.name in package.in_place)
    if buffer.name in package.lengths:
        entry["length"] = dict(zip(("axis", "buffer"), package.lengths[buffer.name], strict=True))
    if buffer.role == "table":
        entry["values"] = list(buffer.values)
    if buffer.role == "weights":
        entry.update(file=package.weights_file, file_offset=package.weights.place(variant.weights[buffer.name]).start)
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
