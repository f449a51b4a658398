/* Checks a result where it is, so that it need not cross the link. */
#ifndef KERNWRIGHT_COMPARE_H
#define KERNWRIGHT_COMPARE_H

#include <stddef.h>

typedef enum { UNSIGNED_NUMBERS = 0, SIGNED_NUMBERS = 1, FLOAT_NUMBERS = 2 } number_kind;

/* Whether each little-endian number of `width` bytes, up to 8, lies from its `low` to its `high`.
 * Floats have IEEE 754's total order: -0 is below +0, and NaNs lie beyond the infinities. Bounds that are equal
 * therefore admit only the same bits. */
int all_within(const unsigned char *values, const unsigned char *low, const unsigned char *high, size_t size,
               size_t width, number_kind kind);

#endif
