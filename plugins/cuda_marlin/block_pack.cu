// From canonical bands to the layout of block_layout.h. A block packs some chunks of one strip of one slot, four at a
// time: it brings those columns of the strip's rows into shared memory, where each warp takes a chunk apart, a row for
// each lane, and puts it together again in the order of the tensor cores.
#include <float.h>

#include "base/blocks.h"
#include "cuda_marlin/strip_packer.cuh"

namespace
{

constexpr uint32_t pass_chunks = BLOCK_PACK_THREADS / 32, pass_cols = pass_chunks * CHUNK_COLS;
constexpr uint32_t chunk_parts = CHUNK_COLS / MOE_PART_COLS;
static_assert(pass_cols == MOE_MAX_BLOCK_COLS, "a pass is whole blocks");

// Q8_0 is the longest. With an odd number of words, the rows lie in different banks.
constexpr uint32_t staged_row_bytes = pass_cols / 32 * 34 + 4;

MOE_DEVICE uint32_t rotate_left(uint32_t word, uint32_t bits)
{
    return __funnelshift_l(word, word, bits);
}

// Writes a lane's `bits` of a plane, from the low end of `value`. Lanes that share a word join their bits.
MOE_DEVICE void store_bits(uint8_t *plane, uint32_t bits, uint64_t value)
{
    const uint32_t first_bit = threadIdx.x % 32 * bits;
    uint32_t *to = reinterpret_cast<uint32_t *>(plane) + first_bit / 32;
    uint32_t word = static_cast<uint32_t>(value) << first_bit % 32;
    for (uint32_t distance = 1; bits && distance * bits < 32; distance *= 2)
        word |= __shfl_xor_sync(all_lanes, word, distance);
    if (bits && first_bit % 32 == 0)
        to[0] = word;
    if (bits > 32)
        to[1] = value >> 32;
}

// One lane's codes of one fragment.
struct fragment_packer {
    const block_layout &l;
    const moe_block_part (&parts)[chunk_parts][STRIP_ROWS];
    uint32_t fragment, lane;
    uint8_t *to;

    MOE_DEVICE const moe_block_part &part_of(uint32_t step, uint32_t reg) const
    {
        return parts[step / 2][lane / 4 * 4 + 2 * fragment + reg % 2];
    }

    // The two codes of an A register, a byte each.
    MOE_DEVICE uint32_t pair(uint32_t step, uint32_t reg) const
    {
        return *reinterpret_cast<const uint16_t *>(part_of(step, reg).codes + step % 2 * 16 + reg / 2 * 8 +
                                                   lane % 4 * 2);
    }

    template <typename V>
    MOE_DEVICE void store(uint32_t at, V value) const
    {
        reinterpret_cast<V *>(to + at)[lane] = value;
    }

    MOE_DEVICE void pack_bit_planes(const uint32_t (&words)[8]) const
    {
        uint32_t fours[CHUNK_STEPS] = {}, twos[2] = {}, ones = 0;
#pragma unroll
        for (uint32_t w = 0; w < 8; w++) {
            fours[w / 2] |= (words[w] & 0x0f0f0f0f) << w % 2 * 4;
            twos[w / 4] |= rotate_left(words[w] & l.twos_mask, w % 4 * 2);
            ones |= rotate_left(words[w] & l.ones_mask, w);
        }
        if (l.has_fours)
            store(0, uint4{fours[0], fours[1], fours[2], fours[3]});
        if (l.twos_mask)
            store(l.twos_at, uint2{twos[0], twos[1]});
        if (l.ones_mask)
            store(l.ones_at, ones);
    }

    MOE_DEVICE void pack_trits(const uint32_t (&words)[8]) const
    {
        constexpr uint32_t numbers = 243; // of five digits
        const uint32_t digits = (((words[0] * 3 + words[1]) * 3 + words[2]) * 3 + words[3]) * 3 + words[4];
        uint32_t fractions = 0;
        for (uint32_t shift = 0; shift < 32; shift += 8)
            fractions |= ((digits >> shift & 0xff) * 256 + numbers - 1) / numbers << shift;
        store(0, fractions);
#pragma unroll
        for (uint32_t w = 5; w < 8; w++) {
            const uint32_t nibbles = words[w] | words[w] >> 6;
            store(128 + (w - 5) * 32, static_cast<uint8_t>((nibbles & 0xf) | (nibbles >> 12 & 0xf0)));
        }
    }

    // For a table, byte r of a step's word is A register r. For Q4_K, nibble r of each half is.
    MOE_DEVICE void pack_nibbles(bool by_half) const
    {
        uint32_t words[CHUNK_STEPS] = {};
#pragma unroll
        for (uint32_t i = 0; i < 4 * CHUNK_STEPS; i++) {
            const uint32_t two = pair(i / 4, i % 4), first = two & 0xf, second = two >> 8;
            words[i / 4] |= by_half ? (first | second << 16) << i % 4 * 4 : (first | second << 4) << i % 4 * 8;
        }
        store(0, uint4{words[0], words[1], words[2], words[3]});
    }

    MOE_DEVICE void pack_entries() const
    {
        const uint32_t reg = lane % 4, passes = 1 + l.short_entries, sign_bit = __ffs(l.sign_mask) - 1;
        uint32_t high = 0, signs = 0;
        for (uint32_t pass = 0; pass < passes; pass++) {
            uint32_t low = 0;
            for (uint32_t step = 0; step < CHUNK_STEPS; step++) {
                const uint32_t entry = part_of(step, reg).entries[(step % 2 * 2 + reg / 2) * passes + pass];
                low |= (entry & 0xff) << 8 * step;
                high |= entry >> 8 << (pass * CHUNK_STEPS + step) * l.high_bits;
            }
            store(pass * 128, low);
        }
        for (uint32_t step = 0; step < CHUNK_STEPS; step++) {
            const uint32_t own = part_of(step, reg).signs >> (step % 2 * 16 + reg / 2 * 8);
            for (uint32_t col = 0; col < 8; col++)
                signs |= rotate_left(own >> col & 1, 4 * col + sign_bit + step);
        }
        if (l.signs_at)
            store(l.signs_at, signs);
        else // they are the same in each nibble
            high |= (signs & 0xf) << 12;
        store_bits(to + l.high_at, l.high_lane_bits, high);
    }

    MOE_DEVICE void pack(coding c) const
    {
        if (l.form == FORM_BOOK)
            return pack_entries();
        if (l.form == FORM_TABLE || c == CODING_Q4_K)
            return pack_nibbles(c == CODING_Q4_K);
        uint32_t words[8];
#pragma unroll
        for (uint32_t w = 0; w < 8; w++)
            words[w] = pair(w / 2, w % 2 * 2) | pair(w / 2, w % 2 * 2 + 1) << 16;
        if (l.form == FORM_BITS)
            return pack_bit_planes(words);
        if (l.form == FORM_TRITS)
            return pack_trits(words);
        store(0, uint4{words[0], words[1], words[2], words[3]});
        store(PIECE_BYTES, uint4{words[4], words[5], words[6], words[7]});
    }
};

struct block_packer : strip_packer {
    const block_layout &l;
    const moe_block_info info; // all 0 for integers
    const uint32_t warp, lane;
    const place_row row; // at the lane's place
    int unit_shift;      // of its half

    MOE_DEVICE block_packer(const pack_args &a, uint32_t to_slot)
        : strip_packer(a, to_slot), l(a.packed.blocks), info(moe_block_describe(a.element)), warp(threadIdx.x / 32),
          lane(threadIdx.x % 32), row(row_at(lane))
    {
    }

    MOE_DEVICE float unit_of(uint32_t code) const
    {
        return args.element == MOE_BLOCK_MXFP4 ? moe_e8m0_decode(code) : moe_f16_decode(code);
    }

    MOE_DEVICE uint32_t normalized(float unit) const
    {
        return moe_f16_encode(ldexpf(unit, unit_shift));
    }

    // The largest unit, or scale of integers, in the lane's half of the strip.
    MOE_DEVICE float find_largest() const
    {
        __shared__ uint32_t largest[2];
        const uint32_t count = !row.exists ? 0 : info.cols ? args.cols / info.cols : band(0).groups;
        float own = 0;
        for (uint32_t i = warp; i < count; i += pass_chunks) {
            const uint8_t *block = row.codes + i * info.bytes;
            own = fmaxf(own, fabsf(info.cols ? unit_of(moe_block_unit_code(args.element, block)) : row.scales[i]));
            if (info.has_mins)
                own = fmaxf(own, fabsf(moe_f16_decode(moe_block_min_unit_code(args.element, block))));
        }
        if (threadIdx.x < 2)
            largest[threadIdx.x] = 0;
        __syncthreads();
        atomicMax(&largest[lane % 2], __float_as_uint(own));
        __syncthreads();
        return __uint_as_float(largest[lane % 2]);
    }

    MOE_DEVICE void pack_factors_and_biases()
    {
        const float largest = args.element == MOE_BLOCK_NVFP4 ? 0 : find_largest();
        unit_shift = largest > 0 && largest <= FLT_MAX ? UNIT_EXPONENT - ilogbf(largest) : 0;
        if (blockIdx.y != 0 || warp != 0)
            return;
        if (lane < FACTOR_BYTES / sizeof(float))
            reinterpret_cast<float *>(record(args.packed.factors_at, FACTOR_BYTES, 0))[lane] =
                ldexpf(*of_slot(band(lane % 2).scalars) / l.gain, -unit_shift);
        store_bias(row);
    }

    // Columns past the end, and rows, become zeros. A band's rows are aligned and padded to 16 bytes.
    MOE_DEVICE void stage_rows(uint8_t (&rows)[STRIP_ROWS][staged_row_bytes], uint32_t pass) const
    {
        const uint32_t bytes = moe_row_bytes(args.element, pass_cols), end = moe_row_bytes(args.element, args.cols);
        for (uint32_t place = warp; place < STRIP_ROWS; place += pass_chunks) {
            const place_row from = row_at(place);
            for (uint32_t at = 2 * lane; at < bytes; at += 64) {
                const uint32_t source = pass * bytes + at;
                *reinterpret_cast<uint16_t *>(rows[place] + at) =
                    from.exists && source < end ? __ldg(reinterpret_cast<const uint16_t *>(from.codes + source)) : 0;
            }
        }
    }

    // `col` counts from the start of the pass.
    MOE_DEVICE void read_part(moe_block_part &part, const uint8_t *staged, uint32_t col) const
    {
        if (info.cols) {
            moe_block_part own;
            moe_block_read(args.element, staged + col / info.cols * info.bytes, col % info.cols / MOE_PART_COLS, &own);
            part = own;
        }
        for (uint32_t i = 0; !info.cols && i < MOE_PART_COLS; i++)
            part.codes[i] = moe_code_at(staged, moe_integer_bits(args.element), col + i);
    }

    // Of the 16 columns from `col` on: the scale's field, the minimum's, and the two units.
    MOE_DEVICE uint3 read_fields(const moe_block_part &part, uint32_t col) const
    {
        if (!info.cols) {
            const uint32_t scale = row.exists ? normalized(row.scales[source_group(col)]) : 0;
            const uint32_t zero = row.exists && l.has_mins ? row.zeros[source_group(col)] : 0;
            return {scale, zero, scale | moe_f16_encode(zero) << 16};
        }
        const uint32_t half = col / STEP_COLS % 2, field = part.scale_fields[half];
        const uint32_t unit = normalized(unit_of(part.unit_code)), min_unit = normalized(part.min_unit);
        if (info.cols == MOE_PART_COLS)
            return {unit, min_unit, 0};
        const bool is_nan = args.element == MOE_BLOCK_NVFP4 && field == 0x7f;
        return {is_nan ? 0 : field, static_cast<uint32_t>(part.mins[half]), unit | min_unit << 16};
    }

    MOE_DEVICE void pack_fields(const moe_block_part (&parts)[chunk_parts][STRIP_ROWS], uint32_t chunk,
                                uint8_t *to) const
    {
        uint64_t scales = 0, mins = 0;
        uint32_t units = 0;
#pragma unroll 1
        for (uint32_t g = 0; g < l.groups; g++) {
            const uint32_t col = g * CHUNK_COLS / l.groups;
            const uint3 own = read_fields(parts[col / MOE_PART_COLS][lane], chunk * CHUNK_COLS + col);
            scales |= uint64_t{own.x} << g * l.scales.bits;
            mins |= uint64_t{own.y} << g * l.mins.bits;
            units = own.z;
        }
        if (c == CODING_Q4_K) { // one load for both
            store_bits(to + l.scales.at, 32, scales | mins << 16);
        } else {
            store_bits(to + l.scales.at, l.groups * l.scales.bits, scales);
            store_bits(to + l.mins.at, l.groups * l.mins.bits, mins);
        }
        const uint32_t span = first_group(&args.packed, chunk);
        if (chunk == 0 || span != first_group(&args.packed, chunk - 1))
            store_bits(record(args.packed.groups_at, STRIP_ROWS * l.unit_bytes, span), 8 * l.unit_bytes,
                       l.has_mins ? units : units & 0xffff);
    }

    MOE_DEVICE void pack_records() const
    {
        __shared__ __align__(4) uint8_t rows[STRIP_ROWS][staged_row_bytes];
        __shared__ moe_block_part parts[pass_chunks][chunk_parts][STRIP_ROWS];
        for (uint32_t pass = blockIdx.y; pass * pass_chunks < args.packed.chunks; pass += gridDim.y) {
            const uint32_t chunk = pass * pass_chunks + warp;
            stage_rows(rows, pass);
            __syncthreads();
#pragma unroll 1
            for (uint32_t i = 0; i < chunk_parts; i++)
                read_part(parts[warp][i][lane], rows[lane], warp * CHUNK_COLS + i * MOE_PART_COLS);
            __syncthreads();
            if (chunk >= args.packed.chunks)
                continue;
            uint8_t *to = record(0, l.record_bytes, chunk);
#pragma unroll 1
            for (uint32_t f = 0; f < 2; f++)
                fragment_packer{l, parts[warp], f, lane, to + f * l.fragment_bytes}.pack(c);
            pack_fields(parts[warp], chunk, to);
        }
    }
};

__global__ __launch_bounds__(BLOCK_PACK_THREADS) void pack_blocks(const __grid_constant__ pack_args args)
{
    const int32_t slot = await_slot(args.tiles);
    if (slot < 0)
        return;
    block_packer packer(args, slot);
    packer.pack_factors_and_biases();
    packer.pack_records();
    packer.copy_order();
}

} // namespace

const void *block_pack_kernel(void)
{
    return reinterpret_cast<const void *>(pack_blocks);
}
