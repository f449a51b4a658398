/* A driver that computes nothing. It prints each call, fails the one that FAIL_AT numbers, and at exit prints how many
 * references are still held. Its first platform is broken; its second has "Small GPU", " Some CPU " and "Large GPU". */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct object { int references; size_t number; void *parent; };
static struct object objects[256];
static int made, calls;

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
    objects[made] = (struct object){ 1, number, parent };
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

cl_int clGetPlatformIDs(cl_uint most, cl_platform_id *ids, cl_uint *listed)
{
    for (uintptr_t i = 0; i < 2; i++) ids[i] = (cl_platform_id)i;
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
    static const char *const names[] = { "Small GPU", " Some CPU ", "Large GPU" };
    static const cl_uint units[] = { 2, 64, 8 };
    const uintptr_t i = (uintptr_t)handle;
    if (what == CL_DEVICE_NAME) return strcpy(value, names[i]), CL_SUCCESS;
    if (what == CL_DEVICE_TYPE) ANSWER(cl_device_type, i == 1 ? CL_DEVICE_TYPE_CPU : CL_DEVICE_TYPE_GPU);
    if (what == CL_DEVICE_MAX_COMPUTE_UNITS) ANSWER(cl_uint, units[i]);
    CALL;
    ANSWER(cl_ulong, 1024);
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
    ANSWER(cl_ulong, getenv("LOCAL_BYTES") ? atoi(getenv("LOCAL_BYTES")) : 0);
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
    for (cl_uint i = 0; i < n && getenv("SHOW_SOURCE"); i++) fputs(lines[i], stderr);
    return create(__func__, 0, context, status);
}

cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *status)
{
    return create(__func__, 0, (void *)name, status);
}

cl_int clBuildProgram(cl_program program, cl_uint n, const cl_device_id *devices, const char *options,
                      void(CL_CALLBACK *notify)(cl_program, void *), void *data)
{
    CALL;
    return CL_SUCCESS;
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
