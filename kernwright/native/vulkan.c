/* The runtime on Vulkan 1.1. Work stays in order because every command buffer starts with a barrier. */
#include "vulkan_api.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STAGING_BYTES = 2 << 20, MOST_TRANSFERS = 16, MOST_QUEUE_FAMILIES = 32, MOST_CAPABILITIES = 32 };

typedef struct {
    void *handle;
    kw_finder find; /* vkGetInstanceProcAddr */
    vk_instance_functions vk;
} vulkan_instance;

typedef struct {
    kw_driver base;
    vulkan_instance instance;
    void *devices[KW_MOST_DEVICES];
} vulkan_driver;

typedef struct {
    kw_buffer base;
    uint64_t handle, memory; /* The application's buffer has no memory of ours. */
} vulkan_buffer;

typedef struct {
    kw_device base;
    vk_device_functions vk;
    void *handle, *queue;
    int adopted;

    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    kw_shader_limits limits;
    uint32_t family, timestamp_bits;
    /* The sizes that sub-groups can have, and how many a group may have if it asks for one: 0 if it cannot ask. */
    uint32_t least_subgroup, largest_subgroup, most_sized_subgroups;
    int has_full_subgroups;
    uint32_t lacking[MOST_CAPABILITIES], lacking_count; /* The capabilities of SPIR-V that it does not have. */

    uint64_t command_pool, fence;
    int busy; /* Something was submitted since the last wait. */
    /* Transfers use up the staging buffer and these command buffers, and a wait makes all of them free again. */
    vulkan_buffer staging;
    void *mapped, *transfers[MOST_TRANSFERS];
    size_t staged;
    uint32_t transfer_count;
    vulkan_buffer placeholder; /* It is bound in place of an empty tensor. */
} vulkan_device;

typedef struct {
    kw_program base;
    uint64_t set_layout, layout, cache, pipeline;
    uint32_t buffers, textures, integers, local[3];
} vulkan_program;

/* Command buffers that are submitted one by one: each but the last ends at a launch that asks for a flush. */
typedef struct {
    void **parts;
    uint32_t count;
} vulkan_recording;

typedef struct {
    kw_chain base;
    kw_launch *launches;
    uint64_t descriptor_pool, *sets, *views;
    uint32_t view_count;
    vulkan_recording recording;
    int stale; /* The sets and the recording are not those of the launches' arguments. */
} vulkan_chain;

static kw_status checked(kw_error *error, int32_t code, const char *function)
{
    kw_status status = KW_DRIVER_FAILED;
    if (code >= 0) return KW_OK;
    if (code == VK_ERROR_DEVICE_LOST) status = KW_DEVICE_LOST;
    if (code == VK_ERROR_INCOMPATIBLE_DRIVER) status = KW_NO_DRIVER;
    if (code == VK_ERROR_OUT_OF_HOST_MEMORY || code == VK_ERROR_OUT_OF_DEVICE_MEMORY) status = KW_OUT_OF_MEMORY;
    if (code == VK_ERROR_TOO_MANY_OBJECTS) status = KW_OUT_OF_MEMORY;
    return kw_fail(error, status, code, "vk%s failed with Vulkan error %" PRId32, function, code);
}

/* Calls a function of the device `self`. */
#define VK(function, ...) checked(self->base.error, self->vk.function(__VA_ARGS__), #function)

/* ---- The instance ---- */

static kw_status find_loader(kw_error *error, vulkan_instance *instance)
{
    static const char *const names[] = { "libvulkan.so.1", "libvulkan.so", "libvulkan.1.dylib" };
    void *const library = kw_open_library(names, KW_COUNT(names));
    instance->find = library ? (kw_finder)kw_symbol(library, "vkGetInstanceProcAddr") : NULL;
    return instance->find ? KW_OK : kw_fail(error, KW_NO_DRIVER, 0, "the Vulkan loader, libvulkan.so, was not found");
}

static kw_status find_instance_functions(kw_error *error, vulkan_instance *instance)
{
    static const char *const names[] = { KW_VK_INSTANCE_FUNCTIONS(KW_FUNCTION_NAME) };
    const char *missing =
        kw_find_functions(&instance->vk, "vk", names, KW_COUNT(names), instance->find, instance->handle);
    return missing ? kw_fail(error, KW_NO_DRIVER, 0, "Vulkan 1.1 is needed, and there is no vk%s", missing) : KW_OK;
}

static kw_status start_vulkan(kw_error *error, vulkan_instance *instance)
{
    typedef int32_t (*creator)(const VkInstanceCreateInfo *, void *, void **);
    const VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Kernwright", .apiVersion = VK_API_VERSION_1_1
    };
    const VkInstanceCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application
    };
    KW_TRY(find_loader(error, instance));
    const int32_t code = ((creator)instance->find(NULL, "vkCreateInstance"))(&request, NULL, &instance->handle);
    if (code < 0) {
        instance->handle = NULL;
        return kw_fail(error, KW_NO_DRIVER, code, "no driver has Vulkan 1.1 (Vulkan error %" PRId32 ")", code);
    }
    return find_instance_functions(error, instance);
}

static void vulkan_unload(kw_driver *driver)
{
    const vulkan_driver *const self = (vulkan_driver *)driver;
    if (self && self->instance.vk.DestroyInstance) self->instance.vk.DestroyInstance(self->instance.handle, NULL);
    free(driver);
}

static kw_status vulkan_load(kw_error *error, kw_driver **driver)
{
    vulkan_driver *const self = kw_new(error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = error;
    const kw_status status = start_vulkan(error, &self->instance);
    if (status != KW_OK) {
        vulkan_unload(&self->base);
        return status;
    }
    /* The loader takes it for a failure when drivers are installed and none has a device. */
    uint32_t count = KW_MOST_DEVICES;
    if (self->instance.vk.EnumeratePhysicalDevices(self->instance.handle, &count, self->devices) >= 0) {
        self->base.device_count = count;
    }
    *driver = &self->base;
    return KW_OK;
}

/* ---- What a device has ---- */

static void get_identity(const VkPhysicalDeviceProperties *properties, kw_identity *identity)
{
    const uint32_t version = properties->apiVersion;
    kw_set_text(identity->name, properties->deviceName);
    snprintf(identity->version, KW_TEXT_BYTES, "Vulkan %" PRIu32 ".%" PRIu32 " %04" PRIx32 ":%04" PRIx32, version >> 22,
             version >> 12 & 0x3FF, properties->vendorID, properties->deviceID);
    snprintf(identity->driver, KW_TEXT_BYTES, "%#" PRIx32, properties->driverVersion);
    identity->is_gpu = properties->deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
}

static kw_status vulkan_identify(kw_driver *driver, uint32_t index, kw_identity *identity)
{
    const vulkan_driver *const self = (vulkan_driver *)driver;
    VkPhysicalDeviceProperties properties;
    KW_TRY(kw_check_index(driver, index));
    self->instance.vk.GetPhysicalDeviceProperties(self->devices[index], &properties);
    get_identity(&properties, identity);
    return KW_OK;
}

/* The structure of features or of properties that has this sType. */
static VkAnyStructure get_structure(const vulkan_instance *instance, void *physical, kw_topic topic, int32_t type)
{
    const int features = topic == KW_ASK_VK_FEATURES;
    VkAnyStructure wanted = { .sType = type };
    VkAnyStructure head = {
        .sType =
            features ? VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2 : VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
        .pNext = &wanted,
    };
    VkAnyStructure *const first = type == head.sType ? &wanted : &head;
    (features ? instance->vk.GetPhysicalDeviceFeatures2 : instance->vk.GetPhysicalDeviceProperties2)(physical, first);
    return wanted;
}

static kw_status get_extensions(kw_error *error, const vulkan_instance *instance, void *physical, kw_bytes *list)
{
    static const char function[] = "EnumerateDeviceExtensionProperties";
    uint32_t count = 0;
    KW_TRY(checked(error, instance->vk.EnumerateDeviceExtensionProperties(physical, NULL, &count, NULL), function));
    VkExtensionProperties *const items = kw_new(error, count, sizeof *items);
    if (!items) return KW_OUT_OF_MEMORY;
    const int32_t code = instance->vk.EnumerateDeviceExtensionProperties(physical, NULL, &count, items);
    if (code < 0) {
        free(items);
    } else {
        *list = (kw_bytes){ items, count * sizeof *items };
    }
    return checked(error, code, function);
}

static int has_extension(kw_bytes list, const char *name)
{
    const VkExtensionProperties *const items = list.data;
    for (size_t i = 0; i < list.size / sizeof *items; i++) {
        if (strcmp(items[i].extensionName, name) == 0) return 1;
    }
    return 0;
}

static kw_status get_matrices(kw_error *error, const vulkan_instance *instance, void *physical, kw_bytes *answer)
{
    enum { MOST_SHAPES = 256 };
    typedef int32_t (*lister)(void *, uint32_t *, VkCooperativeMatrixPropertiesKHR *);
    const lister list = (lister)instance->find(instance->handle, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR items[MOST_SHAPES];
    uint32_t shapes[MOST_SHAPES][KW_COUNT(items->skipped_shape)];
    kw_bytes extensions;
    KW_TRY(get_extensions(error, instance, physical, &extensions));
    uint32_t count = list && has_extension(extensions, "VK_KHR_cooperative_matrix") ? MOST_SHAPES : 0;
    free(extensions.data);
    for (uint32_t i = 0; i < count; i++) {
        items[i] = (VkCooperativeMatrixPropertiesKHR){ .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR };
    }
    if (count) KW_TRY(checked(error, list(physical, &count, items), "GetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    for (uint32_t i = 0; i < count; i++) memcpy(shapes[i], items[i].skipped_shape, sizeof *shapes);
    return kw_copy_bytes(error, shapes, count * sizeof *shapes, answer);
}

static kw_status vulkan_ask(kw_driver *driver, uint32_t index, kw_question question, kw_bytes *answer)
{
    const vulkan_instance *const instance = &((vulkan_driver *)driver)->instance;
    KW_TRY(kw_check_index(driver, index));
    void *const physical = ((vulkan_driver *)driver)->devices[index];
    switch (question.topic) {
    case KW_ASK_VK_PROPERTIES:
    case KW_ASK_VK_FEATURES: {
        const VkAnyStructure found = get_structure(instance, physical, question.topic, (int32_t)question.name);
        return kw_copy_bytes(driver->error, found.words, sizeof found.words, answer);
    }
    case KW_ASK_VK_MEMORY: {
        VkPhysicalDeviceMemoryProperties memory;
        memset(&memory, 0, sizeof memory);
        instance->vk.GetPhysicalDeviceMemoryProperties(physical, &memory);
        return kw_copy_bytes(driver->error, &memory, sizeof memory, answer);
    }
    case KW_ASK_VK_QUEUE_FAMILIES: {
        VkQueueFamilyProperties families[MOST_QUEUE_FAMILIES];
        uint32_t count = MOST_QUEUE_FAMILIES;
        instance->vk.GetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
        return kw_copy_bytes(driver->error, families, count * sizeof *families, answer);
    }
    case KW_ASK_VK_EXTENSIONS:
        return get_extensions(driver->error, instance, physical, answer);
    case KW_ASK_VK_MATRICES:
        return get_matrices(driver->error, instance, physical, answer);
    default:
        return kw_fail(driver->error, KW_INVALID, 0, "Vulkan has no topic %d", (int)question.topic);
    }
}

/* ---- The queue ---- */

enum {
    COMPUTE = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    TRANSFER = VK_PIPELINE_STAGE_TRANSFER_BIT,
    HOST = VK_PIPELINE_STAGE_HOST_BIT
};

static void barrier(const vulkan_device *self, void *commands, uint32_t earlier, uint32_t later)
{
    VkMemoryBarrier order = { .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER };
    if (earlier & COMPUTE) order.srcAccessMask |= VK_ACCESS_SHADER_WRITE_BIT;
    if (earlier & TRANSFER) order.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
    if (later & COMPUTE) order.dstAccessMask |= VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if (later & TRANSFER) order.dstAccessMask |= VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    if (later & HOST) order.dstAccessMask |= VK_ACCESS_HOST_READ_BIT;
    self->vk.CmdPipelineBarrier(commands, earlier, later, 0, 1, &order, 0, NULL, 0, NULL);
}

/* Allocates the command buffer, if it is NULL. */
static kw_status begin_commands(const vulkan_device *self, void **commands)
{
    const VkCommandBufferAllocateInfo request = { .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                                  .commandPool = self->command_pool,
                                                  .commandBufferCount = 1 };
    const VkCommandBufferBeginInfo usage = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
    };
    if (!*commands) KW_TRY(VK(AllocateCommandBuffers, self->handle, &request, commands));
    KW_TRY(VK(BeginCommandBuffer, *commands, &usage));
    barrier(self, *commands, COMPUTE | TRANSFER, COMPUTE | TRANSFER);
    return KW_OK;
}

static kw_status submit(vulkan_device *self, void *commands)
{
    const VkSubmitInfo work = {
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands
    };
    self->busy = 1;
    return VK(QueueSubmit, self->queue, 1, &work, 0);
}

/* Everything is submitted as soon as it is given. */
static kw_status vulkan_flush(kw_device *device)
{
    (void)device;
    return KW_OK;
}

static kw_status vulkan_finish(kw_device *device)
{
    vulkan_device *const self = (vulkan_device *)device;
    if (!self->busy) return KW_OK;
    KW_TRY(VK(QueueSubmit, self->queue, 0, NULL, self->fence));
    /* A sleeping thread wakes some 0.1 ms late, so a wait for a discrete GPU starts by polling. A phone would pay for
       that with its battery, and a driver for the CPU needs the core itself. */
    const double polled_until = kw_now() + 0.01 * (self->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU);
    int32_t code;
    do {
        code = self->vk.WaitForFences(self->handle, 1, &self->fence, 1, kw_now() < polled_until ? 0 : UINT64_MAX);
    } while (code == VK_TIMEOUT);
    KW_TRY(checked(device->error, code, "WaitForFences"));
    self->busy = 0;
    self->staged = self->transfer_count = 0;
    return VK(ResetFences, self->handle, 1, &self->fence);
}

/* ---- Buffers ---- */

enum {
    COPIED = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
    MAPPABLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
};

static int memory_type(const vulkan_device *self, uint32_t allowed, uint32_t flags)
{
    for (uint32_t i = 0; i < self->memory.memoryTypeCount; i++) {
        if (allowed >> i & 1 && (self->memory.memoryTypes[i].propertyFlags & flags) == flags) return (int)i;
    }
    return -1;
}

/* The memory has the `needed` properties, and if possible the `wished` ones. After a failure, destroy the buffer. */
static kw_status make_buffer(const vulkan_device *self, uint64_t size, uint32_t usage, uint32_t needed, uint32_t wished,
                             vulkan_buffer *buffer)
{
    const VkBufferCreateInfo request = { .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size, .usage = usage };
    VkMemoryRequirements needs;
    buffer->base.size = size;
    KW_TRY(VK(CreateBuffer, self->handle, &request, NULL, &buffer->handle));
    self->vk.GetBufferMemoryRequirements(self->handle, buffer->handle, &needs);
    int type = memory_type(self, needs.memoryTypeBits, needed | wished);
    if (type < 0) type = memory_type(self, needs.memoryTypeBits, needed);
    if (type < 0 || needs.size > self->memory.memoryHeaps[self->memory.memoryTypes[type].heapIndex].size) {
        return kw_fail(self->base.error, KW_OUT_OF_MEMORY, 0, "the device has no memory for %" PRIu64 " bytes", size);
    }
    const VkMemoryAllocateInfo memory = {
        .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, .allocationSize = needs.size, .memoryTypeIndex = (uint32_t)type
    };
    KW_TRY(VK(AllocateMemory, self->handle, &memory, NULL, &buffer->memory));
    return VK(BindBufferMemory, self->handle, buffer->handle, buffer->memory, 0);
}

static kw_status make_storage(const vulkan_device *self, uint64_t size, vulkan_buffer *buffer)
{
    const uint32_t usage = COPIED | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT;
    return make_buffer(self, size, usage, 0, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, buffer);
}

static void destroy_buffer(const vulkan_device *self, const vulkan_buffer *buffer)
{
    self->vk.DestroyBuffer(self->handle, buffer->handle, NULL);
    self->vk.FreeMemory(self->handle, buffer->memory, NULL);
}

static kw_status vulkan_allocate(kw_device *device, uint64_t size, kw_buffer **buffer)
{
    const vulkan_device *const self = (vulkan_device *)device;
    KW_TRY(kw_check_size(device->error, size));
    vulkan_buffer *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    const kw_status status = make_storage(self, size, own);
    if (status == KW_OK) {
        *buffer = &own->base;
    } else {
        destroy_buffer(self, own);
        free(own);
    }
    return status;
}

static kw_status vulkan_wrap(kw_device *device, uint64_t handle, uint64_t size, kw_buffer **buffer)
{
    if (!handle) return kw_fail(device->error, KW_INVALID, 0, "a buffer is VK_NULL_HANDLE");
    vulkan_buffer *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    own->base.size = size;
    own->handle = handle;
    *buffer = &own->base;
    return KW_OK;
}

static void vulkan_free_buffer(kw_device *device, kw_buffer *buffer)
{
    const vulkan_buffer *const own = (vulkan_buffer *)buffer;
    if (own && own->memory) {
        vulkan_finish(device);
        destroy_buffer((vulkan_device *)device, own);
    }
    free(buffer);
}

/* Makes room for one more transfer, with this many bytes of the staging buffer from `staged` on. */
static kw_status make_room(vulkan_device *self, size_t bytes)
{
    const int full = self->transfer_count == MOST_TRANSFERS || self->staged + bytes > STAGING_BYTES;
    return full ? vulkan_finish(&self->base) : KW_OK;
}

static kw_status transfer(vulkan_device *self, const kw_buffer *to, const kw_buffer *from, VkBufferCopy region)
{
    void **const commands = &self->transfers[self->transfer_count];
    KW_TRY(begin_commands(self, commands));
    self->vk.CmdCopyBuffer(*commands, ((const vulkan_buffer *)from)->handle, ((const vulkan_buffer *)to)->handle, 1,
                           &region);
    if (to == &self->staging.base) barrier(self, *commands, TRANSFER, HOST);
    KW_TRY(VK(EndCommandBuffer, *commands));
    self->transfer_count++;
    return submit(self, *commands);
}

static kw_status vulkan_write(kw_device *device, kw_buffer *buffer, uint64_t start, const void *data, size_t size)
{
    vulkan_device *const self = (vulkan_device *)device;
    KW_TRY(kw_check_range(device->error, buffer, start, size));
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done < STAGING_BYTES ? size - done : STAGING_BYTES;
        KW_TRY(make_room(self, piece));
        memcpy((char *)self->mapped + self->staged, (const char *)data + done, piece);
        KW_TRY(transfer(self, buffer, &self->staging.base, (VkBufferCopy){ self->staged, start + done, piece }));
        self->staged += piece;
    }
    return KW_OK;
}

static kw_status vulkan_read(kw_device *device, kw_buffer *buffer, uint64_t start, void *data, size_t size)
{
    vulkan_device *const self = (vulkan_device *)device;
    KW_TRY(kw_check_range(device->error, buffer, start, size));
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done < STAGING_BYTES ? size - done : STAGING_BYTES;
        KW_TRY(make_room(self, piece));
        const size_t at = self->staged;
        KW_TRY(transfer(self, &self->staging.base, buffer, (VkBufferCopy){ start + done, at, piece }));
        KW_TRY(vulkan_finish(device));
        memcpy((char *)data + done, (const char *)self->mapped + at, piece);
    }
    return KW_OK;
}

static kw_status vulkan_copy(kw_device *device, kw_buffer *to, uint64_t to_start, kw_buffer *from, uint64_t from_start,
                             uint64_t size)
{
    vulkan_device *const self = (vulkan_device *)device;
    KW_TRY(kw_check_copy(device->error, to, to_start, from, from_start, size));
    if (!size) return KW_OK;
    KW_TRY(make_room(self, 0));
    return transfer(self, to, from, (VkBufferCopy){ from_start, to_start, size });
}

/* ---- Opening a device ---- */

/* The features that our shaders may use: in each structure, up to two flags from the `first` on. All else stays off,
   since robust access, for one, costs time. */
static const struct {
    const char *extension;
    int32_t type;
    uint32_t first, count;
    uint32_t capabilities[2]; /* SPIR-V's number for what each flag allows, or 0. */
} wanted_features[] = {
    { NULL, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, 41 /* shaderInt16 */, 1, { 22 } },
    { NULL, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES, 0, 1, { 4433 } },
    { "VK_KHR_8bit_storage", VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES, 0, 1, { 4448 } },
    { "VK_KHR_shader_float16_int8", VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES, 0, 2, { 9, 39 } },
    { "VK_KHR_shader_subgroup_extended_types",
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES, 0, 1, { 0 } },
    { "VK_EXT_subgroup_size_control", VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, 0, 2, { 0 } },
    { "VK_KHR_shader_integer_dot_product",
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES, 0, 1, { 6019 } },
    { "VK_KHR_vulkan_memory_model",
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES, 0, 2, { 5345, 5346 } },
    { "VK_KHR_cooperative_matrix", VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, 0, 1, { 6022 } },
};

/* A physical device, while it is being opened. */
typedef struct {
    const vulkan_instance *instance;
    void *handle;
    kw_bytes extensions;
    VkQueueFamilyProperties families[MOST_QUEUE_FAMILIES];
    uint32_t family_count;
} vulkan_physical;

static void describe_features(vulkan_device *self, const vulkan_physical *physical)
{
    for (size_t i = 0; i < KW_COUNT(wanted_features); i++) {
        const char *const extension = wanted_features[i].extension;
        VkAnyStructure offered = { .sType = 0 };
        if (!extension || has_extension(physical->extensions, extension)) {
            offered = get_structure(physical->instance, physical->handle, KW_ASK_VK_FEATURES, wanted_features[i].type);
        }
        for (uint32_t flag = 0; flag < wanted_features[i].count; flag++) {
            const uint32_t capability = wanted_features[i].capabilities[flag];
            if (!capability || offered.words[wanted_features[i].first + flag]) continue;
            self->lacking[self->lacking_count++] = capability;
        }
    }
}

static void describe_subgroups(vulkan_device *self, const vulkan_physical *physical)
{
    /* The n-th bit of supportedOperations allows the capability GroupNonUniform + n. */
    enum { GROUP_NON_UNIFORM = 61, SUBGROUP_OPERATIONS = 8 };
    VkPhysicalDeviceSubgroupProperties usual;
    VkPhysicalDeviceSubgroupSizeControlProperties control;
    VkAnyStructure found = get_structure(physical->instance, physical->handle, KW_ASK_VK_PROPERTIES,
                                         VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
    memcpy(&usual, &found, sizeof usual);
    self->least_subgroup = self->largest_subgroup = usual.subgroupSize;
    for (uint32_t bit = 0; bit < SUBGROUP_OPERATIONS; bit++) {
        if (!(usual.supportedOperations >> bit & 1)) self->lacking[self->lacking_count++] = GROUP_NON_UNIFORM + bit;
    }
    if (!has_extension(physical->extensions, "VK_EXT_subgroup_size_control")) return;

    found = get_structure(physical->instance, physical->handle, KW_ASK_VK_PROPERTIES,
                          VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
    memcpy(&control, &found, sizeof control);
    found = get_structure(physical->instance, physical->handle, KW_ASK_VK_FEATURES,
                          VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES);
    const uint32_t has_size_control = found.words[0];
    self->has_full_subgroups = found.words[1] != 0;
    if (has_size_control && control.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) {
        self->least_subgroup = control.minSubgroupSize;
        self->largest_subgroup = control.maxSubgroupSize;
        self->most_sized_subgroups = control.maxComputeWorkgroupSubgroups;
    }
}

static kw_status describe(vulkan_device *self, vulkan_physical *physical)
{
    const vk_instance_functions *const vk = &physical->instance->vk;
    const VkPhysicalDeviceLimits *const limits = &self->properties.limits;
    vk->GetPhysicalDeviceProperties(physical->handle, &self->properties);
    get_identity(&self->properties, &self->base.identity);
    if (self->properties.apiVersion < VK_API_VERSION_1_1) {
        return kw_fail(self->base.error, KW_NO_DEVICE, 0, "%s does not have Vulkan 1.1", self->base.identity.name);
    }
    vk->GetPhysicalDeviceMemoryProperties(physical->handle, &self->memory);
    physical->family_count = MOST_QUEUE_FAMILIES;
    vk->GetPhysicalDeviceQueueFamilyProperties(physical->handle, &physical->family_count, physical->families);
    KW_TRY(get_extensions(self->base.error, physical->instance, physical->handle, &physical->extensions));
    self->limits.buffer_alignment = limits->minStorageBufferOffsetAlignment;
    self->limits.texel_alignment = limits->minTexelBufferOffsetAlignment;
    self->limits.most_buffer_bytes = limits->maxStorageBufferRange;
    self->limits.most_texels = limits->maxTexelBufferElements;
    memcpy(self->limits.most_groups, limits->maxComputeWorkGroupCount, sizeof self->limits.most_groups);
    describe_features(self, physical);
    describe_subgroups(self, physical);
    return KW_OK;
}

/* On a queue that cannot draw, NVIDIA starts work sooner and fits more groups with shared memory on a compute unit. */
static uint32_t best_family(const vulkan_physical *physical)
{
    uint32_t best = UINT32_MAX;
    for (uint32_t i = 0; i < physical->family_count; i++) {
        const uint32_t flags = physical->families[i].queueFlags;
        if (!(flags & VK_QUEUE_COMPUTE_BIT)) continue;
        if (!(flags & VK_QUEUE_GRAPHICS_BIT)) return i;
        if (best == UINT32_MAX) best = i;
    }
    return best;
}

static kw_status create_device(vulkan_device *self, const vulkan_physical *physical)
{
    static const float priority = 1;
    VkAnyStructure features[KW_COUNT(wanted_features)];
    const char *extensions[KW_COUNT(wanted_features)];
    const VkDeviceQueueCreateInfo queue = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
        .queueFamilyIndex = self->family,
        .queueCount = 1,
        .pQueuePriorities = &priority,
    };
    VkDeviceCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &queue,
        .ppEnabledExtensionNames = extensions,
    };
    for (size_t i = KW_COUNT(wanted_features); i-- > 0;) {
        const char *const extension = wanted_features[i].extension;
        const int32_t type = wanted_features[i].type;
        const uint32_t first = wanted_features[i].first;
        if (extension && !has_extension(physical->extensions, extension)) continue;
        if (extension) extensions[request.enabledExtensionCount++] = extension;
        const VkAnyStructure offered = get_structure(physical->instance, physical->handle, KW_ASK_VK_FEATURES, type);
        features[i] = (VkAnyStructure){ .sType = type, .pNext = request.pNext };
        memcpy(features[i].words + first, offered.words + first, wanted_features[i].count * sizeof(uint32_t));
        request.pNext = &features[i];
    }
    void *handle;
    KW_TRY(checked(self->base.error, physical->instance->vk.CreateDevice(physical->handle, &request, NULL, &handle),
                   "CreateDevice"));
    self->handle = handle;
    return KW_OK;
}

static kw_status make_own_objects(vulkan_device *self)
{
    const VkFenceCreateInfo fence = { .sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO };
    const VkCommandPoolCreateInfo pool = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
        .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
        .queueFamilyIndex = self->family,
    };
    KW_TRY(VK(CreateFence, self->handle, &fence, NULL, &self->fence));
    KW_TRY(VK(CreateCommandPool, self->handle, &pool, NULL, &self->command_pool));
    KW_TRY(make_storage(self, 16, &self->placeholder));
    KW_TRY(make_buffer(self, STAGING_BYTES, COPIED, MAPPABLE, VK_MEMORY_PROPERTY_HOST_CACHED_BIT, &self->staging));
    return VK(MapMemory, self->handle, self->staging.memory, 0, STAGING_BYTES, 0, &self->mapped);
}

/* `handles` is NULL for a device of our own. */
static kw_status set_up(vulkan_device *self, vulkan_physical *physical, const kw_handles *handles)
{
    static const char *const names[] = { KW_VK_DEVICE_FUNCTIONS(KW_FUNCTION_NAME) };
    KW_TRY(describe(self, physical));
    self->family = handles ? handles->queue_family : best_family(physical);
    if (self->family >= physical->family_count ||
        !(physical->families[self->family].queueFlags & VK_QUEUE_COMPUTE_BIT)) {
        return kw_fail(self->base.error, KW_NO_DEVICE, 0, "there is no compute queue on %s", self->base.identity.name);
    }
    self->timestamp_bits = physical->families[self->family].timestampValidBits;
    if (handles) {
        self->adopted = 1;
        self->handle = handles->context;
        self->queue = handles->queue;
    } else {
        KW_TRY(create_device(self, physical));
    }
    vk_device_functions vk;
    const kw_finder find = physical->instance->vk.GetDeviceProcAddr;
    const char *const missing = kw_find_functions(&vk, "vk", names, KW_COUNT(names), find, self->handle);
    if (missing) return kw_fail(self->base.error, KW_DRIVER_FAILED, 0, "the driver has no vk%s", missing);
    self->vk = vk;
    if (!handles) self->vk.GetDeviceQueue(self->handle, self->family, 0, &self->queue);
    return make_own_objects(self);
}

static void vulkan_close(kw_device *device)
{
    const vulkan_device *const self = (vulkan_device *)device;
    if (self && self->vk.DestroyDevice) {
        vulkan_finish(device);
        destroy_buffer(self, &self->staging);
        destroy_buffer(self, &self->placeholder);
        self->vk.DestroyCommandPool(self->handle, self->command_pool, NULL);
        self->vk.DestroyFence(self->handle, self->fence, NULL);
        if (!self->adopted) self->vk.DestroyDevice(self->handle, NULL);
    }
    free(device);
}

static kw_status new_device(kw_error *error, vulkan_physical physical, const kw_handles *handles, kw_device **device)
{
    vulkan_device *const self = kw_new(error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = error;
    const kw_status status = set_up(self, &physical, handles);
    free(physical.extensions.data);
    if (status == KW_OK) {
        *device = &self->base;
    } else {
        vulkan_close(&self->base);
    }
    return status;
}

static kw_status vulkan_open(kw_driver *driver, uint32_t index, kw_device **device)
{
    const vulkan_driver *const owner = (vulkan_driver *)driver;
    KW_TRY(kw_check_index(driver, index));
    const vulkan_physical physical = { .instance = &owner->instance, .handle = owner->devices[index] };
    return new_device(driver->error, physical, NULL, device);
}

static kw_status vulkan_adopt(kw_error *error, const kw_handles *handles, kw_device **device)
{
    vulkan_instance instance = { .handle = handles->instance };
    if (!handles->instance || !handles->physical_device || !handles->context || !handles->queue) {
        return kw_fail(error, KW_INVALID, 0, "one of the application's Vulkan handles is NULL");
    }
    KW_TRY(find_loader(error, &instance));
    KW_TRY(find_instance_functions(error, &instance));
    const vulkan_physical physical = { .instance = &instance, .handle = handles->physical_device };
    return new_device(error, physical, handles, device);
}

static void vulkan_leave_thread(kw_device *device)
{
    (void)device;
}

/* ---- Programs ---- */

enum { SPIRV_HEADER_BYTES = 20 };

static uint64_t group_size(const kw_source *source)
{
    return (uint64_t)source->local[0] * source->local[1] * source->local[2];
}

/* A module starts with its capabilities. A driver may crash on one that it does not have. */
static kw_status check_capabilities(const vulkan_device *self, const kw_source *source)
{
    enum { OP_CAPABILITY = 2 << 16 | 17 };
    uint32_t instruction[2];
    for (size_t at = SPIRV_HEADER_BYTES; at + sizeof instruction <= source->code_size; at += sizeof instruction) {
        memcpy(instruction, (const char *)source->code + at, sizeof instruction);
        if (instruction[0] != OP_CAPABILITY) break;
        for (uint32_t i = 0; i < self->lacking_count; i++) {
            if (self->lacking[i] != instruction[1]) continue;
            return kw_fail(self->base.error, KW_OVER_LIMIT, 0, "%s needs SPIR-V's capability %" PRIu32
                           ", which the device lacks", source->name, instruction[1]);
        }
    }
    return KW_OK;
}

static kw_status check_source(const vulkan_device *self, const kw_source *source)
{
    static const uint32_t spirv_magic = 0x07230203;
    const VkPhysicalDeviceLimits *const limits = &self->properties.limits;
    kw_error *const error = self->base.error;
    if (source->code_size < SPIRV_HEADER_BYTES || source->code_size % 4 || memcmp(source->code, &spirv_magic, 4)) {
        return kw_fail(error, KW_BUILD_FAILED, 0, "the code is not SPIR-V");
    }
    if ((uint64_t)source->buffers + source->textures + source->integers > KW_MOST_ARGUMENTS ||
        source->buffers > limits->maxPerStageDescriptorStorageBuffers ||
        source->integers > limits->maxPushConstantsSize / 4) {
        return kw_fail(error, KW_OVER_LIMIT, 0, "%s has more arguments than the device allows", source->name);
    }
    for (int axis = 0; axis < 3; axis++) {
        if (source->local[axis] > limits->maxComputeWorkGroupSize[axis] ||
            group_size(source) > limits->maxComputeWorkGroupInvocations) {
            return kw_fail(error, KW_OVER_LIMIT, 0, "%s has larger groups than the device allows", source->name);
        }
    }
    if (source->shared_bytes > limits->maxComputeSharedMemorySize) {
        return kw_fail(error, KW_OVER_LIMIT, 0, "%s needs more shared memory than the device has", source->name);
    }
    KW_TRY(check_capabilities(self, source));
    const uint32_t size = source->subgroup_size;
    if (size == 0 || (size >= self->least_subgroup && size <= self->largest_subgroup)) return KW_OK;
    return kw_fail(error, KW_OVER_LIMIT, 0, "%s needs sub-groups of %" PRIu32, source->name, size);
}

static kw_status make_layouts(const vulkan_device *self, vulkan_program *program)
{
    VkDescriptorSetLayoutBinding bindings[KW_MOST_ARGUMENTS];
    const VkDescriptorSetLayoutCreateInfo set = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
        .bindingCount = program->buffers + program->textures,
        .pBindings = bindings,
    };
    const VkPushConstantRange constants = { VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * program->integers };
    const VkPipelineLayoutCreateInfo layout = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
        .setLayoutCount = 1,
        .pSetLayouts = &program->set_layout,
        .pushConstantRangeCount = program->integers > 0,
        .pPushConstantRanges = &constants,
    };
    for (uint32_t i = 0; i < set.bindingCount; i++) {
        const int type =
            i < program->buffers ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER;
        bindings[i] = (VkDescriptorSetLayoutBinding){ i, (uint32_t)type, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL };
    }
    KW_TRY(VK(CreateDescriptorSetLayout, self->handle, &set, NULL, &program->set_layout));
    return VK(CreatePipelineLayout, self->handle, &layout, NULL, &program->layout);
}

/* A binary is the content of a cache that holds one pipeline. Not every driver checks that it is its own. */
static kw_status make_cache(const vulkan_device *self, const kw_source *source, vulkan_program *program)
{
    VkPipelineCacheCreateInfo request = { .sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO };
    VkPipelineCacheHeaderVersionOne header;
    if (source->binary_size >= sizeof header) {
        memcpy(&header, source->binary, sizeof header);
        program->base.from_binary =
            header.vendorID == self->properties.vendorID && header.deviceID == self->properties.deviceID &&
            memcmp(header.pipelineCacheUUID, self->properties.pipelineCacheUUID, sizeof header.pipelineCacheUUID) == 0;
    }
    if (program->base.from_binary) {
        request.initialDataSize = source->binary_size;
        request.pInitialData = source->binary;
    }
    return VK(CreatePipelineCache, self->handle, &request, NULL, &program->cache);
}

static kw_status make_module(const vulkan_device *self, const kw_source *source, uint64_t *module)
{
    kw_bytes aligned;
    KW_TRY(kw_copy_bytes(self->base.error, source->code, source->code_size, &aligned));
    const VkShaderModuleCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = aligned.size, .pCode = aligned.data
    };
    const kw_status status = VK(CreateShaderModule, self->handle, &request, NULL, module);
    free(aligned.data);
    return status;
}

/* A shader that uses sub-groups gets them at the size that it counts on, and full. */
static kw_status make_pipeline(const vulkan_device *self, const kw_source *source, vulkan_program *program)
{
    const uint32_t size = source->subgroup_size;
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo required = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = size
    };
    const int sized = size && group_size(source) <= (uint64_t)size * self->most_sized_subgroups;
    const int full = size && source->local[0] % size == 0 && self->has_full_subgroups;
    VkComputePipelineCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {
            .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
            .pNext = sized ? &required : NULL,
            .flags = full ? VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT : 0,
            .stage = VK_SHADER_STAGE_COMPUTE_BIT,
            .pName = "main",
        },
        .layout = program->layout,
    };
    KW_TRY(make_module(self, source, &request.stage.module));
    const kw_status status =
        VK(CreateComputePipelines, self->handle, program->cache, 1, &request, NULL, &program->pipeline);
    self->vk.DestroyShaderModule(self->handle, request.stage.module, NULL);
    return status == KW_OK || status == KW_DEVICE_LOST ? status : (self->base.error->status = KW_BUILD_FAILED);
}

static void vulkan_free_program(kw_device *device, kw_program *program)
{
    const vulkan_device *const self = (vulkan_device *)device;
    const vulkan_program *const own = (vulkan_program *)program;
    if (!own) return;
    vulkan_finish(device);
    self->vk.DestroyPipeline(self->handle, own->pipeline, NULL);
    self->vk.DestroyPipelineCache(self->handle, own->cache, NULL);
    self->vk.DestroyPipelineLayout(self->handle, own->layout, NULL);
    self->vk.DestroyDescriptorSetLayout(self->handle, own->set_layout, NULL);
    free(program);
}

static kw_status vulkan_build(kw_device *device, const kw_source *source, kw_program **program)
{
    const vulkan_device *const self = (vulkan_device *)device;
    KW_TRY(check_source(self, source));
    vulkan_program *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    own->buffers = source->buffers;
    own->textures = source->textures;
    own->integers = source->integers;
    memcpy(own->local, source->local, sizeof own->local);
    kw_status status = make_layouts(self, own);
    if (status == KW_OK) status = make_cache(self, source, own);
    if (status == KW_OK) status = make_pipeline(self, source, own);
    if (status == KW_OK) {
        *program = &own->base;
    } else {
        vulkan_free_program(device, &own->base);
    }
    return status;
}

static kw_status vulkan_binary(kw_device *device, kw_program *program, kw_bytes *binary)
{
    const vulkan_device *const self = (vulkan_device *)device;
    const uint64_t cache = ((vulkan_program *)program)->cache;
    size_t size = 0;
    KW_TRY(VK(GetPipelineCacheData, self->handle, cache, &size, NULL));
    void *const data = kw_new(device->error, size, 1);
    if (!data) return KW_OUT_OF_MEMORY;
    const kw_status status = VK(GetPipelineCacheData, self->handle, cache, &size, data);
    if (status == KW_OK) {
        *binary = (kw_bytes){ data, size };
    } else {
        free(data);
    }
    return status;
}

/* ---- Descriptor sets ---- */

static kw_status check_arguments(const vulkan_device *self, const kw_launch *launch)
{
    const vulkan_program *const program = (vulkan_program *)launch->program;
    if (kw_count_arguments(launch, KW_BUFFER) != program->buffers ||
        kw_count_arguments(launch, KW_TEXELS) != program->textures ||
        kw_count_arguments(launch, KW_INTEGER) != program->integers) {
        return kw_fail(self->base.error, KW_INVALID, 0, "a launch has other arguments than its pipeline was built for");
    }
    return kw_check_dispatch(self->base.error, &self->limits, launch, program->local);
}

static kw_status make_view(const vulkan_device *self, const kw_argument *argument, uint64_t *view)
{
    const VkBufferViewCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_VIEW_CREATE_INFO,
        .buffer = ((vulkan_buffer *)argument->buffer)->handle,
        .format = argument->width == 2 ? VK_FORMAT_R16G16B16A16_SFLOAT : VK_FORMAT_R32G32B32A32_SFLOAT,
        .offset = argument->start,
        .range = argument->size - argument->size % (4 * argument->width),
    };
    return VK(CreateBufferView, self->handle, &request, NULL, view);
}

static kw_status make_set(const vulkan_device *self, vulkan_chain *chain, const kw_launch *launch, uint64_t *set)
{
    const vulkan_program *const program = (vulkan_program *)launch->program;
    const VkDescriptorSetAllocateInfo request = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
        .descriptorPool = chain->descriptor_pool,
        .descriptorSetCount = 1,
        .pSetLayouts = &program->set_layout,
    };
    KW_TRY(VK(AllocateDescriptorSets, self->handle, &request, set));
    for (uint32_t i = 0, buffers = 0, textures = 0; i < launch->argument_count; i++) {
        const kw_argument *const argument = &launch->arguments[i];
        VkDescriptorBufferInfo range = { self->placeholder.handle, 0, self->placeholder.base.size };
        VkWriteDescriptorSet write = {
            .sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, .dstSet = *set, .descriptorCount = 1
        };
        if (argument->kind == KW_INTEGER) continue;
        if (argument->kind == KW_TEXELS) {
            KW_TRY(make_view(self, argument, &chain->views[chain->view_count]));
            write.dstBinding = program->buffers + textures++;
            write.descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER;
            write.pTexelBufferView = &chain->views[chain->view_count++];
        } else {
            const vulkan_buffer *const buffer = (vulkan_buffer *)argument->buffer;
            if (buffer) range = (VkDescriptorBufferInfo){ buffer->handle, argument->start, argument->size };
            write.dstBinding = buffers++;
            write.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
            write.pBufferInfo = &range;
        }
        self->vk.UpdateDescriptorSets(self->handle, 1, &write, 0, NULL);
    }
    return KW_OK;
}

static kw_status make_sets(const vulkan_device *self, vulkan_chain *chain)
{
    /* A pool may not have a size of 0. */
    VkDescriptorPoolSize sizes[] = { { VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1 },
                                     { VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER, 1 } };
    const VkDescriptorPoolCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
        .maxSets = chain->base.length + 1,
        .poolSizeCount = KW_COUNT(sizes),
        .pPoolSizes = sizes,
    };
    for (uint32_t i = 0; i < chain->base.length; i++) {
        KW_TRY(check_arguments(self, &chain->launches[i]));
        sizes[0].descriptorCount += kw_count_arguments(&chain->launches[i], KW_BUFFER);
        sizes[1].descriptorCount += kw_count_arguments(&chain->launches[i], KW_TEXELS);
    }
    chain->sets = kw_new(self->base.error, chain->base.length, sizeof *chain->sets);
    chain->views = kw_new(self->base.error, sizes[1].descriptorCount, sizeof *chain->views);
    if (!chain->sets || !chain->views) return KW_OUT_OF_MEMORY;
    KW_TRY(VK(CreateDescriptorPool, self->handle, &request, NULL, &chain->descriptor_pool));
    for (uint32_t i = 0; i < chain->base.length; i++)
        KW_TRY(make_set(self, chain, &chain->launches[i], &chain->sets[i]));
    return KW_OK;
}

/* ---- Chains ---- */

static void dispatch(const vulkan_device *self, void *commands, const kw_launch *launch, uint64_t set)
{
    const vulkan_program *const program = (vulkan_program *)launch->program;
    uint32_t integers[KW_MOST_ARGUMENTS], count = 0, groups[3];
    for (uint32_t i = 0; i < launch->argument_count; i++) {
        if (launch->arguments[i].kind == KW_INTEGER) integers[count++] = (uint32_t)launch->arguments[i].value;
    }
    for (int axis = 0; axis < 3; axis++) groups[axis] = (uint32_t)(launch->grid[axis] / launch->local[axis]);
    self->vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, program->pipeline);
    self->vk.CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, program->layout, 0, 1, &set, 0, NULL);
    if (count)
        self->vk.CmdPushConstants(commands, program->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * count, integers);
    self->vk.CmdDispatch(commands, groups[0], groups[1], groups[2]);
}

static kw_status begin_part(const vulkan_device *self, vulkan_recording *recording, void **commands)
{
    if (*commands) KW_TRY(VK(EndCommandBuffer, *commands));
    const kw_status status = begin_commands(self, &recording->parts[recording->count]);
    if ((*commands = recording->parts[recording->count])) recording->count++;
    return status;
}

/* `timestamps` is 0, or a pool of two queries for the beginning and the end. After a failure, drop the recording. */
static kw_status record_runs(const vulkan_device *self, const vulkan_chain *chain, uint32_t repeats,
                             uint64_t timestamps, vulkan_recording *recording)
{
    enum { MOST_DISPATCHES = 1 << 20 };
    const uint32_t length = chain->base.length;
    if ((uint64_t)repeats * length > MOST_DISPATCHES) {
        return kw_fail(self->base.error, KW_INVALID, 0, "at most %d launches can be timed at once", MOST_DISPATCHES);
    }
    if (!(recording->parts = kw_new(self->base.error, repeats * length + 1, sizeof(void *)))) return KW_OUT_OF_MEMORY;
    void *commands = NULL;
    KW_TRY(begin_part(self, recording, &commands));
    if (timestamps) self->vk.CmdResetQueryPool(commands, timestamps, 0, 2);
    if (timestamps) self->vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, timestamps, 0);
    for (uint32_t step = 0; step < repeats * length; step++) {
        const uint32_t at = step % length;
        if (step > 0 && chain->launches[(step - 1) % length].flush) {
            KW_TRY(begin_part(self, recording, &commands));
        } else if (step > 0 && (at == 0 || chain->launches[at].barrier)) {
            barrier(self, commands, COMPUTE, COMPUTE);
        }
        dispatch(self, commands, &chain->launches[at], chain->sets[at]);
    }
    if (timestamps) self->vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, timestamps, 1);
    if (self->adopted) barrier(self, commands, COMPUTE, COMPUTE | TRANSFER | HOST);
    return VK(EndCommandBuffer, commands);
}

static kw_status submit_recording(vulkan_device *self, const vulkan_recording *recording)
{
    for (uint32_t i = 0; i < recording->count; i++) KW_TRY(submit(self, recording->parts[i]));
    return KW_OK;
}

static void drop_recording(vulkan_device *self, const vulkan_recording *recording)
{
    if (recording->count) {
        vulkan_finish(&self->base);
        self->vk.FreeCommandBuffers(self->handle, self->command_pool, recording->count, recording->parts);
    }
    free(recording->parts);
}

/* Leaves only the launches. */
static void clear_chain(vulkan_device *self, vulkan_chain *chain)
{
    drop_recording(self, &chain->recording);
    for (uint32_t i = 0; i < chain->view_count; i++) self->vk.DestroyBufferView(self->handle, chain->views[i], NULL);
    self->vk.DestroyDescriptorPool(self->handle, chain->descriptor_pool, NULL);
    free(chain->views);
    free(chain->sets);
    *chain = (vulkan_chain){ .base = chain->base, .launches = chain->launches, .stale = 1 };
}

static kw_status refresh_chain(vulkan_device *self, vulkan_chain *chain)
{
    if (!chain->stale) return KW_OK;
    clear_chain(self, chain);
    KW_TRY(make_sets(self, chain));
    KW_TRY(record_runs(self, chain, 1, 0, &chain->recording));
    chain->stale = 0;
    return KW_OK;
}

static void vulkan_free_chain(kw_device *device, kw_chain *chain)
{
    vulkan_chain *const own = (vulkan_chain *)chain;
    if (!own) return;
    clear_chain((vulkan_device *)device, own);
    free(own->launches);
    free(own);
}

static kw_status vulkan_record(kw_device *device, const kw_launch *launches, uint32_t count, kw_chain **chain)
{
    vulkan_chain *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    own->base.length = count;
    own->stale = 1;
    kw_status status = kw_copy_launches(device->error, launches, count, &own->launches);
    if (status == KW_OK) status = refresh_chain((vulkan_device *)device, own);
    if (status == KW_OK) {
        *chain = &own->base;
    } else {
        vulkan_free_chain(device, &own->base);
    }
    return status;
}

static kw_status vulkan_bind(kw_device *device, kw_chain *chain, uint32_t launch, const kw_argument *arguments)
{
    vulkan_chain *const own = (vulkan_chain *)chain;
    KW_TRY(kw_replace_arguments(device->error, own->launches, chain->length, launch, arguments));
    own->stale = 1;
    return KW_OK;
}

static kw_status vulkan_replay(kw_device *device, kw_chain *chain)
{
    vulkan_device *const self = (vulkan_device *)device;
    vulkan_chain *const own = (vulkan_chain *)chain;
    KW_TRY(refresh_chain(self, own));
    return submit_recording(self, &own->recording);
}

static kw_status run_timed(vulkan_device *self, const vulkan_recording *recording, uint64_t timestamps, double *seconds)
{
    const uint64_t mask = self->timestamp_bits < 64 ? ((uint64_t)1 << self->timestamp_bits) - 1 : UINT64_MAX;
    uint64_t ticks[2];
    KW_TRY(submit_recording(self, recording));
    KW_TRY(vulkan_finish(&self->base));
    KW_TRY(VK(GetQueryPoolResults, self->handle, timestamps, 0, 2, sizeof ticks, ticks, sizeof *ticks,
              VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT));
    const uint64_t passed = (ticks[1] - ticks[0]) & mask;
    *seconds = (double)(passed ? passed : 1) * self->properties.limits.timestampPeriod * 1e-9;
    return KW_OK;
}

/* All runs go into one command buffer, as a network's layers do, so the host's time does not count. */
static kw_status vulkan_time(kw_device *device, kw_chain *chain, uint32_t repeats, double *seconds)
{
    vulkan_device *const self = (vulkan_device *)device;
    const VkQueryPoolCreateInfo request = {
        .sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = 2
    };
    vulkan_recording recording = { NULL, 0 };
    uint64_t timestamps;
    KW_TRY(refresh_chain(self, (vulkan_chain *)chain));
    if (!self->timestamp_bits) return kw_time_by_clock(kw_vulkan(), device, chain, repeats, seconds);
    KW_TRY(vulkan_finish(device));
    KW_TRY(VK(CreateQueryPool, self->handle, &request, NULL, &timestamps));
    kw_status status = record_runs(self, (vulkan_chain *)chain, repeats, timestamps, &recording);
    if (status == KW_OK) status = run_timed(self, &recording, timestamps, seconds);
    drop_recording(self, &recording);
    self->vk.DestroyQueryPool(self->handle, timestamps, NULL);
    return status;
}

const kw_api *kw_vulkan(void)
{
    static const kw_api api = {
        .name = "vulkan",
        .load = vulkan_load,
        .unload = vulkan_unload,
        .identify = vulkan_identify,
        .ask = vulkan_ask,
        .open = vulkan_open,
        .adopt = vulkan_adopt,
        .close = vulkan_close,
        .leave_thread = vulkan_leave_thread,
        .allocate = vulkan_allocate,
        .wrap = vulkan_wrap,
        .free_buffer = vulkan_free_buffer,
        .write = vulkan_write,
        .read = vulkan_read,
        .copy = vulkan_copy,
        .build = vulkan_build,
        .binary = vulkan_binary,
        .free_program = vulkan_free_program,
        .record = vulkan_record,
        .bind = vulkan_bind,
        .replay = vulkan_replay,
        .time = vulkan_time,
        .free_chain = vulkan_free_chain,
        .flush = vulkan_flush,
        .finish = vulkan_finish,
    };
    return &api;
}
