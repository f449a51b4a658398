"""Where Kernwright keeps its files."""

import os
from pathlib import Path

import platformdirs


def database_path() -> Path:
    home = os.environ.get("KERNWRIGHT_HOME")
    return (Path(home).expanduser() if home else platformdirs.user_data_path("kernwright")) / "tuning.db"


def cache_path() -> Path:
    home = os.environ.get("KERNWRIGHT_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("kernwright")
