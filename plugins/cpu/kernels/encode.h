/* From a token's values to the records that the kernels read. */
#ifndef MOE_CPU_ENCODE_H
#define MOE_CPU_ENCODE_H

#include "values.h"

#define LEAST_MAGNITUDE 0x1p-100F /* keeps a scale normal and its inverse finite */

/* Magnitudes are compared as integers, where NaN and infinity come out on top. They then spoil the scale, and with it
 * every sum of that token, as they would in floating point. */
INLINE float largest_magnitude(const float *values, uint32_t count)
{
    vi largest = (vi)splat(LEAST_MAGNITUDE);
    UNROLL
    for (size_t i = 0; i < count; i += LANES)
        largest = larger(largest, (vi)load(values + i) & 0x7fffffff);
    return moe_f32_from_bits((uint32_t)largest_lane(largest));
}

INLINE float largest_of_block(uint32_t block_cols, const float *values, uint32_t left)
{
    if (block_cols <= 32)
        return block_cols == 16 ? largest_magnitude(values, 16) : largest_magnitude(values, 32);
    vi largest = (vi)splat(LEAST_MAGNITUDE);
    for (size_t i = 0; i < MOE_MIN(block_cols, left); i += LANES)
        largest = larger(largest, (vi)load(values + i) & 0x7fffffff);
    return moe_f32_from_bits((uint32_t)largest_lane(largest));
}

/* Integers err in proportion to the largest value of their block, and any column may be the one whose weights count.
 * So the error goes with a span's spread: the root mean square of its blocks' largest magnitudes, over the magnitude
 * that an eighth of its values exceed. Zeros lose nothing, and are not counted. */
INLINE bool is_too_spread(const float *values, uint32_t count, const float *maxima, uint32_t blocks, float most_spread)
{
    double squares = 0;
    for (size_t b = 0; b < blocks; b++)
        squares += (double)maxima[b] * maxima[b];
    const int32_t level = (int32_t)moe_f32_bits((float)sqrt(squares / blocks) / most_spread);
    vi balance = {0}; /* a comparison that holds gives -1 */
    for (size_t i = 0; i < count; i += LANES) {
        const vi magnitudes = (vi)load(values + i) & 0x7fffffff;
        balance += ((magnitudes > level) & CPU_COLS_PER_OUTLIER) + (magnitudes > 0);
    }
    return sum_lanes(balance) <= 0 && isfinite(squares);
}

/* Takes out the largest values, those within a factor of two at a time, until the rest are not too spread. */
static __attribute__((noinline)) uint32_t take_outliers(const cpu_encoding *encoding, float *values, uint32_t first_col,
                                                        uint32_t count, float *maxima, cpu_outlier *outliers)
{
    const uint32_t block_cols = encoding->block_cols;
    const uint32_t blocks = (uint32_t)moe_ceil_div(count, block_cols);
    const uint32_t room = count / CPU_COLS_PER_OUTLIER;
    uint32_t taken = 0;
    uint32_t before = 0;
    do {
        float limit = 0;
        for (size_t b = 0; b < blocks; b++)
            limit = MOE_MAX(limit, maxima[b] / 2);
        before = taken;
        for (uint32_t b = 0, first = 0; b < blocks; b++, first += block_cols) {
            if (maxima[b] <= limit)
                continue;
            for (uint32_t col = first; col < MOE_MIN(first + block_cols, count) && taken < room; col++) {
                if (fabsf(values[col]) > limit) {
                    outliers[taken++] = (cpu_outlier){first_col + col, values[col]};
                    values[col] = 0;
                }
            }
            maxima[b] = largest_of_block(block_cols, values + first, count - first);
        }
    } while (taken > before && is_too_spread(values, count, maxima, blocks, encoding->most_spread));
    return taken;
}

/* A span of one token, and where it goes. */
typedef struct span {
    float *values;
    uint32_t col;
    uint32_t count;
    const cpu_records *records;
    size_t token;
} span;

INLINE uint8_t *place_of(cpu_input_type type, const span *from, size_t index)
{
    return from->records->lines + cpu_values_offset(type, from->col + index, from->records->tokens) +
           from->token * cpu_planes(type) * LINE_BYTES;
}

/* Sixteen values. Returns their integers, added lane by lane. */
INLINE vi store_integers(cpu_input_type type, const float *values, vf inverse, uint8_t *to)
{
    vi sum = {0};
    UNROLL
    for (size_t i = 0; i < 16; i += LANES) {
        /* Sign extension changes only what a NaN rounded to, which could otherwise overflow the sums. */
        const vi rounded = (vi)((vu)round_to_int(load(values + i) * inverse) << 16) >> 16;
        sum += rounded;
        if (type == CPU_INPUT_INT16)
            store_16(to + i * 2, rounded);
        else
            store_8(to + i, rounded);
        if (type == CPU_INPUT_SPLIT16)
            store_8(to + LINE_BYTES + i, (rounded + 128) >> 8);
    }
    for (size_t i = 0; type == CPU_INPUT_INT16 && i < 16; i += 4) {
        uint32_t middle = 0;
        memcpy(&middle, to + i * 2 + 2, sizeof middle);
        middle = middle << 16 | middle >> 16;
        memcpy(to + i * 2 + 2, &middle, sizeof middle);
    }
    return sum;
}

INLINE void encode_blocks(cpu_input_type type, uint32_t block_cols, const cpu_encoding *encoding, span from)
{
    const float limit = type == CPU_INPUT_INT8 ? 127 : 127 * 256 + 127; /* the most that two signed bytes make */
    const cpu_records records = *from.records;
    const int32_t code_offset = encoding->code_offset;
    const uint32_t blocks = (uint32_t)moe_ceil_div(from.count, block_cols);
    float maxima[CPU_SPAN_COLS / 16];
    for (uint32_t b = 0; b < blocks; b++)
        maxima[b] = largest_of_block(block_cols, from.values + b * block_cols, from.count - b * block_cols);
    if (is_too_spread(from.values, from.count, maxima, blocks, encoding->most_spread)) {
        uint32_t *taken = &records.headers[from.token].num_outliers;
        *taken += take_outliers(encoding, from.values, from.col, from.count, maxima,
                                records.outliers + from.token * records.outliers_stride + *taken);
    }
    from.records = &records;
    cpu_factors *factors = records.factors + from.col / block_cols * records.tokens + from.token;
    for (size_t b = 0; b < blocks; b++, factors += records.tokens) {
        const vf inverse = splat(limit / maxima[b]);
        const size_t cols = block_cols > 32 ? MOE_MIN(block_cols, from.count - b * block_cols) : block_cols;
        vi sums = {0};
        for (size_t i = b * block_cols; i < b * block_cols + cols; i += 16) {
            uint8_t *to = place_of(type, &from, i);
            /* The next tokens' lines. Each is a stream of its own, which is more than the hardware follows. */
            __builtin_prefetch(to + (2 * cpu_planes(type) + i / 16 % cpu_planes(type)) * LINE_BYTES, 1, 2);
            sums += store_integers(type, from.values + i, inverse, to);
        }
        const int32_t sum = sum_lanes(sums);
        const float scale = maxima[b] * (1 / limit);
        __builtin_prefetch(factors + 8, 1, 2);
        *factors = (cpu_factors){scale, -code_offset * sum, scale * (float)sum};
    }
}

INLINE void encode_integers(cpu_input_type type, const cpu_encoding *encoding, span from)
{
    if (encoding->block_cols == 16 || type == CPU_INPUT_INT16) {
        encode_blocks(type, 16, encoding, from);
    } else if (encoding->block_cols == 32 || !TILES || type != CPU_INPUT_SPLIT16) {
        encode_blocks(type, 32, encoding, from);
    } else {
        encode_blocks(type, encoding->block_cols, encoding, from);
        /* In long blocks, tiles multiply whole lines. */
        for (size_t plane = 0; from.count % LINE_BYTES && plane < 2; plane++)
            memset(place_of(type, &from, from.count) + plane * LINE_BYTES, 0, LINE_BYTES / 2);
    }
}

INLINE void encode_floats(cpu_input_type type, span from)
{
    for (size_t first = 0; first < from.count; first += cpu_line_cols(type)) {
        uint8_t *to = place_of(type, &from, first);
        __builtin_prefetch(to + 2 * cpu_planes(type) * LINE_BYTES, 1, 2);
        UNROLL
        for (size_t i = 0; i < cpu_line_cols(type); i += LANES) {
            const vf values = load(from.values + first + i);
            const vi high = round_to_bf16(values);
            if (type == CPU_INPUT_F32)
                store(to + i * 4, values);
            else
                store_16(to + i * 2, high);
            if (type == CPU_INPUT_SPLIT_BF16)
                store_16(to + LINE_BYTES + i * 2, round_to_bf16(values - (vf)((vu)high << 16)));
        }
    }
}

typedef float four_floats __attribute__((vector_size(16), aligned(4), may_alias));

INLINE four_floats interleave(four_floats a, four_floats b, size_t which)
{
    return (four_floats){a[2 * which], b[2 * which], a[2 * which + 1], b[2 * which + 1]};
}

static void transpose_sixteens(float *values, uint32_t count)
{
    for (four_floats *rows = (four_floats *)values; rows < (four_floats *)(values + count); rows += 4) {
        const four_floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
        UNROLL
        for (size_t i = 0; i < 4; i++)
            rows[i] = interleave(interleave(a, c, i / 2), interleave(b, d, i / 2), i % 2);
    }
}

static void encode(const cpu_encoding *encoding, float *values, uint32_t col, uint32_t count,
                   const cpu_records *records, size_t token)
{
    const span from = {values, col, count, records, token};
    const cpu_input_type type = encoding->type;
    if (encoding->is_transposed)
        transpose_sixteens(values, count);
    if (type == CPU_INPUT_F32)
        encode_floats(CPU_INPUT_F32, from);
    else if (BF16_DOT && type == CPU_INPUT_BF16)
        encode_floats(CPU_INPUT_BF16, from);
    else if (TILES && type == CPU_INPUT_SPLIT_BF16)
        encode_floats(CPU_INPUT_SPLIT_BF16, from);
    else if (!WIDE_DOT && type == CPU_INPUT_INT16)
        encode_integers(CPU_INPUT_INT16, encoding, from);
    else if (type == CPU_INPUT_INT8)
        encode_integers(CPU_INPUT_INT8, encoding, from);
    else
        encode_integers(CPU_INPUT_SPLIT16, encoding, from);
}

#endif
