// Weights that meet quantized activations. Nothing is decoded: the codes of both sides go into the matrix instruction.
// Like a decoder, an object is a lane's share of 32 rows by a step's columns. It also has:
//
//     input_pieces           the chunks of 16 bytes that a lane has of its pair's step
//     input_chunk(piece)     which of the step's chunks that is
//     input_scale(word)      a lane's scale, from the word that the step has in rocm_rows.scales
//     from_factor(factor)    the same, from a scale in f32 that the whole step has
//     multiply(...)          adds one fragment's product
#pragma once

#include "kernels/weights.hpp"

#if GCN_FP8

// Both sides have one scale for a whole step, so the scales are applied to the step's sums, in f32.
struct Fp8Product : Codes<MOE_FP8_E4M3, 8> {
    static constexpr u32 input_pieces = 2;

    Sums scales[2];

    // The scales are not streaming, since a later step may have the same group.
    template <bool Streaming>
    DEVICE void fetch(const rocm_matrix &matrix, u64 panel, u32 step)
    {
        fetch_codes<Streaming>(matrix, panel, step);
        const u64 group = panel * matrix.scales.count + (step * ROCM_SLICES >> matrix.scales.blocks_log2);
        const float *rows = static_cast<const float *>(matrix.scales.data) + group * ROCM_PANEL_ROWS;
        UNROLL
        for (u32 fragment = 0; fragment < 2; fragment++)
            scales[fragment] = load(reinterpret_cast<const Sums *>(rows + first_sum_row(fragment)));
    }

    DEVICE static u32 input_chunk(u32 piece)
    {
        return 2 * lane_slice() + piece;
    }

    DEVICE static u32 input_scale(u32 word)
    {
        return word;
    }

    DEVICE static u32 from_factor(float factor)
    {
        return bit_cast<u32>(factor);
    }

    DEVICE Sums multiply(u32 fragment, const u32x4 (&input)[2], u32 scale, Sums sums) const
    {
#if GCN_CDNA4
        const Sums step = mfma_16x16x128_fp8(codes[fragment], input, Sums{});
#else
        Sums step = {};
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            const u32x4 a = codes[fragment][i / 2], b = input[i / 2];
            step = multiply_add_fp8(u32x2{a[i % 2 * 2], a[i % 2 * 2 + 1]}, u32x2{b[i % 2 * 2], b[i % 2 * 2 + 1]}, step);
        }
#endif
        const Sums weighted = step * scales[fragment];
        return weighted * bit_cast<float>(scale) + sums;
    }
};

#endif

#if GCN_CDNA4

// Both sides have a power of two for each block, which the instruction applies.
template <u32 Bits, u32 InputBits>
struct BlockProduct : BlockCodes<Bits == 4 ? MOE_FP4_E2M1 : MOE_FP8_E4M3, Bits, u16> {
    static constexpr u32 input_pieces = InputBits / 4;

    DEVICE static u32 input_chunk(u32 piece)
    {
        return piece * ROCM_SLICES + lane_slice();
    }

    DEVICE static u32 input_scale(u32 word)
    {
        return word >> 8 * lane_slice();
    }

    DEVICE static u32 from_factor(float factor)
    {
        return bit_cast<u32>(factor) >> 23;
    }

    DEVICE Sums multiply(u32 fragment, const u32x4 (&input)[input_pieces], u32 scale, Sums sums) const
    {
        return mfma_scaled_16x16x128(this->codes[fragment], this->scales >> 8 * fragment, input, scale, sums);
    }
};

using Mxfp4Product = BlockProduct<4, 4>;
using Mxfp4Fp8Product = BlockProduct<4, 8>;
using Mxfp8Product = BlockProduct<8, 8>;

#endif
