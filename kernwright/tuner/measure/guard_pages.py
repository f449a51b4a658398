"""Host memory with nothing near it, so that a kernel on a CPU that strays far crashes instead of going unseen."""

import ctypes
import mmap
import os

import numpy as np

from kernwright.core.dtypes import HostArray

# As far as a 32-bit index of 8-byte elements reaches. It is address space only, and takes no memory.
_MOAT = 32 << 30


def between_guard_pages(size: int) -> HostArray | None:
    """At least `size` bytes, in whole pages. None where the system will not reserve so many addresses."""
    if os.name != "posix":
        return None
    size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        reserved = mmap.mmap(-1, size + 2 * _MOAT, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0)
    except (OSError, OverflowError):
        return None
    inside = np.frombuffer(reserved, np.uint8, size, _MOAT)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    refused = ctypes.CDLL(None).mprotect(ctypes.c_void_p(inside.ctypes.data), ctypes.c_size_t(size), access)
    if refused:
        return None
    # Python still takes the mapping for read-only, so the array is made anew from its address.
    memory = (ctypes.c_uint8 * size).from_address(inside.ctypes.data)
    memory.owner = reserved  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), np.uint8)
