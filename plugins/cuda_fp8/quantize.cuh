// Making FP8 codes, by the rule of moe/config.h.
#pragma once

#include <cuda_fp8.h>

#include "base/fp8_inputs.h"
#include "common/cuda/halves.cuh"
#include "cuda_fp8/kernels.h"

MOE_DEVICE float scale_for(const fp8_rows &rule, float largest)
{
    const float scale = moe_fp8_scale(largest);
    return rule.power_of_two ? moe_next_power_of_two(scale) : scale;
}

MOE_DEVICE float largest_of_8(const float *v, float largest)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        largest = fmaxf(largest, fabsf(v[i]));
    return largest;
}

// Over `lanes` neighbouring lanes, a power of two.
MOE_DEVICE float largest_across(float largest, uint32_t lanes)
{
    for (uint32_t distance = 1; distance < lanes; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, distance));
    return largest;
}

MOE_DEVICE uint32_t encode_2(float low, float high)
{
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

MOE_DEVICE uint2 encode_8(const float *v, float inverse)
{
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = encode_2(v[2 * i] * inverse, v[2 * i + 1] * inverse);
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}
