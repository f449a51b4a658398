"""Where Kernwright keeps its files."""

import os
from pathlib import Path, PurePath

import platformdirs


def database_path() -> Path:
    home = os.environ.get("KERNWRIGHT_HOME")
    return (Path(home).expanduser() if home else platformdirs.user_data_path("kernwright")) / "tuning.db"


def cache_path() -> Path:
    home = os.environ.get("KERNWRIGHT_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("kernwright")


def sqlite_uri(path: PurePath) -> str:
    """SQLite refuses a URI that names a host, so the server of a Windows network path goes into the URI's path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)
