"""Finds out whether an OpenCL device takes the inline PTX of the tensor-core kernels."""

from collections.abc import Callable

from kernwright.codegen.environment import environment
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path


def takes_ptx(device: DeviceInfo, builds: Callable[[str], bool]) -> bool:
    """Builds a kernel with every such instruction in it, once, and remembers the answer."""
    cache, key = BinaryCache(cache_path() / "devices"), digest([device.key, device.driver, "ptx"])
    answer = cache.get(key)
    if answer is None:
        answer = cache[key] = b"yes" if builds(environment().get_template("matmul/ptx_probe.jinja").render()) else b"no"
    return answer == b"yes"
