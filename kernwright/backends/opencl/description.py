"""What an OpenCL device says of itself."""

import functools
import re
from dataclasses import replace

import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from kernwright.backends.opencl.ptx_probe import takes_ptx
from kernwright.core.device_info import DeviceInfo, Feature

# Without -w, PoCL and NVIDIA print a count of warnings straight to stderr.
BUILD_OPTIONS = b"-w"


def describe(device: cl.Device) -> DeviceInfo:
    # A simulator claims every type. It counts as a GPU, whose kernels make the stricter demands on memory.
    kind = "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "accelerator"
    features = [Feature.SIZED_INTEGERS, Feature.DRIVER_LOCAL_SIZE]
    features.append(Feature.UNALIGNED_VECTORS if kind == "cpu" else Feature.LOCKSTEP)
    if kind != "cpu" and device.local_mem_type == cl.device_local_mem_type.LOCAL:
        features.append(Feature.FAST_LOCAL_MEMORY)
    widest = _widest_vector(device)
    info = DeviceInfo(
        api="opencl",
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
        kind=kind,
        compute_units=device.max_compute_units,
        memory=device.global_mem_size,
        max_buffer=device.max_mem_alloc_size,
        cache=device.global_mem_cache_size,
        local_memory=device.local_mem_size,
        max_local_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        max_vector_width=widest,
        native_vector_width=min(max(device.native_vector_width_float, 4), widest) if kind == "cpu" else 1,
        features=tuple(map(str, features)),
    )
    # Only a compiler that has NVIDIA's options can have its assembler, so no other device pays for the probe.
    if "cl_nv_compiler_options" in device.extensions and takes_ptx(info, functools.partial(_builds, device)):
        return replace(info, features=(*info.features, str(Feature.PTX_MMA)))
    return info


def _widest_vector(device: cl.Device) -> int:
    """PoCL 3.0 takes an AMD processor with AVX-512 for an older one, yet links its AVX-512 library.

    Kernel and library then disagree on how sixteen lanes are passed, and a call such as rsqrt aborts the process.
    """
    mismatched = device.native_vector_width_float == 16 and re.search(r"PoCL.*-znver[123]$", device.version.strip())
    return 8 if mismatched else 16


def _builds(device: cl.Device, source: str) -> bool:
    context = cl.Context([device])  # If this fails, it says nothing of the compiler, and must not be remembered.
    try:
        cl._cl._Program(context, source)._build(BUILD_OPTIONS, [device])
    except cl.Error:
        return False
    return True
