"""What an OpenCL device says of itself."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from kernwright.backends import families
from kernwright.backends.opencl import ptx
from kernwright.backends.optional_features import usable
from kernwright.backends.questions import Answers, Ask, Question, Topic
from kernwright.core.device_info import MALI_RELEASE, DeviceInfo, Feature

_QUESTIONS = [Question(Topic.CL_PLATFORM, 0x0902)]
PLATFORM_NAME = _QUESTIONS[0]


def _question(name: int) -> Question:
    _QUESTIONS.append(Question(Topic.CL_DEVICE, name))
    return _QUESTIONS[-1]


NAME, VENDOR, DRIVER_VERSION, VERSION, EXTENSIONS = map(_question, (0x102B, 0x102C, 0x102D, 0x102F, 0x1030))
TYPE, COMPUTE_UNITS, MAX_GROUP_SIZE, MAX_ITEM_SIZES = map(_question, (0x1000, 0x1002, 0x1004, 0x1005))
MAX_ALLOCATION, CACHE_SIZE, MEMORY_SIZE, BASE_ALIGNMENT_BITS = map(_question, (0x1010, 0x101E, 0x101F, 0x1019))
LOCAL_MEMORY_TYPE, LOCAL_MEMORY_SIZE, NATIVE_FLOAT_WIDTH = map(_question, (0x1022, 0x1023, 0x103A))
PROFILE = _question(0x102E)
IMAGE_SUPPORT, MAX_IMAGE_BUFFER, SUB_GROUP_SIZES_INTEL = map(_question, (0x1016, 0x1040, 0x4108))

_CPU, _GPU, _DEDICATED_LOCAL_MEMORY = 0x2, 0x4, 1
_USUAL_SUBGROUP_SIZE, _WARP = 16, 32
# It is found only in the device's version, as in "OpenCL 2.0 Adreno(TM) 640".
_ADRENO_MODEL = re.compile(r"Adreno ?\(TM\) \S+")


def describe(ask: Ask, builds: Callable[[str], bool], cpu_flags: Collection[str] = ()) -> DeviceInfo:
    """`builds` says whether the device's compiler takes a source. `cpu_flags` are Linux's, on the device's machine."""
    answers = ask(_QUESTIONS)
    info = _info(answers)
    # Only a compiler that has NVIDIA's options can have its assembler, so no other device pays for the probe.
    if "cl_nv_compiler_options" in answers.text(EXTENSIONS).split() and ptx.takes("ptx", info, builds):
        more = [str(Feature.PTX_MMA), str(Feature.SUBGROUP_ARITHMETIC)]
        more += [str(Feature.PTX_WGMMA)] * ptx.takes("wgmma", info, builds)
        info = replace(info, features=(*info.features, *more), subgroup_size=_WARP)
    # PoCL runs on the machine's own processor, but its compiler may be too old to know what that can do.
    is_wide_pocl = info.native_vector_width == 16 and "PoCL" in answers.text(VERSION)
    if is_wide_pocl and "avx512_vnni" in cpu_flags and ptx.takes("vnni", info, builds):
        info = replace(info, features=(*info.features, str(Feature.X86_VNNI)))
    return usable(info)


def _info(answers: Answers) -> DeviceInfo:
    number, text = answers.number, answers.text
    # A simulator claims every type. It counts as a GPU, whose kernels make the stricter demands on memory.
    kind = "gpu" if number(TYPE) & _GPU else "cpu" if number(TYPE) & _CPU else "accelerator"
    has_longs = text(PROFILE) != "EMBEDDED_PROFILE" or "cles_khr_int64" in text(EXTENSIONS).split()
    features = [*[Feature.SIZED_INTEGERS] * has_longs, Feature.DRIVER_LOCAL_SIZE]
    features.append(Feature.UNALIGNED_VECTORS if kind == "cpu" else Feature.LOCKSTEP)
    if kind != "cpu" and number(LOCAL_MEMORY_TYPE) == _DEDICATED_LOCAL_MEMORY:
        features.append(Feature.FAST_LOCAL_MEMORY)
    features += [Feature.PERSISTENT_KERNELS] * (kind == "cpu" and "PoCL" in text(VERSION))
    widest, subgroup_size = _widest_vector(answers), _subgroup_size(answers)
    max_texels = number(MAX_IMAGE_BUFFER) if number(IMAGE_SUPPORT) else 0
    features += [Feature.HALF_ARITHMETIC] * ("cl_khr_fp16" in text(EXTENSIONS).split())
    features += [Feature.SUBGROUP_ARITHMETIC] * bool(subgroup_size) + [Feature.TEXEL_BUFFERS] * bool(max_texels)
    return DeviceInfo(
        api="opencl",
        name=text(NAME),
        vendor=text(VENDOR),
        driver=" ".join([text(PLATFORM_NAME), text(DRIVER_VERSION), *MALI_RELEASE.findall(text(VERSION))]),
        kind=kind,
        compute_units=number(COMPUTE_UNITS),
        memory=number(MEMORY_SIZE),
        max_buffer=number(MAX_ALLOCATION),
        cache=number(CACHE_SIZE),
        local_memory=number(LOCAL_MEMORY_SIZE),
        max_local_size=min([number(MAX_GROUP_SIZE), *_sizes(answers, MAX_ITEM_SIZES)[:1]]),
        max_vector_width=widest,
        native_vector_width=min(max(number(NATIVE_FLOAT_WIDTH), 4), widest) if kind == "cpu" else 1,
        features=tuple(map(str, features)),
        subgroup_size=subgroup_size,
        max_texels=max_texels,
        max_loop_steps=families.max_loop_steps(text(NAME)),
        model=next((model for model in _ADRENO_MODEL.findall(text(VERSION)) if model not in text(NAME)), ""),
    )


def _sizes(answers: Answers, question: Question) -> list[int]:
    """An array of size_t, which is as wide as on the device's own machine."""
    return answers.numbers(question, len(answers[MAX_GROUP_SIZE]))


def _subgroup_size(answers: Answers) -> int:
    """Only Intel's extensions let a kernel fix the size. Elsewhere the compiler picks one for each kernel."""
    if not {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(answers.text(EXTENSIONS).split()):
        return 0
    sizes = filter(None, _sizes(answers, SUB_GROUP_SIZES_INTEL))
    return min(sizes, key=lambda size: abs(size - _USUAL_SUBGROUP_SIZE), default=0)


def _widest_vector(answers: Answers) -> int:
    """PoCL 3.0 takes an AMD processor with AVX-512 for an older one, yet links its AVX-512 library.

    Kernel and library then disagree on how sixteen lanes are passed, and a call such as rsqrt aborts the process.
    """
    mismatched = answers.number(NATIVE_FLOAT_WIDTH) == 16 and re.search(r"PoCL.*-znver[123]$", answers.text(VERSION))
    return 8 if mismatched else 16
