"""The options with which `generate` and `export` choose a device and a variant."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import click

from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.api.spelling import parse_value
from kernwright.backends.discovery import get_device
from kernwright.cli.output import config_text
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import invalid
from kernwright.core.problem import Problem
from kernwright.core.space import Config
from kernwright.runtime.choice import Choice, choose

device_option = click.option(
    "--device",
    help="gpu, cpu, vulkan, gles, an index or a part of a name; or FILE.json[:INDEX|:API] from `devices --json`.",
)
config_option = click.option(
    "--config", multiple=True, metavar="KNOB=VALUE", help="Set a knob. The others stay as near as they legally can."
)

_LARGEST_FILE = 1 << 20


def device_info(device: str | None) -> DeviceInfo:
    return described_device(device) or get_device(device).info


def described_device(device: str | None) -> DeviceInfo | None:
    """None unless a file is named. A file of several gives its first, which is its host's default."""
    name, _, position = (device or "").rpartition(":")
    name, position = (name, position) if name.lower().endswith(".json") else (device or "", "0")
    # Without a suffix or a folder it is a device's name, even if some file here happens to be called "gpu".
    if not name.lower().endswith(".json") and not (os.sep in name and os.path.lexists(name)):
        return None
    try:
        with Path(name).expanduser().open("rb") as file:
            content = json.loads(file.read(_LARGEST_FILE))
    except (ValueError, RecursionError, OSError) as error:
        raise invalid("device", name, f"a file as `kernwright devices --json` prints it ({error})") from None
    listed = content if isinstance(content, list) else [content]
    for index, entry in enumerate(listed):
        if position == str(index) or (isinstance(entry, dict) and position == entry.get("api")):
            return DeviceInfo.from_json(entry)
    raise invalid("device", device, f"an index into the {len(listed)} devices that the file lists, or the API of one")


def chosen_variant(problem: Problem, device: DeviceInfo, config: Sequence[str]) -> Choice:
    """What `prepare` would choose, with some knobs set. Standard error says which variant that is."""
    variants = Variants(problem, device)
    choice = choose(variants)
    if config:
        knobs = {name: value for setting in config for name, value in _knobs(setting).items()}
        choice = choose(variants, variants.completed(knobs, choice.config))
    click.echo(f"{problem.config_id} on {device.key}, {choice.origin}: {config_text(choice.config)}", err=True)
    return choice


def _knobs(setting: str) -> Config:
    """Also takes a whole config as the tables print it, with the algorithm as its first word, or as JSON."""
    if setting.lstrip().startswith("{"):
        try:
            return dict(json.loads(setting))
        except (ValueError, RecursionError) as error:
            raise invalid("config", setting, f"a JSON object ({error})") from None
    parts = re.sub(r"\s*=\s*", "=", setting).replace(",", " ").split()
    knobs = {ALGORITHM: parts.pop(0)} if len(parts) > 1 and "=" not in parts[0] else {}
    for part in parts:
        name, equals, value = part.partition("=")
        if not equals:
            raise invalid("config", part, "KNOB=VALUE, such as vector_width=4")
        knobs[name.replace("-", "_")] = parse_value(name, value)
    return knobs
