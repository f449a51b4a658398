/* What the test applications share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

static void *read_file(const char *path, size_t size)
{
    FILE *const file = fopen(path, "rb");
    void *const data = malloc(size);
    CHECK(file && fread(data, 1, size, file) == size && fclose(file) == 0);
    return data;
}

static void write_file(const char *path, const void *data, size_t size)
{
    FILE *const file = fopen(path, "wb");
    CHECK(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}
