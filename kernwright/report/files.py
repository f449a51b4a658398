"""Files that are written whole or not at all, and gzipped if their name says so."""

import contextlib
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from kernwright.core.errors import invalid
from kernwright.store.files import replacing
from kernwright.store.home import database_path


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextlib.contextmanager
def written(path: Path) -> Iterator[TextIO]:
    if path.resolve() == database_path().resolve():
        raise invalid("the file to write", str(path), "any file but the tuning database itself")
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        # With no name and no time in the header, the same records give the same bytes.
        stream = gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzipped(path) else file
        with io.TextIOWrapper(stream, encoding="utf-8", newline="") as text:
            yield text
