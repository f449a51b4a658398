/* Two libraries in one program, one of them with its weights in memory and used by two threads in turn:
 * app_two IN.bin WEIGHTS BYTES FIRST.bin SECOND.bin */
#include <pthread.h>

#include "app.h"
#include "first.h"
#include "second.h"

static float *x, y[SECOND_OUTPUT_0_BYTES / sizeof(float)];

static void *infer(void *instance)
{
    CHECK(second_infer(instance, x, y) == SECOND_OK);
    return NULL;
}

int main(int argc, char **argv)
{
    first_instance *first;
    second_instance *second;
    pthread_t thread;
    CHECK(argc == 6);
    x = read_file(argv[1], FIRST_INPUT_0_BYTES);
    second_options options = { .weights_bytes = (size_t)atol(argv[3]) };
    void *const weights = read_file(argv[2], options.weights_bytes);
    options.weights = weights;
    CHECK(second_open(&options, &second, NULL) == SECOND_OK);
    memset(weights, 0, options.weights_bytes);
    /* The second time, the pages of the built-in weights have been given back. */
    for (int turn = 0; turn < 2; turn++) {
        CHECK(first_open(NULL, &first, NULL) == FIRST_OK);
        CHECK(first_infer(first, NULL, y) == FIRST_INVALID && first_replay(first) == FIRST_INVALID);
        CHECK(first_infer(first, x, y) == FIRST_OK && first_replay(first) == FIRST_OK);
        CHECK(first_destroy(first) == 0);
    }
    write_file(argv[4], y, sizeof y);
    memset(y, 0, sizeof y);
    CHECK(pthread_create(&thread, NULL, infer, second) == 0 && pthread_join(thread, NULL) == 0);
    write_file(argv[5], y, sizeof y);
    return second_destroy(second);
}
