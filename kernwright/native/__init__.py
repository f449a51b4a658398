"""The C99 runtime that the agent and the exported libraries share. runtime.h describes it."""

import re
from collections.abc import Iterable
from importlib import resources
from posixpath import dirname, join, normpath

_COMMON = ("runtime.h", "runtime.c", "driver.h")
_OF_API = {
    "opencl": ("opencl.c", "opencl_api.h"),
    "vulkan": ("vulkan.c", "vulkan_api.h"),
    "gles": ("gles.c", "gles_api.h"),
}
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def runtime_files(apis: Iterable[str] = tuple(_OF_API)) -> dict[str, str]:
    """The text of each file that these APIs need, by name. They belong in one folder, and every .c file is compiled."""
    names = [*_COMMON, *(name for api in apis for name in _OF_API[api])]
    return {name: _text(name) for name in names}


def amalgamation(*names: str) -> str:
    """These files as one text, with each of our files that they include in the place where it first is."""
    seen: set[str] = set()

    def expanded(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = _INCLUDE.sub(lambda found: expanded(normpath(join(dirname(name), found[1]))), _text(name))
        return f"\n/* ======== {name} ======== */\n{text}"

    return "".join(map(expanded, names))


def _text(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
