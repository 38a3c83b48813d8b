// Activations to MXFP4 on CDNA 4, by the rule in moe/config.h, in the pieces that a lane does eight values at a time.
#pragma once

#include "kernels/wave.hpp"

#if GCN_CDNA4

// NaN if any is.
DEVICE float largest_magnitude(const Eight &values, float so_far)
{
    UNROLL
    for (u32 i = 0; i < 4; i++)
        so_far = maximum(maximum(so_far, __builtin_fabsf(values.low[i])), __builtin_fabsf(values.high[i]));
    return so_far;
}

// The E8M0 scale of a block: its largest magnitude is rounded to one bit of mantissa, and then lands on 4 or 6. FP4 has
// no NaN, so a block with one, or with an infinity, gets the NaN scale.
DEVICE u32 block_scale(float largest)
{
    const u32 bits = bit_cast<u32>(largest);
    return bits >= 0x7f800000 ? 0xff : greater((bits + 0x200000) >> 23, 3U) - 2;
}

DEVICE u32 quantize_fp4(const Eight &values, u32 e8m0)
{
    const float scale = bit_cast<float>(e8m0 << 23);
    u32 codes = pair_to_fp4<0>(0, values.low[0], values.low[1], scale);
    codes = pair_to_fp4<1>(codes, values.low[2], values.low[3], scale);
    codes = pair_to_fp4<2>(codes, values.high[0], values.high[1], scale);
    return pair_to_fp4<3>(codes, values.high[2], values.high[3], scale);
}

#endif
