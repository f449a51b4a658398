"""A model's inputs and outputs as NumPy's files."""

import io
import math
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from kernwright.backends.device import host_array
from kernwright.cli.models import by_input
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.export.package import identifiers
from kernwright.store.files import write_files

_LONGEST_FILE_NAME = 100
_DAMAGE = (ValueError, OverflowError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_inputs(settings: Sequence[str], names: Collection[str]) -> dict[str, HostArray]:
    """Each setting is NAME=FILE, or a bare FILE: an .npz that holds inputs by name, or the model's only input."""
    named = []
    for setting in settings:
        path = Path(setting).expanduser()
        if not _is_file(path):
            named.append(setting)
        else:
            held = [name for name in names if name in _members(path)] if _is_archive(path) else []
            named += [f"{name}={setting}" for name in held or (names if len(names) == 1 else ())] or [setting]
    return {name: _read(Path(file).expanduser(), name) for name, file in by_input("--input", named, names).items()}


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # An input's name may be longer than any file's.
        return False


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    except _DAMAGE as error:
        raise invalid("--input", str(path), f"an .npz file, as numpy.savez writes it ({error})") from None


def _read(path: Path, name: str) -> HostArray:
    """Refuses both pickles and a header that promises more than there is."""
    members = _members(path) if _is_archive(path) else None
    if members is not None and name not in members and len(members) != 1:
        raise invalid(f"the list of arrays in {path}", members, f"one array, or one named {name!r}")
    try:
        if members is None:
            array = np.array(np.lib.format.open_memmap(path, "r"))
        else:
            array = _unzipped(path, name if name in members else members[0])
        return host_array(str(path), array)
    except _DAMAGE as error:
        expected = f"a .npy file of numbers, as numpy.save writes it, or an .npz of such files ({error})"
        raise invalid("--input", str(path), expected) from None


def _unzipped(path: Path, name: str) -> HostArray:
    formats = np.lib.format
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        is_first_version = formats.read_magic(file) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0)(file)
        if math.prod(shape) * dtype.itemsize > archive.getinfo(f"{name}.npy").file_size:
            raise ValueError(f"{name!r} is cut short")
        file.seek(0)
        return formats.read_array(file, allow_pickle=False)


def write_outputs(outputs: Mapping[str, HostArray], folder: Path) -> dict[str, Path]:
    """An output's name may be anything, so only its letters and digits name its file."""
    stems = identifiers(name[:_LONGEST_FILE_NAME] or "output" for name in outputs)
    paths = {name: folder / f"{stem}.npy" for name, stem in zip(outputs, stems, strict=True)}
    write_files({paths[name]: _npy_bytes(array) for name, array in outputs.items()})
    return paths


def _npy_bytes(array: HostArray) -> bytes:
    np.save(content := io.BytesIO(), array)
    return content.getvalue()
