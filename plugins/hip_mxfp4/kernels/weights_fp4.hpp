// The decoders of MXFP4 and NVFP4. Both are exact.
//
// Only CDNA 4 converts FP4, and only with a scale that is a power of two. But E2M1 has eight magnitudes, and v_perm_b32
// makes four look-ups in a table of eight bytes. So otherwise each block gets tables of its magnitudes with the scale
// already applied. The packer keeps scales in the range where all entries are normal.
#pragma once

#include "kernels/weights.hpp"

struct Fp4Tables {
    u32 high[2];
    u32 low[2];
    bool has_low; // a constant: the low bytes may all be zero
};

// From the 16-bit values of the codes 1 and 1.5.
template <moe_dtype Type>
DEVICE Fp4Tables make_fp4_tables(u32 one_threehalves)
{
    constexpr u32 unit = Type == MOE_F16 ? 0x04000400 : 0x00800080; // one step of both exponents
    const u32 zero_half = (one_threehalves - unit) << 16;
    const u32 two_three = one_threehalves + unit;
    const u32 four_six = one_threehalves + 2 * unit;
    return {{permute_bytes(one_threehalves, zero_half, 0x07050301), permute_bytes(four_six, two_three, 0x07050301)},
            {permute_bytes(one_threehalves, zero_half, 0x06040200), permute_bytes(four_six, two_three, 0x06040200)},
            true};
}

// The four weights whose magnitudes are in bits 0 to 2 of each byte, and whose signs are in bit 7.
DEVICE u32x2 look_up_four(const Fp4Tables &tables, u32 codes)
{
    const u32 magnitudes = codes & 0x07070707;
    const u32 high = permute_bytes(tables.high[1], tables.high[0], magnitudes) | (codes & 0x80808080);
    const u32 low = tables.has_low ? permute_bytes(tables.low[1], tables.low[0], magnitudes) : 0;
    return u32x2{permute_bytes(high, low, 0x05010400), permute_bytes(high, low, 0x07030602)};
}

// The packer places the other four weights so that one rotation brings magnitudes and signs to those same bits.
DEVICE u32x4 look_up_eight(const Fp4Tables &tables, u32 codes)
{
    const u32x2 first = look_up_four(tables, codes);
    const u32x2 second = look_up_four(tables, codes >> 4 | codes << 28);
    return u32x4{first[0], first[1], second[0], second[1]};
}

template <moe_dtype Type>
struct Mxfp4Weights : BlockCodes<Type, 4, u16> {
    // The compiler works a block's scale or tables out once for its four calls.
    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        const u32 eight = this->codes[fragment][0][piece];
        const u32 e8m0 = this->scales >> 8 * fragment & 0xff;
#if GCN_CDNA4
        const float scale = bit_cast<float>(e8m0 << 23);
        return u32x4{fp4_to_pair<Type, 0>(eight, scale), fp4_to_pair<Type, 1>(eight, scale),
                     fp4_to_pair<Type, 2>(eight, scale), fp4_to_pair<Type, 3>(eight, scale)};
#else
        if constexpr (Type == MOE_BF16)
            return look_up_eight(make_fp4_tables<Type>(e8m0 * 0x00800080 + (0x3fc03f80U - 127 * 0x00800080U)), eight);
        // The magnitudes fit the high byte of an f16, whose exponent starts at bit 2.
        const u32 select = 0x01010101 * fragment;
        const u32 three = permute_bytes(0, this->scales, select << 8 | 12);
        const u32 four = permute_bytes(0, this->scales, select);
        return look_up_eight(
            {{(three << 2) + (0x3e3c3800U - 127 * 0x04040400U), (four << 2) + (0x46444240U - 127 * 0x04040404U)},
             {0, 0},
             false},
            eight);
#endif
    }
};

template <moe_dtype Type>
struct Nvfp4Weights : BlockCodes<Type, 4, u32> {
    // The scale's fields are laid into an f32, so that one product normalizes its 1.5-fold, which has few enough bits
    // to be cut back out.
    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        constexpr u32 dropped = Type == MOE_F16 ? 13 : 16;
        constexpr u32 rebias = Type == MOE_F16 ? 0 : (127 - 15) << 23;
        const u32 one = ((this->scales >> 8 * (2 * fragment + piece / 2) & 0xff) << 20) + rebias;
        const u32 threehalves = bit_cast<u32>(bit_cast<float>(one) * 1.5F);
        return look_up_eight(make_fp4_tables<Type>(one >> dropped | threehalves << (16 - dropped)),
                             this->codes[fragment][0][piece]);
    }
};
