"""Writes an export into a folder, and leaves alone whatever else is there."""

import os
from pathlib import Path

from kernwright.core.errors import KernwrightError
from kernwright.export import manifest
from kernwright.export.library import build_products, library_files
from kernwright.export.package import Package


def write_export(package: Package, folder: Path) -> list[Path]:
    """Replaces an earlier export. If a file of another origin is in the way, nothing is written."""
    texts = {name: source for source, name in package.kernel_files.items()}
    has_library = package.device.api == "opencl"
    if has_library:
        texts.update(library_files(package))
    contents = {name: text.encode() for name, text in texts.items()}
    if package.weights:
        contents[package.weights_file] = b"".join(values.tobytes() for values in package.weights.values())
    # The manifest is written first, so that an export which is cut short still owns what it left.
    contents = {manifest.FILE_NAME: manifest.manifest_text(package, list(contents)).encode(), **contents}

    earlier = manifest.exported_files(folder)
    claimed = [*contents, *(build_products(package) if has_library and not earlier else ())]
    if others := [name for name in claimed if name not in earlier and _is_other(folder / name, contents.get(name))]:
        raise KernwrightError(
            f"{folder} holds {', '.join(others)}, which no export wrote; move that away, or choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name in earlier:
        (folder / name).unlink()
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in contents]


def _is_other(path: Path, content: bytes | None) -> bool:
    """A file that already has the wanted content, as one from `generate` may, loses nothing."""
    return os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content)
