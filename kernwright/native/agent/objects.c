#include "objects.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char *const kind_names[] = {"buffer", "program", "chain"};

/* Where the id is, or would be. */
static size_t position_of(const object_table *table, uint64_t id)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (table->items[middle].id < id) low = middle + 1;
        else high = middle;
    }
    return low;
}

static object *find_object(const object_table *table, uint64_t id)
{
    size_t at = position_of(table, id);
    return at < table->count && table->items[at].id == id ? &table->items[at] : NULL;
}

object *add_object(object_table *table, uint64_t id, object_kind kind)
{
    if (!id || find_object(table, id)) {
        kw_fail(table->error, KW_INVALID, 0, "the id %" PRIu64 " is taken", id);
        return NULL;
    }
    if (table->count == table->capacity) {
        size_t capacity = 2 * table->capacity + 64;
        object *items = realloc(table->items, capacity * sizeof *items);
        if (!items) {
            kw_fail(table->error, KW_OUT_OF_MEMORY, 0, "the agent is out of memory");
            return NULL;
        }
        table->items = items;
        table->capacity = capacity;
    }
    size_t at = position_of(table, id);
    object *added = &table->items[at];
    memmove(added + 1, added, (table->count++ - at) * sizeof *added);
    *added = (object){.id = id, .kind = kind};
    return added;
}

void *find_handle(object_table *table, uint64_t id, object_kind kind)
{
    const object *found = find_object(table, id);
    if (found && found->kind == kind && found->handle) return found->handle;
    if (found && found->failure) *table->error = *found->failure;
    else kw_fail(table->error, KW_INVALID, 0, "there is no %s with the id %" PRIu64, kind_names[kind], id);
    return NULL;
}

kw_status settle_object(object_table *table, object *made, kw_status status, void *handle)
{
    if (status == KW_OK) made->handle = handle;
    else if ((made->failure = malloc(sizeof *made->failure))) *made->failure = *table->error;
    return status;
}

static int needs(const object *chain, const void *handle)
{
    for (size_t at = 0; at < chain->need_count; at++)
        if (chain->needs[at] == handle) return 1;
    return 0;
}

static void release(object_table *table, object *own)
{
    if (own->handle && own->kind != CHAIN)
        for (size_t at = 0; at < table->count; at++)
            if (needs(&table->items[at], own->handle)) release(table, &table->items[at]);
    if (own->handle && own->kind == BUFFER) table->api->free_buffer(table->device, own->handle);
    if (own->handle && own->kind == PROGRAM) table->api->free_program(table->device, own->handle);
    if (own->handle && own->kind == CHAIN) table->api->free_chain(table->device, own->handle);
    free(own->needs);
    free(own->failure);
    *own = (object){.id = own->id, .kind = own->kind};
}

void free_object(object_table *table, uint64_t id)
{
    object *found = find_object(table, id);
    if (!found) return;
    release(table, found);
    table->count--;
    memmove(found, found + 1, (table->count - (size_t)(found - table->items)) * sizeof *found);
}

void free_all_objects(object_table *table)
{
    while (table->count) free_object(table, table->items[table->count - 1].id);
    free(table->items);
}
