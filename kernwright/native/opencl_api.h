/* The part of OpenCL 1.2 that the runtime uses. The NDK has no OpenCL headers. */
#ifndef KERNWRIGHT_OPENCL_API_H
#define KERNWRIGHT_OPENCL_API_H

#include "driver.h"

enum {
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_RESOURCES = -5,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_MEM_COPY_OVERLAP = -8,
    CL_BUILD_PROGRAM_FAILURE = -11,
    CL_INVALID_VALUE = -30,
    CL_INVALID_DEVICE = -33,
    CL_INVALID_CONTEXT = -34,
    CL_INVALID_IMAGE_SIZE = -40,
    CL_INVALID_KERNEL_NAME = -46,
    CL_INVALID_KERNEL_ARGS = -52,
    CL_INVALID_WORK_GROUP_SIZE = -54,
    CL_INVALID_WORK_ITEM_SIZE = -55,
    CL_INVALID_BUFFER_SIZE = -61,
    CL_PLATFORM_NOT_FOUND_KHR = -1001,

    CL_DEVICE_TYPE_GPU = 0x4,
    CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 0x1,
    CL_MEM_READ_WRITE = 0x1,
    CL_MEM_READ_ONLY = 0x4,

    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DEVICE_VENDOR = 0x102C,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_VERSION = 0x102F,
    CL_CONTEXT_PLATFORM = 0x1084,
    CL_QUEUE_CONTEXT = 0x1090,
    CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_RGBA = 0x10B5,
    CL_HALF_FLOAT = 0x10DD,
    CL_FLOAT = 0x10DE,
    CL_MEM_OBJECT_IMAGE1D_BUFFER = 0x10F6,
    CL_MEM_SIZE = 0x1102,
    CL_PROGRAM_DEVICES = 0x1163,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_NUM_ARGS = 0x1191,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2,
    CL_BUFFER_CREATE_TYPE_REGION = 0x1220
};
#define CL_DEVICE_TYPE_ALL 0xFFFFFFFFu

typedef struct {
    uint32_t order, type;
} cl_image_format;

typedef struct {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    void *buffer;
} cl_image_desc;

/* Every handle is a void pointer here. */
#define KW_CL_FUNCTIONS(X) \
    X(int32_t, GetPlatformIDs, (uint32_t, void **, uint32_t *)) \
    X(int32_t, GetPlatformInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, GetDeviceIDs, (void *, uint64_t, uint32_t, void **, uint32_t *)) \
    X(int32_t, GetDeviceInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    X(void *, CreateContext, (const intptr_t *, uint32_t, void *const *, kw_function, void *, int32_t *)) \
    X(int32_t, ReleaseContext, (void *)) \
    X(void *, CreateCommandQueue, (void *, void *, uint64_t, int32_t *)) \
    X(int32_t, GetCommandQueueInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, RetainCommandQueue, (void *)) \
    X(int32_t, ReleaseCommandQueue, (void *)) \
    X(void *, CreateBuffer, (void *, uint64_t, size_t, void *, int32_t *)) \
    X(void *, CreateSubBuffer, (void *, uint64_t, uint32_t, const void *, int32_t *)) \
    X(void *, CreateImage, (void *, uint64_t, const cl_image_format *, const cl_image_desc *, void *, int32_t *)) \
    X(int32_t, GetMemObjectInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, RetainMemObject, (void *)) \
    X(int32_t, ReleaseMemObject, (void *)) \
    X(void *, CreateProgramWithSource, (void *, uint32_t, const char **, const size_t *, int32_t *)) \
    X(void *, CreateProgramWithBinary, \
      (void *, uint32_t, void *const *, const size_t *, const unsigned char **, int32_t *, int32_t *)) \
    X(int32_t, BuildProgram, (void *, uint32_t, void *const *, const char *, kw_function, void *)) \
    X(int32_t, GetProgramInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, GetProgramBuildInfo, (void *, void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, ReleaseProgram, (void *)) \
    X(void *, CreateKernel, (void *, const char *, int32_t *)) \
    X(int32_t, GetKernelInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, GetKernelWorkGroupInfo, (void *, void *, uint32_t, size_t, void *, size_t *)) \
    X(int32_t, SetKernelArg, (void *, uint32_t, size_t, const void *)) \
    X(int32_t, ReleaseKernel, (void *)) \
    X(int32_t, EnqueueWriteBuffer, (void *, void *, uint32_t, size_t, size_t, const void *, uint32_t, void *, void *)) \
    X(int32_t, EnqueueReadBuffer, (void *, void *, uint32_t, size_t, size_t, void *, uint32_t, void *, void *)) \
    X(int32_t, EnqueueCopyBuffer, (void *, void *, void *, size_t, size_t, size_t, uint32_t, void *, void *)) \
    X(int32_t, EnqueueNDRangeKernel, \
      (void *, void *, uint32_t, const size_t *, const size_t *, const size_t *, uint32_t, void *, void *)) \
    X(int32_t, EnqueueBarrierWithWaitList, (void *, uint32_t, void *, void *)) \
    X(int32_t, Flush, (void *)) \
    X(int32_t, Finish, (void *))

typedef struct {
    KW_CL_FUNCTIONS(KW_FUNCTION_POINTER)
} cl_functions;

#endif
