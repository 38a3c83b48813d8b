// Activations to FP8 and MXFP4, by the rules in moe/config.h, in the pieces that a lane does eight values at a time.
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

#if GCN_FP8

// As in base/fp8_inputs.h, which needs a C library.
constexpr float fp8_largest = 448;
constexpr float fp8_least_magnitude = 1e-10F;

// Magnitudes order as their bits do, and then a NaN is the largest.
DEVICE u32 largest_bits(const Eight &values, u32 so_far)
{
#if GCN_CDNA4
    return bit_cast<u32>(largest_magnitude(values, bit_cast<float>(so_far)));
#else
    UNROLL
    for (u32 i = 0; i < 4; i++)
        so_far = greater(greater(so_far, bit_cast<u32>(values.low[i]) & 0x7fffffff),
                         bit_cast<u32>(values.high[i]) & 0x7fffffff);
    return so_far;
#endif
}

// Of one group of activations.
class Fp8Scale
{
  public:
    // The codes have no NaN, since they are clamped. So the factor carries it, and also an infinite scale.
    DEVICE Fp8Scale(const rocm_fp8_rule &rule, float stored, u32 largest)
    {
        constexpr u32 infinity = 0x7f800000;
        u32 found = bit_cast<u32>(greater(bit_cast<float>(largest), fp8_least_magnitude) / fp8_largest);
        found = rule.power_of_two ? (found + 0x007fffff) & infinity : found;
        const float scale = rule.stored_scales ? stored : bit_cast<float>(found);
        inverse_ = 1 / scale * (1 / fp8_gain);
        factor_ = largest > (rule.stored_scales ? infinity : infinity - 1) ? __builtin_nanf("")
                                                                           : scale * (fp8_gain * fp8_gain);
    }

    // What multiplies a sum of products of codes. It makes up for the fp8_gain of both sides.
    DEVICE float factor() const
    {
        return factor_;
    }

    // CDNA 3 converts half the value, on a grid that is half the checkpoint's, and so gives the same code but for -0.
    DEVICE u32x2 quantize(const Eight &values) const
    {
        return u32x2{quantize(values.low * inverse_), quantize(values.high * inverse_)};
    }

  private:
    DEVICE static u32 quantize(f32x4 values)
    {
        constexpr float limit = fp8_largest / fp8_gain;
        const u32 low = pair_to_fp8<false>(0, clamp(values[0], limit), clamp(values[1], limit));
        return pair_to_fp8<true>(low, clamp(values[2], limit), clamp(values[3], limit));
    }

    float inverse_;
    float factor_;
};

#endif
