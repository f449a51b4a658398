/* Chooses a device and a variant. The library's public functions are thin covers for those at the end of this part. */
#include "variant.c"

#include <ctype.h>

typedef struct {
    kw_error error;
    kw_driver *driver; /* NULL on the application's own context. */
    kw_loaded loaded;
    /* While it starts: */
    const kw_options *options;
    kw_weights weights;
    char *log; /* A line for each thing that failed. */
} kw_instance;

static void kw_log_failure(kw_instance *self, const char *device, const kw_variant *variant)
{
    const char *const parts[] = { device, variant ? variant->title : NULL, self->error.message };
    for (size_t i = 0; i < KW_COUNT(parts); i++) {
        const size_t length = self->log ? strlen(self->log) : 0;
        char *const longer = parts[i] ? realloc(self->log, length + strlen(parts[i]) + 3) : NULL;
        if (longer) sprintf((self->log = longer) + length, "%s%s", parts[i], i + 1 < KW_COUNT(parts) ? ": " : "\n");
    }
}

/* ---- Variants ---- */

/* "Adreno(TM) 642" is not in "Adreno(TM) 642L". */
static int kw_has_model(const char *version, const char *model)
{
    for (const char *at = version; *model && (at = strstr(at, model)); at++) {
        if (!isalnum((unsigned char)at[strlen(model)])) return 1;
    }
    return !*model;
}

/* A renderer's name may go on with its bus or with versions, which a device's description leaves out. */
static int kw_is_made_for(const kw_variant *variant, const kw_identity *identity)
{
    if (!variant->device || strncmp(identity->name, variant->device, strlen(variant->device)) != 0) return 0;
    const char *const rest = identity->name + strlen(variant->device);
    const int same =
        !*rest || *rest == '/' || (!strncmp(rest, " (", 2) && (strstr(rest, "LLVM") || strstr(rest, "DRM")));
    return same && kw_has_model(identity->version, variant->model);
}

/* One that names a model comes before one that does not. */
static const kw_variant *kw_variant_for(const kw_library *library, const kw_identity *identity)
{
    const kw_variant *found = NULL;
    for (uint32_t i = 0; i < library->variant_count; i++) {
        const kw_variant *const variant = &library->variants[i];
        if (kw_is_made_for(variant, identity) && (!found || (!*found->model && *variant->model))) found = variant;
    }
    return found;
}

static int kw_get_reason(void *context, uint32_t index, kw_bytes *entry)
{
    kw_error *const error = context;
    (void)index;
    return kw_copy_bytes(error, error->message, strlen(error->message), entry) == KW_OK;
}

/* A refusal is remembered, so that later starts do not compile their way up to it again. */
static kw_status kw_try_variant(kw_instance *self, const kw_variant *variant, int can_fall_back)
{
    kw_loaded *const loaded = &self->loaded;
    const kw_identity *const identity = &loaded->device->identity;
    const char *const folder = self->options->cache_folder, *const api = loaded->api->name;
    char library[KW_TEXT_BYTES];
    kw_cache cache, refusal;
    snprintf(library, sizeof library, "%s-%s", loaded->library->name, api);
    kw_open_cache(&refusal, can_fall_back ? folder : NULL, library, "refused", variant, identity);
    const kw_bytes reason = kw_read_entry(&refusal);
    kw_close_cache(&refusal);
    kw_status status;
    if (reason.data) {
        status = kw_fail(&self->error, KW_OVER_LIMIT, 0, "at an earlier start, %s", (const char *)reason.data);
    } else {
        loaded->variant = variant;
        kw_open_cache(&cache, folder, library, "kernels", variant, identity);
        status = kw_load(loaded, &self->weights, &cache, can_fall_back);
        kw_close_cache(&cache);
        if (status == KW_BUILD_FAILED || status == KW_OVER_LIMIT)
            kw_write_cache(&refusal, 1, kw_get_reason, &self->error);
    }
    free(reason.data);
    if (status == KW_OK) return KW_OK;
    kw_log_failure(self, identity->name, variant);
    const int32_t code = self->error.code;
    kw_unload(loaded);
    self->error.code = code;
    return status;
}

/* Without a safe default, a device that has no variant of its own gets the first. */
static kw_status kw_load_best_variant(kw_instance *self)
{
    const kw_library *const library = self->loaded.library;
    const kw_variant *const last = &library->variants[library->variant_count - 1];
    const kw_variant *const own = kw_variant_for(library, &self->loaded.device->identity);
    if (last->device) return kw_try_variant(self, own ? own : library->variants, 0);
    if (own && !self->options->safe_default) {
        const kw_status status = kw_try_variant(self, own, 1);
        if (status == KW_OK || status == KW_INVALID) return status;
    }
    return kw_try_variant(self, last, 0);
}

/* ---- Devices ---- */

/* Those with a variant of their own come first, then GPUs. 0 is for one that is not to be tried. */
static int kw_rank_device(kw_instance *self, uint32_t index)
{
    kw_identity identity;
    if (self->loaded.api->identify(self->driver, index, &identity) != KW_OK) {
        kw_log_failure(self, NULL, NULL);
        return 0;
    }
    if (self->options->device && !strstr(identity.name, self->options->device)) return 0;
    return 1 + identity.is_gpu + 2 * (kw_variant_for(self->loaded.library, &identity) != NULL);
}

static kw_status kw_try_device(kw_instance *self, uint32_t index)
{
    kw_loaded *const loaded = &self->loaded;
    kw_status status = loaded->api->open(self->driver, index, &loaded->device);
    if (status != KW_OK) {
        kw_log_failure(self, NULL, NULL);
    } else if ((status = kw_load_best_variant(self)) != KW_OK) {
        loaded->api->close(loaded->device);
        loaded->device = NULL;
    }
    return status;
}

static kw_status kw_load_on_best_device(kw_instance *self)
{
    enum { HIGHEST_RANK = 4 };
    int ranks[KW_MOST_DEVICES];
    kw_status status = KW_NO_DEVICE;
    for (uint32_t i = 0; i < self->driver->device_count; i++) ranks[i] = kw_rank_device(self, i);
    for (int rank = HIGHEST_RANK; rank > 0; rank--) {
        for (uint32_t i = 0; i < self->driver->device_count; i++) {
            if (ranks[i] != rank) continue;
            status = kw_try_device(self, i);
            if (status == KW_OK || status == KW_INVALID) return status;
        }
    }
    if (status != KW_NO_DEVICE) return status;
    const char *const wanted = self->options->device;
    kw_fail(&self->error, status, 0, "no " KW_API_TITLE " device was found%s%s", wanted ? " whose name has " : "",
            wanted ? wanted : "");
    kw_log_failure(self, NULL, NULL);
    return status;
}

static kw_status kw_set_up(kw_instance *self, const kw_handles *handles)
{
    kw_loaded *const loaded = &self->loaded;
    kw_status status = kw_open_weights(&self->error, loaded->library, self->options, &self->weights);
    if (status == KW_OK && handles) status = loaded->api->adopt(&self->error, handles, &loaded->device);
    if (status == KW_OK && !handles) status = loaded->api->load(&self->error, &self->driver);
    if (status != KW_OK) {
        kw_log_failure(self, status == KW_NO_DRIVER ? "no " KW_API_TITLE " device was found" : NULL, NULL);
        return status;
    }
    KW_TRY(handles ? kw_load_best_variant(self) : kw_load_on_best_device(self));
    /* The application will bring its own. */
    for (uint32_t i = 0; handles && i < loaded->library->tensor_count; i++) kw_drop_buffer(loaded, i);
    loaded->api->leave_thread(loaded->device);
    return KW_OK;
}

/* ---- What the public functions call ---- */

typedef struct {
    kw_status status;
    int32_t code;
} kw_outcome;

static kw_outcome kw_ended(const kw_instance *self, kw_status status)
{
    return (kw_outcome){ status, status != KW_OK && self ? self->error.code : 0 };
}

/* Releases everything, even if one release fails. */
static kw_outcome kw_shut_down(kw_instance *self)
{
    if (!self) return kw_ended(NULL, KW_OK);
    const kw_api *const api = self->loaded.api;
    self->error.status = KW_OK;
    kw_unload(&self->loaded);
    api->close(self->loaded.device);
    api->unload(self->driver);
    const kw_outcome outcome = kw_ended(self, self->error.status);
    free(self);
    return outcome;
}

/* `handles` is NULL for a context of our own. */
static kw_outcome kw_start_up(const kw_library *library, const kw_handles *handles, const kw_options *options,
                              kw_instance **instance, char **log)
{
    kw_instance *const self = calloc(1, sizeof *self);
    if (!self) return kw_ended(NULL, KW_OUT_OF_MEMORY);
    self->loaded.library = library;
    self->loaded.api = library->api();
    self->options = options;
    const kw_outcome outcome = kw_ended(self, kw_set_up(self, handles));
    kw_close_weights(&self->weights);
    if (log) {
        *log = self->log;
    } else {
        free(self->log);
    }
    self->error.message[0] = '\0';
    if (outcome.status == KW_OK) {
        *instance = self;
    } else {
        kw_shut_down(self);
    }
    return outcome;
}

static kw_outcome kw_call_on_memory(kw_instance *self, const void *const *memory)
{
    if (!self) return kw_ended(NULL, KW_INVALID);
    const kw_status status = kw_run_on_memory(&self->loaded, memory);
    self->loaded.api->leave_thread(self->loaded.device);
    return kw_ended(self, status);
}

static kw_outcome kw_call_again(kw_instance *self)
{
    if (!self) return kw_ended(NULL, KW_INVALID);
    const kw_status status = kw_run_again(&self->loaded);
    self->loaded.api->leave_thread(self->loaded.device);
    return kw_ended(self, status);
}

static kw_outcome kw_call_on_buffers(kw_instance *self, const uint64_t *handles)
{
    if (!self) return kw_ended(NULL, KW_INVALID);
    if (!self->driver) return kw_ended(self, kw_run_on_buffers(&self->loaded, handles));
    return kw_ended(self, kw_fail(&self->error, KW_INVALID, 0, "this instance is not on the application's context"));
}
