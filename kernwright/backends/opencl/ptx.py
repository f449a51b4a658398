"""Inline PTX: finds out whether a device takes it, and opens the instructions that need Hopper's own target.

NVIDIA's OpenCL compiles for sm_90, which lacks wgmma and allows 48 KB of local memory. But a program's binary is PTX
text, which can be given the target sm_90a and built again. The exported C library makes the same two edits.
"""

from collections.abc import Callable

from kernwright.codegen.environment import environment
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.plan import SM_90A
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path


def for_sm_90a(ptx: bytes) -> bytes:
    return ptx.replace(b".target sm_90", b".target sm_90a", 1).replace(SM_90A.encode(), b"")


def takes(probe: str, device: DeviceInfo, builds: Callable[[str], bool]) -> bool:
    """Builds a kernel with every such instruction in it, once, and remembers the answer."""
    cache, key = BinaryCache(cache_path() / "devices"), digest([device.key, device.driver, probe])
    answer = cache.get(key)
    if answer is None:
        source = environment().get_template(f"matmul/{probe}_probe.jinja").render()
        answer = cache[key] = b"yes" if builds(source) else b"no"
    return answer == b"yes"
