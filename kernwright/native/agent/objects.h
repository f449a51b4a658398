/* The buffers, programs and chains that the host has made, by the ids that it gave them. */
#ifndef KERNWRIGHT_OBJECTS_H
#define KERNWRIGHT_OBJECTS_H

#include "runtime.h"

typedef enum { BUFFER, PROGRAM, CHAIN } object_kind;

typedef struct {
    uint64_t id;
    object_kind kind;
    /* A kw_buffer, kw_program or kw_chain, or NULL if there is none. */
    void *handle;
    /* Why it could not be made. The host does not wait to learn that, so each use tells it again. */
    kw_error *failure;
    /* For a chain, the handles of the buffers and programs that it needs. */
    void **needs;
    size_t need_count;
} object;

typedef struct {
    const kw_api *api;
    kw_device *device;
    kw_error *error;
    object *items; /* In the order of their ids. */
    size_t count, capacity;
} object_table;

/* These two return NULL after filling in the table's error. What `add` gives is valid until the next add or free. */
object *add_object(object_table *table, uint64_t id, object_kind kind);
void *find_handle(object_table *table, uint64_t id, object_kind kind);

/* Notes how the making of an object ended, and returns that status. */
kw_status settle_object(object_table *table, object *made, kw_status status, void *handle);

/* Chains that need the object can no longer run. An unknown id is passed over. */
void free_object(object_table *table, uint64_t id);
void free_all_objects(object_table *table);

#endif
