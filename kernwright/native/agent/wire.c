#define _POSIX_C_SOURCE 200809L
#include "wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HEADER_BYTES = 12 };

/* Both hold line ends, which a terminal between the two sides would change. */
static const char greeting[12] = {'\x89', 'K', 'W', 'A', 'G', 'E', 'N', 'T', '\r', '\n', '\x1a', '\n'};
static const char marker[4] = {'K', 'W', '\r', '\n'};

static uint64_t whole_words(uint64_t size)
{
    return (size + 3) / 4 * 4;
}

static const unsigned char *take(reader *from, uint64_t size)
{
    const unsigned char *taken = from->next;
    if (from->overrun || size > from->left) {
        from->overrun = 1;
        return NULL;
    }
    from->next += size;
    from->left -= (size_t)size;
    return taken;
}

uint32_t take_u32(reader *from)
{
    const unsigned char *bytes = take(from, 4);
    if (!bytes) return 0;
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

uint64_t take_u64(reader *from)
{
    uint64_t low = take_u32(from);
    return low | (uint64_t)take_u32(from) << 32;
}

double take_f64(reader *from)
{
    uint64_t bits = take_u64(from);
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

span take_bytes(reader *from)
{
    uint32_t size = take_u32(from);
    span taken;
    taken.data = take(from, whole_words(size));
    taken.size = taken.data ? size : 0;
    return taken;
}

void store_u32(unsigned char *to, uint32_t value)
{
    for (int at = 0; at < 4; at++) to[at] = (unsigned char)(value >> 8 * at);
}

void store_f64(unsigned char *to, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    store_u32(to, (uint32_t)bits);
    store_u32(to + 4, (uint32_t)(bits >> 32));
}

static int resize(byte_array *array, uint64_t size)
{
    if (size > WIRE_LONGEST_MESSAGE) return 0;
    if (size > array->capacity || !array->data) {
        size_t capacity = (size_t)size + array->size / 2 + 64;
        unsigned char *data = realloc(array->data, capacity);
        if (!data) return 0;
        array->data = data;
        array->capacity = capacity;
    }
    array->size = (size_t)size;
    return 1;
}

unsigned char *append_field(byte_array *array, uint64_t size)
{
    size_t start = array->size;
    if (size > WIRE_LONGEST_MESSAGE || !resize(array, start + 4 + whole_words(size))) return NULL;
    store_u32(array->data + array->size - 4, 0); /* The padding must not carry old memory to the host. */
    store_u32(array->data + start, (uint32_t)size);
    return array->data + start + 4;
}

static int read_all(int from, unsigned char *data, size_t size)
{
    while (size) {
        ssize_t count = read(from, data, size);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return 0;
        data += count;
        size -= (size_t)count;
    }
    return 1;
}

static int write_all(int to, const unsigned char *data, size_t size)
{
    while (size) {
        ssize_t count = write(to, data, size);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return 0;
        data += count;
        size -= (size_t)count;
    }
    return 1;
}

received receive_request(int from, byte_array *message, int *wants_reply)
{
    unsigned char header[HEADER_BYTES];
    reader fields = {header + sizeof marker, sizeof header - sizeof marker, 0};
    if (!read_all(from, header, sizeof header)) return RECEIVED_END;
    uint32_t reply = take_u32(&fields), size = take_u32(&fields);
    if (memcmp(header, marker, sizeof marker) || reply > 1 || !resize(message, size)) return RECEIVED_NONSENSE;
    *wants_reply = (int)reply;
    return read_all(from, message->data, size) ? RECEIVED : RECEIVED_END;
}

int send_greeting(int to, uint32_t cores)
{
    unsigned char bytes[sizeof greeting + 12];
    memcpy(bytes, greeting, sizeof greeting);
    store_u32(bytes + sizeof greeting, WIRE_VERSION);
    store_u32(bytes + sizeof greeting + 4, cores);
    store_u32(bytes + sizeof greeting + 8, sizeof(void *));
    return write_all(to, bytes, sizeof bytes);
}

/* A reply goes out in one write. Over TCP, a second small one would wait for the first to be acknowledged. */
int send_reply(int to, uint32_t status, const char *text, const byte_array *results)
{
    size_t text_size = strlen(text), results_size = results ? results->size : 0;
    size_t size = HEADER_BYTES + 4 + (size_t)whole_words(text_size) + results_size;
    unsigned char *reply = calloc(size, 1);
    if (!reply) return 0;
    memcpy(reply, marker, sizeof marker);
    store_u32(reply + 4, status);
    store_u32(reply + 8, (uint32_t)(size - HEADER_BYTES));
    store_u32(reply + HEADER_BYTES, (uint32_t)text_size);
    memcpy(reply + HEADER_BYTES + 4, text, text_size);
    if (results_size) memcpy(reply + size - results_size, results->data, results_size);
    int sent = write_all(to, reply, size);
    free(reply);
    return sent;
}
