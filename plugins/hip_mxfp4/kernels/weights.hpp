// Weight decoders, the parameter of both GEMM main loops. Weights go from memory straight to the registers of the one
// wave that uses them. An object is a lane's share of 32 rows by 128 columns, and operand() turns a quarter of one
// fragment of it into eight 16-bit values.
#pragma once

#include "kernels/wave.hpp"

// A panel's place in the packed matrix, counted in steps.
DEVICE u64 panel_start(const rocm_matrix &matrix, u32 expert, u32 panel)
{
    return (u64{expert} * matrix.panels + panel) * matrix.steps;
}

// The step of the weights that a step of the input meets.
DEVICE u32 weight_step(const rocm_gemm_params &params, u32 step)
{
    return step * params.step_ratio >> 16;
}

template <bool Streaming, class T>
DEVICE T load_weights(const T *address)
{
    return Streaming ? load_streaming(address) : load(address);
}

#if GCN_CDNA4

template <moe_dtype Type>
DEVICE u32x4 dequantize_fp4(u32 codes, u32 scales, u32 fragment)
{
    const float scale = bit_cast<float>((scales >> 8 * fragment & 0xff) << 23);
    return u32x4{fp4_to_pair<Type, 0>(codes, scale), fp4_to_pair<Type, 1>(codes, scale),
                 fp4_to_pair<Type, 2>(codes, scale), fp4_to_pair<Type, 3>(codes, scale)};
}

#else

// CDNA 2 and 3 have no FP4 conversion and no packed bf16 multiply. But E2M1 has eight magnitudes, and v_perm_b32 makes
// four look-ups in a table of eight bytes. So each block gets tables of its magnitudes with the scale already applied,
// one for the high bytes and one for the low. The packer keeps scales in the range where all entries are normal.
struct Fp4Tables {
    u32 high[2];
    u32 low[2];
};

template <moe_dtype Type>
DEVICE Fp4Tables make_fp4_tables(u32 scales, u32 fragment)
{
    if constexpr (Type == MOE_F16) {
        // The magnitudes fit the high byte of an f16, whose exponent starts at bit 2.
        const u32 select = 0x01010101 * fragment;
        const u32 three = permute_bytes(0, scales, select << 8 | 12);
        const u32 four = permute_bytes(0, scales, select);
        return {{(three << 2) + (0x3e3c3800U - 127 * 0x04040400U), (four << 2) + (0x46444240U - 127 * 0x04040404U)},
                {0, 0}};
    } else {
        constexpr u32 unit = 0x00800080; // one step of both exponents in a pair of bf16
        const u32 scale = scales >> 8 * fragment & 0xff;
        const u32 zero_half = (scale << 23) + (0x3f000000U - (127U << 23));
        const u32 one_threehalves = scale * unit + (0x3fc03f80U - 127 * unit);
        const u32 two_three = one_threehalves + unit;
        const u32 four_six = one_threehalves + 2 * unit;
        return {
            {permute_bytes(one_threehalves, zero_half, 0x07050301), permute_bytes(four_six, two_three, 0x07050301)},
            {permute_bytes(one_threehalves, zero_half, 0x06040200), permute_bytes(four_six, two_three, 0x06040200)}};
    }
}

// The four weights whose magnitudes are in bits 0 to 2 of each byte, and whose signs are in bit 7.
template <moe_dtype Type>
DEVICE u32x2 look_up_four(const Fp4Tables &tables, u32 codes)
{
    const u32 magnitudes = codes & 0x07070707;
    const u32 high = permute_bytes(tables.high[1], tables.high[0], magnitudes) | (codes & 0x80808080);
    const u32 low = Type == MOE_F16 ? 0 : permute_bytes(tables.low[1], tables.low[0], magnitudes);
    return u32x2{permute_bytes(high, low, 0x05010400), permute_bytes(high, low, 0x07030602)};
}

// The packer places the other four weights so that one rotation brings magnitudes and signs to those same bits.
template <moe_dtype Type>
DEVICE u32x4 dequantize_fp4(u32 codes, u32 scales, u32 fragment)
{
    const Fp4Tables tables = make_fp4_tables<Type>(scales, fragment); // the same for a block's four calls
    const u32x2 first = look_up_four<Type>(tables, codes);
    const u32x2 second = look_up_four<Type>(tables, codes >> 4 | codes << 28);
    return u32x4{first[0], first[1], second[0], second[1]};
}

#endif

template <moe_dtype Type>
struct Mxfp4Weights {
    static constexpr moe_dtype type = Type;
    static constexpr u32 prefill_panels = ROCM_PREFILL_MXFP4_PANELS;

    u32x4 codes[2];
    u32 scales;

    template <bool Streaming>
    DEVICE void fetch(const rocm_matrix &matrix, u64 step)
    {
        const u32x4 *from = static_cast<const u32x4 *>(matrix.codes) + ROCM_CODES_INDEX(1, step, 0, 0, 0);
        UNROLL
        for (u32 fragment = 0; fragment < 2; fragment++)
            codes[fragment] = load_weights<Streaming>(from + ROCM_CODES_INDEX(1, 0, fragment, 0, lane_index()));
        scales = load_weights<Streaming>(static_cast<const u16 *>(matrix.scales) + step * ROCM_LANES + lane_index());
    }

    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        return dequantize_fp4<Type>(codes[fragment][piece], scales, fragment);
    }
};

template <moe_dtype Type>
struct DenseWeights {
    static constexpr moe_dtype type = Type;
    static constexpr u32 prefill_panels = ROCM_PREFILL_DENSE_PANELS;
    static constexpr u32 pieces = ROCM_DENSE_PIECES;

    u32x4 values[2][pieces];

    template <bool Streaming>
    DEVICE void fetch(const rocm_matrix &matrix, u64 step)
    {
        const u32x4 *from = static_cast<const u32x4 *>(matrix.codes) + ROCM_CODES_INDEX(pieces, step, 0, 0, 0);
        UNROLL
        for (u32 piece = 0; piece < pieces; piece++) {
            UNROLL
            for (u32 fragment = 0; fragment < 2; fragment++)
                values[fragment][piece] =
                    load_weights<Streaming>(from + ROCM_CODES_INDEX(pieces, 0, fragment, piece, lane_index()));
        }
    }

    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        return values[fragment][piece];
    }
};

// The first column of block `block` of a step. Where the last step passes the row's end its weights are zero, and the
// row's last block is read again, so that nothing of another token is touched.
DEVICE u32 block_start(const rocm_rows &input, u32 step, u32 block)
{
    return lesser(step * ROCM_STEP_COLS + block * ROCM_BLOCK_COLS, input.cols - ROCM_BLOCK_COLS);
}
