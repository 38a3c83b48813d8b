/* How activations become FP8, on the host and in kernels alike. moe/config.h states the rule. */
#ifndef MOE_BASE_FP8_INPUTS_H
#define MOE_BASE_FP8_INPUTS_H

#include "base/numeric.h"

#define MOE_FP8_LEAST_MAGNITUDE 1e-10F /* so that a group of zeros has a finite scale and inverse */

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

#endif
