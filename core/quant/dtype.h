/* Element types, beyond what moe/matrix.h offers. Encoded arrays may have any alignment. */
#ifndef MOE_QUANT_DTYPE_H
#define MOE_QUANT_DTYPE_H

#include "base/blocks.h"

/* As moe_dtype_name, but "none" for MOE_DTYPE_NONE. */
const char *moe_dtype_label(moe_dtype type);

static inline int moe_is_scale_type(moe_dtype type)
{
    return type == MOE_F32 || type == MOE_F16 || type == MOE_BF16 || type == MOE_FP8_E4M3 || type == MOE_E8M0;
}

/* What a canonical code of zero is: half of an integer's range, else 0. */
static inline uint8_t moe_zero_code(moe_dtype element)
{
    return (uint8_t)(1U << moe_integer_bits(element) >> 1);
}

/* From any scale type, and to any but MOE_E8M0. */
void moe_decode_floats(float *restrict to, moe_dtype type, const void *restrict from, size_t count);
void moe_encode_floats(moe_dtype type, void *restrict to, const float *restrict from, size_t count);

/* Packs `count` codes of fewer than 8 bits into a canonical row. */
void moe_pack_codes(uint8_t *restrict to, const uint8_t *restrict from, size_t count, uint32_t bits);

#endif
