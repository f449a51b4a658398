"""The Vulkan structures that the back end uses, under the specification's names less the prefix Vk.

Each is a list of fields, written as a type's letter, a colon and the name, with a length in brackets for an array.
Fields whose name starts with an underscore stand for a run of fields that we neither read nor set.
"""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

#: p is a pointer or a dispatchable handle, and q any other handle or a VkDeviceSize.
C_TYPES: dict[str, Any] = {
    "c": ctypes.c_char,
    "b": ctypes.c_uint8,
    "i": ctypes.c_int32,
    "u": ctypes.c_uint32,
    "q": ctypes.c_uint64,
    "z": ctypes.c_size_t,
    "f": ctypes.c_float,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
}
_HEADER_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)


class Struct(ctypes.Structure):
    """Fills in sType. A pointer may be given as the ctypes object that it points to, which is then kept alive."""

    structure_type: int | None = None
    pointers: frozenset[str] = frozenset()

    def __init__(self, **values: Any) -> None:
        self._targets = dict(values)
        for name in self.pointers & values.keys():
            values[name] = None if values[name] is None else ctypes.addressof(values[name])
        if self.structure_type is not None:
            values["sType"] = self.structure_type
        super().__init__(**values)


def array(kind: Any, values: Sequence[Any]) -> Any:
    """A C array of structures, or of the type with this letter. It keeps alive what they point to."""
    made = (C_TYPES.get(kind, kind) * len(values))(*values)
    made._targets = values
    return made


def linked(structs: Sequence[Any]) -> Any:
    """Joins structures through pNext, and returns the first, if any. The caller keeps them alive."""
    for own, following in zip(structs, [*structs[1:], None], strict=False):
        own.pNext = following and ctypes.addressof(following)
    return structs[0] if structs else None


def of_type(structure_type: int) -> Any:
    return next(kind for kind in Struct.__subclasses__() if kind.structure_type == structure_type)


def body_of(struct: Struct) -> bytes:
    """What follows sType and pNext."""
    return bytes(struct)[_HEADER_BYTES:]


def from_body(kind: Any, body: bytes) -> Any:
    """The inverse of `body_of`, which also takes a structure without a header. Missing bytes are zeros."""
    header = bytes(_HEADER_BYTES * (kind.structure_type is not None))
    return kind.from_buffer_copy((header + body).ljust(ctypes.sizeof(kind), b"\0"))


def widened(structure_type: int, body: bytes) -> bytes:
    """A body of properties from a 32-bit Arm machine, as a 64-bit one lays it out. Only one size_t differs."""
    if structure_type != PhysicalDeviceProperties2.structure_type:
        return body
    wide = PhysicalDeviceProperties.limits.offset + PhysicalDeviceLimits.minMemoryMapAlignment.offset
    return body[: wide - 4] + bytes(4) + body[wide - 4 : wide] + bytes(4) + body[wide:]


def items_of(kind: Any, content: bytes) -> list[Any]:
    size = ctypes.sizeof(kind)
    return [kind.from_buffer_copy(content, at * size) for at in range(len(content) // size)]


def _struct(name: str, structure_type: int | None, text: str) -> Any:
    fields = []
    for letter, field, length in re.findall(r"(\w+):(\w+)(?:\[(\d+)\])?", text):
        kind = C_TYPES.get(letter) or globals()[letter]
        fields.append((field, kind * int(length) if length else kind))
    if structure_type is not None:
        fields[:0] = [("sType", ctypes.c_int32), ("pNext", ctypes.c_void_p)]
    pointers = frozenset(field for field, kind in fields if kind is ctypes.c_void_p)
    return type(name, (Struct,), {"_fields_": fields, "structure_type": structure_type, "pointers": pointers})


# The instance
ApplicationInfo = _struct(
    "ApplicationInfo", 0, "s:pApplicationName u:applicationVersion s:pEngineName u:engineVersion u:apiVersion"
)
InstanceCreateInfo = _struct(
    "InstanceCreateInfo",
    1,
    "u:flags p:pApplicationInfo u:enabledLayerCount p:ppEnabledLayerNames u:enabledExtensionCount "
    "p:ppEnabledExtensionNames",
)
LayerProperties = _struct(
    "LayerProperties", None, "c:layerName[256] u:specVersion u:implementationVersion c:description[256]"
)
ExtensionProperties = _struct("ExtensionProperties", None, "c:extensionName[256] u:specVersion")
ValidationFeaturesEXT = _struct(
    "ValidationFeaturesEXT",
    1000247000,
    "u:enabledValidationFeatureCount p:pEnabledValidationFeatures u:disabledValidationFeatureCount "
    "p:pDisabledValidationFeatures",
)
DebugUtilsMessengerCreateInfoEXT = _struct(
    "DebugUtilsMessengerCreateInfoEXT",
    1000128004,
    "u:flags u:messageSeverity u:messageType z:pfnUserCallback p:pUserData",
)
DebugUtilsMessengerCallbackDataEXT = _struct(
    "DebugUtilsMessengerCallbackDataEXT",
    1000128003,
    "u:flags s:pMessageIdName i:messageIdNumber s:pMessage z:_labels_and_objects[6]",
)

# What a device has
PhysicalDeviceLimits = _struct(
    "PhysicalDeviceLimits",
    None,
    "u:_images[5] u:maxTexelBufferElements u:maxUniformBufferRange u:maxStorageBufferRange u:maxPushConstantsSize "
    "u:_counts[2] q:_granularity[2] u:_sets[3] u:maxPerStageDescriptorStorageBuffers u:_graphics[34] "
    "u:maxComputeSharedMemorySize u:maxComputeWorkGroupCount[3] u:maxComputeWorkGroupInvocations "
    "u:maxComputeWorkGroupSize[3] u:_rasterizer[13] z:minMemoryMapAlignment q:minTexelBufferOffsetAlignment "
    "q:minUniformBufferOffsetAlignment q:minStorageBufferOffsetAlignment u:_framebuffers[22] f:timestampPeriod "
    "u:_lines[12] q:_copies[3]",
)
PhysicalDeviceProperties = _struct(
    "PhysicalDeviceProperties",
    None,
    "u:apiVersion u:driverVersion u:vendorID u:deviceID i:deviceType c:deviceName[256] b:pipelineCacheUUID[16] "
    "PhysicalDeviceLimits:limits u:_sparse[5]",
)
PhysicalDeviceProperties2 = _struct("PhysicalDeviceProperties2", 1000059001, "PhysicalDeviceProperties:properties")
PhysicalDeviceDriverProperties = _struct(
    "PhysicalDeviceDriverProperties", 1000196000, "i:driverID c:driverName[256] c:driverInfo[256] b:_conformance[4]"
)
PhysicalDeviceMaintenance3Properties = _struct(
    "PhysicalDeviceMaintenance3Properties", 1000168000, "u:maxPerSetDescriptors q:maxMemoryAllocationSize"
)
PhysicalDeviceSubgroupProperties = _struct(
    "PhysicalDeviceSubgroupProperties",
    1000094000,
    "u:subgroupSize u:supportedStages u:supportedOperations u:quadOperationsInAllStages",
)
PhysicalDeviceSubgroupSizeControlProperties = _struct(
    "PhysicalDeviceSubgroupSizeControlProperties",
    1000225000,
    "u:minSubgroupSize u:maxSubgroupSize u:maxComputeWorkgroupSubgroups u:requiredSubgroupSizeStages",
)
PhysicalDeviceShaderSMBuiltinsPropertiesNV = _struct(
    "PhysicalDeviceShaderSMBuiltinsPropertiesNV", 1000154001, "u:shaderSMCount u:shaderWarpsPerSM"
)
PhysicalDeviceShaderCoreBuiltinsPropertiesARM = _struct(
    "PhysicalDeviceShaderCoreBuiltinsPropertiesARM",
    1000497001,
    "q:shaderCoreMask u:shaderCoreCount u:shaderWarpsPerCore",
)
PhysicalDeviceShaderCorePropertiesAMD = _struct(
    "PhysicalDeviceShaderCorePropertiesAMD",
    1000185000,
    "u:shaderEngineCount u:shaderArraysPerEngineCount u:computeUnitsPerShaderArray u:_registers[11]",
)
CooperativeMatrixPropertiesKHR = _struct(
    "CooperativeMatrixPropertiesKHR",
    1000506001,
    "u:MSize u:NSize u:KSize i:AType i:BType i:CType i:ResultType u:saturatingAccumulation i:scope",
)


class MatrixProperties(ctypes.Structure):
    """The same without its header, as a driver's answer lists them."""

    _fields_ = CooperativeMatrixPropertiesKHR._fields_[2:]


QueueFamilyProperties = _struct(
    "QueueFamilyProperties", None, "u:queueFlags u:queueCount u:timestampValidBits u:_granularity[3]"
)
MemoryType = _struct("MemoryType", None, "u:propertyFlags u:heapIndex")
MemoryHeap = _struct("MemoryHeap", None, "q:size u:flags")
PhysicalDeviceMemoryProperties = _struct(
    "PhysicalDeviceMemoryProperties",
    None,
    "u:memoryTypeCount MemoryType:memoryTypes[32] u:memoryHeapCount MemoryHeap:memoryHeaps[16]",
)

# Features, which a device first reports and is then asked for
PhysicalDeviceFeatures = _struct("PhysicalDeviceFeatures", None, "u:_before[41] u:shaderInt16 u:_after[13]")
PhysicalDeviceFeatures2 = _struct("PhysicalDeviceFeatures2", 1000059000, "PhysicalDeviceFeatures:features")
PhysicalDevice16BitStorageFeatures = _struct(
    "PhysicalDevice16BitStorageFeatures", 1000083000, "u:storageBuffer16BitAccess u:_other_storage[3]"
)
PhysicalDevice8BitStorageFeatures = _struct(
    "PhysicalDevice8BitStorageFeatures", 1000177000, "u:storageBuffer8BitAccess u:_other_storage[2]"
)
PhysicalDeviceShaderFloat16Int8Features = _struct(
    "PhysicalDeviceShaderFloat16Int8Features", 1000082000, "u:shaderFloat16 u:shaderInt8"
)
PhysicalDeviceShaderSubgroupExtendedTypesFeatures = _struct(
    "PhysicalDeviceShaderSubgroupExtendedTypesFeatures", 1000175000, "u:shaderSubgroupExtendedTypes"
)
PhysicalDeviceSubgroupSizeControlFeatures = _struct(
    "PhysicalDeviceSubgroupSizeControlFeatures", 1000225002, "u:subgroupSizeControl u:computeFullSubgroups"
)
PhysicalDeviceShaderIntegerDotProductFeatures = _struct(
    "PhysicalDeviceShaderIntegerDotProductFeatures", 1000280000, "u:shaderIntegerDotProduct"
)
PhysicalDeviceVulkanMemoryModelFeatures = _struct(
    "PhysicalDeviceVulkanMemoryModelFeatures",
    1000211000,
    "u:vulkanMemoryModel u:vulkanMemoryModelDeviceScope u:_chains",
)
PhysicalDeviceCooperativeMatrixFeaturesKHR = _struct(
    "PhysicalDeviceCooperativeMatrixFeaturesKHR", 1000506000, "u:cooperativeMatrix u:_robust_access"
)

# The queue
DeviceQueueCreateInfo = _struct(
    "DeviceQueueCreateInfo", 2, "u:flags u:queueFamilyIndex u:queueCount p:pQueuePriorities"
)
DeviceCreateInfo = _struct(
    "DeviceCreateInfo",
    3,
    "u:flags u:queueCreateInfoCount p:pQueueCreateInfos u:enabledLayerCount p:ppEnabledLayerNames "
    "u:enabledExtensionCount p:ppEnabledExtensionNames p:pEnabledFeatures",
)
SubmitInfo = _struct(
    "SubmitInfo",
    4,
    "u:waitSemaphoreCount p:pWaitSemaphores p:pWaitDstStageMask u:commandBufferCount p:pCommandBuffers "
    "u:signalSemaphoreCount p:pSignalSemaphores",
)
FenceCreateInfo = _struct("FenceCreateInfo", 8, "u:flags")
QueryPoolCreateInfo = _struct("QueryPoolCreateInfo", 11, "u:flags i:queryType u:queryCount u:pipelineStatistics")
CommandPoolCreateInfo = _struct("CommandPoolCreateInfo", 39, "u:flags u:queueFamilyIndex")
CommandBufferAllocateInfo = _struct("CommandBufferAllocateInfo", 40, "q:commandPool i:level u:commandBufferCount")
CommandBufferBeginInfo = _struct("CommandBufferBeginInfo", 42, "u:flags p:pInheritanceInfo")
MemoryBarrier = _struct("MemoryBarrier", 46, "u:srcAccessMask u:dstAccessMask")

# Memory
BufferCreateInfo = _struct(
    "BufferCreateInfo", 12, "u:flags q:size u:usage i:sharingMode u:queueFamilyIndexCount p:pQueueFamilyIndices"
)
BufferViewCreateInfo = _struct("BufferViewCreateInfo", 13, "u:flags q:buffer i:format q:offset q:range")
MemoryRequirements = _struct("MemoryRequirements", None, "q:size q:alignment u:memoryTypeBits")
MemoryAllocateInfo = _struct("MemoryAllocateInfo", 5, "q:allocationSize u:memoryTypeIndex")
BufferCopy = _struct("BufferCopy", None, "q:srcOffset q:dstOffset q:size")

# Pipelines and their arguments
ShaderModuleCreateInfo = _struct("ShaderModuleCreateInfo", 16, "u:flags z:codeSize s:pCode")
PipelineCacheCreateInfo = _struct("PipelineCacheCreateInfo", 17, "u:flags z:initialDataSize s:pInitialData")
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _struct(
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo", 1000225001, "u:requiredSubgroupSize"
)
PipelineShaderStageCreateInfo = _struct(
    "PipelineShaderStageCreateInfo", 18, "u:flags u:stage q:module s:pName p:pSpecializationInfo"
)
ComputePipelineCreateInfo = _struct(
    "ComputePipelineCreateInfo",
    29,
    "u:flags PipelineShaderStageCreateInfo:stage q:layout q:basePipelineHandle i:basePipelineIndex",
)
PushConstantRange = _struct("PushConstantRange", None, "u:stageFlags u:offset u:size")
PipelineLayoutCreateInfo = _struct(
    "PipelineLayoutCreateInfo",
    30,
    "u:flags u:setLayoutCount p:pSetLayouts u:pushConstantRangeCount p:pPushConstantRanges",
)
DescriptorSetLayoutBinding = _struct(
    "DescriptorSetLayoutBinding", None, "u:binding i:descriptorType u:descriptorCount u:stageFlags p:pImmutableSamplers"
)
DescriptorSetLayoutCreateInfo = _struct("DescriptorSetLayoutCreateInfo", 32, "u:flags u:bindingCount p:pBindings")
DescriptorPoolSize = _struct("DescriptorPoolSize", None, "i:type u:descriptorCount")
DescriptorPoolCreateInfo = _struct("DescriptorPoolCreateInfo", 33, "u:flags u:maxSets u:poolSizeCount p:pPoolSizes")
DescriptorSetAllocateInfo = _struct(
    "DescriptorSetAllocateInfo", 34, "q:descriptorPool u:descriptorSetCount p:pSetLayouts"
)
WriteDescriptorSet = _struct(
    "WriteDescriptorSet",
    35,
    "q:dstSet u:dstBinding u:dstArrayElement u:descriptorCount i:descriptorType p:pImageInfo p:pBufferInfo "
    "p:pTexelBufferView",
)
