/* From a token's values to the records that the kernels read. */
#ifndef MOE_CPU_ENCODE_H
#define MOE_CPU_ENCODE_H

#include "values.h"

/* Magnitudes are compared as integers, where NaN and infinity come out on top. They then spoil the scale, and with it
 * every sum of that token, as they would in floating point. */
INLINE float largest_magnitude(const float *values, uint32_t count)
{
    vi largest = (vi)splat(0x1p-100F); /* keeps the scale normal and its inverse finite */
    UNROLL
    for (size_t i = 0; i < count; i += LANES)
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
static __attribute__((noinline)) uint32_t take_outliers(const cpu_encoding *encoding, float *values, uint32_t count,
                                                        float *maxima, cpu_outlier *outliers)
{
    const uint32_t block_cols = encoding->block_cols;
    const uint32_t blocks = count / block_cols;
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
            for (uint32_t col = first; col < first + block_cols && taken < room; col++) {
                if (fabsf(values[col]) > limit) {
                    outliers[taken++] = (cpu_outlier){col, values[col]};
                    values[col] = 0;
                }
            }
            maxima[b] =
                block_cols == 16 ? largest_magnitude(values + first, 16) : largest_magnitude(values + first, 32);
        }
    } while (taken > before && is_too_spread(values, count, maxima, blocks, encoding->most_spread));
    return taken;
}

INLINE void encode_block(cpu_input_type type, uint32_t block_cols, int32_t code_offset, const float *values,
                         float largest, cpu_record *record)
{
    const float limit = type == CPU_INPUT_INT8 ? 127 : 127 * 256 + 127; /* the most that two signed bytes make */
    const vf inverse = splat(limit / largest);
    vi sum = {0};
    UNROLL
    for (size_t i = 0; i < block_cols; i += LANES) {
        /* Sign extension changes only what a NaN rounded to, which could otherwise overflow the sums. */
        const vi rounded = (vi)((vu)round_to_int(load(values + i) * inverse) << 16) >> 16;
        sum += rounded;
        if (type == CPU_INPUT_INT16)
            store_16(record->values + i * 2, rounded);
        else
            store_8(record->values + i, rounded);
        if (type == CPU_INPUT_SPLIT16)
            store_8(record->values + block_cols + i, (rounded + 128) >> 8);
    }
    for (size_t i = 0; type == CPU_INPUT_INT16 && i < block_cols; i += 4) {
        uint32_t middle = 0;
        memcpy(&middle, record->values + i * 2 + 2, sizeof middle);
        middle = middle << 16 | middle >> 16;
        memcpy(record->values + i * 2 + 2, &middle, sizeof middle);
    }
    record->scale = largest * (1 / limit);
    record->correction = -code_offset * sum_lanes(sum);
}

INLINE uint32_t encode_blocks(cpu_input_type type, uint32_t block_cols, const cpu_encoding *encoding, float *values,
                              uint32_t count, uint8_t *records, uint64_t stride, cpu_outlier *outliers)
{
    const int32_t code_offset = encoding->code_offset;
    const uint32_t blocks = count / block_cols;
    float maxima[CPU_SPAN_COLS / 16];
    for (size_t b = 0; b < blocks; b++)
        maxima[b] = largest_magnitude(values + b * block_cols, block_cols);
    const uint32_t taken = is_too_spread(values, count, maxima, blocks, encoding->most_spread)
                               ? take_outliers(encoding, values, count, maxima, outliers)
                               : 0;
    for (size_t b = 0; b < blocks; b++, records += stride) {
        /* The next tokens' records. Each block is a stream of its own, which is more than the hardware follows. */
        __builtin_prefetch(records + 3 * LINE_BYTES, 1, 2);
        encode_block(type, block_cols, code_offset, values + b * block_cols, maxima[b], (cpu_record *)records);
    }
    return taken;
}

INLINE uint32_t encode_integers(cpu_input_type type, const cpu_encoding *encoding, float *values, uint32_t count,
                                uint8_t *records, uint64_t stride, cpu_outlier *outliers)
{
    return encoding->block_cols == 16 ? encode_blocks(type, 16, encoding, values, count, records, stride, outliers)
                                      : encode_blocks(type, 32, encoding, values, count, records, stride, outliers);
}

static uint32_t encode(const cpu_encoding *encoding, float *values, uint32_t count, uint8_t *records, uint64_t stride,
                       cpu_outlier *outliers)
{
    switch (encoding->type) {
    case CPU_INPUT_F32:
        for (size_t i = 0; i < count; i += 16, records += stride)
            memcpy(records, values + i, CPU_FLOAT_RECORD_BYTES);
        break;
    case CPU_INPUT_BF16:
        for (size_t i = 0; i < count; i += 32, records += stride)
            narrow(MOE_BF16, values + i, records, 32);
        break;
    case CPU_INPUT_INT8:
        return encode_integers(CPU_INPUT_INT8, encoding, values, count, records, stride, outliers);
    case CPU_INPUT_SPLIT16:
        return encode_integers(CPU_INPUT_SPLIT16, encoding, values, count, records, stride, outliers);
    case CPU_INPUT_INT16:
        return encode_integers(CPU_INPUT_INT16, encoding, values, count, records, stride, outliers);
    }
    return 0;
}

#endif
