/* Fletcher's two sums over 32-bit words. They find damage, not tampering, at the speed of memory. */
#include "plan.h"

#include <string.h>

typedef struct {
    uint64_t sum, sum_of_sums;
} kw_sums;

/* Every piece but the last must be whole words. The last is padded with zeros. */
static void kw_add_to_sums(kw_sums *sums, const void *data, size_t size)
{
    kw_sums own = *sums;
    uint32_t word;
    size_t at = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, (const char *)data + at, sizeof word);
        own.sum_of_sums += own.sum += word;
    }
    if (at < size) {
        word = 0;
        memcpy(&word, (const char *)data + at, size - at);
        own.sum_of_sums += own.sum += word;
    }
    *sums = own;
}

static uint64_t kw_fold_sums(kw_sums sums)
{
    return sums.sum * UINT64_C(0x9E3779B97F4A7C15) + sums.sum_of_sums;
}

static uint64_t kw_checksum(const void *data, size_t size)
{
    kw_sums sums = { 1, 0 };
    kw_add_to_sums(&sums, data, size);
    return kw_fold_sums(sums);
}
