/* Uses every function of the runtime on one API: exercise API KERNEL_FILE.
 *
 * The kernel has groups of 8, and computes y[i] = x[i] + (first float of texel i) + n.
 */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ITEMS = 64, START = 1024, LARGE = 5 << 20 };

static kw_error error;
static const kw_api *api;
static kw_device *device;

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s (last error: %s)\n", __LINE__, #condition, error.message); \
            exit(1); \
        } \
    } while (0)
#define OK(call) CHECK((call) == KW_OK)

static void transfers(void)
{
    unsigned char *const sent = malloc(LARGE), *const received = malloc(LARGE);
    kw_buffer *first, *second;
    for (size_t i = 0; i < LARGE; i++) sent[i] = (unsigned char)(i * 7 + i / 251);
    OK(api->allocate(device, LARGE + 16, &first));
    OK(api->allocate(device, LARGE + 16, &second));
    OK(api->write(device, first, 3, sent, LARGE));
    for (int i = 0; i < 40; i++) OK(api->copy(device, second, 5, first, 3, i < 39 ? 9 : LARGE));
    OK(api->read(device, second, 5, received, LARGE));
    CHECK(memcmp(sent, received, LARGE) == 0);
    CHECK(api->write(device, first, 17, sent, LARGE) == KW_INVALID);
    CHECK(api->read(device, first, UINT64_MAX, received, 2) == KW_INVALID);
    CHECK(api->copy(device, first, 0, first, 8, 9) == KW_INVALID);
    api->free_buffer(device, first);
    api->free_buffer(device, second);
    CHECK(api->allocate(device, UINT64_MAX, &first) == KW_OUT_OF_MEMORY);
    free(sent);
    free(received);
}

static void expect(kw_buffer *buffer, float added)
{
    float values[ITEMS];
    OK(api->read(device, buffer, 0, values, sizeof values));
    for (int i = 0; i < ITEMS; i++) CHECK(values[i] == (float)i + 2 * 4 * (float)i + added);
}

static void launches(kw_program *program)
{
    float values[4 * ITEMS];
    kw_buffer *x, *middle, *y;
    kw_chain *chain;
    double seconds = 0;
    for (int i = 0; i < 4 * ITEMS; i++) values[i] = (float)i;
    OK(api->allocate(device, START + sizeof values, &x));
    OK(api->allocate(device, sizeof values, &middle));
    OK(api->allocate(device, sizeof values, &y));
    OK(api->write(device, x, START, values, sizeof values));
    OK(api->write(device, x, 0, values, sizeof values));
    const kw_argument texels = { KW_TEXELS, x, 0, sizeof values, 4, 0 }, one = { KW_INTEGER, NULL, 0, 0, 4, 1 };
    const kw_argument between = { KW_BUFFER, middle, 0, sizeof values, 0, 0 };
    const kw_argument first[] = { { KW_BUFFER, x, START, sizeof values, 0, 0 }, between, one, texels };
    kw_argument second[] = { between, { KW_BUFFER, y, 0, sizeof values, 0, 0 }, one, texels };
    kw_launch both[] = {
        { program, first, 4, 1, { ITEMS }, { 8 }, 0, 0 },
        { program, second, 4, 1, { ITEMS }, { 8 }, 1, 0 },
    };
    for (both[0].flush = 0; both[0].flush < 2; both[0].flush++) {
        second[2].value = 1;
        OK(api->record(device, both, 2, &chain));
        OK(api->replay(device, chain));
        expect(y, 2);
        second[2].value = -7;
        OK(api->bind(device, chain, 1, second));
        OK(api->time(device, chain, 3, &seconds));
        CHECK(seconds > 0);
        expect(y, -6);
        CHECK(api->bind(device, chain, 2, second) == KW_INVALID);
        OK(api->replay(device, chain));
        OK(api->flush(device));
        api->free_chain(device, chain);
    }
    second[1].size++;
    CHECK(api->record(device, both, 2, &chain) == KW_INVALID);
    both[0].argument_count--;
    both[0].grid[0] = both[0].local[0] = 1 << 20;
    CHECK(api->record(device, both, 1, &chain) != KW_OK);
    OK(api->finish(device));
    api->free_buffer(device, x);
    api->free_buffer(device, middle);
    api->free_buffer(device, y);
}

static void programs(const char *path)
{
    static char code[1 << 16];
    FILE *const file = fopen(path, "rb");
    kw_source source = { "add", code, fread(code, 1, sizeof code, file), NULL, 0, 2, 1, 1, { 8, 1, 1 }, 0, 0 };
    kw_program *program;
    kw_bytes binary;
    fclose(file);
    OK(api->build(device, &source, &program));
    CHECK(!program->from_binary);
    launches(program);
    OK(api->binary(device, program, &binary));
    api->free_program(device, program);

    source.binary = binary.data;
    source.binary_size = binary.size;
    OK(api->build(device, &source, &program));
    CHECK(program->from_binary == (binary.size > 0));
    api->leave_thread(device);
    launches(program);
    api->free_program(device, program);
    free(binary.data);

    source = (kw_source){ .name = "add", .code = "no kernel", .code_size = 9 };
    CHECK(api->build(device, &source, &program) == KW_BUILD_FAILED && error.message[0]);
}

int main(int argc, char **argv)
{
    const kw_api *const apis[] = { kw_opencl(), kw_vulkan(), kw_gles() };
    const kw_question names[] = {
        { KW_ASK_CL_DEVICE, 0x102B, 0 }, { KW_ASK_VK_PROPERTIES, 1000059001, 0 }, { KW_ASK_GL_STRING, 0x1F01, 0 }
    };
    const size_t name_starts[] = { 0, 20, 0 };
    kw_driver *driver;
    kw_identity identity;
    kw_bytes answer;
    int at = 0;
    CHECK(argc == 3);
    while (strcmp((api = apis[at])->name, argv[1])) at++;
    OK(api->load(&error, &driver));
    OK(api->identify(driver, 0, &identity));
    CHECK(api->identify(driver, driver->device_count, &identity) == KW_NO_DEVICE);
    OK(api->ask(driver, 0, names[at], &answer));
    CHECK(memcmp((char *)answer.data + name_starts[at], identity.name, strlen(identity.name)) == 0);
    free(answer.data);
    CHECK(api->ask(driver, 0, names[(at + 1) % 3], &answer) == KW_INVALID);
    OK(api->open(driver, 0, &device));
    transfers();
    programs(argv[2]);
    api->close(device);
    api->unload(driver);
    return 0;
}
