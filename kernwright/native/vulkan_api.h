/* The part of Vulkan 1.1 that the runtime uses, so that a board needs no development package.
 *
 * Dispatchable handles are void pointers here, and the others uint64_t. A field whose name starts with `skipped`
 * stands for a run of fields that we neither read nor set.
 */
#ifndef KERNWRIGHT_VULKAN_API_H
#define KERNWRIGHT_VULKAN_API_H

#include "driver.h"

enum {
    VK_TIMEOUT = 2,
    VK_ERROR_OUT_OF_HOST_MEMORY = -1,
    VK_ERROR_OUT_OF_DEVICE_MEMORY = -2,
    VK_ERROR_DEVICE_LOST = -4,
    VK_ERROR_INCOMPATIBLE_DRIVER = -9,
    VK_ERROR_TOO_MANY_OBJECTS = -10,

    VK_API_VERSION_1_1 = 1 << 22 | 1 << 12,
    VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2,
    VK_PHYSICAL_DEVICE_TYPE_CPU = 4,
    VK_QUEUE_GRAPHICS_BIT = 0x1,
    VK_QUEUE_COMPUTE_BIT = 0x2,

    VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 0x1,
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 0x2,
    VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 0x4,
    VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 0x8,
    VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 0x1,
    VK_BUFFER_USAGE_TRANSFER_DST_BIT = 0x2,
    VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT = 0x4,
    VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20,
    VK_FORMAT_R16G16B16A16_SFLOAT = 97,
    VK_FORMAT_R32G32B32A32_SFLOAT = 109,

    VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER = 4,
    VK_DESCRIPTOR_TYPE_STORAGE_BUFFER = 7,
    VK_SHADER_STAGE_COMPUTE_BIT = 0x20,
    VK_PIPELINE_BIND_POINT_COMPUTE = 1,
    VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 0x2,

    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800,
    VK_PIPELINE_STAGE_TRANSFER_BIT = 0x1000,
    VK_PIPELINE_STAGE_HOST_BIT = 0x4000,
    VK_PIPELINE_STAGE_ALL_COMMANDS_BIT = 0x10000,
    VK_ACCESS_SHADER_READ_BIT = 0x20,
    VK_ACCESS_SHADER_WRITE_BIT = 0x40,
    VK_ACCESS_TRANSFER_READ_BIT = 0x800,
    VK_ACCESS_TRANSFER_WRITE_BIT = 0x1000,
    VK_ACCESS_HOST_READ_BIT = 0x2000,

    VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 0x2,
    VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT = 0x4,
    VK_QUERY_TYPE_TIMESTAMP = 2,
    VK_QUERY_RESULT_64_BIT = 0x1,
    VK_QUERY_RESULT_WAIT_BIT = 0x2
};

enum {
    VK_STRUCTURE_TYPE_APPLICATION_INFO = 0,
    VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1,
    VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO = 2,
    VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO = 3,
    VK_STRUCTURE_TYPE_SUBMIT_INFO = 4,
    VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO = 5,
    VK_STRUCTURE_TYPE_FENCE_CREATE_INFO = 8,
    VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO = 11,
    VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO = 12,
    VK_STRUCTURE_TYPE_BUFFER_VIEW_CREATE_INFO = 13,
    VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO = 16,
    VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO = 17,
    VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO = 18,
    VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO = 29,
    VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO = 30,
    VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO = 32,
    VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO = 33,
    VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO = 34,
    VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET = 35,
    VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO = 39,
    VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO = 40,
    VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO = 42,
    VK_STRUCTURE_TYPE_MEMORY_BARRIER = 46,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2 = 1000059000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES = 1000082000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES = 1000083000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES = 1000094000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES = 1000175000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES = 1000177000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES = 1000211000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES = 1000225000,
    VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO = 1000225001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES = 1000225002,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES = 1000280000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR = 1000506000,
    VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR = 1000506001
};

#define VK_HEAD \
    int32_t sType; \
    const void *pNext

/* ---- What a device has ---- */

/* Room for any structure of features or properties. */
typedef struct {
    VK_HEAD;
    uint32_t words[256];
    uint64_t alignment;
} VkAnyStructure;

typedef struct {
    uint32_t skipped_images[5], maxTexelBufferElements, maxUniformBufferRange, maxStorageBufferRange;
    uint32_t maxPushConstantsSize, skipped_counts[2];
    uint64_t skipped_granularity[2];
    uint32_t skipped_sets[3], maxPerStageDescriptorStorageBuffers, skipped_graphics[34];
    uint32_t maxComputeSharedMemorySize, maxComputeWorkGroupCount[3], maxComputeWorkGroupInvocations;
    uint32_t maxComputeWorkGroupSize[3], skipped_rasterizer[13];
    size_t minMemoryMapAlignment;
    uint64_t minTexelBufferOffsetAlignment, minUniformBufferOffsetAlignment, minStorageBufferOffsetAlignment;
    uint32_t skipped_framebuffers[22];
    float timestampPeriod;
    uint32_t skipped_lines[12];
    uint64_t skipped_copies[3];
} VkPhysicalDeviceLimits;

typedef struct {
    uint32_t apiVersion, driverVersion, vendorID, deviceID, deviceType;
    char deviceName[256];
    uint8_t pipelineCacheUUID[16];
    VkPhysicalDeviceLimits limits;
    uint32_t skipped_sparse[5];
} VkPhysicalDeviceProperties;

typedef struct {
    VK_HEAD;
    uint32_t subgroupSize, supportedStages, supportedOperations, quadOperationsInAllStages;
} VkPhysicalDeviceSubgroupProperties;

typedef struct {
    VK_HEAD;
    uint32_t minSubgroupSize, maxSubgroupSize, maxComputeWorkgroupSubgroups, requiredSubgroupSizeStages;
} VkPhysicalDeviceSubgroupSizeControlProperties;

typedef struct {
    uint32_t memoryTypeCount;
    struct {
        uint32_t propertyFlags, heapIndex;
    } memoryTypes[32];
    uint32_t memoryHeapCount;
    struct {
        uint64_t size;
        uint32_t flags;
    } memoryHeaps[16];
} VkPhysicalDeviceMemoryProperties;

typedef struct {
    uint32_t queueFlags, queueCount, timestampValidBits, skipped_granularity[3];
} VkQueueFamilyProperties;

typedef struct {
    char extensionName[256];
    uint32_t specVersion;
} VkExtensionProperties;

typedef struct {
    VK_HEAD;
    uint32_t skipped_shape[9];
} VkCooperativeMatrixPropertiesKHR;

/* ---- The instance, the device and its queue ---- */

typedef struct {
    VK_HEAD;
    const char *pApplicationName;
    uint32_t applicationVersion;
    const char *pEngineName;
    uint32_t engineVersion, apiVersion;
} VkApplicationInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags;
    const VkApplicationInfo *pApplicationInfo;
    uint32_t enabledLayerCount;
    const char *const *ppEnabledLayerNames;
    uint32_t enabledExtensionCount;
    const char *const *ppEnabledExtensionNames;
} VkInstanceCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags, queueFamilyIndex, queueCount;
    const float *pQueuePriorities;
} VkDeviceQueueCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags, queueCreateInfoCount;
    const VkDeviceQueueCreateInfo *pQueueCreateInfos;
    uint32_t enabledLayerCount;
    const char *const *ppEnabledLayerNames;
    uint32_t enabledExtensionCount;
    const char *const *ppEnabledExtensionNames;
    const void *pEnabledFeatures;
} VkDeviceCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t waitSemaphoreCount;
    const void *pWaitSemaphores, *pWaitDstStageMask;
    uint32_t commandBufferCount;
    void *const *pCommandBuffers;
    uint32_t signalSemaphoreCount;
    const void *pSignalSemaphores;
} VkSubmitInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags;
} VkFenceCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags, queryType, queryCount, pipelineStatistics;
} VkQueryPoolCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags, queueFamilyIndex;
} VkCommandPoolCreateInfo;

typedef struct {
    VK_HEAD;
    uint64_t commandPool;
    uint32_t level, commandBufferCount;
} VkCommandBufferAllocateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags;
    const void *pInheritanceInfo;
} VkCommandBufferBeginInfo;

typedef struct {
    VK_HEAD;
    uint32_t srcAccessMask, dstAccessMask;
} VkMemoryBarrier;

/* ---- Memory ---- */

typedef struct {
    VK_HEAD;
    uint32_t flags;
    uint64_t size;
    uint32_t usage, sharingMode, queueFamilyIndexCount;
    const uint32_t *pQueueFamilyIndices;
} VkBufferCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags;
    uint64_t buffer;
    uint32_t format;
    uint64_t offset, range;
} VkBufferViewCreateInfo;

typedef struct {
    uint64_t size, alignment;
    uint32_t memoryTypeBits;
} VkMemoryRequirements;

typedef struct {
    VK_HEAD;
    uint64_t allocationSize;
    uint32_t memoryTypeIndex;
} VkMemoryAllocateInfo;

typedef struct {
    uint64_t srcOffset, dstOffset, size;
} VkBufferCopy;

/* ---- Pipelines and their arguments ---- */

typedef struct {
    VK_HEAD;
    uint32_t flags;
    size_t codeSize;
    const uint32_t *pCode;
} VkShaderModuleCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags;
    size_t initialDataSize;
    const void *pInitialData;
} VkPipelineCacheCreateInfo;

typedef struct {
    uint32_t headerSize, headerVersion, vendorID, deviceID;
    uint8_t pipelineCacheUUID[16];
} VkPipelineCacheHeaderVersionOne;

typedef struct {
    VK_HEAD;
    uint32_t requiredSubgroupSize;
} VkPipelineShaderStageRequiredSubgroupSizeCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags, stage;
    uint64_t module;
    const char *pName;
    const void *pSpecializationInfo;
} VkPipelineShaderStageCreateInfo;

typedef struct {
    VK_HEAD;
    uint32_t flags;
    VkPipelineShaderStageCreateInfo stage;
    uint64_t layout, basePipelineHandle;
    int32_t basePipelineIndex;
} VkComputePipelineCreateInfo;

typedef struct {
    uint32_t stageFlags, offset, size;
} VkPushConstantRange;

typedef struct {
    VK_HEAD;
    uint32_t flags, setLayoutCount;
    const uint64_t *pSetLayouts;
    uint32_t pushConstantRangeCount;
    const VkPushConstantRange *pPushConstantRanges;
} VkPipelineLayoutCreateInfo;

typedef struct {
    uint32_t binding, descriptorType, descriptorCount, stageFlags;
    const void *pImmutableSamplers;
} VkDescriptorSetLayoutBinding;

typedef struct {
    VK_HEAD;
    uint32_t flags, bindingCount;
    const VkDescriptorSetLayoutBinding *pBindings;
} VkDescriptorSetLayoutCreateInfo;

typedef struct {
    uint32_t type, descriptorCount;
} VkDescriptorPoolSize;

typedef struct {
    VK_HEAD;
    uint32_t flags, maxSets, poolSizeCount;
    const VkDescriptorPoolSize *pPoolSizes;
} VkDescriptorPoolCreateInfo;

typedef struct {
    VK_HEAD;
    uint64_t descriptorPool;
    uint32_t descriptorSetCount;
    const uint64_t *pSetLayouts;
} VkDescriptorSetAllocateInfo;

typedef struct {
    uint64_t buffer, offset, range;
} VkDescriptorBufferInfo;

typedef struct {
    VK_HEAD;
    uint64_t dstSet;
    uint32_t dstBinding, dstArrayElement, descriptorCount, descriptorType;
    const void *pImageInfo;
    const VkDescriptorBufferInfo *pBufferInfo;
    const uint64_t *pTexelBufferView;
} VkWriteDescriptorSet;

/* ---- Functions ---- */

#define KW_VK_INSTANCE_FUNCTIONS(X) \
    X(void, DestroyInstance, (void *, void *)) \
    X(int32_t, EnumeratePhysicalDevices, (void *, uint32_t *, void **)) \
    X(int32_t, EnumerateDeviceExtensionProperties, (void *, const char *, uint32_t *, VkExtensionProperties *)) \
    X(void, GetPhysicalDeviceProperties, (void *, VkPhysicalDeviceProperties *)) \
    X(void, GetPhysicalDeviceProperties2, (void *, VkAnyStructure *)) \
    X(void, GetPhysicalDeviceFeatures2, (void *, VkAnyStructure *)) \
    X(void, GetPhysicalDeviceMemoryProperties, (void *, VkPhysicalDeviceMemoryProperties *)) \
    X(void, GetPhysicalDeviceQueueFamilyProperties, (void *, uint32_t *, VkQueueFamilyProperties *)) \
    X(int32_t, CreateDevice, (void *, const VkDeviceCreateInfo *, void *, void **)) \
    X(kw_function, GetDeviceProcAddr, (void *, const char *))

#define KW_VK_OBJECT(X, Kind) \
    X(int32_t, Create##Kind, (void *, const Vk##Kind##CreateInfo *, void *, uint64_t *)) \
    X(void, Destroy##Kind, (void *, uint64_t, void *))

#define KW_VK_DEVICE_FUNCTIONS(X) \
    X(void, DestroyDevice, (void *, void *)) \
    KW_VK_OBJECT(X, Buffer) \
    KW_VK_OBJECT(X, BufferView) \
    KW_VK_OBJECT(X, CommandPool) \
    KW_VK_OBJECT(X, DescriptorPool) \
    KW_VK_OBJECT(X, DescriptorSetLayout) \
    KW_VK_OBJECT(X, Fence) \
    KW_VK_OBJECT(X, PipelineCache) \
    KW_VK_OBJECT(X, PipelineLayout) \
    KW_VK_OBJECT(X, QueryPool) \
    KW_VK_OBJECT(X, ShaderModule) \
    X(void, GetDeviceQueue, (void *, uint32_t, uint32_t, void **)) \
    X(int32_t, QueueSubmit, (void *, uint32_t, const VkSubmitInfo *, uint64_t)) \
    X(int32_t, WaitForFences, (void *, uint32_t, const uint64_t *, uint32_t, uint64_t)) \
    X(int32_t, ResetFences, (void *, uint32_t, const uint64_t *)) \
    X(int32_t, GetQueryPoolResults, (void *, uint64_t, uint32_t, uint32_t, size_t, void *, uint64_t, uint32_t)) \
    X(void, GetBufferMemoryRequirements, (void *, uint64_t, VkMemoryRequirements *)) \
    X(int32_t, AllocateMemory, (void *, const VkMemoryAllocateInfo *, void *, uint64_t *)) \
    X(int32_t, BindBufferMemory, (void *, uint64_t, uint64_t, uint64_t)) \
    X(int32_t, MapMemory, (void *, uint64_t, uint64_t, uint64_t, uint32_t, void **)) \
    X(void, FreeMemory, (void *, uint64_t, void *)) \
    X(int32_t, CreateComputePipelines, \
      (void *, uint64_t, uint32_t, const VkComputePipelineCreateInfo *, void *, uint64_t *)) \
    X(int32_t, GetPipelineCacheData, (void *, uint64_t, size_t *, void *)) \
    X(void, DestroyPipeline, (void *, uint64_t, void *)) \
    X(int32_t, AllocateDescriptorSets, (void *, const VkDescriptorSetAllocateInfo *, uint64_t *)) \
    X(void, UpdateDescriptorSets, (void *, uint32_t, const VkWriteDescriptorSet *, uint32_t, void *)) \
    X(int32_t, AllocateCommandBuffers, (void *, const VkCommandBufferAllocateInfo *, void **)) \
    X(void, FreeCommandBuffers, (void *, uint64_t, uint32_t, void *const *)) \
    X(int32_t, BeginCommandBuffer, (void *, const VkCommandBufferBeginInfo *)) \
    X(int32_t, EndCommandBuffer, (void *)) \
    X(void, CmdPipelineBarrier, \
      (void *, uint32_t, uint32_t, uint32_t, uint32_t, const VkMemoryBarrier *, uint32_t, void *, uint32_t, void *)) \
    X(void, CmdCopyBuffer, (void *, uint64_t, uint64_t, uint32_t, const VkBufferCopy *)) \
    X(void, CmdBindPipeline, (void *, uint32_t, uint64_t)) \
    X(void, CmdBindDescriptorSets, \
      (void *, uint32_t, uint64_t, uint32_t, uint32_t, const uint64_t *, uint32_t, void *)) \
    X(void, CmdPushConstants, (void *, uint64_t, uint32_t, uint32_t, uint32_t, const void *)) \
    X(void, CmdDispatch, (void *, uint32_t, uint32_t, uint32_t)) \
    X(void, CmdResetQueryPool, (void *, uint64_t, uint32_t, uint32_t)) \
    X(void, CmdWriteTimestamp, (void *, uint32_t, uint64_t, uint32_t))

typedef struct {
    KW_VK_INSTANCE_FUNCTIONS(KW_FUNCTION_POINTER)
} vk_instance_functions;

typedef struct {
    KW_VK_DEVICE_FUNCTIONS(KW_FUNCTION_POINTER)
} vk_device_functions;

#endif
