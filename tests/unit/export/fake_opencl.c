/* A driver that computes nothing. It prints each call, fails the one that FAIL_AT numbers, and at exit prints how many
 * references are still held. Its first platform is broken; its second has " Some CPU ", "Small GPU" and "Large GPU".
 * The variables that `setting` reads change what it answers. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct object { int references; size_t number; void *parent; char text[32]; };
static struct object objects[1024];
static int made, calls;

static const char *setting(const char *name, const char *usual)
{
    return getenv(name) ? getenv(name) : usual;
}

static void count_references(void)
{
    int held = 0;
    for (int i = 0; i < made; i++) held += objects[i].references;
    printf("held %d\n", held);
}

static int fails(const char *name)
{
    if (calls++ == 0) atexit(count_references);
    const int failing = getenv("FAIL_AT") && atoi(getenv("FAIL_AT")) == calls;
    printf("%s%s\n", name, failing ? " FAILED" : "");
    return failing;
}

static void *create(const char *name, size_t number, void *parent, cl_int *status)
{
    *status = fails(name) ? CL_OUT_OF_RESOURCES : CL_SUCCESS;
    if (*status) return NULL;
    objects[made] = (struct object){ 1, number, parent, "" };
    return &objects[made++];
}

static cl_int count(const char *name, void *handle, int change)
{
    struct object *object = handle;
    const int failing = fails(name);
    if (object->references <= 0) abort();
    if (!failing || change < 0) object->references += change;
    return failing ? CL_OUT_OF_RESOURCES : CL_SUCCESS;
}

#define CALL if (fails(__func__)) return CL_OUT_OF_RESOURCES
#define ANSWER(type, answer) return *(type *)value = (type)(answer), CL_SUCCESS
#define COUNTS(name, type, change) cl_int name(type handle) { return count(#name, handle, change); }
#define QUERY(name, type, kind) cl_int name(type handle, kind what, size_t size, void *value, size_t *needed)
#define OWN ((struct object *)handle)

COUNTS(clRetainCommandQueue, cl_command_queue, 1)
COUNTS(clRetainMemObject, cl_mem, 1)
COUNTS(clReleaseCommandQueue, cl_command_queue, -1)
COUNTS(clReleaseMemObject, cl_mem, -1)
COUNTS(clReleaseContext, cl_context, -1)
COUNTS(clReleaseProgram, cl_program, -1)
COUNTS(clReleaseKernel, cl_kernel, -1)
COUNTS(clFinish, cl_command_queue, 0)
COUNTS(clFlush, cl_command_queue, 0)

cl_int clGetPlatformIDs(cl_uint most, cl_platform_id *ids, cl_uint *listed)
{
    for (uintptr_t i = 0; i < 2 && ids; i++) ids[i] = (cl_platform_id)i;
    return *listed = 2, CL_SUCCESS;
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint most, cl_device_id *ids, cl_uint *listed)
{
    if (!platform) return CL_OUT_OF_HOST_MEMORY;
    for (uintptr_t i = 0; i < 3; i++) ids[i] = (cl_device_id)i;
    return *listed = 3, CL_SUCCESS;
}

QUERY(clGetDeviceInfo, cl_device_id, cl_device_info)
{
    static const char *const names[] = { " Some CPU ", "Small GPU", "Large GPU" };
    if (what == CL_DEVICE_TYPE) ANSWER(cl_device_type, handle ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_CPU);
    if (what == CL_DEVICE_LOCAL_MEM_SIZE) {
        CALL;
        ANSWER(cl_ulong, 1024);
    }
    const char *const text = what == CL_DEVICE_NAME      ? names[(uintptr_t)handle]
                             : what == CL_DEVICE_VERSION ? setting("VERSION", "OpenCL 1.2")
                                                         : setting("DRIVER", "1");
    if (needed) *needed = strlen(text) + 1;
    if (value) strcpy(value, text);
    return CL_SUCCESS;
}

/* A program's binary is the start of its source. */
QUERY(clGetProgramInfo, cl_program, cl_program_info)
{
    if (what == CL_PROGRAM_BINARY_SIZES) ANSWER(size_t, sizeof OWN->text);
    if (what == CL_PROGRAM_BINARIES) memcpy(*(void **)value, OWN->text, sizeof OWN->text);
    if (needed) *needed = sizeof(void *);
    return CL_SUCCESS;
}

QUERY(clGetKernelInfo, cl_kernel, cl_kernel_info)
{
    CALL;
    ANSWER(cl_uint, OWN->number);
}

QUERY(clGetCommandQueueInfo, cl_command_queue, cl_command_queue_info)
{
    CALL;
    if (what == CL_QUEUE_CONTEXT) ANSWER(cl_context, OWN->parent);
    if (what == CL_QUEUE_DEVICE) ANSWER(cl_device_id, NULL);
    ANSWER(cl_command_queue_properties, OWN->number);
}

QUERY(clGetMemObjectInfo, cl_mem, cl_mem_info)
{
    CALL;
    if (!handle) return CL_INVALID_MEM_OBJECT;
    ANSWER(size_t, OWN->number);
}

cl_int clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id device, cl_kernel_work_group_info what, size_t size,
                                void *value, size_t *needed)
{
    CALL;
    if (what == CL_KERNEL_WORK_GROUP_SIZE) ANSWER(size_t, atoi(setting("KERNEL_LIMIT", "64")));
    ANSWER(cl_ulong, atoi(setting("LOCAL_BYTES", "0")));
}

cl_int clGetProgramBuildInfo(cl_program program, cl_device_id device, cl_program_build_info what, size_t size,
                             void *value, size_t *needed)
{
    static const char text[] = "the compiler's words";
    if (needed) *needed = sizeof text;
    if (value) memcpy(value, text, size);
    return CL_SUCCESS;
}

cl_context clCreateContext(const cl_context_properties *properties, cl_uint n, const cl_device_id *devices,
                           void(CL_CALLBACK *notify)(const char *, const void *, size_t, void *), void *data, cl_int *status)
{
    return create(__func__, 0, NULL, status);
}

cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id device, cl_command_queue_properties properties,
                                      cl_int *status)
{
    return create(__func__, properties, context, status);
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void *host, cl_int *status)
{
    return create(__func__, size, context, status);
}

cl_program clCreateProgramWithSource(cl_context context, cl_uint n, const char **lines, const size_t *sizes, cl_int *status)
{
    if (getenv("SHOW_SOURCE")) fwrite(lines[0], 1, sizes[0], stderr);
    void *const handle = create(__func__, 0, context, status);
    if (handle) snprintf(OWN->text, sizeof OWN->text, "%.*s", (int)sizes[0], lines[0]);
    return handle;
}

/* Like some real drivers, it does not survive a damaged binary. */
cl_program clCreateProgramWithBinary(cl_context context, cl_uint n, const cl_device_id *devices, const size_t *sizes,
                                     const unsigned char **binaries, cl_int *statuses, cl_int *status)
{
    if (getenv("REFUSE_BINARIES")) return *status = CL_INVALID_BINARY, NULL;
    void *const handle = create(__func__, 0, context, status);
    if (sizes[0] != sizeof OWN->text || binaries[0][0] < '0' || binaries[0][0] > '9' || binaries[0][1] != ' ') abort();
    if (handle) memcpy(OWN->text, binaries[0], sizes[0]);
    return handle;
}

/* A source starts with the number of its kernel's parameters. */
cl_kernel clCreateKernel(cl_program handle, const char *name, cl_int *status)
{
    return create(__func__, (size_t)atoi(OWN->text), (void *)name, status);
}

cl_int clBuildProgram(cl_program handle, cl_uint n, const cl_device_id *devices, const char *options,
                      void(CL_CALLBACK *notify)(cl_program, void *), void *data)
{
    CALL;
    return strstr(OWN->text, setting("DOES_NOT_BUILD", "nothing")) ? CL_BUILD_PROGRAM_FAILURE : CL_SUCCESS;
}

cl_int clSetKernelArg(cl_kernel kernel, cl_uint position, size_t size, const void *value)
{
    CALL;
    return CL_SUCCESS;
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel handle, cl_uint axes, const size_t *offset,
                              const size_t *grid, const size_t *local, cl_uint n, const cl_event *waits, cl_event *event)
{
    CALL;
    if (strcmp(OWN->parent, setting("DOES_NOT_LAUNCH", "")) == 0) return CL_OUT_OF_RESOURCES;
    printf("> %s\n", (const char *)OWN->parent);
    return CL_SUCCESS;
}

cl_int clEnqueueBarrierWithWaitList(cl_command_queue queue, cl_uint n, const cl_event *waits, cl_event *event)
{
    CALL;
    printf("> barrier\n");
    return CL_SUCCESS;
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem memory, cl_bool blocking, size_t offset, size_t size,
                           void *host, cl_uint n, const cl_event *waits, cl_event *event)
{
    CALL;
    return CL_SUCCESS;
}

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem memory, cl_bool blocking, size_t offset, size_t size,
                            const void *host, cl_uint n, const cl_event *waits, cl_event *event)
{
    CALL;
    return CL_SUCCESS;
}

/* The runtime looks these up, and the sample plan never needs them. */
#define UNUSED(name) void unused_##name(void) __asm__(#name); void unused_##name(void) { abort(); }
UNUSED(clGetPlatformInfo)
UNUSED(clCreateSubBuffer)
UNUSED(clCreateImage)
UNUSED(clEnqueueCopyBuffer)
