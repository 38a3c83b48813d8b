/* Integers of 2, 3, 5 or 6 bits, for a backend whose kernels read only int4 and int8. Canonical codes and zero points
 * are unsigned and offset alike, so in a wider field they mean the same. */
#ifndef MOE_COMMON_LOW_BITS_H
#define MOE_COMMON_LOW_BITS_H

#include "base/blocks.h"

/* Any other element is its own. */
static inline moe_dtype low_bits_container(moe_dtype element)
{
    return !moe_is_low_bit(element) ? element : moe_integer_bits(element) < 4 ? MOE_INT4 : MOE_INT8;
}

/* Turns a band's row into one of the container, in place. From the end, no code is overwritten before it is read. */
static inline void low_bits_widen(moe_dtype element, uint8_t *row, uint32_t cols)
{
    const uint32_t bits = moe_integer_bits(element);
    for (uint32_t col = moe_is_low_bit(element) ? cols : 0; col-- > 0;) {
        const uint32_t code = moe_code_at(row, bits, col);
        if (bits > 4)
            row[col] = (uint8_t)code;
        else
            row[col / 2] = (uint8_t)(col % 2 ? (row[col / 2] & 0x0f) | code << 4 : (row[col / 2] & 0xf0) | code);
    }
}

#endif
