/* The runtime on OpenCL 1.2. */
#include "opencl_api.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    kw_driver base;
    cl_functions cl;
    void *platforms[KW_MOST_DEVICES], *devices[KW_MOST_DEVICES];
} opencl_driver;

typedef struct {
    kw_device base;
    cl_functions cl;
    void *id, *context, *queue;
    int owns_context, out_of_order;
    uint64_t local_memory;
    /* NVIDIA gives 256 as the limit of kernels that run well in larger groups, and rusticl 22 gives 32. */
    int understates_groups;
} opencl_device;

typedef struct {
    kw_buffer base;
    void *memory;
} opencl_buffer;

typedef struct {
    kw_program base;
    void *handle;
    char *name;
    int for_sm_90a;
} opencl_program;

/* The sub-buffer and the image that were made for one argument, if any. */
typedef struct {
    void *part, *image;
} opencl_view;

/* Each launch has a kernel object of its own, which keeps its arguments between runs. */
typedef struct {
    void *kernel;
    opencl_view *views;
    int bound;
} opencl_step;

typedef struct {
    kw_chain base;
    kw_launch *launches;
    opencl_step *steps;
} opencl_chain;

static kw_status checked(kw_error *error, int32_t code, const char *function)
{
    kw_status status = KW_DRIVER_FAILED;
    switch (code) {
    case 0:
        return KW_OK;
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
    case CL_OUT_OF_HOST_MEMORY:
    case CL_INVALID_BUFFER_SIZE:
        status = KW_OUT_OF_MEMORY;
        break;
    case CL_OUT_OF_RESOURCES:
    case CL_INVALID_IMAGE_SIZE:
    case CL_INVALID_WORK_GROUP_SIZE:
    case CL_INVALID_WORK_ITEM_SIZE:
        status = KW_OVER_LIMIT;
        break;
    }
    return kw_fail(error, status, code, "cl%s failed with OpenCL error %" PRId32, function, code);
}

/* Calls a function of `self`, which is a driver or a device. */
#define CL(function, ...) checked(self->base.error, self->cl.function(__VA_ARGS__), #function)

/* ---- Finding the driver ---- */

#if UINTPTR_MAX > 0xFFFFFFFFu
#define LIB "lib64"
#else
#define LIB "lib"
#endif

/* An Android app gets the plain names that its manifest declares. A program in the shell may need the whole path. */
static const char *const opencl_libraries[] = {
    "libOpenCL.so.1",
    "libOpenCL.so",
    "libOpenCL-pixel.so",
    "libOpenCL-car.so",
    "/vendor/" LIB "/libOpenCL.so",
    "/system/vendor/" LIB "/libOpenCL.so",
    "/system/" LIB "/libOpenCL.so",
    "/vendor/" LIB "/libOpenCL-pixel.so",
    "libGLES_mali.so",
    "/vendor/" LIB "/egl/libGLES_mali.so",
    "/system/vendor/" LIB "/egl/libGLES_mali.so",
    "libmali.so",
    "libPVROCL.so",
    "/vendor/" LIB "/libPVROCL.so",
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
};

/* The Pixel's library hands out its functions through one of its own. */
static kw_function find_in_pixel(void *library, const char *name)
{
    return ((kw_function(*)(const char *))kw_symbol(library, "loadOpenCLPointer"))(name);
}

static int take_functions(void *library, cl_functions *cl)
{
    static const char *const names[] = { KW_CL_FUNCTIONS(KW_FUNCTION_NAME) };
    if (!library) return 0;
    const kw_function enable = kw_symbol(library, "enableOpenCL");
    if (enable) enable();
    const kw_finder find = kw_symbol(library, "loadOpenCLPointer") ? find_in_pixel : kw_symbol;
    return !kw_find_functions(cl, "cl", names, KW_COUNT(names), find, library);
}

#ifdef __ELF__
/* A weak reference is NULL unless the program is linked with that function, statically or not. */
#define KW_WEAK_FUNCTION(result, name, parameters) \
    extern result linked_##name parameters __asm__("cl" #name) __attribute__((weak));
#define KW_TAKE_LINKED(result, name, parameters) complete &= (cl->name = linked_##name) != NULL;
KW_CL_FUNCTIONS(KW_WEAK_FUNCTION)

static int take_linked_functions(cl_functions *cl)
{
    int complete = 1;
    KW_CL_FUNCTIONS(KW_TAKE_LINKED)
    return complete;
}
#else
static int take_linked_functions(cl_functions *cl)
{
    return take_functions(dlopen(NULL, RTLD_NOW), cl);
}
#endif

static int has_platform(const cl_functions *cl)
{
    uint32_t count = 0;
    return cl->GetPlatformIDs(0, NULL, &count) == 0 && count > 0;
}

/* The OpenCL that the program is linked with comes first, since its handles are of no use to another. After that, a
   loader that has no driver behind it must not hide a vendor's library. */
static kw_status find_opencl(kw_error *error, cl_functions *cl)
{
    if (take_linked_functions(cl)) return KW_OK;
    int found = 0;
    for (size_t i = 0; i < KW_COUNT(opencl_libraries); i++) {
        cl_functions own;
        if (!take_functions(kw_open_library(&opencl_libraries[i], 1), &own)) continue;
        *cl = own;
        found = 1;
        if (has_platform(cl)) break;
    }
    if (found) return KW_OK;
    return kw_fail(error, KW_NO_DRIVER, CL_PLATFORM_NOT_FOUND_KHR,
                   "no library with OpenCL 1.2 was found (an Android app must declare it with <uses-native-library>)");
}

/* A platform that fails is passed over, since one broken driver should not hide the others. */
static void list_devices(opencl_driver *self)
{
    void *platforms[KW_MOST_DEVICES];
    uint32_t platform_count = 0, *const count = &self->base.device_count;
    if (self->cl.GetPlatformIDs(KW_MOST_DEVICES, platforms, &platform_count)) return;
    for (uint32_t at = 0; at < platform_count && at < KW_MOST_DEVICES && *count < KW_MOST_DEVICES; at++) {
        uint32_t listed = 0;
        const uint32_t room = KW_MOST_DEVICES - *count;
        if (self->cl.GetDeviceIDs(platforms[at], CL_DEVICE_TYPE_ALL, room, self->devices + *count, &listed)) continue;
        for (uint32_t i = 0; i < listed && i < room; i++) self->platforms[(*count)++] = platforms[at];
    }
}

static kw_status opencl_load(kw_error *error, kw_driver **driver)
{
    cl_functions cl;
    KW_TRY(find_opencl(error, &cl));
    opencl_driver *const self = kw_new(error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = error;
    self->cl = cl;
    list_devices(self);
    *driver = &self->base;
    return KW_OK;
}

static void opencl_unload(kw_driver *driver)
{
    free(driver);
}

/* ---- Devices ---- */

typedef int32_t (*info_function)(void *, uint32_t, size_t, void *, size_t *);

/* The answer has a terminator past its size. */
static kw_status get_info(kw_error *error, info_function get, void *object, uint32_t name, kw_bytes *answer)
{
    KW_TRY(checked(error, get(object, name, 0, NULL, &answer->size), "Get...Info"));
    if (!(answer->data = kw_new(error, answer->size + 1, 1))) return KW_OUT_OF_MEMORY;
    const int32_t code = answer->size ? get(object, name, answer->size, answer->data, NULL) : 0;
    if (code) {
        free(answer->data);
        answer->data = NULL;
    }
    return checked(error, code, "Get...Info");
}

static kw_status get_text(kw_error *error, const cl_functions *cl, void *id, uint32_t name, char *field)
{
    kw_bytes text;
    KW_TRY(get_info(error, cl->GetDeviceInfo, id, name, &text));
    kw_set_text(field, text.data);
    free(text.data);
    return KW_OK;
}

static kw_status get_identity(kw_error *error, const cl_functions *cl, void *id, kw_identity *identity)
{
    uint64_t type;
    KW_TRY(checked(error, cl->GetDeviceInfo(id, CL_DEVICE_TYPE, sizeof type, &type, NULL), "GetDeviceInfo"));
    identity->is_gpu = (type & CL_DEVICE_TYPE_GPU) != 0;
    KW_TRY(get_text(error, cl, id, CL_DEVICE_NAME, identity->name));
    KW_TRY(get_text(error, cl, id, CL_DEVICE_VERSION, identity->version));
    return get_text(error, cl, id, CL_DRIVER_VERSION, identity->driver);
}

static kw_status opencl_identify(kw_driver *driver, uint32_t index, kw_identity *identity)
{
    const opencl_driver *const self = (opencl_driver *)driver;
    KW_TRY(kw_check_index(driver, index));
    return get_identity(driver->error, &self->cl, self->devices[index], identity);
}

static kw_status opencl_ask(kw_driver *driver, uint32_t index, kw_question question, kw_bytes *answer)
{
    const opencl_driver *const self = (opencl_driver *)driver;
    KW_TRY(kw_check_index(driver, index));
    switch (question.topic) {
    case KW_ASK_CL_DEVICE:
        return get_info(driver->error, self->cl.GetDeviceInfo, self->devices[index], question.name, answer);
    case KW_ASK_CL_PLATFORM:
        return get_info(driver->error, self->cl.GetPlatformInfo, self->platforms[index], question.name, answer);
    default:
        return kw_fail(driver->error, KW_INVALID, 0, "OpenCL has no topic %d", (int)question.topic);
    }
}

static void opencl_close(kw_device *device)
{
    opencl_device *const self = (opencl_device *)device;
    if (!self) return;
    if (self->queue && self->owns_context) CL(Finish, self->queue);
    if (self->queue) CL(ReleaseCommandQueue, self->queue);
    if (self->owns_context) CL(ReleaseContext, self->context);
    free(self);
}

static kw_status make_queue(opencl_device *self, void *platform)
{
    const intptr_t properties[] = { CL_CONTEXT_PLATFORM, (intptr_t)platform, 0 };
    int32_t code;
    self->context = self->cl.CreateContext(properties, 1, &self->id, NULL, NULL, &code);
    KW_TRY(checked(self->base.error, code, "CreateContext"));
    self->owns_context = 1;
    self->queue = self->cl.CreateCommandQueue(self->context, self->id, 0, &code);
    return checked(self->base.error, code, "CreateCommandQueue");
}

static kw_status take_queue(opencl_device *self, const kw_handles *handles)
{
    uint64_t properties;
    KW_TRY(CL(GetCommandQueueInfo, handles->queue, CL_QUEUE_CONTEXT, sizeof self->context, &self->context, NULL));
    if (self->context != handles->context) {
        return kw_fail(self->base.error, KW_INVALID, CL_INVALID_CONTEXT, "the queue belongs to another context");
    }
    KW_TRY(CL(GetCommandQueueInfo, handles->queue, CL_QUEUE_DEVICE, sizeof self->id, &self->id, NULL));
    KW_TRY(CL(GetCommandQueueInfo, handles->queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL));
    self->out_of_order = (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) != 0;
    KW_TRY(CL(RetainCommandQueue, handles->queue));
    self->queue = handles->queue;
    return KW_OK;
}

static kw_status describe(opencl_device *self)
{
    char vendor[KW_TEXT_BYTES];
    KW_TRY(get_identity(self->base.error, &self->cl, self->id, &self->base.identity));
    KW_TRY(get_text(self->base.error, &self->cl, self->id, CL_DEVICE_VENDOR, vendor));
    const int is_old_rusticl = strstr(vendor, "Mesa") && !strncmp(self->base.identity.driver, "22.", 3);
    self->understates_groups = is_old_rusticl || strstr(vendor, "NVIDIA");
    return CL(GetDeviceInfo, self->id, CL_DEVICE_LOCAL_MEM_SIZE, sizeof self->local_memory, &self->local_memory, NULL);
}

/* Ends `open` and `adopt`. */
static kw_status hand_over(opencl_device *self, kw_status status, kw_device **device)
{
    if (status == KW_OK) status = describe(self);
    if (status == KW_OK) {
        *device = &self->base;
    } else {
        opencl_close(&self->base);
    }
    return status;
}

static kw_status opencl_open(kw_driver *driver, uint32_t index, kw_device **device)
{
    const opencl_driver *const owner = (opencl_driver *)driver;
    KW_TRY(kw_check_index(driver, index));
    opencl_device *const self = kw_new(driver->error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = driver->error;
    self->cl = owner->cl;
    self->id = owner->devices[index];
    return hand_over(self, make_queue(self, owner->platforms[index]), device);
}

static kw_status opencl_adopt(kw_error *error, const kw_handles *handles, kw_device **device)
{
    cl_functions cl;
    KW_TRY(find_opencl(error, &cl));
    opencl_device *const self = kw_new(error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = error;
    self->cl = cl;
    return hand_over(self, take_queue(self, handles), device);
}

static void opencl_leave_thread(kw_device *device)
{
    (void)device;
}

static kw_status opencl_flush(kw_device *device)
{
    const opencl_device *const self = (opencl_device *)device;
    return CL(Flush, self->queue);
}

static kw_status opencl_finish(kw_device *device)
{
    const opencl_device *const self = (opencl_device *)device;
    return CL(Finish, self->queue);
}

/* Only an application's queue can be out of order. */
static kw_status keep_order(const opencl_device *self)
{
    return self->out_of_order ? CL(EnqueueBarrierWithWaitList, self->queue, 0, NULL, NULL) : KW_OK;
}

/* ---- Buffers ---- */

static void *memory_of(const kw_buffer *buffer)
{
    return buffer ? ((const opencl_buffer *)buffer)->memory : NULL;
}

/* Takes over one reference to the memory. */
static kw_status hold_memory(const opencl_device *self, void *memory, uint64_t size, kw_buffer **buffer)
{
    opencl_buffer *const own = kw_new(self->base.error, 1, sizeof *own);
    if (!own) {
        self->cl.ReleaseMemObject(memory);
        return KW_OUT_OF_MEMORY;
    }
    own->base.size = size;
    own->memory = memory;
    *buffer = &own->base;
    return KW_OK;
}

static kw_status opencl_allocate(kw_device *device, uint64_t size, kw_buffer **buffer)
{
    const opencl_device *const self = (opencl_device *)device;
    int32_t code;
    KW_TRY(kw_check_size(device->error, size));
    void *const memory = self->cl.CreateBuffer(self->context, CL_MEM_READ_WRITE, (size_t)size, NULL, &code);
    KW_TRY(checked(device->error, code, "CreateBuffer"));
    return hold_memory(self, memory, size, buffer);
}

static kw_status opencl_wrap(kw_device *device, uint64_t handle, uint64_t size, kw_buffer **buffer)
{
    const opencl_device *const self = (opencl_device *)device;
    void *const memory = (void *)(uintptr_t)handle;
    size_t own_size;
    (void)size;
    KW_TRY(CL(GetMemObjectInfo, memory, CL_MEM_SIZE, sizeof own_size, &own_size, NULL));
    KW_TRY(CL(RetainMemObject, memory));
    return hold_memory(self, memory, own_size, buffer);
}

static void opencl_free_buffer(kw_device *device, kw_buffer *buffer)
{
    const opencl_device *const self = (opencl_device *)device;
    if (buffer) CL(ReleaseMemObject, memory_of(buffer));
    free(buffer);
}

static kw_status opencl_write(kw_device *device, kw_buffer *buffer, uint64_t start, const void *data, size_t size)
{
    const opencl_device *const self = (opencl_device *)device;
    KW_TRY(kw_check_range(device->error, buffer, start, size));
    if (!size) return KW_OK;
    KW_TRY(keep_order(self));
    return CL(EnqueueWriteBuffer, self->queue, memory_of(buffer), 1, (size_t)start, size, data, 0, NULL, NULL);
}

static kw_status opencl_read(kw_device *device, kw_buffer *buffer, uint64_t start, void *data, size_t size)
{
    const opencl_device *const self = (opencl_device *)device;
    KW_TRY(kw_check_range(device->error, buffer, start, size));
    if (!size) return KW_OK;
    KW_TRY(keep_order(self));
    return CL(EnqueueReadBuffer, self->queue, memory_of(buffer), 1, (size_t)start, size, data, 0, NULL, NULL);
}

static kw_status opencl_copy(kw_device *device, kw_buffer *to, uint64_t to_start, kw_buffer *from, uint64_t from_start,
                             uint64_t size)
{
    const opencl_device *const self = (opencl_device *)device;
    KW_TRY(kw_check_copy(device->error, to, to_start, from, from_start, size));
    if (!size) return KW_OK;
    KW_TRY(keep_order(self));
    return CL(EnqueueCopyBuffer, self->queue, memory_of(from), memory_of(to), (size_t)from_start, (size_t)to_start,
              (size_t)size, 0, NULL, NULL);
}

/* ---- Programs ---- */

/* Starts a PTX comment that holds an instruction for Hopper, for which OpenCL's compiler has no target. */
static const char sm_90a_mark[] = "//sm_90a ";

static void drop_handle(const opencl_device *self, opencl_program *program)
{
    if (program->handle) CL(ReleaseProgram, program->handle);
    program->handle = NULL;
}

static kw_status compile(const opencl_device *self, const opencl_program *program)
{
    /* Without -w, some drivers print a count of warnings. */
    const int32_t code = self->cl.BuildProgram(program->handle, 1, &self->id, "-w", NULL, NULL);
    if (!code) return KW_OK;
    size_t size = 0;
    self->cl.GetProgramBuildInfo(program->handle, self->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *const log = calloc(size + 1, 1);
    if (log) self->cl.GetProgramBuildInfo(program->handle, self->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    kw_fail(self->base.error, KW_BUILD_FAILED, code, "%s", log && *log ? log : "the compiler gave no log");
    free(log);
    return KW_BUILD_FAILED;
}

static kw_status build_binary(const opencl_device *self, opencl_program *program, const void *binary, size_t size)
{
    const unsigned char *bytes = binary;
    int32_t code;
    drop_handle(self, program);
    program->handle = self->cl.CreateProgramWithBinary(self->context, 1, &self->id, &size, &bytes, NULL, &code);
    KW_TRY(checked(self->base.error, code, "CreateProgramWithBinary"));
    return compile(self, program);
}

/* A program has a place for each device of its context. Two zeros follow the binary, for `retarget`. */
static kw_status opencl_binary(kw_device *device, kw_program *program, kw_bytes *binary)
{
    const opencl_device *const self = (opencl_device *)device;
    void *const handle = ((opencl_program *)program)->handle, *ids[KW_MOST_DEVICES], *places[KW_MOST_DEVICES] = { 0 };
    size_t sizes[KW_MOST_DEVICES], listed, own = 0;
    KW_TRY(CL(GetProgramInfo, handle, CL_PROGRAM_DEVICES, sizeof ids, ids, &listed));
    KW_TRY(CL(GetProgramInfo, handle, CL_PROGRAM_BINARY_SIZES, sizeof sizes, sizes, NULL));
    while (own + 1 < listed / sizeof *ids && ids[own] != self->id) own++;
    if (!(places[own] = kw_new(device->error, sizes[own] + 2, 1))) return KW_OUT_OF_MEMORY;
    const kw_status status = sizes[own] ? CL(GetProgramInfo, handle, CL_PROGRAM_BINARIES, listed, places, NULL) : KW_OK;
    if (status == KW_OK) {
        *binary = (kw_bytes){ places[own], sizes[own] };
    } else {
        free(places[own]);
    }
    return status;
}

/* NVIDIA's binary is PTX text. This opens the marked comments, names the target sm_90a, and builds the result. */
static kw_status retarget(opencl_device *self, opencl_program *program)
{
    static const char target[] = ".target sm_90";
    kw_bytes ptx;
    KW_TRY(opencl_binary(&self->base, &program->base, &ptx));
    char *at = strstr(ptx.data, target);
    kw_status status;
    if (at) {
        at += strlen(target);
        memmove(at + 1, at, strlen(at));
        *at = 'a';
        while ((at = strstr(at, sm_90a_mark))) memset(at, ' ', strlen(sm_90a_mark));
        status = build_binary(self, program, ptx.data, ptx.size + 1);
    } else {
        status = kw_fail(self->base.error, KW_BUILD_FAILED, CL_INVALID_DEVICE, "the kernel needs a Hopper GPU");
    }
    free(ptx.data);
    return status;
}

static int has_sm_90a_mark(const kw_source *source)
{
    const size_t length = strlen(sm_90a_mark);
    for (size_t at = 0; at + length <= source->code_size; at++) {
        if (memcmp((const char *)source->code + at, sm_90a_mark, length) == 0) return 1;
    }
    return 0;
}

static kw_status build_program(opencl_device *self, const kw_source *source, opencl_program *program)
{
    const char *text = source->code;
    int32_t code;
    /* OpenCL would take a length of 0 to mean that the text has a terminator. */
    if (!source->code_size) return kw_fail(self->base.error, KW_BUILD_FAILED, CL_INVALID_VALUE, "the source is empty");
    if (!(program->name = kw_new(self->base.error, strlen(source->name) + 1, 1))) return KW_OUT_OF_MEMORY;
    strcpy(program->name, source->name);
    program->for_sm_90a = has_sm_90a_mark(source);
    if (source->binary_size && build_binary(self, program, source->binary, source->binary_size) == KW_OK) {
        program->base.from_binary = 1;
        return KW_OK;
    }
    drop_handle(self, program);
    program->handle = self->cl.CreateProgramWithSource(self->context, 1, &text, &source->code_size, &code);
    KW_TRY(checked(self->base.error, code, "CreateProgramWithSource"));
    KW_TRY(compile(self, program));
    return program->for_sm_90a ? retarget(self, program) : KW_OK;
}

static void opencl_free_program(kw_device *device, kw_program *program)
{
    opencl_program *const own = (opencl_program *)program;
    if (!own) return;
    drop_handle((opencl_device *)device, own);
    free(own->name);
    free(own);
}

static kw_status opencl_build(kw_device *device, const kw_source *source, kw_program **program)
{
    opencl_program *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    const kw_status status = build_program((opencl_device *)device, source, own);
    if (status == KW_OK) {
        *program = &own->base;
    } else {
        opencl_free_program(device, &own->base);
    }
    return status;
}

/* ---- Chains ---- */

static kw_status check_kernel(const opencl_device *self, const kw_launch *launch, void *kernel)
{
    /* Some drivers count a few bytes of their own. */
    enum { SLACK = 16 };
    const opencl_program *const program = (opencl_program *)launch->program;
    const uint64_t items = (uint64_t)launch->local[0] * launch->local[1] * launch->local[2];
    uint32_t parameters;
    uint64_t needed;
    size_t most;
    KW_TRY(CL(GetKernelInfo, kernel, CL_KERNEL_NUM_ARGS, sizeof parameters, &parameters, NULL));
    KW_TRY(CL(GetKernelWorkGroupInfo, kernel, self->id, CL_KERNEL_LOCAL_MEM_SIZE, sizeof needed, &needed, NULL));
    KW_TRY(CL(GetKernelWorkGroupInfo, kernel, self->id, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL));
    if (parameters != launch->argument_count) {
        return kw_fail(self->base.error, KW_BUILD_FAILED, CL_INVALID_KERNEL_ARGS,
                       "%s has %" PRIu32 " parameters, and is called with %" PRIu32, program->name, parameters,
                       launch->argument_count);
    }
    /* PoCL would end the process. For sm_90a there is more than the device reports, and the assembler has checked. */
    if (needed > self->local_memory + SLACK && !program->for_sm_90a) {
        return kw_fail(self->base.error, KW_OVER_LIMIT, CL_OUT_OF_RESOURCES,
                       "%s needs %" PRIu64 " bytes of local memory, of %" PRIu64, program->name, needed,
                       self->local_memory);
    }
    if (items <= most || self->understates_groups) return KW_OK;
    return kw_fail(self->base.error, KW_OVER_LIMIT, CL_INVALID_WORK_GROUP_SIZE,
                   "%s has groups of %" PRIu64 " work-items, and the driver allows it %zu", program->name, items, most);
}

static void drop_view(const opencl_device *self, opencl_view *view)
{
    /* PoCL does not keep an image alive for the launches that are waiting to use it. */
    if (view->image && !self->base.identity.is_gpu) CL(Finish, self->queue);
    if (view->image) CL(ReleaseMemObject, view->image);
    if (view->part) CL(ReleaseMemObject, view->part);
    view->image = view->part = NULL;
}

static kw_status set_memory(const opencl_device *self, void *kernel, uint32_t position, const kw_argument *argument,
                            opencl_view *view)
{
    void *memory = memory_of(argument->buffer);
    int32_t code;
    drop_view(self, view);
    if (argument->start) {
        const size_t region[] = { (size_t)argument->start, (size_t)argument->size };
        memory = view->part = self->cl.CreateSubBuffer(memory, 0, CL_BUFFER_CREATE_TYPE_REGION, region, &code);
        KW_TRY(checked(self->base.error, code, "CreateSubBuffer"));
    }
    if (argument->kind == KW_TEXELS) {
        const cl_image_format format = { CL_RGBA, argument->width == 2 ? CL_HALF_FLOAT : CL_FLOAT };
        const size_t texels = (size_t)argument->size / (4 * argument->width);
        const cl_image_desc shape = { .type = CL_MEM_OBJECT_IMAGE1D_BUFFER, .width = texels, .buffer = memory };
        memory = view->image = self->cl.CreateImage(self->context, CL_MEM_READ_ONLY, &format, &shape, NULL, &code);
        KW_TRY(checked(self->base.error, code, "CreateImage"));
    }
    return CL(SetKernelArg, kernel, position, sizeof memory, &memory);
}

static kw_status set_arguments(const opencl_device *self, const kw_launch *launch, opencl_step *step)
{
    step->bound = 0;
    for (uint32_t i = 0; i < launch->argument_count; i++) {
        const kw_argument *const argument = &launch->arguments[i];
        const uint32_t narrow = (uint32_t)argument->value;
        const void *const integer = argument->width == 4 ? (const void *)&narrow : &argument->value;
        KW_TRY(argument->kind == KW_INTEGER ? CL(SetKernelArg, step->kernel, i, argument->width, integer)
                                            : set_memory(self, step->kernel, i, argument, &step->views[i]));
    }
    step->bound = 1;
    return KW_OK;
}

static kw_status make_step(const opencl_device *self, const kw_launch *launch, opencl_step *step)
{
    const opencl_program *const program = (opencl_program *)launch->program;
    int32_t code;
    if (!(step->views = kw_new(self->base.error, launch->argument_count, sizeof *step->views))) return KW_OUT_OF_MEMORY;
    step->kernel = self->cl.CreateKernel(program->handle, program->name, &code);
    if (code == CL_INVALID_KERNEL_NAME) {
        return kw_fail(self->base.error, KW_BUILD_FAILED, code, "the program has no kernel named %s", program->name);
    }
    KW_TRY(checked(self->base.error, code, "CreateKernel"));
    KW_TRY(check_kernel(self, launch, step->kernel));
    return set_arguments(self, launch, step);
}

static void opencl_free_chain(kw_device *device, kw_chain *chain)
{
    const opencl_device *const self = (opencl_device *)device;
    opencl_chain *const own = (opencl_chain *)chain;
    if (!own) return;
    for (uint32_t i = 0; i < chain->length; i++) {
        opencl_step *const step = &own->steps[i];
        if (step->kernel) CL(ReleaseKernel, step->kernel);
        for (uint32_t at = 0; step->views && at < own->launches[i].argument_count; at++) {
            drop_view(self, &step->views[at]);
        }
        free(step->views);
    }
    free(own->steps);
    free(own->launches);
    free(own);
}

static kw_status fill_chain(const opencl_device *self, const kw_launch *launches, uint32_t count, opencl_chain *chain)
{
    KW_TRY(kw_copy_launches(self->base.error, launches, count, &chain->launches));
    if (!(chain->steps = kw_new(self->base.error, count, sizeof *chain->steps))) return KW_OUT_OF_MEMORY;
    chain->base.length = count;
    for (uint32_t i = 0; i < count; i++) KW_TRY(make_step(self, &chain->launches[i], &chain->steps[i]));
    return KW_OK;
}

static kw_status opencl_record(kw_device *device, const kw_launch *launches, uint32_t count, kw_chain **chain)
{
    opencl_chain *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    const kw_status status = fill_chain((opencl_device *)device, launches, count, own);
    if (status == KW_OK) {
        *chain = &own->base;
    } else {
        opencl_free_chain(device, &own->base);
    }
    return status;
}

static kw_status opencl_bind(kw_device *device, kw_chain *chain, uint32_t launch, const kw_argument *arguments)
{
    opencl_chain *const own = (opencl_chain *)chain;
    KW_TRY(kw_replace_arguments(device->error, own->launches, chain->length, launch, arguments));
    return set_arguments((opencl_device *)device, &own->launches[launch], &own->steps[launch]);
}

static kw_status enqueue(const opencl_device *self, const kw_launch *launch, const opencl_step *step)
{
    const size_t grid[] = { (size_t)launch->grid[0], (size_t)launch->grid[1], (size_t)launch->grid[2] };
    const size_t local[] = { launch->local[0], launch->local[1], launch->local[2] };
    if (!step->bound) return kw_fail(self->base.error, KW_INVALID, CL_INVALID_KERNEL_ARGS, "a launch failed to bind");
    if (kw_is_empty(launch)) return KW_OK;
    return CL(EnqueueNDRangeKernel, self->queue, step->kernel, launch->axes, NULL, grid, local[0] ? local : NULL, 0,
              NULL, NULL);
}

static kw_status opencl_replay(kw_device *device, kw_chain *chain)
{
    const opencl_device *const self = (opencl_device *)device;
    const opencl_chain *const own = (opencl_chain *)chain;
    for (uint32_t i = 0; i < chain->length; i++) {
        if (i == 0 || own->launches[i].barrier) KW_TRY(keep_order(self));
        KW_TRY(enqueue(self, &own->launches[i], &own->steps[i]));
        if (own->launches[i].flush) KW_TRY(opencl_flush(device));
    }
    return keep_order(self);
}

static kw_status opencl_time(kw_device *device, kw_chain *chain, uint32_t repeats, double *seconds)
{
    return kw_time_by_clock(kw_opencl(), device, chain, repeats, seconds);
}

const kw_api *kw_opencl(void)
{
    static const kw_api api = {
        .name = "opencl",
        .load = opencl_load,
        .unload = opencl_unload,
        .identify = opencl_identify,
        .ask = opencl_ask,
        .open = opencl_open,
        .adopt = opencl_adopt,
        .close = opencl_close,
        .leave_thread = opencl_leave_thread,
        .allocate = opencl_allocate,
        .wrap = opencl_wrap,
        .free_buffer = opencl_free_buffer,
        .write = opencl_write,
        .read = opencl_read,
        .copy = opencl_copy,
        .build = opencl_build,
        .binary = opencl_binary,
        .free_program = opencl_free_program,
        .record = opencl_record,
        .bind = opencl_bind,
        .replay = opencl_replay,
        .time = opencl_time,
        .free_chain = opencl_free_chain,
        .flush = opencl_flush,
        .finish = opencl_finish,
    };
    return &api;
}
