/* Element types, beyond what moe/matrix.h offers. Encoded arrays may have any alignment. */
#ifndef MOE_QUANT_DTYPE_H
#define MOE_QUANT_DTYPE_H

#include "moe/matrix.h"

/* As moe_dtype_name, but "none" for MOE_DTYPE_NONE. */
const char *moe_dtype_label(moe_dtype type);

static inline size_t moe_row_bytes(moe_dtype type, uint64_t count)
{
    return (count * moe_dtype_bits(type) + 7) / 8;
}

static inline int moe_is_scale_type(moe_dtype type)
{
    return type == MOE_F32 || type == MOE_F16 || type == MOE_BF16 || type == MOE_FP8_E4M3 || type == MOE_E8M0;
}

/* What a canonical code of zero is: 8 or 128 for integers, else 0. */
static inline uint8_t moe_zero_code(moe_dtype element)
{
    return (uint8_t)((element == MOE_INT4) << 3 | (element == MOE_INT8) << 7);
}

/* From any scale type, and to any but MOE_E8M0. */
void moe_decode_floats(float *restrict to, moe_dtype type, const void *restrict from, size_t count);
void moe_encode_floats(moe_dtype type, void *restrict to, const float *restrict from, size_t count);

/* Packs `count` values below 16 into a canonical row. */
void moe_pack_nibbles(uint8_t *restrict to, const uint8_t *restrict from, size_t count);

#endif
