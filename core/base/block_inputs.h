/* Activations in small blocks with a scale of one byte: NVFP4, MXFP4 and MXFP8. moe/config.h states the rule. */
#ifndef MOE_BASE_BLOCK_INPUTS_H
#define MOE_BASE_BLOCK_INPUTS_H

#include "base/fp8_inputs.h"

#include <float.h>

typedef enum moe_block_kind {
    MOE_BLOCKS_NONE,
    MOE_BLOCKS_NVFP4,
    MOE_BLOCKS_MXFP4,
    MOE_BLOCKS_MXFP8
} moe_block_kind;

enum {
    MOE_LARGEST_BLOCK = 32
};

/* What a format declares of its inputs. */
static inline moe_block_kind moe_block_inputs(const moe_format *format)
{
    const int fp4 = format->input_element == MOE_FP4_E2M1;
    if (format->input_block_rows > 1)
        return MOE_BLOCKS_NONE;
    if (fp4 && format->input_scale_type == MOE_FP8_E4M3 && format->input_block_cols == 16)
        return MOE_BLOCKS_NVFP4;
    if (format->input_scale_type != MOE_E8M0 || format->input_block_cols != 32 ||
        format->flags & MOE_FORMAT_STATIC_INPUT)
        return MOE_BLOCKS_NONE;
    return fp4 ? MOE_BLOCKS_MXFP4 : format->input_element == MOE_FP8_E4M3 ? MOE_BLOCKS_MXFP8 : MOE_BLOCKS_NONE;
}

/* Whether, as an expert's gate or up with quantized inputs, its sums are rounded to bf16. */
static inline int moe_rounds_sums(const moe_format *format)
{
    return format->element == MOE_FP4_E2M1 && moe_block_inputs(format) != MOE_BLOCKS_NONE;
}

MOE_INLINE uint32_t moe_block_cols(moe_block_kind kind)
{
    return kind == MOE_BLOCKS_NVFP4 ? 16 : 32;
}

/* The scales, and the bytes of the codes, of a row. */
MOE_INLINE uint32_t moe_block_count(moe_block_kind kind, uint32_t cols)
{
    return (cols + moe_block_cols(kind) - 1) / moe_block_cols(kind);
}

MOE_INLINE uint32_t moe_block_row_bytes(moe_block_kind kind, uint32_t cols)
{
    return kind == MOE_BLOCKS_MXFP8 ? cols : (cols + 1) / 2;
}

/* The E8M0 scale of an MX block. FP4 has no NaN, so the scale carries it. */
MOE_INLINE uint8_t moe_mx_scale(moe_block_kind kind, float largest)
{
    if (!(largest <= FLT_MAX))
        return 0xff;
    const float bound = kind == MOE_BLOCKS_MXFP8 ? moe_next_power_of_two(moe_fp8_scale(largest)) : largest;
    uint32_t bits = 0;
    memcpy(&bits, &bound, sizeof bits);
    if (kind == MOE_BLOCKS_MXFP8)
        return (uint8_t)(bits >> 23);
    const uint32_t exponent = (bits + 0x00200000U) >> 23; /* a significand of 1.75 or more carries */
    return (uint8_t)(MOE_MAX(exponent, 3U) - 2);
}

/* An NVFP4 block's scale, before it is rounded to FP8. */
MOE_INLINE float moe_nv_scale(float largest, float global_scale)
{
    return largest * (1 / (MOE_FP4_E2M1_MAX * global_scale));
}

/* What turns values into codes. `scale` includes the global one, and may be 0. */
MOE_INLINE float moe_block_inverse(float scale)
{
    return fabsf(scale) >= FLT_MIN ? 1 / scale : 0;
}

/* ---- On the host ---- */

static inline float moe_block_scale(moe_block_kind kind, uint8_t scale)
{
    return kind == MOE_BLOCKS_NVFP4 ? moe_fp8_e4m3_decode(scale) : moe_e8m0_decode(scale);
}

/* Column `col` of a row of codes, before any scale. */
static inline float moe_block_code(moe_block_kind kind, const uint8_t *codes, uint32_t col)
{
    return moe_decode_code(kind == MOE_BLOCKS_MXFP8 ? MOE_FP8_E4M3 : MOE_FP4_E2M1, codes, col);
}

/* Writes the codes of one block, which may be short, and returns its scale. Only NVFP4 has a global scale. */
static inline uint8_t moe_block_encode(moe_block_kind kind, float global_scale, const float *values, uint32_t count,
                                       uint8_t *codes)
{
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest || isnan(values[i]) ? fabsf(values[i]) : largest;
    const int nv = kind == MOE_BLOCKS_NVFP4;
    const uint8_t scale = nv ? moe_fp8_e4m3_encode(moe_nv_scale(largest, global_scale)) : moe_mx_scale(kind, largest);
    const float inverse = moe_block_inverse(moe_block_scale(kind, scale) * (nv ? global_scale : 1));
    for (uint32_t i = 0; i < count; i++) {
        const float value = values[i] * inverse;
        if (kind == MOE_BLOCKS_MXFP8)
            codes[i] = moe_fp8_e4m3_encode(value);
        else
            codes[i / 2] =
                (uint8_t)(i % 2 ? codes[i / 2] | moe_fp4_e2m1_encode(value) << 4 : moe_fp4_e2m1_encode(value));
    }
    return scale;
}

#endif
