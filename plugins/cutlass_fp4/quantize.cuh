// Making block-scaled codes, by the rule of moe/config.h. A thread has a piece of 16 values, so an MX block is shared
// by two neighbouring lanes.
#pragma once

#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "common/cuda/halves.cuh"
#include "cutlass_fp4/kernels.h"

template <moe_block_kind Kind>
struct piece {
    static constexpr uint32_t words = Kind == MOE_BLOCKS_MXFP8 ? 4 : 2;
    uint32_t codes[words];
    uint8_t scale;
};

template <typename T>
MOE_DEVICE void unpack_piece(float *v, const uint4 *halves)
{
    uint32_t pairs[FP4_PIECE_COLS / 2];
    memcpy(pairs, halves, sizeof pairs);
#pragma unroll
    for (int i = 0; i < FP4_PIECE_COLS; i++)
        v[i] = i % 2 ? T::unpack(pairs[i / 2]).y : T::unpack(pairs[i / 2]).x;
}

// The largest magnitude in the piece's block, or a NaN. Whole warps must call it.
template <moe_block_kind Kind>
MOE_DEVICE float largest_in_block(const float *v)
{
    float largest = 0;
#pragma unroll
    for (int i = 0; i < FP4_PIECE_COLS; i++)
        largest = at_least(largest, fabsf(v[i]));
    return Kind == MOE_BLOCKS_NVFP4 ? largest : at_least(largest, __shfl_xor_sync(all_lanes, largest, 1));
}

// Eight values times `inverse`, as FP4 codes.
MOE_DEVICE uint32_t encode_fp4(const float *v, float inverse)
{
    uint32_t codes = 0;
#if MOE_HOPPER
    // Hopper has no such conversion. The code of a magnitude m is the least of 2m, m + 2, m / 2 + 4 and 7, rounded.
    // In units of the least subnormal number, a multiply-add does that rounding and leaves the integer as its bits.
    constexpr float unit = 0x1p-149F;
#pragma unroll
    for (int i = 7; i >= 0; i--) {
        const float half = v[i] * (inverse / 2), size = fabsf(half);
        const uint32_t code =
            __vimin3_u32(__float_as_uint(size * (4 * unit)), __float_as_uint(fmaf(size, 2 * unit, 2 * unit)),
                         __float_as_uint(fmaf(size, unit, 4 * unit)));
        codes = __funnelshift_l(__float_as_uint(half), codes, 1) * 8 + min(code, 7U);
    }
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float2 pair = {v[2 * i] * inverse, v[2 * i + 1] * inverse};
        codes |= static_cast<uint32_t>(__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)) << 8 * i;
    }
#endif
    return codes;
}

MOE_DEVICE uint32_t encode_fp8(const float *v, float inverse)
{
    const uint32_t low = __nv_cvt_float2_to_fp8x2({v[0] * inverse, v[1] * inverse}, __NV_SATFINITE, __NV_E4M3);
    const uint32_t high = __nv_cvt_float2_to_fp8x2({v[2] * inverse, v[3] * inverse}, __NV_SATFINITE, __NV_E4M3);
    return low | high << 16;
}

template <moe_block_kind Kind>
MOE_DEVICE float scale_value(uint8_t scale)
{
    if (Kind == MOE_BLOCKS_NVFP4)
        return __half2float(__nv_cvt_fp8_to_halfraw(scale, __NV_E4M3));
    return __uint_as_float(static_cast<uint32_t>(scale) << 23 | (scale == 0 || scale == 0xff) << 22);
}

struct block_scale {
    uint8_t code;
    float inverse; // what turns values into codes
};

template <moe_block_kind Kind>
MOE_DEVICE block_scale scale_of_block(float largest, float global_scale)
{
    if constexpr (Kind == MOE_BLOCKS_NVFP4) {
        const uint8_t code = __nv_cvt_float_to_fp8(moe_nv_scale(largest, global_scale), __NV_SATFINITE, __NV_E4M3);
        return {code, moe_block_inverse(scale_value<Kind>(code) * global_scale)};
    } else {
        const uint8_t code = moe_mx_scale(Kind, largest);
        return {code, __uint_as_float((254U - code) << 23)};
    }
}

template <moe_block_kind Kind>
MOE_DEVICE piece<Kind> quantize_piece(const float *v, float largest, float global_scale)
{
    const auto [scale, inverse] = scale_of_block<Kind>(largest, global_scale);
    piece<Kind> made;
    made.scale = scale;
#pragma unroll
    for (uint32_t i = 0; i < made.words; i++)
        made.codes[i] = Kind == MOE_BLOCKS_MXFP8 ? encode_fp8(v + 4 * i, inverse) : encode_fp4(v + 8 * i, inverse);
    return made;
}

// A piece's codes, to store at once.
template <moe_block_kind Kind>
using piece_codes = std::conditional_t<Kind == MOE_BLOCKS_MXFP8, uint4, uint2>;

template <moe_block_kind Kind>
MOE_DEVICE piece_codes<Kind> codes_of(const piece<Kind> &p)
{
    piece_codes<Kind> codes;
    memcpy(&codes, p.codes, sizeof codes);
    return codes;
}

// The instance of a kernel template for a kind that is known only at run time.
#define FP4_INSTANCE(kernel, kind, ...)                                                                                \
    reinterpret_cast<const void *>((kind) == MOE_BLOCKS_NVFP4   ? kernel<MOE_BLOCKS_NVFP4, ##__VA_ARGS__>              \
                                   : (kind) == MOE_BLOCKS_MXFP4 ? kernel<MOE_BLOCKS_MXFP4, ##__VA_ARGS__>              \
                                                                : kernel<MOE_BLOCKS_MXFP8, ##__VA_ARGS__>)
