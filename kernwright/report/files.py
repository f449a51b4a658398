"""Files that are written whole or not at all, and gzipped if their name says so."""

import contextlib
import gzip
import io
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

from kernwright.core.errors import invalid
from kernwright.store.home import database_path


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextlib.contextmanager
def written(path: Path) -> Iterator[TextIO]:
    with _replacing(path) as file:
        # With no name and no time in the header, the same records give the same bytes.
        stream = gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzipped(path) else file
        with io.TextIOWrapper(stream, encoding="utf-8", newline="") as text:
            yield text


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # a pipe or a terminal
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    if target == database_path().resolve():
        raise invalid("the file to write", str(path), "any file but the tuning database itself")
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)
