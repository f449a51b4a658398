// Uses the sample library as an application would, from C++. With an argument, its queue is out of order.
#include <cstdio>
#include <cstdlib>

#include "sample.h"

static void report(const char *step, cl_int status) { std::printf("> %s %d\n", step, status); }

int main(int argc, char **)
{
    cl_int status = CL_SUCCESS;
    cl_context context = clCreateContext(nullptr, 0, nullptr, nullptr, nullptr, &status);
    cl_command_queue queue =
        clCreateCommandQueue(context, nullptr, argc > 1 ? CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE : 0, &status);
    const size_t sizes[] = {SAMPLE_INPUT_X_BYTES, SAMPLE_INPUT_NEW_0_BYTES, SAMPLE_OUTPUT_Y_BYTES, 32, 31};
    cl_mem memory[5];
    for (int i = 0; i < 5; i++) memory[i] = clCreateBuffer(context, CL_MEM_READ_WRITE, sizes[i], nullptr, &status);
    const cl_mem x = memory[0], weights = memory[1], y = memory[2], other = memory[3], small = memory[4];

    sample_instance *instance;
    report("foreign", sample_create(nullptr, queue, &instance, nullptr));
    report("create", sample_create(context, queue, &instance, nullptr));
    report("first", sample_run(instance, x, weights, y));
    report("again", sample_run(instance, other, weights, y));
    report("in-place", sample_run(instance, y, weights, y));
    report("repacked", sample_run(instance, x, other, y));
    report("small", sample_run(instance, x, other, small));
    report("null", sample_run(instance, nullptr, other, y));
    report("overlap", sample_run(instance, x, y, y));
    report("uncreated", sample_run(nullptr, x, weights, y));
    report("destroy", sample_destroy(instance) | sample_destroy(nullptr));

    for (cl_mem each : memory) clReleaseMemObject(each);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
}
