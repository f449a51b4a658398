"""Completes a user's GLSL, so that one text serves OpenGL ES and Vulkan at any local size."""

import re

from kernwright.api.custom_geometry import Extents
from kernwright.codegen.glsl import GLSL
from kernwright.codegen.vulkan import VulkanGLSL
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import without_comments

#: Comments and #extension, which must come before any declaration.
_OPENING = re.compile(r"(?:\s*(?://.*|/\*(?s:.*?)\*/|#[ \t]*extension\b.*)[ \t]*\n)*")
_VERSION = re.compile(r"^[ \t]*#[ \t]*version[ \t]+(\d+(?:[ \t]+[a-z]+)?)", re.MULTILINE)
_LOCAL_SIZE = re.compile(r"\blocal_size_[xyz]\s*=")


def completed(source: str, local: Extents, device: DeviceInfo) -> str:
    """Adds the version and the local size, unless the source has its own. Its lines keep their numbers."""
    code = without_comments(source)
    given = _VERSION.search(code)
    version = given[1] if given else (VulkanGLSL if device.api == "vulkan" else GLSL).version
    # In an ES shader, glslang allows nothing before the version, not even a comment.
    source = _VERSION.sub("", source)
    opening = _OPENING.match(source)
    assert opening is not None, "the pattern matches nothing too"
    sizes = ", ".join(f"local_size_{axis} = {size}" for axis, size in zip("xyz", local, strict=False))
    parts = [
        f"#version {version}\n#line 1\n",
        opening[0],
        "" if _LOCAL_SIZE.search(code) else f"layout({sizes}) in;\n",
        "layout(std430) buffer;\n",
        f"#line {len(opening[0].splitlines()) + 1}\n",
        source[opening.end() :],
    ]
    return "".join(parts)
