// From the records of block_layout.h to tensor-core operands, in registers. block_pack.cu writes what this reads.
//
// All lanes take the same branches, which cost a few instructions in a chunk of about 200. Lane p works out the scales
// of the row at place p in f32. For the GEMM it hands them to the three lanes that share its rows, which scale the
// weights. With one token it is cheaper to multiply by bare codes, and to scale each group's sum.
#pragma once

#include "common/cuda/mma.cuh"
#include "cuda_marlin/block_book_data.h"
#include "cuda_marlin/kernels.h"

MOE_DEVICE uint32_t rotate_right(uint32_t word, uint32_t bits)
{
    return __funnelshift_r(word, word, bits);
}

// One instruction; the compiler would spend two on two constants.
MOE_DEVICE uint32_t mask_and_fill(uint32_t word, uint32_t mask, uint32_t fill)
{
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(word), "r"(mask), "r"(fill));
    return out;
}

// The word that has a lane's few bits of a plane at its low end. They never straddle two words.
MOE_DEVICE uint32_t load_bits(uint32_t plane, uint32_t first_bit)
{
    return rotate_right(load_shared_4(plane + first_bit / 32 * 4), first_bit);
}

// (code - centre) * scale + offset for a pair of bytes, each in the low end of a 16-bit float: see dequantize.cuh.
template <typename T>
struct pair_decoder {
    using pair = typename T::pair;
    static constexpr uint32_t base = T::is_bf16 ? 0 : 0x64006400;
    static constexpr float level_gain = block_level_gain(T::is_bf16);

    // The codes are 2^Shift times too large. `scaling` has the scale in its low half, and the offset in its high one.
    template <int Shift>
    static MOE_DEVICE uint32_t weights(uint32_t codes, uint32_t minus_centre, uint32_t scaling)
    {
        constexpr uint32_t gain = (T::is_bf16 ? (254 - Shift) << 7 : (15 - Shift) << 10) * 0x10001U;
        const pair level = __hfma2(bit_cast<pair>(codes), bit_cast<pair>(gain), bit_cast<pair>(minus_centre));
        return bit_cast<uint32_t>(__hfma2(level, T::repeat(scaling, 0), T::repeat(scaling, 1)));
    }
};

// Biased codes are floats by their bits alone: a code of up to 7 bits is the low end of the mantissa of this pair.
template <typename T>
constexpr uint32_t code_bias = T::is_bf16 ? 0x40004000 : 0x64006400;

// Turns a pair of bytes that lie 2^Shift times too high into bf16 levels, with no bias.
template <int Shift>
MOE_DEVICE uint32_t widen_bytes(uint32_t codes)
{
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<bf16::pair>(codes), bit_cast<bf16::pair>(((254 - Shift) << 7) * 0x10001U)));
}

// A lane's share of one chunk of one strip, in any layout. A lone fragment, which only the matrix-vector
// kernel has, becomes fragment 0. Addresses are those of the record, whose fields are where they would be with both
// fragments.
template <typename T, coding C, int Fragments>
struct block_decoder {
    const block_layout &l;
    const uint32_t lane;
    uint32_t words[Fragments][2 * CHUNK_STEPS];
    float2 terms[CHUNK_STEPS];      // the scales and offsets of the lane's own place
    uint32_t scalings[CHUNK_STEPS]; // the same in 16 bits

    MOE_DEVICE block_decoder(const block_layout &layout, uint32_t lane_index) : l(layout), lane(lane_index)
    {
    }

    MOE_DEVICE uint32_t plane(uint32_t record, int fragment, uint32_t at) const
    {
        return record + fragment * l.fragment_bytes + at;
    }

    // ---- Codes ----

    MOE_DEVICE void load_bit_planes(uint32_t record)
    {
#pragma unroll
        for (int f = 0; f < Fragments; f++) {
            uint32_t fours[CHUNK_STEPS] = {};
            if (l.has_fours)
                load_shared_16(fours, plane(record, f, lane * 16));
#pragma unroll
            for (int w = 0; w < 8; w++)
                words[f][w] = fours[w / 2] >> w % 2 * 4 & 0x0f0f0f0f;
        }
        if (l.twos_mask) {
#pragma unroll
            for (int f = 0; f < Fragments; f++) {
                const uint2 twos = load_shared_8(plane(record, f, l.twos_at + lane * 8));
#pragma unroll
                for (int w = 0; w < 8; w++)
                    words[f][w] |= rotate_right(w < 4 ? twos.x : twos.y, w % 4 * 2) & l.twos_mask;
            }
        }
        if (l.ones_mask) {
#pragma unroll
            for (int f = 0; f < Fragments; f++) {
                const uint32_t ones = load_shared_4(plane(record, f, l.ones_at + lane * 4));
#pragma unroll
                for (int w = 0; w < 8; w++)
                    words[f][w] |= rotate_right(ones, w) & l.ones_mask;
            }
        }
    }

    // A byte is a fraction of 256, so multiplying by 3 carries its next digit out.
    MOE_DEVICE void load_trits(uint32_t *to, uint32_t from) const
    {
        const uint32_t fractions = load_shared_4(from + lane * 4);
        uint32_t even = fractions, odd = fractions >> 8;
#pragma unroll
        for (int w = 0; w < 5; w++) {
            even = (even & 0x00ff00ff) * 3;
            odd = (odd & 0x00ff00ff) * 3;
            to[w] = __byte_perm(even, odd, 0x7351);
        }
#pragma unroll
        for (int w = 5; w < 8; w++) {
            const uint32_t nibbles = __byte_perm(load_bits(from + 128 + (w - 5) * 32, lane * 8), 0, 0x4440) * 0x1001;
            to[w] = (nibbles & 0x000f000f) * 0x41 & 0x03030303;
        }
    }

    // Adds the entries whose low bytes are in a word, each in bits `Shift` and up of its step's nibbles.
    template <int Shift>
    MOE_DEVICE void look_up(uint32_t *nibbles, const uint32_t *book, uint32_t low_bytes, uint32_t high) const
    {
        const uint32_t high_mask = (0x100U << l.high_bits) - 0x100;
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; step++) {
            const uint32_t entry =
                __byte_perm(low_bytes, 0, 0x4440 + step) | (high << 8 >> step * l.high_bits & high_mask);
            nibbles[step] += __ldg(book + entry) << Shift;
        }
    }

    MOE_DEVICE void load_entries(uint32_t (&nibbles)[Fragments][CHUNK_STEPS], uint32_t record) const
    {
        const uint32_t *book = book_words + l.book;
        pin(book); // or each entry's address would take four instructions
        uint32_t high[Fragments];
#pragma unroll
        for (int f = 0; f < Fragments; f++) {
            high[f] = load_bits(plane(record, f, l.high_at), lane * l.high_lane_bits);
            const uint32_t signs = l.signs_at ? load_shared_4(plane(record, f, l.signs_at + lane * 4))
                                              : (high[f] >> 12 & 0xf) * 0x11111111;
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++)
                nibbles[f][step] = rotate_right(signs, step) & l.sign_mask;
            look_up<0>(nibbles[f], book, load_shared_4(plane(record, f, lane * 4)), high[f]);
        }
        if (l.short_entries) {
#pragma unroll
            for (int f = 0; f < Fragments; f++)
                look_up<16>(nibbles[f], book, load_shared_4(plane(record, f, 128 + lane * 4)),
                            high[f] >> 4 * l.high_bits);
        }
        // Byte u of lane t's entry is the two columns of lane u in A register t, so four lanes transpose their bytes.
        const uint32_t first = lane % 2 ? 0x3715 : 0x6240, second = lane & 2 ? 0x3276 : 0x5410;
#pragma unroll
        for (int i = 0; i < Fragments * CHUNK_STEPS; i++) {
            uint32_t &word = nibbles[i / CHUNK_STEPS][i % CHUNK_STEPS];
            word = __byte_perm(word, __shfl_xor_sync(all_lanes, word, 1), first);
            word = __byte_perm(word, __shfl_xor_sync(all_lanes, word, 2), second);
        }
    }

    // The instruction itself, whose selectors the compiler would mask first.
    static MOE_DEVICE uint32_t pick(uint32_t low, uint32_t high, uint32_t nibbles)
    {
        uint32_t bytes;
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
        return bytes;
    }

    MOE_DEVICE void load_through_table(uint32_t record)
    {
        uint32_t nibbles[Fragments][CHUNK_STEPS];
        if (l.form == FORM_BOOK) {
            load_entries(nibbles, record);
        } else {
#pragma unroll
            for (int f = 0; f < Fragments; f++)
                load_shared_16(nibbles[f], plane(record, f, lane * 16));
        }
        if (l.sign_mask == 0x44444444) {
#pragma unroll
            for (int i = 0; i < Fragments * 8; i++)
                words[i / 8][i % 8] = pick(l.table[0], l.table[1], nibbles[i / 8][i % 8 / 2] >> i % 2 * 16);
            return;
        }
#pragma unroll
        for (int i = 0; i < Fragments * CHUNK_STEPS; i++) {
            const uint32_t word = nibbles[i / CHUNK_STEPS][i % CHUNK_STEPS], within = word & 0x77777777;
            const uint32_t side = mask_and_fill(word >> 1, 0x44444444, 0x32103210);
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const uint32_t own = j ? pick(within, 0, 0x32) : within;
                words[i / CHUNK_STEPS][i % CHUNK_STEPS * 2 + j] =
                    pick(pick(l.table[0], l.table[1], own), pick(l.table[2], l.table[3], own), side >> 16 * j);
            }
        }
    }

    // ---- Scales ----

    // The fields of two groups, from `first` on.
    MOE_DEVICE float2 load_fields(const field_layout &f, uint32_t fields, uint32_t first) const
    {
        const uint32_t word = load_bits(fields + f.at, (lane * l.groups + first) * f.bits);
        const auto value = [&](uint32_t end_bit) {
            const uint32_t moved = static_cast<int32_t>(rotate_right(word, end_bit)) >> f.shift;
            return fmaf(__uint_as_float((moved & f.mask) | f.fill), f.factor, f.addend);
        };
        return {value(f.bits), value(2 * f.bits)};
    }

    MOE_DEVICE void set_scaling(int step, float scale, float offset)
    {
        terms[step] = {scale, offset};
        scalings[step] = T::pack(scale, offset);
    }

    // Gives a group to each of two steps.
    MOE_DEVICE void load_two_groups(uint32_t fields, float2 units, uint32_t first)
    {
        const float2 own = load_fields(l.scales, fields, first), scales = {own.x * units.x, own.y * units.x};
        float2 offsets = {0, 0};
        if (l.has_mins) {
            const float2 mins = load_fields(l.mins, fields, first);
            const float2 by = l.has_zero_points ? scales : float2{1, 1};
            offsets = {fmaf(scales.x, l.centre_offset, -(mins.x * units.y * by.x)),
                       fmaf(scales.y, l.centre_offset, -(mins.y * units.y * by.y))};
        }
        set_scaling(first, scales.x, offsets.x);
        set_scaling(first + 1, scales.y, offsets.y);
    }

    // `fields` is where the record would start, going by them.
    MOE_DEVICE void load_scales(uint32_t fields, uint32_t units_at)
    {
        const float2 units = fp16::unpack(l.unit_bytes ? load_bits(units_at, lane * 8 * l.unit_bytes) : 0x3c003c00);
        load_two_groups(fields, units, 0);
        if (l.groups == CHUNK_STEPS) {
            load_two_groups(fields, units, 2);
        } else {
#pragma unroll
            for (int step = CHUNK_STEPS - 1; step > 0; step--) {
                terms[step] = terms[step / 2];
                scalings[step] = scalings[step / 2];
            }
        }
    }

    MOE_DEVICE void load_codes(uint32_t record)
    {
        if (l.form == FORM_BITS) {
            load_bit_planes(record);
        } else if (l.form >= FORM_TABLE) {
            load_through_table(record);
        } else if (l.form == FORM_BYTES) {
#pragma unroll
            for (int i = 0; i < 2 * Fragments; i++)
                load_shared_16(words[i / 2] + i % 2 * 4, plane(record, i / 2, i % 2 * PIECE_BYTES + lane * 16));
        } else {
#pragma unroll
            for (int f = 0; f < Fragments; f++)
                load_trits(words[f], plane(record, f, 0));
        }
    }

    // The A operand of one step of one fragment.
    MOE_DEVICE void dequantize(uint32_t *a, int fragment, int step) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t scaling = __shfl_sync(all_lanes, scalings[step], 2 * fragment + half, 4);
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const uint32_t codes =
                    __byte_perm(words[fragment][2 * step + j], pair_decoder<T>::base, half ? 0x5352 : 0x5150);
                a[2 * j + half] = pair_decoder<T>::template weights<0>(codes, l.minus_centre, scaling);
            }
        }
    }

    // ---- Biased codes ----

    // Whether the codes are too wide for a bias.
    MOE_DEVICE bool must_widen() const
    {
        return T::is_bf16 && l.fills_bytes;
    }

    // Minus the biased code of a level of 0, for the rows of one half of a fragment.
    MOE_DEVICE uint32_t minus_bias(int, bool widens) const
    {
        const auto pair = [](uint32_t bits) { return bit_cast<typename T::pair>(bits); };
        return !T::is_bf16 || widens ? l.minus_centre
                                     : bit_cast<uint32_t>(__hsub2(pair(l.minus_centre), pair(code_bias<T>)));
    }

    MOE_DEVICE void biased_codes(uint32_t *a, int fragment, int step, bool widens) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = __byte_perm(words[fragment][2 * step + i / 2], widens ? 0 : code_bias<T>, i % 2 ? 0x5352 : 0x5150);
            a[i] = widens ? widen_bytes<0>(a[i]) : a[i];
        }
    }
};

// Most weights in GGUF files are Q4_K, which is spared the branches and the bytes. Its layout is a constant, and its
// nibbles lie as those of int4 do.
template <typename T, int Fragments>
struct block_decoder<T, CODING_Q4_K, Fragments> {
    using decoder = pair_decoder<T>;
    // In bf16, -8 times the gain of a level. In fp16, minus 8 and what the base adds in the low or the high nibble.
    static constexpr uint32_t low_centre = T::is_bf16 ? 0xbe00be00 : 0xe408e408,
                              high_centre = T::is_bf16 ? 0xbe00be00 : 0xd480d480;
    const uint32_t lane;
    uint32_t words[Fragments][CHUNK_STEPS];
    float2 terms[2];
    uint32_t scalings[2][2 * Fragments]; // by group and place

    MOE_DEVICE block_decoder(const block_layout &, uint32_t lane_index) : lane(lane_index)
    {
    }

    // The product of a byte and `unit`, which is exact.
    static MOE_DEVICE float times_byte(uint32_t bytes, int index, float unit)
    {
        return fmaf(__uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + index)), unit, -0x1p23F * unit);
    }

    MOE_DEVICE void load_codes(uint32_t record)
    {
#pragma unroll
        for (int f = 0; f < Fragments; f++)
            load_shared_16(words[f], record + f * PIECE_BYTES + lane * 16);
    }

    MOE_DEVICE void load_scales(uint32_t fields, uint32_t units_at)
    {
        const float2 units = fp16::unpack(load_shared_4(units_at + lane * 4));
        const uint32_t own = load_shared_4(fields + 2 * PIECE_BYTES + lane * 4);
#pragma unroll
        for (int group = 0; group < 2; group++) {
            const float scale = times_byte(own, group, units.x * block_scale_gain());
            const float minus_min = times_byte(own, 2 + group, units.y * (-block_scale_gain() * decoder::level_gain));
            terms[group] = {scale, fmaf(scale, 8 * decoder::level_gain, minus_min)};
        }
    }

    MOE_DEVICE void share_scalings()
    {
#pragma unroll
        for (int i = 0; i < 2 * 2 * Fragments; i++) {
            const int group = i / (2 * Fragments), place = i % (2 * Fragments);
            scalings[group][place] = __shfl_sync(all_lanes, T::pack(terms[group].x, terms[group].y), place, 4);
        }
    }

    MOE_DEVICE void dequantize(uint32_t *a, int fragment, int step) const
    {
        const uint32_t *scaling = scalings[step / 2] + 2 * fragment;
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const uint32_t word = words[fragment][step] >> 8 * j;
            a[2 * j] =
                decoder::template weights<0>(mask_and_fill(word, 0x000f000f, decoder::base), low_centre, scaling[0]);
            a[2 * j + 1] =
                decoder::template weights<4>(mask_and_fill(word, 0x00f000f0, decoder::base), high_centre, scaling[1]);
        }
    }

    MOE_DEVICE bool must_widen() const
    {
        return false;
    }

    MOE_DEVICE uint32_t minus_bias(int half, bool) const
    {
        return half ? high_centre : T::is_bf16 ? 0xc008c008 : low_centre;
    }

    // In bf16 the high nibble reaches the exponent, and in fp16 it is biased by 64.
    MOE_DEVICE void biased_codes(uint32_t *a, int fragment, int step, bool) const
    {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const uint32_t word = words[fragment][step] >> 8 * j;
            a[2 * j] = mask_and_fill(word, 0x000f000f, code_bias<T>);
            a[2 * j + 1] = T::is_bf16 ? widen_bytes<4>(word & 0x00f000f0) : mask_and_fill(word, 0x00f000f0, 0x54005400);
        }
    }
};
