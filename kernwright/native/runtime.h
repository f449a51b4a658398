/* Kernwright's runtime: one interface to OpenCL, Vulkan and OpenGL ES, for the agent and for exported libraries.
 *
 * Compile runtime.c and any of opencl.c, vulkan.c and gles.c as C99, and link with -ldl. No Khronos header or library
 * is needed, because a driver is loaded when it is first asked for.
 *
 * One thread at a time may use a driver or a device. Work on a device runs in the order in which it was given.
 * The runtime checks ranges against their buffers and counts against its own limits. It cannot check kernels.
 */
#ifndef KERNWRIGHT_RUNTIME_H
#define KERNWRIGHT_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

/* An exported library includes the C files and makes their functions static, so that two libraries never clash. */
#ifndef KW_LINKAGE
#define KW_LINKAGE extern
#endif

enum { KW_MOST_DEVICES = 64, KW_MOST_ARGUMENTS = 128, KW_TEXT_BYTES = 256, KW_MESSAGE_BYTES = 8192 };

typedef enum {
    KW_OK = 0,
    KW_NO_DRIVER = 1,     /* No library for this API could be loaded. */
    KW_NO_DEVICE = 2,     /* There is no such device, or it is too old for compute kernels. */
    KW_INVALID = 3,       /* The caller's mistake, such as a range outside its buffer. */
    KW_OUT_OF_MEMORY = 4, /* On the host or on the device. */
    KW_BUILD_FAILED = 5,  /* The message is the compiler's log. */
    KW_OVER_LIMIT = 6,    /* A kernel, a group or a binding is too large for this device. */
    KW_DEVICE_LOST = 7,
    KW_DRIVER_FAILED = 8
} kw_status;

/* The last failure. The caller owns it, and it must outlive the driver and the devices that write to it. */
typedef struct {
    kw_status status;
    int32_t code; /* The API's own error number, or 0. */
    char message[KW_MESSAGE_BYTES];
} kw_error;

/* ---- Drivers and devices ---- */

/* Enough to choose a device and to key a cache of binaries. Whatever else there is to know comes from `ask`. */
typedef struct {
    char name[KW_TEXT_BYTES];    /* CL_DEVICE_NAME, deviceName or GL_RENDERER, without padding. */
    char version[KW_TEXT_BYTES]; /* CL_DEVICE_VERSION, Vulkan's version and ids, or GL_VERSION. */
    char driver[KW_TEXT_BYTES];
    int is_gpu;
} kw_identity;

/* Each API's own structures begin with these. */
typedef struct {
    kw_error *error;
    uint32_t device_count;
} kw_driver;

typedef struct {
    kw_error *error;
    kw_identity identity;
} kw_device;

/* The application's own objects. OpenGL ES needs none, and takes the context that is current. */
typedef struct {
    void *context; /* cl_context or VkDevice */
    void *queue;   /* cl_command_queue or VkQueue */
    void *instance, *physical_device; /* Vulkan only, as is the family. */
    uint32_t queue_family;
} kw_handles;

/* A question goes to the driver as it is, and the answer is the driver's bytes, in the device's own layout. */
typedef enum {
    KW_ASK_CL_DEVICE = 1,   /* clGetDeviceInfo(name) */
    KW_ASK_CL_PLATFORM = 2, /* clGetPlatformInfo(name) */

    KW_ASK_GL_STRING = 16,          /* glGetString(name), without the terminator */
    KW_ASK_GL_INTEGER = 17,         /* glGetIntegerv(name): the first int32_t */
    KW_ASK_GL_INTEGER64 = 18,       /* glGetInteger64v(name): the first int64_t */
    KW_ASK_GL_INDEXED_INTEGER = 19, /* glGetIntegeri_v(name, index): the first int32_t */
    KW_ASK_GL_PRECISION = 20,       /* glGetShaderPrecisionFormat(name, index): the precision, as an int32_t */

    /* For these two, `name` is the sType of VkPhysicalDeviceProperties2 or ...Features2, or of a structure that
       extends it. The answer is what follows pNext, padded with zeros to 1,024 bytes. */
    KW_ASK_VK_PROPERTIES = 32,
    KW_ASK_VK_FEATURES = 33,
    KW_ASK_VK_MEMORY = 34,         /* VkPhysicalDeviceMemoryProperties */
    KW_ASK_VK_QUEUE_FAMILIES = 35, /* An array of VkQueueFamilyProperties */
    KW_ASK_VK_EXTENSIONS = 36,     /* An array of VkExtensionProperties */
    KW_ASK_VK_MATRICES = 37        /* Of each VkCooperativeMatrixPropertiesKHR, the nine words that follow pNext */
} kw_topic;

typedef struct {
    kw_topic topic;
    uint32_t name, index;
} kw_question;

/* Memory from malloc, which the caller frees. */
typedef struct {
    void *data;
    size_t size;
} kw_bytes;

/* ---- Buffers, programs and launches ---- */

typedef struct {
    uint64_t size;
} kw_buffer;

/* One kernel. Nothing that this points to is needed once it is built. */
typedef struct {
    const char *name; /* The kernel's name in OpenCL C. Elsewhere it serves only in messages. */
    const void *code; /* OpenCL C, GLSL for OpenGL ES, or SPIR-V. Text needs no terminator. */
    size_t code_size;
    /* What `binary` gave earlier, or NULL. One that the driver refuses is passed over, but a damaged one may crash
       the driver: keep a checksum with it. */
    const void *binary;
    size_t binary_size;

    /* Only Vulkan needs the rest: how many arguments there are of each kind, the local size that the shader
       declares, the size of the sub-groups that it counts on, which is 0 if it uses none, and its shared memory. */
    uint32_t buffers, textures, integers;
    uint32_t local[3];
    uint32_t subgroup_size, shared_bytes;
} kw_source;

typedef struct {
    int from_binary; /* The driver took the binary, so there is no need to store it again. */
} kw_program;

typedef enum { KW_BUFFER = 0, KW_TEXELS = 1, KW_INTEGER = 2 } kw_kind;

/* In OpenCL, arguments are the kernel's parameters in order. In a shader, the n-th KW_BUFFER has binding n, the
   KW_TEXELS have the bindings after those, and the n-th KW_INTEGER is the uniform at location n or the n-th push
   constant. */
typedef struct {
    kw_kind kind;
    /* For KW_BUFFER and KW_TEXELS: the bytes that the kernel sees. `start` must have the device's alignment for a
       binding or a sub-buffer, and on PoCL texels must start at 0. The buffer of an empty tensor is NULL. */
    kw_buffer *buffer;
    uint64_t start, size;
    /* The bytes of an integer: 4, or in OpenCL also 8. For texels, those of each of the four floats: 2 or 4. */
    uint32_t width;
    int64_t value;
} kw_argument;

typedef struct {
    kw_program *program;
    const kw_argument *arguments;
    uint32_t argument_count;
    uint32_t axes;     /* 1 to 3. Sizes past these are ignored. */
    uint64_t grid[3];  /* In work-items: a multiple of `local`. */
    uint32_t local[3]; /* In OpenCL, zeros leave the choice to the driver. */
    int barrier;       /* It waits for the launches before it. Without this it may run beside them. */
    int flush;         /* What has been given so far goes to the device after it, as a piece of work of its own. */
} kw_launch;

/* Launches with their arguments, ready to start any number of times. Their buffers and programs must outlive it. */
typedef struct {
    uint32_t length;
} kw_chain;

/* ---- What each API provides ----
 *
 * A function that fails fills in the kw_error, and leaves nothing to free. The functions that free accept NULL, and
 * are safe while work that uses the object is still running. Free what a device made before closing the device, and
 * close the devices before unloading their driver.
 */
typedef struct {
    const char *name; /* "opencl", "vulkan" or "gles" */

    /* Loads the driver and counts its devices, of which there may be none. */
    kw_status (*load)(kw_error *error, kw_driver **driver);
    void (*unload)(kw_driver *driver);
    kw_status (*identify)(kw_driver *driver, uint32_t index, kw_identity *identity);
    kw_status (*ask)(kw_driver *driver, uint32_t index, kw_question question, kw_bytes *answer);

    /* On Vulkan, this enables every feature that the device has and that Kernwright's shaders may use. */
    kw_status (*open)(kw_driver *driver, uint32_t index, kw_device **device);
    kw_status (*adopt)(kw_error *error, const kw_handles *handles, kw_device **device);
    void (*close)(kw_device *device);
    /* OpenGL ES makes its context current on the thread that calls it. This gives the thread back the context that
       it had, and lets another thread use the device. The other APIs do nothing. */
    void (*leave_thread)(kw_device *device);

    /* The size is not 0, and the content is undefined. Shaders read whole vectors, so give them multiples of 16. */
    kw_status (*allocate)(kw_device *device, uint64_t size, kw_buffer **buffer);
    /* The application's cl_mem, VkBuffer or buffer name. Only Vulkan needs `size`: the others ask the driver. */
    kw_status (*wrap)(kw_device *device, uint64_t handle, uint64_t size, kw_buffer **buffer);
    void (*free_buffer)(kw_device *device, kw_buffer *buffer);
    /* Both are done with the host's memory when they return. */
    kw_status (*write)(kw_device *device, kw_buffer *buffer, uint64_t start, const void *data, size_t size);
    kw_status (*read)(kw_device *device, kw_buffer *buffer, uint64_t start, void *data, size_t size);
    kw_status (*copy)(kw_device *device, kw_buffer *to, uint64_t to_start, kw_buffer *from, uint64_t from_start,
                      uint64_t size);

    kw_status (*build)(kw_device *device, const kw_source *source, kw_program **program);
    /* Empty where the driver has none. PoCL compiles again at the first launch, so ask after that. */
    kw_status (*binary)(kw_device *device, kw_program *program, kw_bytes *binary);
    void (*free_program)(kw_device *device, kw_program *program);

    /* Copies the launches and their arguments. A single launch is a chain of one. */
    kw_status (*record)(kw_device *device, const kw_launch *launches, uint32_t count, kw_chain **chain);
    /* Gives one launch as many other arguments, of the same kinds. On Vulkan the chain is then recorded again. */
    kw_status (*bind)(kw_device *device, kw_chain *chain, uint32_t launch, const kw_argument *arguments);
    /* Starts the chain after all earlier work, and waits for nothing. */
    kw_status (*replay)(kw_device *device, kw_chain *chain);
    /* Waits for earlier work, and gives the seconds that `repeats` runs of the chain take in all: by timestamps where
       Vulkan has them, and otherwise by the clock of the machine that the device is in. */
    kw_status (*time)(kw_device *device, kw_chain *chain, uint32_t repeats, double *seconds);
    void (*free_chain)(kw_device *device, kw_chain *chain);

    kw_status (*flush)(kw_device *device);
    kw_status (*finish)(kw_device *device);
} kw_api;

/* Seconds on a clock that never goes back. */
KW_LINKAGE double kw_now(void);

/* Fills in the error as printf would, and returns the status. */
KW_LINKAGE kw_status kw_fail(kw_error *error, kw_status status, int32_t code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* An exported library has only one of the three, and names it. */
#ifdef KW_ONLY_API
KW_LINKAGE const kw_api *KW_ONLY_API(void);
#else
KW_LINKAGE const kw_api *kw_opencl(void);
KW_LINKAGE const kw_api *kw_vulkan(void);
KW_LINKAGE const kw_api *kw_gles(void);
#endif

#endif
