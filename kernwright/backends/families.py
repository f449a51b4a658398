"""What OpenGL ES and Vulkan have no way to say of a device, told from its name."""

import re

from kernwright.core.device_info import Feature

_SOFTWARE = re.compile("llvmpipe|softpipe|swiftshader|basic render", re.IGNORECASE)
# Arm's and Broadcom's GPUs keep shared variables in ordinary memory.
_SLOW_SHARED_MEMORY = re.compile("mali|immortalis|v3d", re.IGNORECASE)
# Renderers' names end in the bus, or in versions, which would orphan tuned records at each upgrade.
_NAME_SUFFIX = re.compile(r"/(PCIe?|integrated)\b.*| \([^()]*\b(LLVM|DRM) \d.*")
# llvmpipe gives an invocation this many passes through all of its loops, and then ends them without an error.
# The pass that finds a loop finished is one of them.
_LLVMPIPE_LOOP_STEPS = 65535
_GUESSED_GPU_UNITS = 16

GUESSED_CPU_CACHE = 8 << 20


def device_name(renderer: str) -> str:
    return _NAME_SUFFIX.sub("", renderer)


def is_software(renderer: str) -> bool:
    return bool(_SOFTWARE.search(renderer))


def shader_features(renderer: str) -> list[Feature]:
    slow = is_software(renderer) or _SLOW_SHARED_MEMORY.search(renderer)
    return [Feature.LOCKSTEP] if slow else [Feature.LOCKSTEP, Feature.FAST_LOCAL_MEMORY]


def guessed_compute_units(renderer: str, cores: int) -> int:
    return cores if is_software(renderer) else _GUESSED_GPU_UNITS


def max_loop_steps(renderer: str) -> int:
    return _LLVMPIPE_LOOP_STEPS if "llvmpipe" in renderer else 0
