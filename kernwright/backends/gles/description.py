"""What a driver says of its device, and good guesses at what OpenGL ES has no way to say."""

import ctypes
import threading
from typing import NamedTuple

from kernwright.backends import families
from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.egl import OPENGL_API, Display
from kernwright.backends.gles.functions import Functions, GLError, answer, take_error
from kernwright.backends.optional_features import usable
from kernwright.backends.shader_device import LARGEST_BUFFER
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.tensor import MAX_ALIGNMENT

_VENDOR, _RENDERER, _VERSION, _EXTENSIONS = 0x1F00, 0x1F01, 0x1F02, 0x1F03
_MAJOR_VERSION, _MINOR_VERSION = 0x821B, 0x821C
_MAX_GROUP_COUNT, _MAX_GROUP_SIZE, _MAX_INVOCATIONS, _MAX_SHARED_MEMORY = 0x91BE, 0x91BF, 0x90EB, 0x8262
_MAX_STORAGE_BLOCKS, _MAX_STORAGE_BINDINGS, _MAX_BLOCK_SIZE, _OFFSET_ALIGNMENT = 0x90DB, 0x90DD, 0x90DE, 0x90DF
_MAX_TEXELS, _TEXTURE_OFFSET_ALIGNMENT = 0x8C2B, 0x919F
_FRAGMENT_SHADER, _MEDIUM_FLOAT, _FLOAT_PRECISION = 0x8B30, 0x8DF1, 23
_NUM_PROGRAM_BINARY_FORMATS = 0x87FE
_SM_COUNT_NV, _DEDICATED_KILOBYTES_NVX = 0x933B, 0x9047


class Description(NamedTuple):
    info: DeviceInfo
    #: A binding starts at a multiple of this many bytes.
    binding_alignment: int
    has_immutable_buffers: bool
    has_binaries: bool


def describe(queue: Queue) -> Description:
    try:
        return queue.run(lambda: _description(queue.display), waits=True)
    finally:
        queue.leave_thread()


def _description(display: Display) -> Description:
    gl = display.gl
    if (answer(gl.GetIntegerv, _MAJOR_VERSION), answer(gl.GetIntegerv, _MINOR_VERSION)) < (3, 1):
        raise GLError("compute shaders need OpenGL ES 3.1")
    info = _info(display)
    limits = [_OFFSET_ALIGNMENT, *[_TEXTURE_OFFSET_ALIGNMENT] * bool(info.max_texels)]
    return Description(
        usable(info),
        max(MAX_ALIGNMENT, *(answer(gl.GetIntegerv, limit) for limit in limits)),
        "GL_EXT_buffer_storage" in _text(gl, _EXTENSIONS).split(),
        answer(gl.GetIntegerv, _NUM_PROGRAM_BINARY_FORMATS) > 0,
    )


def _info(display: Display) -> DeviceInfo:
    gl = display.gl
    renderer, vendor, version = (_text(gl, name) for name in (_RENDERER, _VENDOR, _VERSION))
    name, software = families.device_name(renderer), families.is_software(renderer)
    units, memory = _nvidia_size(display) if "NVIDIA" in vendor else (0, 0)
    block_size = ctypes.c_int64()
    gl.GetInteger64v(_MAX_BLOCK_SIZE, ctypes.byref(block_size))
    max_texels = answer(gl.GetIntegerv, _MAX_TEXELS) if "GL_EXT_texture_buffer" in _text(gl, _EXTENSIONS).split() else 0
    features = [*families.shader_features(renderer), *[Feature.TEXEL_BUFFERS] * bool(max_texels)]
    # OpenGL ES answers this only for the stages that draw. A device computes at the same precision in all.
    bits = answer(gl.GetShaderPrecisionFormat, _FRAGMENT_SHADER, _MEDIUM_FLOAT, (ctypes.c_int * 2)())
    features += [Feature.HALF_ARITHMETIC] * (bits < _FLOAT_PRECISION)
    return DeviceInfo(
        api="gles",
        name=name,
        vendor=vendor,
        driver=version + (renderer.removeprefix(name) if renderer.endswith(")") else ""),
        kind="cpu" if software else "gpu",
        compute_units=units or families.guessed_compute_units(renderer),
        memory=memory,
        # A size of 2 GiB or more comes back negative from a driver that keeps it in 32 bits.
        max_buffer=min(block_size.value % 2**64, LARGEST_BUFFER) // MAX_ALIGNMENT * MAX_ALIGNMENT,
        cache=families.GUESSED_CPU_CACHE if software else 0,
        local_memory=answer(gl.GetIntegerv, _MAX_SHARED_MEMORY),
        max_local_size=min(answer(gl.GetIntegerv, _MAX_INVOCATIONS), answer(gl.GetIntegeri_v, _MAX_GROUP_SIZE, 0)),
        max_vector_width=4,
        native_vector_width=1,
        features=tuple(map(str, features)),
        # Groups fold into rows only past this limit, and so never into more rows than the second axis allows.
        max_groups=answer(gl.GetIntegeri_v, _MAX_GROUP_COUNT, 0) % 2**32,
        max_buffers=min(answer(gl.GetIntegerv, limit) for limit in (_MAX_STORAGE_BLOCKS, _MAX_STORAGE_BINDINGS)),
        max_loop_steps=families.max_loop_steps(renderer),
        max_texels=max_texels,
    )


def _text(gl: Functions, name: int) -> str:
    return str((gl.GetString(name) or b"").decode(errors="replace")).strip()


def _nvidia_size(display: Display) -> tuple[int, int]:
    """Multiprocessors and bytes of memory, or 0. The extensions for them may show only in desktop OpenGL."""
    sizes = [_ask_size(display.gl)]
    if not all(sizes[0]):
        asker = threading.Thread(target=lambda: sizes.append(_ask_desktop(display)))
        asker.start()
        asker.join()
    return max(units for units, _ in sizes), max(memory for _, memory in sizes)


def _ask_desktop(display: Display) -> tuple[int, int]:
    """Needs a thread of its own, whose context and API it may change."""
    try:
        context = display.new_context(api=OPENGL_API)
    except GLError:
        return 0, 0
    display.egl.BindAPI(OPENGL_API)
    size = _ask_size(display.gl) if display.make_current(context) else (0, 0)
    display.release()
    display.egl.DestroyContext(display.handle, context.handle)
    return size


def _ask_size(gl: Functions) -> tuple[int, int]:
    size = answer(gl.GetIntegerv, _SM_COUNT_NV), answer(gl.GetIntegerv, _DEDICATED_KILOBYTES_NVX) << 10
    take_error(gl)  # A driver that does not know a name leaves the 0 in place.
    return size
