"""Writes an export into a folder, and leaves alone whatever else is there."""

import os
from pathlib import Path

from kernwright.core.errors import KernwrightError
from kernwright.export import manifest
from kernwright.export.library import build_products, library_files
from kernwright.export.package import Package
from kernwright.store.files import write_files


def write_export(package: Package, folder: Path) -> list[Path]:
    """Replaces an earlier export, once the new one is whole. A file of another origin that is in the way stops it."""
    texts = {name: source for source, name in package.kernel_files.items()} | library_files(package)
    contents = {name: text.encode() for name, text in texts.items()}
    contents |= {own.file_name: bytes(own.content) for own in (package.weights, package.basic_weights) if own.content}
    contents = {manifest.FILE_NAME: manifest.manifest_text(package, list(contents)).encode(), **contents}

    earlier = manifest.exported_files(folder)
    claimed = [*contents, *(() if earlier else build_products(package))]
    if others := [name for name in claimed if name not in earlier and _is_other(folder / name, contents.get(name))]:
        raise KernwrightError(
            f"{folder} holds {', '.join(others)}, which no export wrote; move that away, or choose another folder"
        )
    write_files({folder / name: content for name, content in contents.items()})
    for name in earlier - contents.keys():
        (folder / name).unlink()
    return [folder / name for name in contents]


def _is_other(path: Path, content: bytes | None) -> bool:
    """A file that already has the wanted content, as one from `generate` may, loses nothing."""
    return os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content)
