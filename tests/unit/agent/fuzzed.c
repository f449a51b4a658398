/* Serves each stream of requests that is named on the command line, with a driver that lives in ordinary memory.
 *
 * That driver checks nothing, and touches every byte and object that it is given. So whatever the agent lets through
 * is found by the sanitizers. A stream's replies go to a file with ".out" added to its name.
 */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "driver.h"

enum { LARGEST_BUFFER = 4 << 20 };

typedef struct {
    kw_buffer base;
    unsigned char bytes[];
} memory;

typedef struct {
    kw_chain base;
    kw_launch *launches;
} recording;

static volatile unsigned char sink;

static unsigned char *bytes_of(kw_buffer *buffer)
{
    return ((memory *)buffer)->bytes;
}

static void touch(const void *data, size_t size)
{
    for (size_t at = 0; at < size; at++) sink = ((const unsigned char *)data)[at];
}

static kw_status load(kw_error *error, kw_driver **driver)
{
    *driver = malloc(sizeof **driver);
    **driver = (kw_driver){error, 1};
    return KW_OK;
}

static void unload(kw_driver *driver)
{
    free(driver);
}

static kw_status ask(kw_driver *driver, uint32_t index, kw_question question, kw_bytes *answer)
{
    if (index >= driver->device_count) abort();
    return question.name % 2 ? KW_INVALID : kw_copy_bytes(driver->error, "seven b", 7, answer);
}

static kw_status open_device(kw_driver *driver, uint32_t index, kw_device **device)
{
    if (index >= driver->device_count) abort();
    *device = calloc(1, sizeof **device);
    (*device)->error = driver->error;
    return KW_OK;
}

static void close_device(kw_device *device)
{
    free(device);
}

static kw_status allocate(kw_device *device, uint64_t size, kw_buffer **buffer)
{
    if (size > LARGEST_BUFFER) return kw_fail(device->error, KW_OUT_OF_MEMORY, 0, "too large");
    *buffer = calloc(1, sizeof(memory) + size);
    (*buffer)->size = size;
    return KW_OK;
}

static void free_buffer(kw_device *device, kw_buffer *buffer)
{
    free(buffer);
}

static kw_status write_buffer(kw_device *device, kw_buffer *buffer, uint64_t start, const void *data, size_t size)
{
    memcpy(bytes_of(buffer) + start, data, size);
    return KW_OK;
}

static kw_status read_buffer(kw_device *device, kw_buffer *buffer, uint64_t start, void *data, size_t size)
{
    memcpy(data, bytes_of(buffer) + start, size);
    return KW_OK;
}

static kw_status copy(kw_device *device, kw_buffer *to, uint64_t to_start, kw_buffer *from, uint64_t from_start,
                      uint64_t size)
{
    memmove(bytes_of(to) + to_start, bytes_of(from) + from_start, size);
    return KW_OK;
}

static kw_status build(kw_device *device, const kw_source *source, kw_program **program)
{
    touch(source->name, strlen(source->name));
    touch(source->code, source->code_size);
    touch(source->binary, source->binary_size);
    if (*(const char *)source->code != 'k') return kw_fail(device->error, KW_BUILD_FAILED, 0, "no kernel");
    *program = calloc(1, sizeof **program);
    return KW_OK;
}

static kw_status binary(kw_device *device, kw_program *program, kw_bytes *given)
{
    return kw_copy_bytes(device->error, program, sizeof *program, given);
}

static void free_program(kw_device *device, kw_program *program)
{
    free(program);
}

static kw_status record(kw_device *device, const kw_launch *launches, uint32_t count, kw_chain **chain)
{
    recording *made = malloc(sizeof *made);
    *made = (recording){{count}, malloc(count * sizeof *launches)};
    for (uint32_t at = 0; at < count; at++) {
        size_t size = launches[at].argument_count * sizeof(kw_argument);
        made->launches[at] = launches[at];
        made->launches[at].arguments = memcpy(malloc(size + 1), launches[at].arguments, size);
    }
    *chain = &made->base;
    return KW_OK;
}

static kw_status replay(kw_device *device, kw_chain *chain)
{
    for (uint32_t at = 0; at < chain->length; at++) {
        const kw_launch *launch = &((recording *)chain)->launches[at];
        touch(launch->program, sizeof *launch->program);
        touch(&launch->grid[launch->axes - 1], sizeof *launch->grid);
        for (uint32_t index = 0; index < launch->argument_count; index++) {
            const kw_argument *own = &launch->arguments[index];
            if (own->buffer) touch(bytes_of(own->buffer) + own->start, own->size);
        }
    }
    return KW_OK;
}

static kw_status time_chain(kw_device *device, kw_chain *chain, uint32_t repeats, double *seconds)
{
    *seconds = repeats;
    return replay(device, chain);
}

static void free_chain(kw_device *device, kw_chain *chain)
{
    for (uint32_t at = 0; at < chain->length; at++) free((void *)((recording *)chain)->launches[at].arguments);
    free(((recording *)chain)->launches);
    free(chain);
}

static kw_status finish(kw_device *device)
{
    touch(device, sizeof *device);
    return KW_OK;
}

static const kw_api api = {
    .load = load, .unload = unload, .ask = ask, .open = open_device, .close = close_device,
    .allocate = allocate, .free_buffer = free_buffer, .write = write_buffer, .read = read_buffer, .copy = copy,
    .build = build, .binary = binary, .free_program = free_program,
    .record = record, .replay = replay, .time = time_chain, .free_chain = free_chain,
    .flush = finish, .finish = finish,
};

const kw_api *kw_opencl(void) { return &api; }
const kw_api *kw_vulkan(void) { return &api; }
const kw_api *kw_gles(void) { return &api; }

int main(int count, char **paths)
{
    for (int at = 1; at < count; at++) {
        char replies[4096];
        snprintf(replies, sizeof replies, "%s.out", paths[at]);
        int from = open(paths[at], O_RDONLY), to = open(replies, O_WRONLY | O_CREAT, 0600);
        if (from < 0 || to < 0) return 1;
        serve(from, to);
        close(from);
        close(to);
    }
    return 0;
}
