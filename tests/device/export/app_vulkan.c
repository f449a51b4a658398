/* An application with its own device and buffers: app_vulkan IN.bin OUT.bin. It enables no feature. */
#include <vulkan/vulkan.h>

#include "app.h"
#include "net.h"

typedef struct {
    VkBuffer handle;
    VkDeviceMemory memory;
    void *mapped;
} buffer;

static net_vk_context context;

static void open_device(void)
{
    const float priority = 1;
    const VkApplicationInfo application = { VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1 };
    const VkInstanceCreateInfo instance = { VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application };
    const VkDeviceQueueCreateInfo queue = {
        VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &priority
    };
    const VkDeviceCreateInfo device = {
        VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue
    };
    uint32_t count = 1;
    CHECK(vkCreateInstance(&instance, NULL, &context.instance) == VK_SUCCESS);
    CHECK(vkEnumeratePhysicalDevices(context.instance, &count, &context.physical_device) >= VK_SUCCESS);
    CHECK(vkCreateDevice(context.physical_device, &device, NULL, &context.device) == VK_SUCCESS);
    vkGetDeviceQueue(context.device, 0, 0, &context.queue);
}

static buffer make_buffer(size_t size)
{
    const VkBufferUsageFlags usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT;
    const VkBufferCreateInfo request = { VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = (size + 15) / 16 * 16,
                                         .usage = usage };
    VkPhysicalDeviceMemoryProperties kinds;
    VkMemoryRequirements needs;
    buffer made;
    CHECK(vkCreateBuffer(context.device, &request, NULL, &made.handle) == VK_SUCCESS);
    vkGetBufferMemoryRequirements(context.device, made.handle, &needs);
    vkGetPhysicalDeviceMemoryProperties(context.physical_device, &kinds);
    VkMemoryAllocateInfo memory = { VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, .allocationSize = needs.size };
    while (!(kinds.memoryTypes[memory.memoryTypeIndex].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)) {
        memory.memoryTypeIndex++;
    }
    CHECK(vkAllocateMemory(context.device, &memory, NULL, &made.memory) == VK_SUCCESS);
    CHECK(vkBindBufferMemory(context.device, made.handle, made.memory, 0) == VK_SUCCESS);
    CHECK(vkMapMemory(context.device, made.memory, 0, VK_WHOLE_SIZE, 0, &made.mapped) == VK_SUCCESS);
    return made;
}

int main(int argc, char **argv)
{
    const net_options options = { .safe_default = 1 };
    net_instance *net;
    CHECK(argc == 3 && net_create(&context, &options, &net, NULL) == NET_INVALID);
    open_device();
    CHECK(net_create(&context, &options, &net, NULL) == NET_OK);
    const buffer all[] = { make_buffer(NET_INPUT_0_BYTES), make_buffer(NET_OUTPUT_0_BYTES),
                           make_buffer(NET_OUTPUT_0_BYTES) };
    memcpy(all[0].mapped, read_file(argv[1], NET_INPUT_0_BYTES), NET_INPUT_0_BYTES);
    CHECK(net_run(net, all[0].handle, all[0].handle) == NET_INVALID);
    for (int turn = 0; turn < 4; turn++) CHECK(net_run(net, all[0].handle, all[1 + turn / 2].handle) == NET_OK);
    CHECK(vkQueueWaitIdle(context.queue) == VK_SUCCESS);
    CHECK(memcmp(all[1].mapped, all[2].mapped, NET_OUTPUT_0_BYTES) == 0);
    write_file(argv[2], all[2].mapped, NET_OUTPUT_0_BYTES);
    CHECK(net_destroy(net) == 0);
    for (int i = 0; i < 3; i++) {
        vkDestroyBuffer(context.device, all[i].handle, NULL);
        vkFreeMemory(context.device, all[i].memory, NULL);
    }
    vkDestroyDevice(context.device, NULL);
    vkDestroyInstance(context.instance, NULL);
    return 0;
}
