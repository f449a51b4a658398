"""The C99 runtime that the agent and the exported libraries share. runtime.h describes it."""

from collections.abc import Iterable
from importlib import resources

_COMMON = ("runtime.h", "runtime.c", "driver.h")
_OF_API = {
    "opencl": ("opencl.c", "opencl_api.h"),
    "vulkan": ("vulkan.c", "vulkan_api.h"),
    "gles": ("gles.c", "gles_api.h"),
}


def runtime_files(apis: Iterable[str] = tuple(_OF_API)) -> dict[str, str]:
    """The text of each file that these APIs need, by name. They belong in one folder, and every .c file is compiled."""
    names = [*_COMMON, *(name for api in apis for name in _OF_API[api])]
    return {name: resources.files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names}
