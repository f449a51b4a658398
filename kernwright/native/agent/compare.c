#include "compare.h"

#include <stdint.h>

/* An unsigned integer that sorts as the number does. */
static inline uint64_t rank_of(const unsigned char *bytes, size_t width, number_kind kind)
{
    uint64_t bits = 0, sign = (uint64_t)1 << (8 * width - 1);
    for (size_t at = 0; at < width; at++) bits |= (uint64_t)bytes[at] << 8 * at;
    if (kind == UNSIGNED_NUMBERS) return bits;
    return kind == FLOAT_NUMBERS && (bits & sign) ? ~bits & (sign - 1) : bits ^ sign;
}

int all_within(const unsigned char *values, const unsigned char *low, const unsigned char *high, size_t size,
               size_t width, number_kind kind)
{
    for (size_t at = 0; at + width <= size; at += width) {
        uint64_t rank = rank_of(values + at, width, kind);
        if (rank < rank_of(low + at, width, kind) || rank > rank_of(high + at, width, kind)) return 0;
    }
    return 1;
}
