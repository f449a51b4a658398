"""What a Vulkan device says of itself."""

from typing import Any, NamedTuple

from kernwright.backends import families
from kernwright.backends.optional_features import usable
from kernwright.backends.questions import Ask, Question, Topic
from kernwright.backends.shader_device import LARGEST_BUFFER, MARGIN_BYTES
from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.compiler import Compiler
from kernwright.backends.vulkan.features import Capabilities, matrix_shapes
from kernwright.backends.vulkan.instance import VULKAN_1_1
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.tensor import MAX_ALIGNMENT

_GRAPHICS_QUEUE, _COMPUTE_QUEUE, _DEVICE_LOCAL_HEAP, _CPU = 0x1, 0x2, 0x1, 4
_OFFSET_BYTES = 4
_QUEUES, _EXTENSIONS, _MEMORY = map(Question, (Topic.VK_QUEUE_FAMILIES, Topic.VK_EXTENSIONS, Topic.VK_MEMORY))
#: Each structure of properties, with the extension that brings it, if Vulkan 1.1 lacks it.
_PROPERTIES = {
    structs.PhysicalDeviceProperties2: None,
    structs.PhysicalDeviceMaintenance3Properties: None,
    structs.PhysicalDeviceSubgroupProperties: None,
    structs.PhysicalDeviceSubgroupSizeControlProperties: "VK_EXT_subgroup_size_control",
    structs.PhysicalDeviceDriverProperties: "VK_KHR_driver_properties",
    structs.PhysicalDeviceShaderSMBuiltinsPropertiesNV: "VK_NV_shader_sm_builtins",
    structs.PhysicalDeviceShaderCoreBuiltinsPropertiesARM: "VK_ARM_shader_core_builtins",
    structs.PhysicalDeviceShaderCorePropertiesAMD: "VK_AMD_shader_core_properties",
}
_VENDORS = {
    0x1002: "AMD",
    0x1010: "Imagination",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x14E4: "Broadcom",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}


class Description(NamedTuple):
    info: DeviceInfo
    capabilities: Capabilities
    queue_family: int
    #: The property flags of each type of memory.
    memory_types: list[int]
    #: A binding starts at a multiple of this many bytes.
    binding_alignment: int
    #: The most groups along each axis.
    max_groups: tuple[int, ...]
    #: Stored pipelines are of use only to a driver with the same one.
    cache_id: bytes
    #: The most sub-groups in a group whose pipeline fixes their size, or 0 if none can.
    max_sized_subgroups: int
    #: The length of a timestamp's tick, and how many bits count. There are no timestamps with 0 bits.
    tick_seconds: float
    timestamp_bits: int
    #: The device's handle, if it is in this process.
    physical: int = 0


class _Properties:
    """The structures of properties. Those of extensions that the device lacks are left at zero."""

    def __init__(self, ask: Ask, extensions: set[str]) -> None:
        questions = {kind: Question(Topic.VK_PROPERTIES, kind.structure_type) for kind in _PROPERTIES}
        answers = ask([questions[kind] for kind, needed in _PROPERTIES.items() if needed in {None, *extensions}])
        head, self.allocations, self.subgroups, self.control, self.driver, nvidia, arm, amd = (
            structs.from_body(kind, answers[question]) for kind, question in questions.items()
        )
        self.core, self.limits = head.properties, head.properties.limits
        amd_units = amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
        self.compute_units: int = nvidia.shaderSMCount or arm.shaderCoreCount or amd_units


def describe(ask: Ask, cores: int, compiler: Compiler) -> Description | None:
    """None for a device that cannot run our shaders. `cores` are those of the machine that it is in."""
    answers = ask([_QUEUES, _EXTENSIONS, _MEMORY])
    queues = structs.items_of(structs.QueueFamilyProperties, answers[_QUEUES])
    able = [at for at, own in enumerate(queues) if own.queueFlags & _COMPUTE_QUEUE]
    # On a queue that cannot draw, NVIDIA starts work sooner and fits more groups with shared memory on a compute unit.
    family = min(able, key=lambda at: queues[at].queueFlags & _GRAPHICS_QUEUE, default=None)
    offered = structs.items_of(structs.ExtensionProperties, answers[_EXTENSIONS])
    extensions = {_text(own.extensionName) for own in offered}
    properties = _Properties(ask, extensions)
    if family is None or properties.core.apiVersion < VULKAN_1_1:
        return None
    capabilities = Capabilities(ask, extensions)
    memory = structs.from_body(structs.PhysicalDeviceMemoryProperties, answers[_MEMORY])
    features = capabilities.features(compiler)
    subgroup_size = capabilities.subgroup_size(properties.subgroups, properties.control)
    shapes = matrix_shapes(ask) if subgroup_size and Feature.COOPERATIVE_MATRIX in features else ()
    features = [feature for feature in features if shapes or feature != Feature.COOPERATIVE_MATRIX]
    limits, control = properties.limits, properties.control
    return Description(
        usable(_info(properties, memory, features, subgroup_size, shapes, cores)),
        capabilities,
        family,
        memory_types=[own.propertyFlags for own in memory.memoryTypes[: memory.memoryTypeCount]],
        binding_alignment=max(
            limits.minStorageBufferOffsetAlignment, limits.minTexelBufferOffsetAlignment, MAX_ALIGNMENT
        ),
        max_groups=tuple(limits.maxComputeWorkGroupCount),
        cache_id=bytes(properties.core.pipelineCacheUUID),
        max_sized_subgroups=control.maxComputeWorkgroupSubgroups * capabilities.can_require_subgroup_size(control),
        tick_seconds=limits.timestampPeriod * 1e-9,
        timestamp_bits=queues[family].timestampValidBits,
    )


def _info(
    properties: _Properties, memory: Any, found: list[Feature], subgroup_size: int, shapes: tuple[str, ...], cores: int
) -> DeviceInfo:
    core, limits = properties.core, properties.limits
    name, is_cpu = _text(core.deviceName), core.deviceType == _CPU
    features = [*families.shader_features(name), *found, Feature.TEXEL_BUFFERS]
    features += [Feature.SUBGROUP_ARITHMETIC] * bool(subgroup_size)
    driver = f"{_text(properties.driver.driverName)} {_text(properties.driver.driverInfo)}".strip()
    largest = properties.allocations.maxMemoryAllocationSize - 2 * MARGIN_BYTES
    heaps = [own.size for own in memory.memoryHeaps[: memory.memoryHeapCount] if own.flags & _DEVICE_LOCAL_HEAP]
    return DeviceInfo(
        api="vulkan",
        name=families.device_name(name),
        vendor=_VENDORS.get(core.vendorID, f"{core.vendorID:#x}"),
        # The text alone may stay the same from one release to the next.
        driver=f"{driver} ({core.driverVersion:#x})".strip(),
        kind="cpu" if is_cpu else "gpu",
        compute_units=properties.compute_units or families.guessed_compute_units(name, cores),
        # A driver for the CPU gives its heap a size that means nothing.
        memory=0 if is_cpu else max(heaps, default=0),
        max_buffer=min(limits.maxStorageBufferRange, largest, LARGEST_BUFFER) // MAX_ALIGNMENT * MAX_ALIGNMENT,
        cache=families.GUESSED_CPU_CACHE if is_cpu else 0,
        local_memory=limits.maxComputeSharedMemorySize,
        max_local_size=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        max_vector_width=4,
        native_vector_width=1,
        features=tuple(map(str, features)),
        max_groups=limits.maxComputeWorkGroupCount[0],
        max_buffers=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxPushConstantsSize // _OFFSET_BYTES),
        max_loop_steps=families.max_loop_steps(name),
        subgroup_size=subgroup_size,
        max_texels=limits.maxTexelBufferElements,
        matrix_shapes=shapes,
    )


def _text(value: bytes) -> str:
    return value.decode(errors="replace").strip()
