"""What a driver says of its device, and good guesses at what OpenGL ES has no way to say."""

from typing import NamedTuple

from kernwright.backends import families
from kernwright.backends.optional_features import usable
from kernwright.backends.questions import Answers, Ask, Question, Topic
from kernwright.backends.shader_device import LARGEST_BUFFER
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.tensor import MAX_ALIGNMENT

_QUESTIONS: list[Question] = []


def _question(name: int, topic: Topic = Topic.GL_INTEGER, detail: int = 0) -> Question:
    _QUESTIONS.append(Question(topic, name, detail))
    return _QUESTIONS[-1]


VENDOR, RENDERER, VERSION, EXTENSIONS = (_question(name, Topic.GL_STRING) for name in (0x1F00, 0x1F01, 0x1F02, 0x1F03))
MAJOR_VERSION, MINOR_VERSION, BINARY_FORMATS = map(_question, (0x821B, 0x821C, 0x87FE))
MAX_GROUP_COUNT, MAX_GROUP_SIZE = (_question(name, Topic.GL_INDEXED_INTEGER) for name in (0x91BE, 0x91BF))
MAX_INVOCATIONS, MAX_SHARED_MEMORY = map(_question, (0x90EB, 0x8262))
MAX_STORAGE_BLOCKS, MAX_STORAGE_BINDINGS, OFFSET_ALIGNMENT = map(_question, (0x90DB, 0x90DD, 0x90DF))
MAX_BLOCK_SIZE = _question(0x90DE, Topic.GL_INTEGER64)
MAX_TEXELS, TEXTURE_OFFSET_ALIGNMENT = map(_question, (0x8C2B, 0x919F))
#: Of a mediump float in a fragment shader. OpenGL ES answers only for the stages that draw, and a device computes at
#: the same precision in all.
MEDIUM_PRECISION = _question(0x8B30, Topic.GL_PRECISION, 0x8DF1)
NVIDIA_MULTIPROCESSORS, NVIDIA_KILOBYTES = map(_question, (0x933B, 0x9047))

_FLOAT_PRECISION = 23


class Description(NamedTuple):
    info: DeviceInfo
    #: A binding starts at a multiple of this many bytes.
    binding_alignment: int
    has_immutable_buffers: bool
    has_binaries: bool


def describe(ask: Ask, cores: int) -> Description | None:
    """None for a device without compute shaders. `cores` are those of the machine that it is in."""
    answers = ask(_QUESTIONS)
    if (answers.number(MAJOR_VERSION), answers.number(MINOR_VERSION)) < (3, 1):
        return None
    info = _info(answers, cores)
    limits = [OFFSET_ALIGNMENT, *[TEXTURE_OFFSET_ALIGNMENT] * bool(info.max_texels)]
    return Description(
        usable(info),
        max(MAX_ALIGNMENT, *map(answers.number, limits)),
        "GL_EXT_buffer_storage" in answers.text(EXTENSIONS).split(),
        answers.number(BINARY_FORMATS) > 0,
    )


def _info(answers: Answers, cores: int) -> DeviceInfo:
    number = answers.number
    renderer, vendor, version = map(answers.text, (RENDERER, VENDOR, VERSION))
    name, software = families.device_name(renderer), families.is_software(renderer)
    units, kilobytes = (number(NVIDIA_MULTIPROCESSORS), number(NVIDIA_KILOBYTES)) if "NVIDIA" in vendor else (0, 0)
    max_texels = number(MAX_TEXELS) if "GL_EXT_texture_buffer" in answers.text(EXTENSIONS).split() else 0
    features = [*families.shader_features(renderer), *[Feature.TEXEL_BUFFERS] * bool(max_texels)]
    features += [Feature.HALF_ARITHMETIC] * (number(MEDIUM_PRECISION) < _FLOAT_PRECISION)
    return DeviceInfo(
        api="gles",
        name=name,
        vendor=vendor,
        driver=version + (renderer.removeprefix(name) if renderer.endswith(")") else ""),
        kind="cpu" if software else "gpu",
        compute_units=units or families.guessed_compute_units(renderer, cores),
        memory=kilobytes << 10,
        max_buffer=min(number(MAX_BLOCK_SIZE), LARGEST_BUFFER) // MAX_ALIGNMENT * MAX_ALIGNMENT,
        cache=families.GUESSED_CPU_CACHE if software else 0,
        local_memory=number(MAX_SHARED_MEMORY),
        max_local_size=min(number(MAX_INVOCATIONS), number(MAX_GROUP_SIZE)),
        max_vector_width=4,
        native_vector_width=1,
        features=tuple(map(str, features)),
        # Groups fold into rows only past this limit, and so never into more rows than the second axis allows.
        max_groups=number(MAX_GROUP_COUNT),
        max_buffers=min(number(MAX_STORAGE_BLOCKS), number(MAX_STORAGE_BINDINGS)),
        max_loop_steps=families.max_loop_steps(renderer),
        max_texels=max_texels,
    )
