"""Compiled programs on disk. They are disposable: whatever is missing or damaged is built again."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.plan import Launch
from kernwright.store.home import cache_path

_CHECKSUM_BYTES = 32


class Binaries(Protocol):
    """Anything that keeps binaries by key. A dict will do."""

    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, binary: bytes, /) -> None: ...


class BinaryCache:
    """Each file starts with a checksum, because some drivers abort the process when given a damaged binary."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.bin"

    def get(self, key: str, /) -> bytes | None:
        try:
            content = self.path(key).read_bytes()
        except OSError:
            return None
        binary = content[_CHECKSUM_BYTES:]
        return binary if content[:_CHECKSUM_BYTES] == _checksum(key, binary) else None

    def __setitem__(self, key: str, binary: bytes, /) -> None:
        unfinished = self.folder / f"{uuid.uuid4().hex}.{os.getpid()}.tmp"
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError):
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(_checksum(key, binary) + binary)
                unfinished.replace(self.path(key))
            finally:
                unfinished.unlink(missing_ok=True)


class Overlay:
    """Reads through to the user's cache, and keeps what is added to itself. Most candidates are never needed again."""

    def __init__(self, added: Mapping[str, bytes] | None = None) -> None:
        self.added, self._cache = dict(added or {}), BinaryCache(cache_path())

    def get(self, key: str, /) -> bytes | None:
        return self.added.get(key) or self._cache.get(key)

    def __setitem__(self, key: str, binary: bytes, /) -> None:
        self.added[key] = binary

    def commit(self) -> None:
        for key, binary in self.added.items():
            self._cache[key] = binary


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def binary_key(info: DeviceInfo, launch: Launch) -> str:
    """A CPU driver may compile again for each launch size, so there the size is part of the key."""
    geometry = [launch.grid, launch.local] if info.kind == "cpu" else None
    return digest([info.key, info.driver, launch.code, geometry], 32)
