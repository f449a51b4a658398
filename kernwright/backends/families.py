"""What OpenGL ES and Vulkan have no way to say of a device, told from its name."""

import re

from kernwright.core.device_info import Feature
from kernwright.core.profiles import recognised

# Renderers' names end in the bus, or in versions, which would orphan tuned records at each upgrade.
_NAME_SUFFIX = re.compile(r"/(PCIe?|integrated)\b.*| \([^()]*\b(LLVM|DRM) \d.*")
# llvmpipe gives an invocation this many passes through all of its loops, and then ends them without an error.
# The pass that finds a loop finished is one of them.
_LLVMPIPE_LOOP_STEPS = 65535

GUESSED_CPU_CACHE = 8 << 20


def device_name(renderer: str) -> str:
    return _NAME_SUFFIX.sub("", renderer)


def is_software(renderer: str) -> bool:
    return recognised("", renderer).name == "cpu"


def shader_features(renderer: str) -> list[Feature]:
    return [Feature.LOCKSTEP, *[Feature.FAST_LOCAL_MEMORY] * recognised("", renderer).fast_local_memory]


def guessed_compute_units(renderer: str, cores: int) -> int:
    return cores if is_software(renderer) else recognised("", renderer).usual_units


def max_loop_steps(renderer: str) -> int:
    return _LLVMPIPE_LOOP_STEPS if "llvmpipe" in renderer else 0
