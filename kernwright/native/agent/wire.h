/* The bytes between the host and the agent. Numbers are little-endian, and every field fills whole 4-byte words.
 * kernwright/backends/agent/wire.py is the other end, and docs/agent.md describes both. */
#ifndef KERNWRIGHT_WIRE_H
#define KERNWRIGHT_WIRE_H

#include <stddef.h>
#include <stdint.h>

enum { WIRE_VERSION = 1, WIRE_LONGEST_MESSAGE = 64 << 20 };

/* A reply has a kw_status, or one of these. After either the agent is gone. */
enum { WIRE_MALFORMED = 100, WIRE_CRASHED = 101 };

/* Takes fields from a message. Past its end it gives zeros, and sets `overrun`. */
typedef struct {
    const unsigned char *next;
    size_t left;
    int overrun;
} reader;

typedef struct {
    const unsigned char *data;
    size_t size;
} span;

uint32_t take_u32(reader *from);
uint64_t take_u64(reader *from);
double take_f64(reader *from);
/* A length and that many bytes, which stay in the message. */
span take_bytes(reader *from);

/* Memory that grows as needed, up to the longest message. All zeros is an empty one. */
typedef struct {
    unsigned char *data;
    size_t size, capacity;
} byte_array;

/* Appends a length and room for that many bytes, and returns the room, or NULL if there is none. */
unsigned char *append_field(byte_array *array, uint64_t size);
void store_u32(unsigned char *to, uint32_t value);
void store_f64(unsigned char *to, double value);

typedef enum { RECEIVED, RECEIVED_END, RECEIVED_NONSENSE } received;

/* Reads a whole message, so that no delay of the link falls between two of its commands. */
received receive_request(int from, byte_array *message, int *wants_reply);

/* These return 0 if the host has gone. `results` may be NULL. */
int send_greeting(int to, uint32_t cores);
int send_reply(int to, uint32_t status, const char *text, const byte_array *results);

#endif
