"""Writing files so that a failure, such as a full disk or Ctrl-C, leaves the old ones as they were."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path


def write_file(path: Path, content: bytes | str) -> None:
    write_files({path: content})


def write_files(contents: Mapping[Path, bytes | str]) -> None:
    """Replaces none of the files until all of them are whole. Text is written as UTF-8."""
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            unfinished = stack.enter_context(replacing(path))
            unfinished.write_bytes(content.encode() if isinstance(content, str) else content)
            if unfinished != path:
                _sync(unfinished)  # A full disk may show only now, and must not show between two replacements.


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends without an error.

    Missing folders are made. A link stays a link, and a file keeps its permissions.
    """
    if path.exists() and not path.is_file():  # A pipe or a terminal cannot be replaced.
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with _errors_naming(path, instead_of=unfinished):
            yield unfinished
            _sync(unfinished)  # Otherwise a power cut could keep the new name and lose the content.
            if target.exists():
                shutil.copymode(target, unfinished)
            unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _errors_naming(path: Path, instead_of: Path) -> Iterator[None]:
    """A failed write names no file, and a failed open names one that the user has never heard of."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(instead_of)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
