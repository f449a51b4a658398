/* One variant of a plan, loaded on a device and run there. */
#include "cache.c"
#include "weights.c"

/* An OpenCL library reports these two mistakes as OpenCL would. */
enum { KW_CODE_OVERLAP = -8, KW_CODE_TOO_SMALL = -61 };

/* What stands for one of the caller's tensors. */
typedef struct {
    enum { KW_UNSET, KW_OURS, KW_THEIRS } owner;
    uint64_t handle;  /* The application's buffer. */
    const void *host; /* The memory that was last copied into ours. */
    int changed;      /* The launches have yet to get the buffer. */
} kw_slot;

typedef struct {
    const kw_library *library;
    const kw_api *api;
    kw_device *device;
    const kw_variant *variant;

    kw_slot *slots;
    kw_buffer **buffers;
    kw_program **programs;
    uint32_t compiled; /* The kernels that were not in the cache. */
    /* Packing that reads the caller's constants is a chain. Any other is done at the start, and is then over. */
    kw_chain *packing, *each_call;
    int packed;
    int has_inputs; /* Our own buffers hold all the inputs of a call from host memory. */
} kw_loaded;

/* ---- Buffers ---- */

/* Shaders read the last elements as part of a whole vector. */
static uint64_t kw_padded(uint64_t bytes)
{
    return (bytes + 15) / 16 * 16;
}

static void kw_drop_buffer(kw_loaded *self, uint32_t index)
{
    self->api->free_buffer(self->device, self->buffers[index]);
    self->buffers[index] = NULL;
    if (index < self->library->tensor_count) self->slots[index] = (kw_slot){ .changed = 1 };
}

static kw_status kw_make_buffer(kw_loaded *self, const kw_weights *weights, uint32_t index)
{
    const kw_plan_buffer *const plan = &self->variant->buffers[index];
    if (self->buffers[index] || plan->bytes == 0) return KW_OK;
    KW_TRY(self->api->allocate(self->device, kw_padded(plan->bytes), &self->buffers[index]));
    if (index < self->library->tensor_count) self->slots[index].owner = KW_OURS;
    if (plan->table) return self->api->write(self->device, self->buffers[index], 0, plan->table, (size_t)plan->bytes);
    return plan->is_weights ? kw_upload_weights(self->api, self->device, weights, plan, self->buffers[index]) : KW_OK;
}

static kw_status kw_fill_with_zeros(const kw_loaded *self, kw_buffer *buffer)
{
    void *const zeros = kw_new(self->device->error, KW_PIECE_BYTES, 1);
    kw_status status = zeros ? KW_OK : KW_OUT_OF_MEMORY;
    for (uint64_t done = 0; buffer && status == KW_OK && done < buffer->size; done += KW_PIECE_BYTES) {
        const size_t size = buffer->size - done < KW_PIECE_BYTES ? (size_t)(buffer->size - done) : KW_PIECE_BYTES;
        status = self->api->write(self->device, buffer, done, zeros, size);
    }
    free(zeros);
    return status;
}

/* ---- Kernels ---- */

static kw_status kw_join_lines(kw_error *error, const kw_plan_kernel *kernel, kw_bytes *text)
{
    size_t size = 0;
    for (size_t i = 0; i < kernel->line_count; i++) size += strlen(kernel->lines[i]);
    if (!(text->data = kw_new(error, size + 1, 1))) return KW_OUT_OF_MEMORY;
    for (size_t i = 0; i < kernel->line_count; i++) {
        strcpy((char *)text->data + text->size, kernel->lines[i]);
        text->size += strlen(kernel->lines[i]);
    }
    return KW_OK;
}

static kw_status kw_build_kernel(kw_loaded *self, kw_cache *cache, uint32_t index)
{
    const kw_plan_kernel *const kernel = &self->variant->kernels[index];
    kw_source source = kernel->source;
    kw_bytes text = { NULL, 0 };
    if (kernel->lines) {
        KW_TRY(kw_join_lines(self->device->error, kernel, &text));
        source.code = text.data;
        source.code_size = text.size;
    }
    const kw_bytes binary = kw_read_entry(cache);
    source.binary = binary.data;
    source.binary_size = binary.size;
    const kw_status status = self->api->build(self->device, &source, &self->programs[index]);
    /* An empty entry says that the driver gives no binaries, and writing the cache again would not change that. */
    if (status == KW_OK) self->compiled += !binary.data || (binary.size && !self->programs[index]->from_binary);
    free(binary.data);
    free(text.data);
    return status;
}

static int kw_get_binary(void *context, uint32_t index, kw_bytes *binary)
{
    const kw_loaded *const self = context;
    return self->api->binary(self->device, self->programs[index], binary) == KW_OK;
}

/* ---- Launches ---- */

static void kw_resolve_arguments(const kw_loaded *self, const kw_plan_launch *launch, kw_argument *arguments)
{
    for (uint32_t i = 0; i < launch->launch.argument_count; i++) {
        const kw_plan_argument *const own = &launch->arguments[i];
        kw_buffer *const buffer = own->kind == KW_INTEGER ? NULL : self->buffers[own->buffer];
        arguments[i] = (kw_argument){ own->kind, buffer, own->start, own->size, own->width, own->value };
    }
}

/* Makes a chain of the launches from `first` up to `end`, and the buffers that they need. */
static kw_status kw_record_launches(kw_loaded *self, const kw_weights *weights, uint32_t first, uint32_t end,
                                    kw_chain **chain)
{
    const kw_plan_launch *const plan = self->variant->launches;
    size_t argument_count = 0;
    for (uint32_t i = first; i < end; i++) {
        for (uint32_t at = 0; at < plan[i].launch.argument_count; at++, argument_count++) {
            const kw_plan_argument *const argument = &plan[i].arguments[at];
            if (argument->kind != KW_INTEGER) KW_TRY(kw_make_buffer(self, weights, argument->buffer));
        }
    }
    kw_launch *const launches = kw_new(self->device->error, end - first, sizeof *launches);
    kw_argument *const arguments = kw_new(self->device->error, argument_count, sizeof *arguments), *next = arguments;
    kw_status status = KW_OUT_OF_MEMORY;
    if (launches && arguments) {
        for (uint32_t i = first; i < end; next += plan[i++].launch.argument_count) {
            kw_resolve_arguments(self, &plan[i], next);
            launches[i - first] = plan[i].launch;
            launches[i - first].program = self->programs[plan[i].kernel];
            launches[i - first].arguments = next;
        }
        status = self->api->record(self->device, launches, end - first, chain);
    }
    free(launches);
    free(arguments);
    return status;
}

static int kw_is_used_from(const kw_variant *variant, uint32_t first, uint32_t buffer)
{
    for (uint32_t i = first; i < variant->launch_count; i++) {
        for (uint32_t at = 0; at < variant->launches[i].launch.argument_count; at++) {
            const kw_plan_argument *const argument = &variant->launches[i].arguments[at];
            if (argument->kind != KW_INTEGER && argument->buffer == buffer) return 1;
        }
    }
    return 0;
}

/* Plain weights come to the device just before their packing and go right after it, so only one is held twice. */
static kw_status kw_pack_weights(kw_loaded *self, const kw_weights *weights, uint32_t index)
{
    const kw_plan_launch *const launch = &self->variant->launches[index];
    kw_chain *chain;
    KW_TRY(kw_record_launches(self, weights, index, index + 1, &chain));
    kw_status status = self->api->replay(self->device, chain);
    if (status == KW_OK) status = self->api->finish(self->device);
    self->api->free_chain(self->device, chain);
    for (uint32_t at = 0; at < launch->launch.argument_count; at++) {
        const kw_plan_argument *const argument = &launch->arguments[at];
        if (argument->kind == KW_INTEGER || kw_is_used_from(self->variant, index + 1, argument->buffer)) continue;
        kw_drop_buffer(self, argument->buffer);
    }
    return status;
}

static kw_status kw_record_plan(kw_loaded *self, const kw_weights *weights)
{
    const uint32_t packing_count = self->variant->packing_count;
    int has_constants = 0;
    for (uint32_t i = 0; i < self->library->input_count; i++) has_constants |= self->library->tensors[i].constant;
    if (has_constants) {
        KW_TRY(kw_record_launches(self, weights, 0, packing_count, &self->packing));
    } else {
        for (uint32_t i = 0; i < packing_count; i++) KW_TRY(kw_pack_weights(self, weights, i));
    }
    return kw_record_launches(self, weights, packing_count, self->variant->launch_count, &self->each_call);
}

static int kw_has_changed(const kw_loaded *self, const kw_plan_launch *launch)
{
    for (uint32_t at = 0; at < launch->launch.argument_count; at++) {
        const kw_plan_argument *const argument = &launch->arguments[at];
        const int is_callers = argument->kind != KW_INTEGER && argument->buffer < self->library->tensor_count;
        if (is_callers && self->slots[argument->buffer].changed) return 1;
    }
    return 0;
}

static kw_status kw_bind_changes(kw_loaded *self)
{
    const uint32_t packing_count = self->variant->packing_count;
    int any = 0;
    for (uint32_t i = 0; i < self->library->tensor_count; i++) any |= self->slots[i].changed;
    for (uint32_t i = 0; any && i < self->variant->launch_count; i++) {
        kw_argument arguments[KW_MOST_ARGUMENTS];
        if (!kw_has_changed(self, &self->variant->launches[i])) continue;
        kw_resolve_arguments(self, &self->variant->launches[i], arguments);
        KW_TRY(i < packing_count ? self->api->bind(self->device, self->packing, i, arguments)
                                 : self->api->bind(self->device, self->each_call, i - packing_count, arguments));
    }
    for (uint32_t i = 0; i < self->library->tensor_count; i++) self->slots[i].changed = 0;
    return KW_OK;
}

static kw_status kw_start(kw_loaded *self)
{
    KW_TRY(kw_bind_changes(self));
    if (self->packing && !self->packed) KW_TRY(self->api->replay(self->device, self->packing));
    self->packed = 1;
    return self->api->replay(self->device, self->each_call);
}

/* ---- Loading ---- */

/* Runs once on zeros. Some drivers refuse a kernel only at its launch, and PoCL compiles part of it only then. */
static kw_status kw_rehearse(kw_loaded *self)
{
    for (uint32_t i = 0; i < self->library->input_count; i++) KW_TRY(kw_fill_with_zeros(self, self->buffers[i]));
    KW_TRY(kw_start(self));
    self->packed = 0;
    return self->api->finish(self->device);
}

/* `can_fall_back` says that another variant is there to try if this one fails. After a failure, unload it. */
static kw_status kw_load(kw_loaded *self, const kw_weights *weights, kw_cache *cache, int can_fall_back)
{
    const kw_variant *const variant = self->variant;
    kw_error *const error = self->device->error;
    self->slots = kw_new(error, self->library->tensor_count, sizeof *self->slots);
    self->buffers = kw_new(error, variant->buffer_count, sizeof *self->buffers);
    self->programs = kw_new(error, variant->kernel_count, sizeof *self->programs);
    if (!self->slots || !self->buffers || !self->programs) return KW_OUT_OF_MEMORY;
    for (uint32_t i = 0; i < variant->kernel_count; i++) KW_TRY(kw_build_kernel(self, cache, i));
    KW_TRY(kw_record_plan(self, weights));
    if (!self->compiled) return KW_OK;
    if (self->library->runs_on_zeros && (cache->path[0] || can_fall_back)) KW_TRY(kw_rehearse(self));
    kw_write_cache(cache, variant->kernel_count, kw_get_binary, self);
    return KW_OK;
}

static void kw_unload(kw_loaded *self)
{
    self->api->free_chain(self->device, self->each_call);
    self->api->free_chain(self->device, self->packing);
    for (uint32_t i = 0; self->programs && i < self->variant->kernel_count; i++) {
        self->api->free_program(self->device, self->programs[i]);
    }
    for (uint32_t i = 0; self->buffers && i < self->variant->buffer_count; i++) {
        self->api->free_buffer(self->device, self->buffers[i]);
    }
    free(self->programs);
    free(self->buffers);
    free(self->slots);
    *self = (kw_loaded){ .library = self->library, .api = self->api, .device = self->device };
}

/* ---- Running ---- */

static kw_status kw_check_memory(const kw_loaded *self, const void *const *memory)
{
    for (uint32_t i = 0; i < self->library->tensor_count; i++) {
        if (memory[i] || !self->library->tensors[i].bytes) continue;
        return kw_fail(self->device->error, KW_INVALID, 0, "the memory of tensor %" PRIu32 " is NULL", i);
    }
    return KW_OK;
}

/* `memory` has the inputs, and then the outputs. */
static kw_status kw_run_on_memory(kw_loaded *self, const void *const *memory)
{
    const kw_library *const library = self->library;
    KW_TRY(kw_check_memory(self, memory));
    self->has_inputs = 0;
    for (uint32_t i = 0; i < library->tensor_count; i++) {
        const kw_plan_tensor *const tensor = &library->tensors[i];
        if (self->slots[i].owner == KW_THEIRS) kw_drop_buffer(self, i);
        KW_TRY(kw_make_buffer(self, NULL, i));
        if (i >= library->input_count || (tensor->constant && self->slots[i].host == memory[i])) continue;
        self->slots[i].host = NULL;
        self->packed &= !tensor->constant;
        KW_TRY(self->api->write(self->device, self->buffers[i], 0, memory[i], (size_t)tensor->bytes));
        self->slots[i].host = memory[i];
    }
    self->has_inputs = 1;
    KW_TRY(kw_start(self));
    for (uint32_t i = library->input_count; i < library->tensor_count; i++) {
        KW_TRY(
            self->api->read(self->device, self->buffers[i], 0, (void *)memory[i], (size_t)library->tensors[i].bytes));
    }
    return KW_OK;
}

static kw_status kw_run_again(kw_loaded *self)
{
    if (!self->has_inputs) return kw_fail(self->device->error, KW_INVALID, 0, "no inputs have been copied to the device");
    KW_TRY(kw_start(self));
    return self->api->finish(self->device);
}

static kw_status kw_check_overlap(const kw_loaded *self, const uint64_t *handles)
{
    const kw_plan_tensor *const tensors = self->library->tensors;
    for (uint32_t output = self->library->input_count; output < self->library->tensor_count; output++) {
        for (uint32_t i = 0; i < output && tensors[output].bytes && handles[output]; i++) {
            if (handles[i] != handles[output] || !tensors[i].bytes || tensors[i].in_place) continue;
            return kw_fail(self->device->error, KW_INVALID, KW_CODE_OVERLAP,
                           "tensors %" PRIu32 " and %" PRIu32 " are given the same buffer", i, output);
        }
    }
    return KW_OK;
}

/* OpenCL's buffers are retained, so that a handle cannot come to mean another buffer. */
static kw_status kw_take_buffer(kw_loaded *self, uint32_t index, uint64_t handle, uint64_t least)
{
    kw_buffer *buffer;
    KW_TRY(self->api->wrap(self->device, handle, least, &buffer));
    const uint64_t size = buffer->size;
    if (size < least) {
        self->api->free_buffer(self->device, buffer);
        return kw_fail(self->device->error, KW_INVALID, KW_CODE_TOO_SMALL,
                       "the buffer of tensor %" PRIu32 " has %" PRIu64 " bytes, and needs %" PRIu64, index, size,
                       least);
    }
    kw_drop_buffer(self, index);
    self->buffers[index] = buffer;
    self->slots[index].owner = KW_THEIRS;
    self->slots[index].handle = handle;
    self->packed &= !self->library->tensors[index].constant;
    return KW_OK;
}

static kw_status kw_run_on_buffers(kw_loaded *self, const uint64_t *handles)
{
    const int padded = strcmp(self->api->name, "opencl") != 0;
    KW_TRY(kw_check_overlap(self, handles));
    self->has_inputs = 0;
    for (uint32_t i = 0; i < self->library->tensor_count; i++) {
        const uint64_t bytes = self->library->tensors[i].bytes;
        if (bytes == 0 || (self->slots[i].owner == KW_THEIRS && self->slots[i].handle == handles[i])) continue;
        KW_TRY(kw_take_buffer(self, i, handles[i], padded ? kw_padded(bytes) : bytes));
    }
    return kw_start(self);
}
