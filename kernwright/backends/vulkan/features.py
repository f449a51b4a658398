"""The optional features of a Vulkan device: which it has, and what to enable for them."""

from collections.abc import Collection
from typing import Any

from kernwright.backends.questions import Ask, Question, Topic
from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.compiler import Compiler
from kernwright.core.device_info import Feature, MatrixShape

COMPUTE_STAGE = 0x20
_BASIC_ARITHMETIC_AND_SHUFFLE = 0x1 | 0x4 | 0x10
_SUBGROUP_SCOPE = 3
_COMPONENT_TYPES = {0: "float16", 1: "float32", 3: "int8", 5: "int32", 7: "uint8", 9: "uint32"}

#: Each extension's structure of features. Later versions of Vulkan took most of them in, and still list them.
_EXTENSIONS = {
    "VK_KHR_8bit_storage": structs.PhysicalDevice8BitStorageFeatures,
    "VK_KHR_shader_float16_int8": structs.PhysicalDeviceShaderFloat16Int8Features,
    "VK_KHR_shader_subgroup_extended_types": structs.PhysicalDeviceShaderSubgroupExtendedTypesFeatures,
    "VK_EXT_subgroup_size_control": structs.PhysicalDeviceSubgroupSizeControlFeatures,
    "VK_KHR_shader_integer_dot_product": structs.PhysicalDeviceShaderIntegerDotProductFeatures,
    "VK_KHR_vulkan_memory_model": structs.PhysicalDeviceVulkanMemoryModelFeatures,
    "VK_KHR_cooperative_matrix": structs.PhysicalDeviceCooperativeMatrixFeaturesKHR,
}
#: The flags of those structures that each of our features needs.
_NEEDS = {
    Feature.HALF_ARITHMETIC: {"shaderFloat16"},
    Feature.STORAGE_8BIT: {"storageBuffer8BitAccess"},
    Feature.STORAGE_16BIT: {"storageBuffer16BitAccess"},
    Feature.INTEGER_DOT_PRODUCT: {"shaderIntegerDotProduct"},
    Feature.COOPERATIVE_MATRIX: {
        *("cooperativeMatrix", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
        *("shaderFloat16", "shaderInt8", "storageBuffer16BitAccess"),
    },
}
#: What a shader needs from glslang for the features that some releases lack.
_COMPILER_EXTENSIONS = {
    Feature.INTEGER_DOT_PRODUCT: "GL_EXT_spirv_intrinsics",
    Feature.COOPERATIVE_MATRIX: "GL_KHR_cooperative_matrix",
}


class Capabilities:
    """`flags` are the names of the features that the device has, among those that `structs` lists."""

    def __init__(self, ask: Ask, extensions: Collection[str]) -> None:
        self.extensions = [name for name in _EXTENSIONS if name in extensions]
        self._kinds = [structs.PhysicalDeviceFeatures2, structs.PhysicalDevice16BitStorageFeatures]
        self._kinds += [_EXTENSIONS[name] for name in self.extensions]
        questions = {kind: Question(Topic.VK_FEATURES, kind.structure_type) for kind in self._kinds}
        answers = ask(questions.values())
        reported = [structs.from_body(kind, answers[question]) for kind, question in questions.items()]
        self.flags = {name for own, name in _flags(reported) if getattr(own, name)}

    def request(self) -> list[Any]:
        """Linked structures that enable `flags`. All else stays off, since robust access, for one, costs time."""
        chain = [kind() for kind in self._kinds]
        for own, name in _flags(chain):
            setattr(own, name, name in self.flags)
        structs.linked(chain)
        return chain

    def features(self, compiler: Compiler) -> list[Feature]:
        offered = (feature for feature, needs in _NEEDS.items() if needs <= self.flags)
        return [feature for feature in offered if _can_build(compiler, feature)]

    def can_require_subgroup_size(self, control: Any) -> bool:
        return "subgroupSizeControl" in self.flags and bool(control.requiredSubgroupSizeStages & COMPUTE_STAGE)

    def subgroup_size(self, subgroups: Any, control: Any) -> int:
        """The size of every sub-group, or 0 where it may vary or sub-groups cannot do arithmetic."""
        able = subgroups.supportedOperations & _BASIC_ARITHMETIC_AND_SHUFFLE == _BASIC_ARITHMETIC_AND_SHUFFLE
        fixed = control.minSubgroupSize == control.maxSubgroupSize or self.can_require_subgroup_size(control)
        return int(subgroups.subgroupSize) if able and fixed and subgroups.supportedStages & COMPUTE_STAGE else 0


def matrix_shapes(ask: Ask) -> tuple[str, ...]:
    """The products that a sub-group computes without saturating, in types that tensors can have."""
    shapes, question = [], Question(Topic.VK_MATRICES)
    for own in structs.items_of(structs.MatrixProperties, ask([question])[question]):
        a, b, c, result = (_COMPONENT_TYPES.get(code) for code in (own.AType, own.BType, own.CType, own.ResultType))
        if a and b and c and c == result and own.scope == _SUBGROUP_SCOPE and not own.saturatingAccumulation:
            shapes.append(str(MatrixShape(own.MSize, own.NSize, own.KSize, a, b, c)))
    return tuple(dict.fromkeys(shapes))


def _flags(chain: list[Any]) -> list[tuple[Any, str]]:
    holders = [chain[0].features, *chain[1:]]
    names = ((own, name) for own in holders for name, _ in own._fields_)
    return [(own, name) for own, name in names if name not in ("sType", "pNext") and not name.startswith("_")]


def _can_build(compiler: Compiler, feature: Feature) -> bool:
    extension = _COMPILER_EXTENSIONS.get(feature)
    return not extension or compiler.accepts(f"#version 450\n#extension {extension} : require\nvoid main() {{}}\n")
