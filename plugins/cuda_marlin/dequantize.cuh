// From packed codes to tensor-core operands, in registers. pack.cu writes what this reads.
//
// Nothing is converted: a code's bits are masked into the low end of a 16-bit float, where they are a subnormal (or,
// for integers in fp16, an offset from 1024) that is proportional to the value. The packer has multiplied the scales by
// the inverse of that proportion. A lane has these 32-bit words for each step of a fragment; the low 16 bits belong to
// column 2t and the high 16 bits to column 2t + 1:
//
//     4 bits    one word: nibble r of each half is A register r (FP4 interlocks its bits: see layout.h)
//     8 bits    two words: byte h of each half of word w is A register 2w + h
//     16 bits   four words: the A registers
#pragma once

#include "common/cuda/halves.cuh"
#include "cuda_marlin/kernels.h"

// Expands to a list of kernels that a variant indexes. The number is the most groups that a chunk may have.
#define FOR_EACH_VARIANT(kernel, T)                                                                                    \
    kernel<T, CODING_INT4, 4>, kernel<T, CODING_INT4_ZEROS, 4>, kernel<T, CODING_INT8, 4>, kernel<T, CODING_FP8, 4>,   \
        kernel<T, CODING_MXFP8, 4>, kernel<T, CODING_FP4, 4>, kernel<T, CODING_HALF, 4>, kernel<T, CODING_INT4, 1>,    \
        kernel<T, CODING_INT4_ZEROS, 1>, kernel<T, CODING_FP4, 2>

// For each of the groups that a kernel reads with a chunk, where the lane's scales lie, from the strip's first group
// record. If the chunk has fewer, some are read twice.
template <int Groups>
struct group_offsets {
    uint32_t offset[Groups];

    MOE_DEVICE group_offsets(coding c, uint32_t chunk_groups, uint32_t group_stride)
    {
#pragma unroll
        for (uint32_t group = 0; group < Groups; group++)
            offset[group] = group * (CHUNK_STEPS / Groups) * chunk_groups / CHUNK_STEPS * group_stride +
                            threadIdx.x % 32 / 4 * 4 * scale_bytes(c);
    }
};

template <typename T, coding C, int Groups>
struct dequantizer {
    using pair = typename T::pair;
    static constexpr int step_words = code_bits(C) / 4, group_steps = CHUNK_STEPS / Groups;
    static constexpr uint32_t integer_base = T::is_bf16 ? 0 : 0x64006400;

    // A lane's share of one chunk of one strip. Scales and zero points are as stored: one for each of four places.
    uint32_t words[2][CHUNK_STEPS * step_words];
    uint2 scales[Groups];
    uint32_t zeros[Groups];

    // `codes` is the lane's first piece, and `records` the strip's first group record. A lone fragment, which is `only`
    // of its strip, becomes fragment 0.
    template <int Fragments = 2>
    MOE_DEVICE void load(uint32_t codes, uint32_t records, const group_offsets<Groups> &groups, uint32_t only = 0)
    {
#pragma unroll
        for (int piece = 0; piece < step_words; piece++)
#pragma unroll
            for (int f = 0; f < Fragments; f++)
                load_shared_16(words[f] + 4 * piece, codes + (f * step_words + piece) * PIECE_BYTES);
#pragma unroll
        for (int group = 0; group < Groups; group++) {
            const uint32_t from = records + groups.offset[group];
            if constexpr (scale_bytes(C) == 2 && Fragments == 2)
                scales[group] = load_shared_8(from);
            if constexpr (scale_bytes(C) == 2 && Fragments == 1)
                scales[group].x = load_shared_4(from + 4 * only);
            if constexpr (scale_bytes(C) == 1)
                scales[group].x = load_shared_4(from) >> 16 * only;
            if constexpr (zero_bytes(C) != 0)
                zeros[group] = load_shared_4(from + STRIP_ROWS * 2 - threadIdx.x % 32 / 4 * 4) >> 16 * only;
        }
    }

    // A fragment's two bytes of four, as a pair.
    static MOE_DEVICE uint32_t widen(uint32_t bytes, int fragment, uint32_t high_bytes)
    {
        return __byte_perm(bytes, high_bytes, fragment ? 0x5352 : 0x5150);
    }

    MOE_DEVICE uint32_t scale_pair(int fragment, int group) const
    {
        constexpr uint32_t bias = T::is_bf16 ? (253 - SMALL_SCALE_TOP) * 0x00800080U : 0;
        if constexpr (scale_bytes(C) == 1)
            return widen(scales[group].x, fragment, 0) * (T::is_bf16 ? 16 : 128) + bias;
        else
            return fragment ? scales[group].y : scales[group].x;
    }

    // One instruction; the compiler would spend two on two constants.
    static MOE_DEVICE uint32_t mask_integer(uint32_t word, uint32_t mask)
    {
        if constexpr (integer_base == 0)
            return word & mask;
        uint32_t out;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(word), "r"(mask), "r"(integer_base));
        return out;
    }

    static MOE_DEVICE uint32_t place_fp4(uint32_t word, int magnitude, int sign)
    {
        constexpr int to = T::is_bf16 ? 6 : 9;
        if (magnitude > to || to - magnitude == 15 - sign)
            return move_bits(word, magnitude, to, 7) | move_bits(word, sign, 15, 1);
        // One product does both shifts. The copies that are not wanted never carry into the bits that are.
        const uint32_t bits = word & (7 << magnitude | 1 << sign) * 0x10001U;
        return bits * (1 << (to - magnitude) | 1 << (15 - sign)) & (7 << to | 1 << 15) * 0x10001U;
    }

    // A register `reg` before its zero point and scale.
    static MOE_DEVICE uint32_t unscaled(const uint32_t *w, int reg)
    {
        if constexpr (C == CODING_INT4 || C == CODING_INT4_ZEROS) // the high half's rows stay 16 times too large
            return mask_integer(w[0] >> (reg / 2 * 8), reg % 2 ? 0x00f000f0 : 0x000f000f);
        else if constexpr (C == CODING_INT8)
            return __byte_perm(w[reg / 2], integer_base, reg % 2 ? 0x5351 : 0x5250);
        else if constexpr (C == CODING_FP4)
            return place_fp4(w[0], fp4_magnitude_bit(T::is_bf16, reg), fp4_sign_bit(reg));
        else
            return move_bits(w[reg / 2], reg % 2 * 8, T::is_bf16 ? 4 : 7, 0x7f) |
                   move_bits(w[reg / 2], reg % 2 * 8 + 7, 15, 1);
    }

    // The A operand of one step of one fragment.
    MOE_DEVICE void dequantize(uint32_t *a, int fragment, int step) const
    {
        const uint32_t *w = words[fragment] + step * step_words;
        const int group = step / group_steps;
#pragma unroll
        for (int reg = 0; reg < 4; reg++) {
            if constexpr (C == CODING_HALF)
                a[reg] = w[reg];
            else
                a[reg] =
                    bit_cast<uint32_t>(scaled(bit_cast<pair>(unscaled(w, reg)), reg % 2, scale_pair(fragment, group),
                                              zero_bytes(C) ? widen(zeros[group], fragment, integer_base) : 0));
        }
    }

    static MOE_DEVICE pair scaled(pair code, int half, uint32_t scales, uint32_t zeros)
    {
        constexpr uint32_t eights = 0x00800008; // in the low and in the high nibble
        const pair scale = T::repeat(scales, half);
        if constexpr (C == CODING_INT4 && T::is_bf16) {
            // 8 x scale is exact, so one fused operation gives the same bits as a subtraction and a product.
            const pair offsets = __hmul2(bit_cast<pair>(scales), bit_cast<pair>(eights | 0x80008000));
            return __hfma2(code, scale, T::repeat(bit_cast<uint32_t>(offsets), half));
        } else if constexpr (C == CODING_INT4) {
            return __hmul2(__hsub2(code, T::repeat(eights | integer_base, half)), scale);
        } else if constexpr (zero_bytes(C) != 0) {
            return __hmul2(__hsub2(code, T::repeat(zeros, half)), scale);
        } else {
            return __hmul2(code, scale);
        }
    }
};
