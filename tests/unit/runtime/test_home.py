import contextlib
import sqlite3
from pathlib import PureWindowsPath

from kernwright.store.home import sqlite_uri


def test_windows_paths():
    assert sqlite_uri(PureWindowsPath(r"C:\a b\tuning.db")) == "file:///C:/a%20b/tuning.db"
    assert sqlite_uri(PureWindowsPath(r"\\server\share\tuning.db")) == "file:////server/share/tuning.db"


def test_sqlite_takes_a_network_path(tmp_path):
    """On Linux //tmp/... is /tmp/..., so the first folder can play the server."""
    uri = sqlite_uri(PureWindowsPath(f"/{tmp_path}/what?.db"))
    with contextlib.closing(sqlite3.connect(f"{uri}?mode=rwc", uri=True)) as connection:
        connection.execute("CREATE TABLE t (a)")
    assert (tmp_path / "what?.db").exists()
