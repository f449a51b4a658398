"""The winners that come with the package, in the files that `db export --format winners` writes."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import DatabaseError

FORMAT, VERSION = "kernwright-winners", 1
FOLDER = Path(__file__).parents[1] / "winners"

#: Each winner has a config_id, an outline and a config.
Families = dict[str, list[dict[str, Any]]]


def shipped_winners() -> list[tuple[DeviceInfo, Families]]:
    return [] if os.environ.get("KERNWRIGHT_SHIPPED") == "0" else _load(FOLDER)


@cache
def _load(folder: Path) -> list[tuple[DeviceInfo, Families]]:
    found: list[tuple[DeviceInfo, Families]] = []
    for file in sorted(folder.glob("*.json")):
        content = json.loads(file.read_bytes())
        if (content.get("format"), content.get("version")) != (FORMAT, VERSION):
            raise DatabaseError(f"{file} is not a file of winners in format version {VERSION}")
        found += [(DeviceInfo.from_json(each["device"]), each["families"]) for each in content["devices"]]
    return found
