import contextlib
import os
import resource
import stat

import pytest

from kernwright.store.files import replacing, write_file, write_files


@contextlib.contextmanager
def largest_file(size):
    """As `ulimit -f` does it. Python ignores the signal, so the write fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_no_file_is_replaced_unless_all_are_whole(tmp_path):
    folder = tmp_path / "new"
    small, large = folder / "small", folder / "large"
    write_files({small: "old é", large: b"old"})
    with pytest.raises(OSError, match="File too large") as failure, largest_file(100):
        write_files({small: "new", large: bytes(101)})
    assert failure.value.filename == str(large)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"small": "old é".encode(), "large": b"old"}


def test_an_interrupted_write_leaves_nothing(tmp_path):
    folder = tmp_path / "new"
    with pytest.raises(KeyboardInterrupt), replacing(folder / "file") as unfinished:
        unfinished.write_text("half")
        raise KeyboardInterrupt
    assert not list(folder.iterdir())


def test_links_and_permissions_stay(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    write_file(link, "new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o600)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_file(pipe, "text")
    assert os.read(reader, 10) == b"text"
    os.close(reader)
