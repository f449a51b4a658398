/* What an export says of itself. Kernwright writes these tables, and instance.c runs them. */
#ifndef KERNWRIGHT_PLAN_H
#define KERNWRIGHT_PLAN_H

#include "../driver.h"

/* One of the caller's tensors. */
typedef struct {
    uint64_t bytes;
    int constant; /* It is packed when it is first seen. */
    int in_place; /* It may be an output's buffer. */
} kw_plan_tensor;

/* The first buffers of every variant are the caller's tensors. */
typedef struct {
    uint64_t bytes;
    const void *table; /* Its content, or NULL. */
    int is_weights;
    uint64_t file_offset, checksum;
} kw_plan_buffer;

/* Text comes in lines, because C limits the length of a string. */
typedef struct {
    const char *const *lines;
    size_t line_count;
    kw_source source;
} kw_plan_kernel;

/* As kw_argument, with the buffer's index. */
typedef struct {
    kw_kind kind;
    uint32_t buffer;
    uint64_t start, size;
    uint32_t width;
    int64_t value;
} kw_plan_argument;

typedef struct {
    uint32_t kernel;
    const kw_plan_argument *arguments;
    kw_launch launch; /* All but the program and the arguments. */
} kw_plan_launch;

/* The kernels for one device. */
typedef struct {
    const char *title;
    /* It is for a device of this name whose version has `model` in it. The safe default has no name. */
    const char *device, *model;
    uint64_t digest; /* Of its kernels and their launches. */
    const kw_plan_buffer *buffers;
    const kw_plan_kernel *kernels;
    const kw_plan_launch *launches;
    uint32_t buffer_count, kernel_count, launch_count;
    uint32_t packing_count; /* So many of the first launches read only constants. */
} kw_variant;

typedef struct {
    const char *name;
    const kw_api *(*api)(void);
    const kw_plan_tensor *tensors; /* The inputs, and then the outputs. */
    uint32_t input_count, tensor_count;
    const kw_variant *variants; /* The safe default, if there is one, is the last. */
    uint32_t variant_count;
    uint64_t weights_bytes;
    const unsigned char *built_in_weights; /* Or NULL. */
    /* A user's own kernel is never run on data that the user did not give: on zeros it might loop for ever. */
    int runs_on_zeros;
} kw_library;

/* As the options in the library's header. */
typedef struct {
    const char *cache_folder, *weights_file;
    const void *weights;
    size_t weights_bytes;
    const char *device;
    int safe_default;
} kw_options;

#endif
