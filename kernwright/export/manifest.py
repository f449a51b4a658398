"""manifest.json: all that a program needs to run the exported kernels by itself. docs/export.md describes it."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernwright.core.plan import Buffer, Launch
from kernwright.export.package import Package, first_element, memory_bytes

FILE_NAME = "manifest.json"
_FORMAT, _VERSION = "kernwright-export", 1
_SLOTS = {"buffer": "binding", "offset": "location", "texels": "binding"}


def manifest_text(package: Package, files: Sequence[str]) -> str:
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "name": package.name,
        "about": dict(package.about),
        "device": package.device.to_json(),
        "buffers": [_buffer(package, buffer) for buffer in package.plan.buffers],
        "launches": [_launch(package, launch) for launch in package.plan.launches],
        "files": list(files),
    }
    return json.dumps(content, indent=2) + "\n"


def _buffer(package: Package, buffer: Buffer) -> dict[str, Any]:
    entry = {"name": buffer.name, "role": buffer.role, **buffer.spec.to_json()}
    entry.update(bytes=memory_bytes(buffer), offset=first_element(buffer))
    if buffer.role == "input":
        entry.update(constant=package.is_constant(buffer), in_place=buffer.name in package.in_place)
    if buffer.role == "table":
        entry["values"] = list(buffer.values)
    if buffer.role == "weights":
        entry.update(file=package.weights_file, file_offset=package.weight_starts[buffer.name])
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
    if package.device.api != "opencl":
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
