// From canonical bands to the layout of layout.h. A block packs some chunks of one strip of one slot.
#include <float.h>

#include "base/numeric.h"
#include "cuda_marlin/strip_packer.cuh"

namespace
{

// The power of two by which dequantize.cuh's unscaled code exceeds the code's value.
MOE_DEVICE int unscaled_exponent(coding c, bool is_bf16, uint32_t half)
{
    switch (c) {
    case CODING_FP8:
    case CODING_MXFP8:
        return is_bf16 ? -120 : -8;
    case CODING_FP4:
        return is_bf16 ? -126 : -14;
    default:
        return (is_bf16 ? -133 : 0) + (c != CODING_INT8 && half ? 4 : 0);
    }
}

// The exponent that the largest scale is given: the most with which no dequantized weight overflows.
MOE_DEVICE int top_exponent(coding c, bool is_bf16)
{
    return is_bf16 ? 126 : scale_bytes(c) == 1 ? 15 : c == CODING_FP8 ? 14 : 7;
}

// For a scale below 2, relative to the top exponent. One that is more than 2^29 times smaller becomes 0.
MOE_DEVICE uint8_t small_scale(float relative)
{
    const int32_t bits = static_cast<int32_t>(__float_as_uint(fabsf(relative)) >> 20) - (127 - SMALL_SCALE_TOP) * 8;
    return bits < 8 ? 0 : bits;
}

// Moves the bits of four FP4 codes in each half of a word from their nibbles to where layout.h wants them.
template <bool IsBf16>
MOE_DEVICE uint32_t interlock(uint32_t nibbles)
{
    uint32_t placed = 0;
#pragma unroll
    for (int reg = 0; reg < 4; reg++)
        placed |= move_bits(nibbles, 4 * reg, fp4_magnitude_bit(IsBf16, reg), 7) |
                  move_bits(nibbles, 4 * reg + 3, fp4_sign_bit(reg), 1);
    return placed;
}

struct wna16_packer : strip_packer {
    const bool is_bf16;
    double multipliers[2]; // of each half's scales, or of its float weights
    bool negates;          // an 8-bit scale has no sign, so where one is negative its codes take the sign

    MOE_DEVICE wna16_packer(const pack_args &a, uint32_t to_slot)
        : strip_packer(a, to_slot), is_bf16(a.dtype == MOE_BF16)
    {
    }

    // Over each half of the strip: its largest scale or, for floats that must be brought into fp16's range, weight.
    MOE_DEVICE void find_largest(float (&largest)[2])
    {
        __shared__ uint32_t shared[2];
        const uint32_t place = threadIdx.x / (PACK_THREADS / STRIP_ROWS);
        const place_row row = row_at(place);
        const bool of_weights = c == CODING_HALF && !is_bf16 && args.element != MOE_F16;
        const uint32_t count = !row.exists ? 0 : of_weights ? args.cols : band(0).groups;
        float own = 0;
        bool negative = false;
        for (uint32_t i = threadIdx.x % (PACK_THREADS / STRIP_ROWS); i < count; i += PACK_THREADS / STRIP_ROWS) {
            const float value = of_weights ? moe_load_float(args.element, row.codes, i) : row.scales[i];
            own = fmaxf(own, fabsf(value));
            negative |= value < 0;
        }
        if (threadIdx.x < 2)
            shared[threadIdx.x] = 0;
        negates = __syncthreads_or(negative) && scale_bytes(c) == 1;
        atomicMax(&shared[place % 2], __float_as_uint(own));
        __syncthreads();
        for (uint32_t half = 0; half < 2; half++)
            largest[half] = __uint_as_float(shared[half]);
    }

    // Sets the half's multiplier, and returns the factor that undoes it.
    MOE_DEVICE float settle(uint32_t half, float largest)
    {
        const double global_scale = *of_slot(band(half).scalars);
        if (c == CODING_HALF) {
            multipliers[half] = largest >= FLT_MIN && largest <= FLT_MAX ? ldexp(1.0, 14 - ilogbf(largest)) : 1;
            return global_scale / multipliers[half];
        }
        // A power of two keeps narrow scales exact. Wider ones must be rounded, and then the largest at least is exact.
        const bool exact = scale_bytes(c) == 1 || args.scale_type == args.dtype || args.scale_type == MOE_BF16;
        const double inverse = largest == 0 ? 0 : exact ? ldexp(1.0, -ilogbf(largest)) : 1.0 / largest;
        const double to_top = ldexp(inverse, top_exponent(c, is_bf16));
        multipliers[half] = scale_bytes(c) == 1 ? inverse : to_top;
        return largest == 0 ? 0 : ldexp(global_scale / to_top, -unscaled_exponent(c, is_bf16, half));
    }

    MOE_DEVICE double multiplier(uint32_t place) const
    {
        return place % 2 ? multipliers[1] : multipliers[0];
    }

    MOE_DEVICE void pack_factors_and_biases()
    {
        float largest[2];
        find_largest(largest);
        const float4 factors = {settle(0, largest[0]), settle(1, largest[1]), 0, 0};
        if (blockIdx.y != 0 || threadIdx.x >= STRIP_ROWS)
            return;
        if (threadIdx.x == 0)
            *reinterpret_cast<float4 *>(record(args.packed.factors_at, FACTOR_BYTES, 0)) = factors;
        store_bias(row_at(threadIdx.x));
    }

    MOE_DEVICE void pack_groups() const
    {
        const uint32_t place = threadIdx.x % STRIP_ROWS, step = PACK_THREADS / STRIP_ROWS;
        const place_row row = row_at(place);
        for (uint32_t g = blockIdx.y * step + threadIdx.x / STRIP_ROWS; g < args.groups; g += gridDim.y * step) {
            const uint32_t from = source_group(static_cast<uint64_t>(g) * args.group_cols);
            const float scale = row.exists ? row.scales[from] * multiplier(place) : 0;
            uint8_t *to = record(args.packed.groups_at, strip_group_bytes(c), g);
            if (scale_bytes(c) == 1)
                to[place] = small_scale(scale);
            else
                reinterpret_cast<uint16_t *>(to)[place] = moe_half_encode(args.dtype, scale);
            const uint32_t zero = !row.exists ? 0 : band(place % 2).zeros ? row.zeros[from] : 128;
            if (zero_bytes(c))
                to[2 * STRIP_ROWS + place] = zero << (c == CODING_INT4_ZEROS ? place % 2 * 4 : 0);
        }
    }

    // The `Words` of a row's codes for one step, with the sign of an 8-bit scale.
    template <int Words>
    MOE_DEVICE void load_step(uint32_t (&words)[Words], const place_row &row, uint32_t step) const
    {
        const bool negative = negates && row.exists && row.scales[source_group(step * STEP_COLS)] < 0;
        const uint32_t signs = !negative ? 0 : Words == 2 ? 0x88888888 : 0x80808080;
        const auto *from = reinterpret_cast<const uint2 *>(row.codes) + step * (Words / 2);
#pragma unroll
        for (int i = 0; i < Words; i += 2) {
            const uint2 two = row.exists ? __ldg(from + i / 2) : uint2{0, 0};
            words[i] = two.x ^ signs;
            words[i + 1] = two.y ^ signs;
        }
    }

    // These three give lane t of four a piece of one chunk of the rows `low` and `high`, as dequantize.cuh describes
    // it.
    MOE_DEVICE uint4 piece_of_nibbles(const place_row &low, const place_row &high, uint32_t chunk, uint32_t t) const
    {
        uint32_t words[CHUNK_STEPS];
#pragma unroll
        for (uint32_t step = 0; step < CHUNK_STEPS; step++) {
            uint32_t of_low[2], of_high[2];
            load_step(of_low, low, chunk * CHUNK_STEPS + step);
            load_step(of_high, high, chunk * CHUNK_STEPS + step);
            // Byte t of both words of a row, and then the same again.
            const uint32_t l = __byte_perm(of_low[0], of_low[1], 0x4040 + t * 0x1111),
                           h = __byte_perm(of_high[0], of_high[1], 0x4040 + t * 0x1111);
            const uint32_t word = (l & 0x00000f0f) | (h << 4 & 0x0000f0f0) | (l >> 4 & 0x0f0f0000) | (h & 0xf0f00000);
            words[step] = c != CODING_FP4 ? word : is_bf16 ? interlock<true>(word) : interlock<false>(word);
        }
        return {words[0], words[1], words[2], words[3]};
    }

    MOE_DEVICE uint4 piece_of_bytes(const place_row &low, const place_row &high, uint32_t first_step, uint32_t t) const
    {
        uint32_t words[4];
#pragma unroll
        for (uint32_t step = 0; step < 2; step++) {
            uint32_t of_low[4], of_high[4];
            load_step(of_low, low, first_step + step);
            load_step(of_high, high, first_step + step);
#pragma unroll
            for (uint32_t w = 0; w < 2; w++)
                words[2 * step + w] = __byte_perm(t / 2 ? of_low[2 * w + 1] : of_low[2 * w],
                                                  t / 2 ? of_high[2 * w + 1] : of_high[2 * w], t % 2 ? 0x7362 : 0x5140);
        }
        return {words[0], words[1], words[2], words[3]};
    }

    MOE_DEVICE uint32_t float_pair(const place_row &row, uint32_t half, uint32_t col) const
    {
        if (!row.exists)
            return 0;
        if (args.element == args.dtype)
            return __ldg(reinterpret_cast<const uint32_t *>(row.codes) + col / 2);
        uint32_t pair = 0;
        for (uint32_t i = 0; i < 2; i++)
            pair |= moe_half_encode(args.dtype, moe_load_float(args.element, row.codes, col + i) * multiplier(half))
                    << 16 * i;
        return pair;
    }

    MOE_DEVICE uint4 piece_of_floats(const place_row &low, const place_row &high, uint32_t step, uint32_t t) const
    {
        const uint32_t col = step * STEP_COLS + 2 * t;
        return {float_pair(low, 0, col), float_pair(high, 1, col), float_pair(low, 0, col + 8),
                float_pair(high, 1, col + 8)};
    }

    // A warp writes one piece at a time, always of the same fragment.
    MOE_DEVICE void pack_codes() const
    {
        const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, fragment = warp % 2, t = lane % 4;
        const uint32_t place = lane / 4 * 4 + 2 * fragment, pieces = code_bits(c) / 4, step = PACK_THREADS / 64;
        const place_row low = row_at(place), high = row_at(place + 1);
        for (uint32_t i = blockIdx.y * step + warp / 2; i < args.packed.chunks * pieces; i += gridDim.y * step) {
            uint8_t *to = record(0, strip_code_bytes(c), i / pieces) + (fragment * pieces + i % pieces) * PIECE_BYTES;
            reinterpret_cast<uint4 *>(to)[lane] = pieces == 1   ? piece_of_nibbles(low, high, i, t)
                                                  : pieces == 2 ? piece_of_bytes(low, high, 2 * i, t)
                                                                : piece_of_floats(low, high, i, t);
        }
    }
};

__global__ __launch_bounds__(PACK_THREADS) void pack_wna16(const __grid_constant__ pack_args args)
{
    const int32_t slot = await_slot(args.tiles);
    if (slot < 0)
        return;
    wna16_packer packer(args, slot);
    packer.pack_factors_and_biases();
    if (args.coding != CODING_HALF)
        packer.pack_groups();
    packer.pack_codes();
    packer.copy_order();
}

} // namespace

const void *pack_kernel(void)
{
    return reinterpret_cast<const void *>(pack_wna16);
}
