"""The options with which `generate` and `export` choose a device and a variant."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from kernwright.api.spelling import parse_value
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import invalid
from kernwright.core.problem import Problem
from kernwright.core.space import Config
from kernwright.operators.variants import Variants
from kernwright.runtime.choice import Choice, choose
from kernwright.runtime.devices import get_device

device_option = click.option(
    "--device", help="gpu, cpu, gles, an index or a part of a name; or FILE.json[:INDEX] from `devices --json`."
)
config_option = click.option(
    "--config", multiple=True, metavar="KNOB=VALUE", help="Set a knob. The others stay as near as they legally can."
)


def device_info(device: str | None) -> DeviceInfo:
    """An attached device, or one from a file. A file that lists several gives its first, which is its host's default."""
    name, _, position = (device or "").rpartition(":")
    name, position = (name, position) if name.lower().endswith(".json") else (device or "", "0")
    if not name.lower().endswith(".json") and not (name and Path(name).is_file()):
        return get_device(device).info
    try:
        content = json.loads(Path(name).read_bytes())
    except (ValueError, RecursionError, OSError) as error:
        raise invalid("device", name, f"a file as `kernwright devices --json` prints it ({error})") from None
    listed = content if isinstance(content, list) else [content]
    if not position.isdecimal() or int(position) >= len(listed):
        raise invalid("device", device, f"an index into the {len(listed)} devices that the file lists")
    return DeviceInfo.from_json(listed[int(position)])


def chosen_variant(problem: Problem, device: DeviceInfo, config: Sequence[str]) -> Choice:
    """What `prepare` would choose, with some knobs set."""
    variants = Variants(problem, device)
    choice = choose(variants)
    return choose(variants, variants.completed(_knobs(config), choice.config)) if config else choice


def _knobs(settings: Sequence[str]) -> Config:
    knobs = {}
    for setting in (part for listed in settings for part in listed.replace(",", " ").split()):
        name, equals, value = setting.partition("=")
        if not equals:
            raise invalid("config", setting, "KNOB=VALUE, such as vector_width=4")
        knobs[name.replace("-", "_")] = parse_value(name, value)
    return knobs
