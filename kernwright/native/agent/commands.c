/* Each command takes all of its fields first, and does nothing if the message ended before they did.
 *
 * A command that fails does not stop those after it. The next reply has the first failure, and the results of all
 * commands that give one. The result of a command that failed is empty.
 */
#include "commands.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "compare.h"
#include "objects.h"
#include "wire.h"

enum { PIECE_BYTES = 1 << 20, LAUNCH_BYTES = 60, ARGUMENT_BYTES = 40, MOST_REPEATS = 1 << 20 };

typedef struct {
    const kw_api *api;
    kw_driver *driver;
    kw_device *device;
    object_table objects;
    kw_error error, first_failure;
    byte_array results;
    /* The least time for one run that was measured since the last reply, or 0. */
    double fastest;
} session;

static kw_status invalid(session *self, const char *what)
{
    return kw_fail(&self->error, KW_INVALID, 0, "%s", what);
}

static kw_status out_of_memory(session *self)
{
    return kw_fail(&self->error, KW_OUT_OF_MEMORY, 0, "the agent is out of memory, or its reply would be too long");
}

static kw_status give_bytes(session *self, const void *data, size_t size)
{
    unsigned char *room = append_field(&self->results, size);
    if (!room) return out_of_memory(self);
    if (size) memcpy(room, data, size);
    return KW_OK;
}

static kw_status give_u32(session *self, uint32_t value)
{
    unsigned char bytes[4];
    store_u32(bytes, value);
    return give_bytes(self, bytes, sizeof bytes);
}

static kw_status give_f64(session *self, double value)
{
    unsigned char bytes[8];
    store_f64(bytes, value);
    return give_bytes(self, bytes, sizeof bytes);
}

/* ---- Drivers and devices ---- */

static kw_status load(session *self, reader *in)
{
    const kw_api *const apis[] = {kw_opencl(), kw_vulkan(), kw_gles()};
    uint32_t which = take_u32(in);
    if (in->overrun || which >= sizeof apis / sizeof *apis) return invalid(self, "there is no such API");
    if (self->driver) return invalid(self, "a driver is loaded already");
    kw_driver *driver = NULL;
    kw_status status = apis[which]->load(&self->error, &driver);
    if (status) return status;
    self->api = self->objects.api = apis[which];
    self->driver = driver;
    return give_u32(self, driver->device_count);
}

static int has_device(session *self, uint32_t index)
{
    return self->driver && index < self->driver->device_count;
}

static kw_status ask(session *self, reader *in)
{
    uint32_t index = take_u32(in);
    kw_question question;
    question.topic = (kw_topic)take_u32(in);
    question.name = take_u32(in);
    question.index = take_u32(in);
    if (in->overrun || !has_device(self, index)) return invalid(self, "there is no such device");
    kw_bytes answer = {NULL, 0};
    /* It is no failure that a driver does not know a name. */
    if (self->api->ask(self->driver, index, question, &answer)) return give_bytes(self, NULL, 0);
    kw_status status = give_bytes(self, answer.data, answer.size);
    free(answer.data);
    return status;
}

static kw_status open_device(session *self, reader *in)
{
    uint32_t index = take_u32(in);
    if (in->overrun || !has_device(self, index)) return invalid(self, "there is no such device");
    if (self->device) return invalid(self, "a device is open already");
    kw_device *device = NULL;
    kw_status status = self->api->open(self->driver, index, &device);
    if (!status) self->device = self->objects.device = device;
    return status;
}

/* Gives the line of /proc/cpuinfo that lists an x86 processor's features, if there is one. */
static kw_status cpu_flags(session *self, reader *in)
{
    char line[8192];
    int found = 0;
    FILE *file = fopen("/proc/cpuinfo", "r");
    (void)in;
    while (file && !found && fgets(line, sizeof line, file)) found = !strncmp(line, "flags", strlen("flags"));
    if (file) fclose(file);
    return give_bytes(self, line, found ? strlen(line) : 0);
}

static object *add(session *self, uint64_t id, object_kind kind)
{
    if (self->device) return add_object(&self->objects, id, kind);
    invalid(self, "no device is open");
    return NULL;
}

static kw_status release(session *self, reader *in)
{
    uint64_t id = take_u64(in);
    if (!in->overrun) free_object(&self->objects, id);
    return KW_OK;
}

static kw_status flush(session *self, reader *in)
{
    (void)in;
    return self->device ? self->api->flush(self->device) : invalid(self, "no device is open");
}

/* Waits for all work, and gives the time. */
static kw_status finish(session *self, reader *in)
{
    (void)in;
    kw_status status = self->device ? self->api->finish(self->device) : invalid(self, "no device is open");
    return status ? status : give_f64(self, kw_now());
}

/* ---- Buffers ---- */

typedef struct {
    uint64_t id, start;
    kw_buffer *buffer;
} place;

static place take_place(reader *in)
{
    place taken = {0, 0, NULL};
    taken.id = take_u64(in);
    taken.start = take_u64(in);
    return taken;
}

/* Finds the buffer, and makes sure that it has this many bytes from the start on. */
static kw_status resolve(session *self, place *where, uint64_t size)
{
    if (!(where->buffer = find_handle(&self->objects, where->id, BUFFER))) return self->error.status;
    if (where->start > where->buffer->size || size > where->buffer->size - where->start)
        return invalid(self, "a range lies outside its buffer");
    return KW_OK;
}

static size_t piece_of(uint64_t left)
{
    return left < PIECE_BYTES ? (size_t)left : PIECE_BYTES;
}

static kw_status allocate(session *self, reader *in)
{
    uint64_t id = take_u64(in), size = take_u64(in);
    if (in->overrun || !size) return invalid(self, "a buffer cannot be empty");
    object *made = add(self, id, BUFFER);
    if (!made) return self->error.status;
    kw_buffer *buffer = NULL;
    kw_status status = self->api->allocate(self->device, size, &buffer);
    return settle_object(&self->objects, made, status, buffer);
}

static kw_status clear(session *self, reader *in)
{
    place to = take_place(in);
    uint64_t size = take_u64(in);
    kw_status status = in->overrun ? KW_INVALID : resolve(self, &to, size);
    if (status || !size) return status;
    void *zeros = calloc(piece_of(size), 1);
    if (!zeros) return out_of_memory(self);
    for (uint64_t done = 0; done < size && !status; done += PIECE_BYTES)
        status = self->api->write(self->device, to.buffer, to.start + done, zeros, piece_of(size - done));
    free(zeros);
    return status;
}

static kw_status write_buffer(session *self, reader *in)
{
    place to = take_place(in);
    span content = take_bytes(in);
    kw_status status = in->overrun ? KW_INVALID : resolve(self, &to, content.size);
    if (status || !content.size) return status;
    return self->api->write(self->device, to.buffer, to.start, content.data, content.size);
}

static kw_status read_buffer(session *self, reader *in)
{
    place from = take_place(in);
    uint64_t size = take_u64(in);
    kw_status status = in->overrun ? KW_INVALID : resolve(self, &from, size);
    if (status) return status;
    unsigned char *room = append_field(&self->results, size);
    if (!room) return out_of_memory(self);
    return size ? self->api->read(self->device, from.buffer, from.start, room, (size_t)size) : KW_OK;
}

static kw_status copy(session *self, reader *in)
{
    place to = take_place(in), from = take_place(in);
    uint64_t size = take_u64(in);
    kw_status status = in->overrun ? KW_INVALID : resolve(self, &to, size);
    if (!status) status = resolve(self, &from, size);
    if (status || !size) return status;
    return self->api->copy(self->device, to.buffer, to.start, from.buffer, from.start, size);
}

/* Gives 1 if all values lie within their bounds. */
static kw_status compare(session *self, reader *in)
{
    enum { VALUES, LOW, HIGH, PLACES };
    place places[PLACES];
    for (int at = 0; at < PLACES; at++) places[at] = take_place(in);
    uint64_t size = take_u64(in);
    uint32_t width = take_u32(in), kind = take_u32(in);
    if (in->overrun || (width != 1 && width != 2 && width != 4 && width != 8) || size % width || kind > FLOAT_NUMBERS)
        return invalid(self, "there are no such numbers");
    for (int at = 0; at < PLACES; at++)
        if (resolve(self, &places[at], size)) return self->error.status;

    int exact = places[LOW].id == places[HIGH].id && places[LOW].start == places[HIGH].start, within = 1;
    size_t most = piece_of(size);
    unsigned char *pieces = malloc(PLACES * most + 1);
    if (!pieces) return out_of_memory(self);
    kw_status status = KW_OK;
    for (uint64_t done = 0; done < size && within && !status; done += most) {
        size_t count = piece_of(size - done);
        for (size_t at = 0; at < (exact ? HIGH : PLACES) && !status; at++)
            status = self->api->read(self->device, places[at].buffer, places[at].start + done, pieces + at * most, count);
        if (!status && exact) within = !memcmp(pieces, pieces + LOW * most, count);
        if (!status && !exact)
            within = all_within(pieces, pieces + LOW * most, pieces + HIGH * most, count, width, (number_kind)kind);
    }
    free(pieces);
    return status ? status : give_u32(self, (uint32_t)within);
}

/* ---- Programs ---- */

/* Gives 1 if the driver took the binary. */
static kw_status build(session *self, reader *in)
{
    uint64_t id = take_u64(in);
    span name = take_bytes(in), code = take_bytes(in), binary = take_bytes(in);
    char terminated[KW_TEXT_BYTES] = {0};
    kw_source source = {.name = terminated, .code = code.data, .code_size = code.size};
    source.binary = binary.size ? binary.data : NULL;
    source.binary_size = binary.size;
    source.buffers = take_u32(in);
    source.textures = take_u32(in);
    source.integers = take_u32(in);
    for (int axis = 0; axis < 3; axis++) source.local[axis] = take_u32(in);
    source.subgroup_size = take_u32(in);
    source.shared_bytes = take_u32(in);
    if (in->overrun || !code.size) return invalid(self, "a program has no code");
    if (name.size >= sizeof terminated) return invalid(self, "a kernel's name is too long");
    memcpy(terminated, name.data, name.size);

    object *made = add(self, id, PROGRAM);
    if (!made) return self->error.status;
    kw_program *program = NULL;
    kw_status status = self->api->build(self->device, &source, &program);
    if (status == KW_BUILD_FAILED) {
        kw_error log = self->error;
        const char *device = self->device->identity.name;
        kw_fail(&self->error, status, log.code, "%s does not build on %s:\n%s", terminated, device, log.message);
    }
    if (settle_object(&self->objects, made, status, program)) return status;
    return give_u32(self, program->from_binary != 0);
}

static kw_status fetch_binary(session *self, reader *in)
{
    uint64_t id = take_u64(in);
    kw_program *program = find_handle(&self->objects, id, PROGRAM);
    if (in->overrun || !program) return self->error.status;
    kw_bytes binary = {NULL, 0};
    kw_status status = self->api->binary(self->device, program, &binary);
    if (status) return status;
    status = give_bytes(self, binary.data, binary.size);
    free(binary.data);
    return status;
}

/* ---- Launches ---- */

static kw_status take_argument(session *self, reader *in, kw_argument *argument, object *chain)
{
    uint32_t kind = take_u32(in);
    argument->width = take_u32(in);
    place where = take_place(in);
    argument->size = take_u64(in);
    argument->value = (int64_t)take_u64(in);
    if (in->overrun || kind > KW_INTEGER) return invalid(self, "there is no such kind of argument");
    argument->kind = (kw_kind)kind;
    argument->start = where.start;
    argument->buffer = NULL;
    if (kind == KW_INTEGER || !where.id) return KW_OK;
    if (resolve(self, &where, argument->size)) return self->error.status;
    chain->needs[chain->need_count++] = argument->buffer = where.buffer;
    return KW_OK;
}

/* The arguments go to `arguments`, which has room for all that the rest of the message could hold. */
static kw_status take_launch(session *self, reader *in, kw_launch *launch, kw_argument *arguments, object *chain)
{
    launch->barrier = take_u32(in) != 0;
    launch->flush = take_u32(in) != 0;
    uint64_t program = take_u64(in);
    launch->axes = take_u32(in);
    for (int axis = 0; axis < 3; axis++) launch->grid[axis] = take_u64(in);
    for (int axis = 0; axis < 3; axis++) launch->local[axis] = take_u32(in);
    launch->argument_count = take_u32(in);
    launch->arguments = arguments;
    if (in->overrun || launch->axes < 1 || launch->axes > 3) return invalid(self, "a launch is malformed");
    if (launch->argument_count > KW_MOST_ARGUMENTS) return invalid(self, "a launch has too many arguments");
    if (!(launch->program = find_handle(&self->objects, program, PROGRAM))) return self->error.status;
    chain->needs[chain->need_count++] = launch->program;
    for (uint32_t at = 0; at < launch->argument_count; at++)
        if (take_argument(self, in, &arguments[at], chain)) return self->error.status;
    return KW_OK;
}

static kw_status record(session *self, reader *in)
{
    uint64_t id = take_u64(in);
    span content = take_bytes(in);
    if (in->overrun || !content.size) return invalid(self, "a chain cannot be empty");
    object *made = add(self, id, CHAIN);
    if (!made) return self->error.status;

    /* One more than fit, for an item that the message cuts short. */
    size_t most_launches = content.size / LAUNCH_BYTES + 1, most_arguments = content.size / ARGUMENT_BYTES + 1;
    kw_launch *launches = malloc(most_launches * sizeof *launches);
    kw_argument *arguments = malloc(most_arguments * sizeof *arguments), *next = arguments;
    made->needs = malloc((most_launches + most_arguments) * sizeof *made->needs);
    kw_status status = launches && arguments && made->needs ? KW_OK : out_of_memory(self);
    reader fields = {content.data, content.size, 0};
    uint32_t count = 0;
    while (fields.left && !status) {
        status = take_launch(self, &fields, &launches[count], next, made);
        if (!status) next += launches[count++].argument_count;
    }
    kw_chain *chain = NULL;
    if (!status) status = self->api->record(self->device, launches, count, &chain);
    free(launches);
    free(arguments);
    return settle_object(&self->objects, made, status, chain);
}

static kw_status replay(session *self, reader *in)
{
    kw_chain *chain = find_handle(&self->objects, take_u64(in), CHAIN);
    return chain && !in->overrun ? self->api->replay(self->device, chain) : self->error.status;
}

/* Gives the seconds for one of the `runs` that the repeats of a chain make up. It gives nothing, and runs nothing,
 * if all runs since the last reply took longer than `limit`: the host need not be asked to give up on a slow kernel. */
static kw_status measure(session *self, reader *in)
{
    uint64_t id = take_u64(in);
    uint32_t repeats = take_u32(in), runs = take_u32(in);
    double limit = take_f64(in), seconds = 0;
    if (in->overrun || !repeats || repeats > MOST_REPEATS || !runs) return invalid(self, "a timing is malformed");
    kw_chain *chain = find_handle(&self->objects, id, CHAIN);
    if (!chain) return self->error.status;
    if (self->fastest > limit) return give_bytes(self, NULL, 0);
    kw_status status = self->api->time(self->device, chain, repeats, &seconds);
    if (status) return status;
    seconds /= runs;
    if (self->fastest == 0 || seconds < self->fastest) self->fastest = seconds;
    return give_f64(self, seconds);
}

/* ---- The loop ---- */

/* A command's number is its place here. */
static const struct {
    kw_status (*run)(session *self, reader *in);
    int gives_result;
} commands[] = {
    { load, 1 },
    { ask, 1 },
    { open_device, 0 },
    { release, 0 },
    { flush, 0 },
    { finish, 1 },
    { allocate, 0 },
    { clear, 0 },
    { write_buffer, 0 },
    { read_buffer, 1 },
    { copy, 0 },
    { compare, 1 },
    { build, 1 },
    { fetch_binary, 1 },
    { record, 0 },
    { replay, 0 },
    { measure, 1 },
    { cpu_flags, 1 },
};

/* Returns 0 if the message makes no sense, or leaves no room for its results. */
static int carry_out(session *self, const byte_array *message)
{
    reader in = {message->data, message->size, 0};
    while (in.left) {
        uint32_t number = take_u32(&in);
        if (in.overrun || number >= sizeof commands / sizeof *commands) return 0;
        size_t earlier_results = self->results.size;
        kw_status status = commands[number].run(self, &in);
        if (in.overrun) return 0;
        if (!status) continue;
        if (!self->first_failure.status) self->first_failure = self->error;
        self->results.size = earlier_results;
        if (commands[number].gives_result && give_bytes(self, NULL, 0)) return 0;
    }
    return 1;
}

static int reply(session *self, int to)
{
    kw_status status = self->first_failure.status;
    int sent = send_reply(to, status, status ? self->first_failure.message : "", &self->results);
    self->first_failure.status = KW_OK;
    self->results.size = 0;
    self->fastest = 0;
    return sent;
}

int serve(int from, int to)
{
    session self = {0};
    self.objects.error = &self.error;
    byte_array message = {0};
    received got;
    int wants_reply;
    while ((got = receive_request(from, &message, &wants_reply)) == RECEIVED) {
        if (!carry_out(&self, &message)) got = RECEIVED_NONSENSE;
        if (got != RECEIVED || (wants_reply && !reply(&self, to))) break;
    }
    if (got == RECEIVED_NONSENSE) send_reply(to, WIRE_MALFORMED, "a request was damaged or too long", NULL);

    free_all_objects(&self.objects);
    if (self.device) self.api->close(self.device);
    if (self.driver) self.api->unload(self.driver);
    free(self.results.data);
    free(message.data);
    return got == RECEIVED_NONSENSE ? MALFORMED_EXIT : 0;
}
