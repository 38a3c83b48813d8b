/* How activations become FP8, on the host and in kernels alike. moe/config.h states the rule. */
#ifndef MOE_BASE_FP8_INPUTS_H
#define MOE_BASE_FP8_INPUTS_H

#include "base/numeric.h"
#include "moe/scales.h"

#define MOE_FP8_LEAST_MAGNITUDE 1e-10F /* so that a group of zeros has a finite scale and inverse */
#define MOE_FP8_CODE_GROUP 128

/* Whether the rule covers what a format declares: FP8 with one stored scale, or with scales from each token. */
static inline int moe_declares_fp8_inputs(const moe_format *format)
{
    if (format->input_element != MOE_FP8_E4M3)
        return 0;
    if (format->flags & MOE_FORMAT_STATIC_INPUT)
        return format->input_block_cols % MOE_WHOLE == 0;
    return format->input_scale_type != MOE_FP8_E4M3;
}

/* The columns of a token that share a scale. */
static inline uint32_t moe_input_group(const moe_format *format)
{
    return format->input_block_cols ? format->input_block_cols : MOE_WHOLE;
}

/* Whether a host may bring the input as FP8 codes, with a scale for each MOE_FP8_CODE_GROUP columns of a token. */
static inline int moe_takes_fp8_codes(const moe_format *format)
{
    return moe_declares_fp8_inputs(format) && format->input_block_cols == MOE_FP8_CODE_GROUP;
}

/* The scale of values whose largest magnitude is given. The division is exact to the last bit, as is the caller's
 * 1 / scale: 16-bit values often land on a tie between two codes, where that bit decides. */
MOE_INLINE float moe_fp8_scale(float largest)
{
    return fmaxf(largest, MOE_FP8_LEAST_MAGNITUDE) / MOE_FP8_E4M3_MAX;
}

/* For a positive normal number. Any bit of the mantissa carries into the exponent. */
MOE_INLINE float moe_next_power_of_two(float scale)
{
    uint32_t bits = 0;
    memcpy(&bits, &scale, sizeof bits);
    bits = (bits + 0x007fffffU) & 0x7f800000U;
    memcpy(&scale, &bits, sizeof bits);
    return scale;
}

/* The scale of such codes, short of the global one. `num_tokens` is that of the run. */
MOE_INLINE float moe_fp8_code_scale(const void *scales, moe_scale_layout layout, uint32_t num_tokens, uint32_t cols,
                                    uint32_t token, uint32_t group)
{
    const uint32_t groups = (cols + MOE_FP8_CODE_GROUP - 1) / MOE_FP8_CODE_GROUP;
    const uint64_t index = moe_scale_index(layout, num_tokens, groups, token, group);
    return layout == MOE_SCALES_PACKED ? moe_e8m0_decode(((const uint8_t *)scales)[index])
                                       : ((const float *)scales)[index];
}

#endif
