/* Moves weights to the device a piece at a time, so that the host never holds a second copy of them. */
#include "checksum.c"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { KW_PIECE_BYTES = 1 << 20 };

typedef struct {
    FILE *file;
    void *piece;
    const unsigned char *memory;
    int built_in;
} kw_weights;

static kw_status kw_open_weights_file(kw_error *error, const char *path, kw_weights *weights, uint64_t *size)
{
    if (!(weights->file = fopen(path, "rb")) || fseeko(weights->file, 0, SEEK_END) != 0) {
        return kw_fail(error, KW_INVALID, 0, "the weights in %s cannot be read: %s", path, strerror(errno));
    }
    *size = (uint64_t)ftello(weights->file);
    return (weights->piece = kw_new(error, KW_PIECE_BYTES, 1)) ? KW_OK : KW_OUT_OF_MEMORY;
}

/* Close them even after a failure. */
static kw_status kw_open_weights(kw_error *error, const kw_library *library, const kw_options *options,
                                 kw_weights *weights)
{
    uint64_t size = library->weights_bytes;
    if (size == 0) return KW_OK;
    if (options->weights) {
        weights->memory = options->weights;
        size = options->weights_bytes;
    } else if (options->weights_file) {
        KW_TRY(kw_open_weights_file(error, options->weights_file, weights, &size));
    } else if (library->built_in_weights) {
        weights->memory = library->built_in_weights;
        weights->built_in = 1;
    } else {
        return kw_fail(error, KW_INVALID, 0, "the library was built without its weights, so it needs %s_weights.bin",
                       library->name);
    }
    if (size == library->weights_bytes) return KW_OK;
    return kw_fail(error, KW_INVALID, 0, "the weights have %" PRIu64 " bytes, and %s_weights.bin had %" PRIu64, size,
                   library->name, library->weights_bytes);
}

static void kw_close_weights(const kw_weights *weights)
{
    if (weights->file) fclose(weights->file);
    free(weights->piece);
}

/* Pages of the program's own file count as its memory once they are read. The system can read them again. */
static void kw_forget_pages(const unsigned char *start, const unsigned char *end)
{
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const uintptr_t first = ((uintptr_t)start + page - 1) / page * page, last = (uintptr_t)end / page * page;
    if (first < last) madvise((void *)first, last - first, MADV_DONTNEED);
}

/* NULL if the file cannot be read. */
static const void *kw_weights_piece(const kw_weights *weights, uint64_t start, size_t size)
{
    if (!weights->file) return weights->memory + start;
    if (fseeko(weights->file, (off_t)start, SEEK_SET) != 0) return NULL;
    return fread(weights->piece, 1, size, weights->file) == size ? weights->piece : NULL;
}

static kw_status kw_upload_weights(const kw_api *api, kw_device *device, const kw_weights *weights,
                                   const kw_plan_buffer *plan, kw_buffer *buffer)
{
    kw_sums sums = { 1, 0 };
    for (uint64_t done = 0; done < plan->bytes; done += KW_PIECE_BYTES) {
        const size_t size = plan->bytes - done < KW_PIECE_BYTES ? (size_t)(plan->bytes - done) : KW_PIECE_BYTES;
        const unsigned char *const piece = kw_weights_piece(weights, plan->file_offset + done, size);
        if (!piece) return kw_fail(device->error, KW_INVALID, 0, "the file of weights cannot be read");
        kw_add_to_sums(&sums, piece, size);
        KW_TRY(api->write(device, buffer, done, piece, size));
        if (weights->built_in) kw_forget_pages(weights->memory, piece + size);
    }
    if (kw_fold_sums(sums) == plan->checksum) return KW_OK;
    return kw_fail(device->error, KW_INVALID, 0, "the weights are damaged, or come from another export");
}
