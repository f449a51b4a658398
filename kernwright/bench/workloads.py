"""Workloads: the layers of a network, from a TOML file or built in. docs/workloads.md describes the format."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernwright.api.describing import signature_of
from kernwright.api.spelling import describe_spelled, find_operator, shape_parts
from kernwright.core.dtypes import parse_dtype
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.problem import Op, Problem
from kernwright.operators.common.arguments import choice, integer

_VERSION = 1
_NETWORKS = Path(__file__).with_name("networks")
_LARGEST_FILE, _LARGEST_COUNT = 4 << 20, 10_000
_FILE_KEYS = ("version", "dtype", "layout", "layer")
_LAYER_KEYS = ("op", "name", "count", "dtype", "constant")
_LAYOUTS = ("NCHW", "NHWC")
# Where each axis of an NHWC tensor stands in its NCHW form: by rank, and for the tensors that are not images.
_TO_NHWC = {3: (1, 2, 0), 4: (0, 2, 3, 1)}
_OWN_TO_NHWC = {("depthwise_conv2d", "weights", 4): (1, 2, 3, 0)}
_BATCH = re.compile(r"([0-9]{0,9})N", re.IGNORECASE)


@dataclass(frozen=True)
class WorkloadLayer:
    """One entry of a workload, at one batch size. The network runs it `count` times."""

    name: str
    problem: Problem
    count: int = 1
    batch: int = 1


def built_in_workloads() -> list[str]:
    return sorted(path.stem for path in _NETWORKS.glob("*.toml"))


def load_workload(name_or_path: str | os.PathLike[str], batches: Sequence[int] | None = None) -> list[Problem]:
    """Each layer's problem at each batch size, as often as the network runs it."""
    return [layer.problem for layer in load_layers(name_or_path, batches) for _ in range(layer.count)]


def load_layers(
    name_or_path: str | os.PathLike[str],
    batches: Sequence[int] | None = None,
    dtype: str | None = None,
    layout: str | None = None,
) -> list[WorkloadLayer]:
    """`dtype` stands in for the file's own, and `layout` converts every layer that has one."""
    sizes = list(dict.fromkeys(integer("batch", size) for size in ([1] if batches is None else batches)))
    if not sizes:
        raise invalid("batch", batches, "at least one size")
    layout = None if layout is None else choice("layout", layout, _LAYOUTS)
    overrides = {} if dtype is None else {"dtype": parse_dtype(dtype)}
    path = _path_of(os.fspath(name_or_path))
    try:
        content = {**_read(path), **overrides}
        layers = [
            _layer(entry, position, content, path.parent, size, layout)
            for size in sizes
            for position, entry in enumerate(content["layer"], 1)
        ]
        if sizes != [1] and not any(map(_has_batch, content["layer"])):
            raise invalid("batch", sizes, 'only 1, since no shape says where the batch goes, as x = "Nx64x26x26" does')
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{os.fspath(name_or_path)}: {error}") from None
    return layers


def _path_of(text: str) -> Path:
    if text.lower() in built_in_workloads():
        return _NETWORKS / f"{text.lower()}.toml"
    if not Path(text).exists():
        raise invalid("the workload", text, f"a TOML file that exists, or one of {', '.join(built_in_workloads())}")
    return Path(text)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        content = tomllib.loads(text) if len(text) <= _LARGEST_FILE else None
    except (ValueError, RecursionError, IsADirectoryError) as error:
        raise InvalidArgumentError(f"this is not a TOML file in UTF-8: {error}") from None
    if content is None:
        raise InvalidArgumentError(f"a workload file may hold at most {_LARGEST_FILE >> 20} MiB")
    if type(version := content.get("version", _VERSION)) is not int or version != _VERSION:
        raise invalid("version", version, f"the number {_VERSION}; a later format needs a later Kernwright")
    _check_keys(content, _FILE_KEYS)
    entries = content.get("layer")
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise invalid("layer", entries, "one or more tables headed [[layer]]")
    return {
        "dtype": parse_dtype(_text("dtype", content.get("dtype", "f32"))),
        "layout": choice("layout", content.get("layout", "NCHW"), _LAYOUTS),
        "layer": entries,
    }


def _check_keys(table: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in table:
        if key not in known:
            raise invalid("a key", key, f"one of {', '.join(known)}")


def _layer(
    entry: Mapping[str, Any], position: int, defaults: Mapping[str, Any], folder: Path, batch: int, layout: str | None
) -> WorkloadLayer:
    try:
        op = find_operator(_text("op", entry.get("op")), folder)
        _check_keys(entry, (*_LAYER_KEYS, *_argument_keys(op)))
        count = entry.get("count", 1)
        if type(count) is not int or not 1 <= count <= _LARGEST_COUNT:
            raise invalid("count", count, f"a whole number from 1 to {_LARGEST_COUNT}")
        constants = entry.get("constant", [])
        constants = [_text("constant", name) for name in (constants if isinstance(constants, list) else [constants])]
        arguments = _arguments(op, entry, defaults["layout"], batch, layout)
        dtype = _text("dtype", entry["dtype"]) if "dtype" in entry else defaults["dtype"]
        problem = describe_spelled(op, arguments, dtype, constants)
        return WorkloadLayer(_text("name", entry.get("name", f"{position} {op.name}")), problem, count, batch)
    except InvalidArgumentError as error:
        name = entry.get("name")
        named = f" ({name if name.isprintable() else repr(name)})" if isinstance(name, str) else ""
        raise InvalidArgumentError(f"layer {position}{named}: {error}") from None


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or re.search(r"[\x00-\x1f\x7f-\x9f]", value):
        raise invalid(key, value, "one line of text in quotes")
    return value


def _argument_keys(op: Op) -> dict[str, str]:
    """A user's operator may have an argument named like one of a layer's own keys."""
    return {f"arg_{name}" if name in _LAYER_KEYS else name: name for name in signature_of(op).parameters}


def _arguments(op: Op, entry: Mapping[str, Any], written: str, batch: int, wanted: str | None) -> dict[str, Any]:
    """The operator's own arguments, at this batch size and in the wanted layout."""
    arguments = {name: entry[key] for key, name in _argument_keys(op).items() if key in entry}
    converts = False
    if op.has_layout and "layout" in signature_of(op).parameters:
        written = choice("layout", arguments.get("layout", written), _LAYOUTS)
        arguments["layout"] = wanted or written
        converts = arguments["layout"] != written
    for name in (name for name in op.tensors if name in arguments):
        parts, own_dtype = shape_parts(arguments[name])
        extents = [str(int(found[1] or 1) * batch) if (found := _BATCH.fullmatch(part)) else part for part in parts]
        order = _OWN_TO_NHWC.get((op.name, name, len(extents))) or _TO_NHWC.get(len(extents))
        if converts and order:
            extents = [extents[order[axis] if wanted == "NHWC" else order.index(axis)] for axis in range(len(order))]
        arguments[name] = ("x".join(extents) if extents else "scalar") + (own_dtype and f":{own_dtype}")
    return arguments


def _has_batch(entry: Mapping[str, Any]) -> bool:
    values = (value for key, value in entry.items() if key not in _LAYER_KEYS)
    return any(_BATCH.fullmatch(part) for value in values for part in shape_parts(value)[0])
