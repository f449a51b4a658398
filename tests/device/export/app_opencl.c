/* An application written against the header of release 0.1: app_opencl IN.bin OUT.bin */
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include "net.h"

#include "app.h"

int main(int argc, char **argv)
{
    cl_platform_id platform;
    cl_device_id device;
    cl_int status;
    net_instance *net;
    char *log;
    CHECK(argc == 3 && sizeof NET_DEVICE_NAME > 1);
    CHECK(clGetPlatformIDs(1, &platform, NULL) == CL_SUCCESS);
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, &status);

    cl_int (*const create)(cl_context, cl_command_queue, net_instance **, char **) = net_create;
    cl_int (*const run)(net_instance *, cl_mem, cl_mem) = net_run;
    cl_int (*const destroy)(net_instance *) = net_destroy;
    CHECK(create(context, queue, &net, &log) == CL_SUCCESS && !log);
    void *const x = read_file(argv[1], NET_INPUT_0_BYTES), *const y = malloc(NET_OUTPUT_0_BYTES);
    for (int turn = 0; turn < 2; turn++) {
        cl_mem input = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, NET_INPUT_0_BYTES, x, &status);
        cl_mem output = clCreateBuffer(context, CL_MEM_READ_WRITE, NET_OUTPUT_0_BYTES, NULL, &status);
        CHECK(run(net, input, output) == CL_SUCCESS);
        CHECK(clEnqueueReadBuffer(queue, output, CL_TRUE, 0, NET_OUTPUT_0_BYTES, y, 0, NULL, NULL) == CL_SUCCESS);
        clReleaseMemObject(input);
        clReleaseMemObject(output);
    }
    write_file(argv[2], y, NET_OUTPUT_0_BYTES);
    return destroy(net);
}
