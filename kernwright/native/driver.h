/* What opencl.c, vulkan.c and gles.c have in common. Programs that use the runtime need only runtime.h. */
#ifndef KERNWRIGHT_DRIVER_H
#define KERNWRIGHT_DRIVER_H

#include "runtime.h"

#define KW_COUNT(array) (sizeof(array) / sizeof *(array))

#define KW_TRY(call) \
    do { \
        const kw_status tried = (call); \
        if (tried != KW_OK) return tried; \
    } while (0)

/* An API lists its functions once, as X(result, name, parameters). These make a structure and its names of that. */
#define KW_FUNCTION_POINTER(result, name, parameters) result(*name) parameters;
#define KW_FUNCTION_NAME(result, name, parameters) #name,

typedef void (*kw_function)(void);
typedef kw_function (*kw_finder)(void *context, const char *name);

/* A kw_finder for a handle from dlopen. */
KW_LINKAGE kw_function kw_symbol(void *library, const char *name);
/* The first of the libraries that loads, or NULL. Drivers are never unloaded, since their threads may outlive us. */
KW_LINKAGE void *kw_open_library(const char *const *names, size_t count);
/* Fills in a structure of function pointers, and returns the first name that was not found, or NULL. */
KW_LINKAGE const char *kw_find_functions(void *table, const char *prefix, const char *const *names, size_t count,
                                         kw_finder find, void *context);

/* Zeroed memory, or NULL with the error filled in. */
KW_LINKAGE void *kw_new(kw_error *error, size_t count, size_t size);
KW_LINKAGE kw_status kw_copy_bytes(kw_error *error, const void *data, size_t size, kw_bytes *copy);
/* Copies text into a field of kw_identity, without the spaces around it. */
KW_LINKAGE void kw_set_text(char *field, const char *text);

KW_LINKAGE kw_status kw_check_index(const kw_driver *driver, uint32_t index);
KW_LINKAGE kw_status kw_check_size(kw_error *error, uint64_t size);
KW_LINKAGE kw_status kw_check_range(kw_error *error, const kw_buffer *buffer, uint64_t start, uint64_t size);
KW_LINKAGE kw_status kw_check_copy(kw_error *error, const kw_buffer *to, uint64_t to_start, const kw_buffer *from,
                                   uint64_t from_start, uint64_t size);

/* Checks the launches, and copies them and their arguments into one block for free(). Unused axes get size 1. */
KW_LINKAGE kw_status kw_copy_launches(kw_error *error, const kw_launch *launches, uint32_t count, kw_launch **copy);
/* Checks other arguments for one of the launches in such a copy, and puts them in place of its own. */
KW_LINKAGE kw_status kw_replace_arguments(kw_error *error, kw_launch *launches, uint32_t count, uint32_t index,
                                          const kw_argument *arguments);
KW_LINKAGE uint32_t kw_count_arguments(const kw_launch *launch, kw_kind kind);
KW_LINKAGE int kw_is_empty(const kw_launch *launch);

/* What a device that runs shaders allows a launch. */
typedef struct {
    uint64_t buffer_alignment, texel_alignment, most_buffer_bytes, most_texels;
    uint32_t most_groups[3];
} kw_shader_limits;

/* A driver checks few of these things, and may crash. `local` is the size that the shader declares. */
KW_LINKAGE kw_status kw_check_dispatch(kw_error *error, const kw_shader_limits *limits, const kw_launch *launch,
                                       const uint32_t *local);

/* The `time` of an API that has no better clock than the processor's. */
KW_LINKAGE kw_status kw_time_by_clock(const kw_api *api, kw_device *device, kw_chain *chain, uint32_t repeats,
                                      double *seconds);

#endif
