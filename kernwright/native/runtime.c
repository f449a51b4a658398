/* The parts of the runtime that do not depend on the API. */
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE
#endif

#include "driver.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

double kw_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

kw_status kw_fail(kw_error *error, kw_status status, int32_t code, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    error->code = code;
    return error->status = status;
}

/* ---- Loading drivers ---- */

kw_function kw_symbol(void *library, const char *name)
{
    /* ISO C has no cast from the address of an object to that of a function. */
    void *const address = dlsym(library, name);
    kw_function function;
    memcpy(&function, &address, sizeof function);
    return function;
}

void *kw_open_library(const char *const *names, size_t count)
{
    void *library = NULL;
    for (size_t i = 0; !library && i < count; i++) library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    return library;
}

const char *kw_find_functions(void *table, const char *prefix, const char *const *names, size_t count, kw_finder find,
                              void *context)
{
    const char *missing = NULL;
    for (size_t i = 0; i < count; i++) {
        char name[KW_TEXT_BYTES];
        snprintf(name, sizeof name, "%s%s", prefix, names[i]);
        const kw_function function = find(context, name);
        memcpy((char *)table + i * sizeof function, &function, sizeof function);
        if (!function && !missing) missing = names[i];
    }
    return missing;
}

/* ---- Host memory ---- */

void *kw_new(kw_error *error, size_t count, size_t size)
{
    void *const memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory) kw_fail(error, KW_OUT_OF_MEMORY, 0, "the host is out of memory");
    return memory;
}

kw_status kw_copy_bytes(kw_error *error, const void *data, size_t size, kw_bytes *copy)
{
    if (!(copy->data = kw_new(error, size, 1))) return KW_OUT_OF_MEMORY;
    memcpy(copy->data, data, copy->size = size);
    return KW_OK;
}

void kw_set_text(char *field, const char *text)
{
    text += strspn(text, " ");
    size_t length = strlen(text);
    if (length >= KW_TEXT_BYTES) length = KW_TEXT_BYTES - 1;
    while (length > 0 && text[length - 1] == ' ') length--;
    memcpy(field, text, length);
    field[length] = '\0';
}

/* ---- Checks ---- */

kw_status kw_check_index(const kw_driver *driver, uint32_t index)
{
    if (index < driver->device_count) return KW_OK;
    return kw_fail(driver->error, KW_NO_DEVICE, 0, "there is no device %" PRIu32 ": the driver lists %" PRIu32, index,
                   driver->device_count);
}

kw_status kw_check_size(kw_error *error, uint64_t size)
{
    if (size == 0) return kw_fail(error, KW_INVALID, 0, "a buffer cannot be empty");
    if (size <= (uint64_t)PTRDIFF_MAX) return KW_OK;
    return kw_fail(error, KW_OUT_OF_MEMORY, 0, "%" PRIu64 " bytes are more than this machine can address", size);
}

kw_status kw_check_range(kw_error *error, const kw_buffer *buffer, uint64_t start, uint64_t size)
{
    const uint64_t whole = buffer ? buffer->size : 0;
    if (start <= whole && size <= whole - start) return KW_OK;
    return kw_fail(error, KW_INVALID, 0, "%" PRIu64 " bytes at %" PRIu64 " are outside a buffer of %" PRIu64, size,
                   start, whole);
}

kw_status kw_check_copy(kw_error *error, const kw_buffer *to, uint64_t to_start, const kw_buffer *from,
                        uint64_t from_start, uint64_t size)
{
    KW_TRY(kw_check_range(error, to, to_start, size));
    KW_TRY(kw_check_range(error, from, from_start, size));
    if (to != from || to_start >= from_start + size || from_start >= to_start + size) return KW_OK;
    return kw_fail(error, KW_INVALID, 0, "the two ranges of a copy overlap");
}

static kw_status check_argument(kw_error *error, const kw_argument *argument)
{
    const uint32_t width = argument->width;
    switch (argument->kind) {
    case KW_INTEGER:
        return width == 4 || width == 8 ? KW_OK : kw_fail(error, KW_INVALID, 0, "an integer has 4 or 8 bytes");
    case KW_TEXELS:
        if ((width != 2 && width != 4) || argument->size < 4 * width) {
            return kw_fail(error, KW_INVALID, 0, "a texture has at least one texel, of four floats of 2 or 4 bytes");
        }
        return kw_check_range(error, argument->buffer, argument->start, argument->size);
    case KW_BUFFER:
        if (argument->buffer && !argument->size) return kw_fail(error, KW_INVALID, 0, "a binding cannot be empty");
        return kw_check_range(error, argument->buffer, argument->start, argument->size);
    }
    return kw_fail(error, KW_INVALID, 0, "there is no argument of kind %d", (int)argument->kind);
}

static kw_status check_launch(kw_error *error, const kw_launch *launch)
{
    if (!launch->program || launch->axes < 1 || launch->axes > 3 || launch->argument_count > KW_MOST_ARGUMENTS) {
        return kw_fail(error, KW_INVALID, 0, "a launch has a program, 1 to 3 axes and at most %d arguments",
                       KW_MOST_ARGUMENTS);
    }
    for (uint32_t axis = 0; axis < launch->axes; axis++) {
        const uint64_t items = launch->grid[axis], local = launch->local[axis];
        if (items != (size_t)items || !local != !launch->local[0] || (local && items % local)) {
            return kw_fail(error, KW_INVALID, 0, "%" PRIu64 " work-items cannot be in groups of %" PRIu64, items,
                           local);
        }
    }
    for (uint32_t i = 0; i < launch->argument_count; i++) KW_TRY(check_argument(error, &launch->arguments[i]));
    return KW_OK;
}

static kw_status check_binding(kw_error *error, const kw_shader_limits *limits, const kw_argument *argument)
{
    const int texels = argument->kind == KW_TEXELS;
    const uint64_t alignment = texels ? limits->texel_alignment : limits->buffer_alignment;
    const uint64_t most = texels ? limits->most_texels * 4 * argument->width : limits->most_buffer_bytes;
    if (argument->size > most) {
        return kw_fail(error, KW_OVER_LIMIT, 0, "a shader needs %" PRIu64 " bytes of one %s, and can reach %" PRIu64,
                       argument->size, texels ? "texture" : "buffer", most);
    }
    if (!alignment || argument->start % alignment == 0) return KW_OK;
    return kw_fail(error, KW_INVALID, 0, "a binding must start at a multiple of %" PRIu64 " bytes", alignment);
}

kw_status kw_check_dispatch(kw_error *error, const kw_shader_limits *limits, const kw_launch *launch,
                            const uint32_t *local)
{
    for (int axis = 0; axis < 3; axis++) {
        if (launch->local[axis] != local[axis] || !local[axis]) {
            return kw_fail(error, KW_INVALID, 0, "a shader is launched with another local size than it declares");
        }
        if (launch->grid[axis] / local[axis] > limits->most_groups[axis]) {
            return kw_fail(error, KW_OVER_LIMIT, 0, "a launch has %" PRIu64 " groups on one axis, of at most %" PRIu32,
                           launch->grid[axis] / local[axis], limits->most_groups[axis]);
        }
    }
    for (uint32_t i = 0; i < launch->argument_count; i++) {
        const kw_argument *argument = &launch->arguments[i];
        if (argument->kind != KW_INTEGER) {
            KW_TRY(check_binding(error, limits, argument));
        } else if (argument->width != 4) {
            return kw_fail(error, KW_INVALID, 0, "a shader's integers have 4 bytes");
        }
    }
    return KW_OK;
}

/* ---- Chains ---- */

kw_status kw_copy_launches(kw_error *error, const kw_launch *launches, uint32_t count, kw_launch **copy)
{
    enum { MOST_LAUNCHES = 1 << 19 }; /* The block's size then fits in 32 bits. */
    if (count > MOST_LAUNCHES) return kw_fail(error, KW_INVALID, 0, "a chain has at most %d launches", MOST_LAUNCHES);
    size_t arguments = 0;
    for (uint32_t i = 0; i < count; i++) {
        KW_TRY(check_launch(error, &launches[i]));
        arguments += launches[i].argument_count;
    }
    kw_launch *const own = *copy = kw_new(error, count * sizeof *own + arguments * sizeof(kw_argument), 1);
    if (!own) return KW_OUT_OF_MEMORY;
    kw_argument *next = (kw_argument *)(own + count);
    for (uint32_t i = 0; i < count; i++) {
        own[i] = launches[i];
        own[i].arguments = next;
        for (uint32_t at = 0; at < own[i].argument_count; at++) *next++ = launches[i].arguments[at];
        for (uint32_t axis = own[i].axes; axis < 3; axis++) own[i].grid[axis] = own[i].local[axis] = 1;
    }
    return KW_OK;
}

kw_status kw_replace_arguments(kw_error *error, kw_launch *launches, uint32_t count, uint32_t index,
                               const kw_argument *arguments)
{
    if (index >= count) return kw_fail(error, KW_INVALID, 0, "the chain has no launch %" PRIu32, index);
    kw_argument *const own = (kw_argument *)launches[index].arguments;
    for (uint32_t i = 0; i < launches[index].argument_count; i++) {
        if (arguments[i].kind != own[i].kind) return kw_fail(error, KW_INVALID, 0, "an argument changed its kind");
        KW_TRY(check_argument(error, &arguments[i]));
    }
    for (uint32_t i = 0; i < launches[index].argument_count; i++) own[i] = arguments[i];
    return KW_OK;
}

uint32_t kw_count_arguments(const kw_launch *launch, kw_kind kind)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < launch->argument_count; i++) count += launch->arguments[i].kind == kind;
    return count;
}

int kw_is_empty(const kw_launch *launch)
{
    return !launch->grid[0] || !launch->grid[1] || !launch->grid[2];
}

kw_status kw_time_by_clock(const kw_api *api, kw_device *device, kw_chain *chain, uint32_t repeats, double *seconds)
{
    KW_TRY(api->finish(device));
    const double began = kw_now();
    for (uint32_t i = 0; i < repeats; i++) KW_TRY(api->replay(device, chain));
    KW_TRY(api->finish(device));
    *seconds = kw_now() - began;
    return KW_OK;
}
