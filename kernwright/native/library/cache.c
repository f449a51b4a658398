/* The compiled kernels of one variant on one device, in one file.
 *
 * The file is a row of entries, each a size, a checksum and that many bytes: first a key, and then the binaries in
 * order. A driver may crash on a damaged binary, so it gets none that fails its checksum. Nothing here is an error:
 * what cannot be read is compiled, and what cannot be written is compiled again at the next start.
 */
#include "checksum.c"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { KW_PATH_BYTES = 4096, KW_CACHE_VERSION = 1 };

typedef struct {
    char path[KW_PATH_BYTES]; /* Empty if there is no cache. */
    char key[4 * KW_TEXT_BYTES];
    FILE *file;
    uint64_t unread;
} kw_cache;

typedef struct {
    uint64_t size, checksum;
} kw_entry_head;

static void kw_close_cache(kw_cache *cache)
{
    if (cache->file) fclose(cache->file);
    cache->file = NULL;
}

/* The data is NULL, now and from then on, if the entry is missing or damaged. Otherwise it has a terminator. */
static kw_bytes kw_read_entry(kw_cache *cache)
{
    kw_entry_head head;
    if (cache->file && fread(&head, sizeof head, 1, cache->file) == 1 && head.size < cache->unread) {
        const size_t size = (size_t)head.size;
        void *const data = calloc(size + 1, 1);
        cache->unread -= size;
        if (data && fread(data, 1, size, cache->file) == size && kw_checksum(data, size) == head.checksum) {
            return (kw_bytes){ data, size };
        }
        free(data);
    }
    kw_close_cache(cache);
    return (kw_bytes){ NULL, 0 };
}

static int kw_write_entry(FILE *file, const void *data, size_t size)
{
    const kw_entry_head head = { size, kw_checksum(data, size) };
    return fwrite(&head, sizeof head, 1, file) == 1 && (size == 0 || fwrite(data, 1, size, file) == size);
}

/* The file's name leaves the driver and the kernels out, so that an update replaces the file and leaves none behind. */
static void kw_open_cache(kw_cache *cache, const char *folder, const char *library, const char *suffix,
                          const kw_variant *variant, const kw_identity *identity)
{
    struct stat status;
    memset(cache, 0, sizeof *cache);
    if (!folder || !*folder) return;
    const uint64_t device = kw_checksum(identity->name, strlen(identity->name));
    const int length = snprintf(cache->path, sizeof cache->path, "%s/%s-%016" PRIx64 "%s.%s", folder, library, device,
                                variant->device ? "" : "-default", suffix);
    if (length < 0 || length >= KW_PATH_BYTES) cache->path[0] = '\0';
    snprintf(cache->key, sizeof cache->key, "%d %zu %016" PRIx64 "\n%s\n%s\n%s", KW_CACHE_VERSION, sizeof(void *),
             variant->digest, identity->name, identity->version, identity->driver);
    if (stat(cache->path, &status) != 0 || !S_ISREG(status.st_mode)) return;
    cache->file = fopen(cache->path, "rb");
    cache->unread = (uint64_t)status.st_size;
    const kw_bytes key = kw_read_entry(cache);
    if (key.data && strcmp(key.data, cache->key) != 0) kw_close_cache(cache);
    free(key.data);
}

static void kw_make_folders(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
}

/* Gives the entry at `index` in memory from malloc, and returns 0 if it cannot. */
typedef int (*kw_entry_source)(void *context, uint32_t index, kw_bytes *entry);

/* The file takes its name only when it is whole, so that other processes may read and write it at the same time. */
static void kw_write_cache(const kw_cache *cache, uint32_t count, kw_entry_source get, void *context)
{
    char unfinished[KW_PATH_BYTES + 8];
    if (!cache->path[0]) return;
    snprintf(unfinished, sizeof unfinished, "%s.XXXXXX", cache->path);
    kw_make_folders(unfinished);
    const int descriptor = mkstemp(unfinished);
    if (descriptor < 0) return;
    FILE *const file = fdopen(descriptor, "wb");
    int whole = file && kw_write_entry(file, cache->key, strlen(cache->key));
    for (uint32_t i = 0; whole && i < count; i++) {
        kw_bytes entry = { NULL, 0 };
        whole = get(context, i, &entry) && kw_write_entry(file, entry.data, entry.size);
        free(entry.data);
    }
    whole &= (file ? fclose(file) : close(descriptor)) == 0;
    if (!whole || rename(unfinished, cache->path) != 0) remove(unfinished);
}
