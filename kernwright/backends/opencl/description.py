"""What an OpenCL device says of itself."""

import ctypes
import functools
import re
from dataclasses import replace

import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from kernwright.backends.opencl import programs, ptx
from kernwright.backends.optional_features import usable
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.errors import BuildError

_SUB_GROUP_SIZES_INTEL, _USUAL_SUBGROUP_SIZE, _WARP = 0x4108, 16, 32


def describe(device: cl.Device) -> DeviceInfo:
    # A simulator claims every type. It counts as a GPU, whose kernels make the stricter demands on memory.
    kind = "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "accelerator"
    features = [Feature.SIZED_INTEGERS, Feature.DRIVER_LOCAL_SIZE]
    features.append(Feature.UNALIGNED_VECTORS if kind == "cpu" else Feature.LOCKSTEP)
    if kind != "cpu" and device.local_mem_type == cl.device_local_mem_type.LOCAL:
        features.append(Feature.FAST_LOCAL_MEMORY)
    widest, subgroup_size, extensions = _widest_vector(device), _subgroup_size(device), device.extensions.split()
    max_texels = _max_texels(device)
    features += [Feature.HALF_ARITHMETIC] * ("cl_khr_fp16" in extensions)
    features += [Feature.SUBGROUP_ARITHMETIC] * bool(subgroup_size) + [Feature.TEXEL_BUFFERS] * bool(max_texels)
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
        subgroup_size=subgroup_size,
        max_texels=max_texels,
    )
    # Only a compiler that has NVIDIA's options can have its assembler, so no other device pays for the probe.
    builds = functools.partial(_builds, device)
    if "cl_nv_compiler_options" in extensions and ptx.takes("ptx", info, builds):
        more = [str(Feature.PTX_MMA), str(Feature.SUBGROUP_ARITHMETIC)]
        more += [str(Feature.PTX_WGMMA)] * ptx.takes("wgmma", info, builds)
        info = replace(info, features=(*info.features, *more), subgroup_size=_WARP)
    return usable(info)


def _subgroup_size(device: cl.Device) -> int:
    """Only Intel's extensions let a kernel fix the size. Elsewhere the compiler picks one for each kernel."""
    if not {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(device.extensions.split()):
        return 0
    sizes = (ctypes.c_size_t * 16)()
    ask = getattr(ctypes.CDLL(cl._cl.__file__), "clGetDeviceInfo", None)  # pyopencl does not know this name.
    if ask:
        ask(ctypes.c_void_p(device.int_ptr), _SUB_GROUP_SIZES_INTEL, ctypes.c_size_t(ctypes.sizeof(sizes)), sizes, None)
    return int(min(filter(None, sizes), key=lambda size: abs(size - _USUAL_SUBGROUP_SIZE), default=0))


def _max_texels(device: cl.Device) -> int:
    try:
        return int(device.image_max_buffer_size) if device.image_support else 0
    except cl.Error:  # Images of buffers came with OpenCL 1.2.
        return 0


def _widest_vector(device: cl.Device) -> int:
    """PoCL 3.0 takes an AMD processor with AVX-512 for an older one, yet links its AVX-512 library.

    Kernel and library then disagree on how sixteen lanes are passed, and a call such as rsqrt aborts the process.
    """
    mismatched = device.native_vector_width_float == 16 and re.search(r"PoCL.*-znver[123]$", device.version.strip())
    return 8 if mismatched else 16


def _builds(device: cl.Device, source: str) -> bool:
    context = cl.Context([device])  # If this fails, it says nothing of the compiler, and must not be remembered.
    try:
        programs.from_source(context, device, source)
    except BuildError:
        return False
    return True
