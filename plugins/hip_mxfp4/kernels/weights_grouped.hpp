// The decoders of int4, int8 and FP8, whose scales belong to groups of any number of blocks. One instruction adds up
// products from several blocks, so the scales cannot wait for the sums: a weight is dequantized in f32, and rounded to
// 16 bits.
#pragma once

#include "kernels/weights.hpp"

template <moe_dtype Type, u32 Bits>
struct GroupedCodes : Codes<Type, Bits> {
    u32 heads;
    u32 tails;

    template <bool Streaming>
    DEVICE void fetch(const rocm_matrix &matrix, u64 panel, u32 step)
    {
        this->template fetch_codes<Streaming>(matrix, panel, step);
        heads = load_group(matrix.scales, panel, step);
        tails = load_group(matrix.tails, panel, step);
    }

    DEVICE float scale(u32 fragment) const
    {
        return bit_cast<float>(permute_bytes(heads, tails, fragment ? 0x0706030c : 0x0504010c));
    }

    // What the code 0 is worth. It is exact, so a code that equals the zero point gives exactly 0.
    DEVICE float offset(u32 fragment) const
    {
        return -static_cast<float>(tails >> 16 * fragment & 0xff) * scale(fragment);
    }

  private:
    // Not streaming, since a later step may have the same group.
    DEVICE static u32 load_group(const rocm_groups &groups, u64 panel, u32 step)
    {
        const u32 group = (step * ROCM_SLICES + lane_slice()) >> groups.blocks_log2;
        return load(static_cast<const u32 *>(groups.data) + panel * groups.count * ROCM_FRAGMENT_ROWS +
                    (group * ROCM_FRAGMENT_ROWS + lane_column()));
    }
};

// One instruction, if the compiler knows nothing of how the word was made.
DEVICE float byte_value(u32 word, u32 byte)
{
    return static_cast<float>(word >> 8 * byte & 0xff);
}

template <moe_dtype Type>
struct Int4Weights : GroupedCodes<Type, 4> {
    // The odd columns stay in the high halves of their bytes, and take a sixteenth of the scale.
    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        const u32 even = opaque(this->codes[fragment][0][piece] & 0x0f0f0f0f);
        const u32 odd = opaque(this->codes[fragment][0][piece] & 0xf0f0f0f0);
        const f32x2 scales = {this->scale(fragment), this->scale(fragment) / 16};
        u32x4 pairs;
        UNROLL
        for (u32 i = 0; i < 4; i++)
            pairs[i] =
                narrow_pair<Type>(f32x2{byte_value(even, i), byte_value(odd, i)} * scales + this->offset(fragment));
        return pairs;
    }
};

template <moe_dtype Type>
struct Int8Weights : GroupedCodes<Type, 8> {
    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        u32x4 pairs;
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            const u32 four = this->codes[fragment][piece / 2][piece % 2 * 2 + i / 2];
            const f32x2 two = {byte_value(four, i % 2 * 2), byte_value(four, i % 2 * 2 + 1)};
            pairs[i] = narrow_pair<Type>(two * this->scale(fragment) + this->offset(fragment));
        }
        return pairs;
    }
};

// Two E4M3 codes come out exactly, but too small by fp8_gain.
template <bool High>
DEVICE f32x2 widen_fp8(u32 four)
{
#if GCN_FP8
    return fp8_to_pair<High>(four);
#else
    const u32 on_top = permute_bytes(0, four, High ? 0x030c020c : 0x010c000c);
    const u32 halves = (on_top & 0x80008000) | (on_top >> 1 & 0x3f803f80);
    return f32x2{widen_f16(halves), widen_f16(halves >> 16)};
#endif
}

template <moe_dtype Type>
struct Fp8Weights : GroupedCodes<Type, 8> {
    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        const u32 first = this->codes[fragment][piece / 2][piece % 2 * 2];
        const u32 second = this->codes[fragment][piece / 2][piece % 2 * 2 + 1];
        const float factor = this->scale(fragment) * fp8_gain;
        return u32x4{
            narrow_pair<Type>(widen_fp8<false>(first) * factor), narrow_pair<Type>(widen_fp8<true>(first) * factor),
            narrow_pair<Type>(widen_fp8<false>(second) * factor), narrow_pair<Type>(widen_fp8<true>(second) * factor)};
    }
};
