"""Takes an OpenCL kernel's source apart, to make of it a function that runs one work-item."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kernwright.codegen.dialect import round_up
from kernwright.codegen.opencl import OpenCL
from kernwright.core.plan import Launch

# These follow the frame in dialects/opencl.jinja.
_KERNEL = re.compile(r"(?ms)(.*?)^(?:__attribute__[^\n]*\n)?kernel void \w+\((.*?)\)\n\{\n(.*)\}\n")
_HELPER = re.compile(r"(?m)^(?:static inline \w+|typedef .*\)\)) (\w+)")
_LOCAL_ARRAY = re.compile(r"(?m)^    local (\w+) (\w+)\[(\d+)\] __attribute__.*\n")

_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "int2": 8}
#: Two cache lines, which some processors fetch as a pair.
LINE_PAIR = 128


class LocalArray(NamedTuple):
    type: str
    name: str
    #: In bytes, within the memory that the caller gives the function.
    start: int
    end: int


@dataclass(frozen=True)
class ItemFunction:
    name: str
    #: The kernel's heading and its helpers.
    preamble: str
    #: A line for each buffer with its offset.
    parameters: list[str]
    local_arrays: list[LocalArray]
    #: It reads the variable `work_item`, and its local arrays are global ones.
    body: str

    @staticmethod
    def fits(launch: Launch) -> bool:
        """Work-items will run one after another, so they may not wait for each other."""
        return OpenCL.barrier not in launch.code and all(own.kind in ("buffer", "offset") for own in launch.arguments)

    @staticmethod
    def of(launch: Launch, number: int) -> "ItemFunction":
        """Its names start with the number, since two kernels may mean different things by one name."""
        prefix, source = f"kernel{number}_", launch.source
        if helpers := _HELPER.findall(source):
            source = re.sub(rf"\b(?=(?:{'|'.join(helpers)})\b)", prefix, source)
        parts = _KERNEL.fullmatch(source)
        assert parts is not None
        preamble, parameters, body = parts.groups()
        lines = [line.strip() for line in parameters.split(",\n")]
        return ItemFunction(prefix + launch.name, preamble, lines, _local_arrays(body), _for_one_item(body, launch))

    @property
    def parameter_names(self) -> list[str]:
        return re.findall(r"(\w+)(?:,|$)", ",".join(self.parameters))


def _local_arrays(body: str) -> list[LocalArray]:
    arrays, end = [], 0
    for element, name, length in _LOCAL_ARRAY.findall(body):
        start, end = end, end + round_up(int(length) * _BYTES[element.removeprefix("u")], LINE_PAIR)
        arrays.append(LocalArray(element, name, start, end))
    return arrays


def _for_one_item(body: str, launch: Launch) -> str:
    size = launch.local[0] if launch.local else 1
    for old, new in (
        (OpenCL.built_in_item, "work_item"),
        (OpenCL.built_in_group, f"(work_item / {size})" if size > 1 else "work_item"),
        (OpenCL.local_id, f"(work_item % {size})" if size > 1 else "0"),
        ("*(local ", "*(global "),
    ):
        body = body.replace(old, new)
    return _LOCAL_ARRAY.sub("", body)
