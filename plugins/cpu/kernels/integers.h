/* Panels of int4, FP4 or int8 weights times integer inputs, for any number of tokens.
 *
 * The weights stay and the tokens move. One block of columns of a strip of rows is unpacked into registers, once, and
 * every token of the batch passes by. So one token streams the weights with nothing to spare, and many tokens share
 * the unpacking, with no buffer between and no tile whose edge needs care. Sums within a block are exact integers. */
#ifndef MOE_CPU_INTEGERS_H
#define MOE_CPU_INTEGERS_H

#include "vector.h"

enum {
    STRIP_VECTORS = 2, /* two share each broadcast of an input, which pays even with 16 registers */
    MAX_DEPTH = 8,     /* unpacked vectors to a block, along the columns */
    PLANES_AT_ONCE = 4 /* a wide dot product waits for the one before, so several run side by side */
};

/* Twice each E2M1 value, plus the offset. */
static const uint8_t fp4_values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* The constants that an instance of the kernel is compiled for. */
typedef struct integer_shape {
    moe_dtype element;
    cpu_input_type input;
    uint32_t block_cols;
} integer_shape;

typedef struct strip {
    vi weights[STRIP_VECTORS][MAX_DEPTH];
    vf scales[STRIP_VECTORS];
} strip;

INLINE uint32_t depth_of(integer_shape shape)
{
    return shape.block_cols / (shape.input == CPU_INPUT_INT16 ? 2 : 4);
}

INLINE uint32_t block_bytes_of(integer_shape shape)
{
    return CPU_PANEL_ROWS * shape.block_cols / (shape.element == MOE_INT8 ? 1 : 2);
}

/* Where byte products are signed, 8-bit codes lose their offset as they are unpacked. */
INLINE bool drops_offset(integer_shape shape)
{
    return SIGNED_DOT && shape.element == MOE_INT8;
}

INLINE void unpack_block(integer_shape shape, const uint8_t *codes, vi *weights)
{
    UNROLL
    for (size_t i = 0; i < block_bytes_of(shape) / (CPU_PANEL_ROWS * 4); i++) {
        const vu16 unit = (vu16)load(codes + i * CPU_PANEL_ROWS * 4);
        if (shape.input == CPU_INPUT_INT16) {
            weights[2 * i] = (vi)(unit & 0xff);
            weights[2 * i + 1] = (vi)(unit >> 8);
        } else if (shape.element == MOE_INT8) {
            weights[i] = (vi)(drops_offset(shape) ? unit ^ 0x8080 : unit);
        } else {
            const vi low = (vi)(unit & 0x0f0f);
            const vi high = (vi)(unit >> 4 & 0x0f0f);
            weights[2 * i] = shape.element == MOE_INT4 ? low : look_up(fp4_values, low);
            weights[2 * i + 1] = shape.element == MOE_INT4 ? high : look_up(fp4_values, high);
        }
    }
}

INLINE const cpu_record *record_at(integer_shape shape, const uint8_t *records, size_t token)
{
    return (const cpu_record *)(records + token * cpu_record_bytes(shape.input, shape.block_cols));
}

#if WIDE_DOT

INLINE void dot_block(integer_shape shape, const strip *block, const uint8_t *records, uint32_t tokens,
                      vi dots[PLANES_AT_ONCE][STRIP_VECTORS])
{
    const uint32_t planes = shape.input == CPU_INPUT_SPLIT16 ? 2 : 1;
    vi sums[PLANES_AT_ONCE][STRIP_VECTORS];
    UNROLL
    for (size_t p = 0; p < tokens * planes; p++) {
        const bool corrects = p % planes == 0 && !drops_offset(shape);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            sums[p][v] = splat_int(corrects ? record_at(shape, records, p / planes)->correction : 0);
    }
    UNROLL
    for (size_t i = 0; i < depth_of(shape); i++) {
        UNROLL
        for (size_t p = 0; p < tokens * planes; p++) {
            const int8_t *inputs = record_at(shape, records, p / planes)->values + p % planes * shape.block_cols;
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                sums[p][v] = dot_bytes(sums[p][v], block->weights[v][i], inputs, i);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            dots[t][v] = planes == 2 ? sums[2 * t][v] + sums[2 * t + 1][v] * 256 : sums[t][v];
    }
}

#else

/* Adds `factor` times the dot products with one plane of bytes. */
INLINE void dot_plane(integer_shape shape, const strip *block, const int8_t *inputs, int32_t factor, vi *dots)
{
    /* A 16-bit sum holds 16 products of 15 x 128, but only 8 of FP4's 24 x 128. */
    const uint32_t run = shape.element == MOE_INT4 ? depth_of(shape) : 4;
    UNROLL
    for (size_t first = 0; first < depth_of(shape); first += run) {
        vi sums[STRIP_VECTORS] = {{0}};
        UNROLL
        for (size_t i = first; i < first + run; i++) {
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                sums[v] = in_order(dot_bytes(sums[v], block->weights[v][i], inputs, i));
        }
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            dots[v] += dot_words(sums[v], splat_int(factor * 0x10001));
    }
}

INLINE void dot_block(integer_shape shape, const strip *block, const uint8_t *records, uint32_t tokens,
                      vi dots[PLANES_AT_ONCE][STRIP_VECTORS])
{
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        const cpu_record *record = record_at(shape, records, t);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            dots[t][v] = splat_int(record->correction);
        if (shape.input != CPU_INPUT_INT16) {
            dot_plane(shape, block, record->values, 1, dots[t]);
            if (shape.input == CPU_INPUT_SPLIT16)
                dot_plane(shape, block, record->values + shape.block_cols, 256, dots[t]);
            continue;
        }
        UNROLL
        for (size_t i = 0; i < depth_of(shape); i++) {
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                dots[t][v] = in_order(dots[t][v] + dot_words(block->weights[v][i], splat_word(record->values + i * 4)));
        }
    }
}

#endif

INLINE void add_tokens(integer_shape shape, const strip *block, const uint8_t *records, uint32_t tokens, float *sums)
{
    vi dots[PLANES_AT_ONCE][STRIP_VECTORS];
    dot_block(shape, block, records, tokens, dots);
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        const vf input_scale = splat(record_at(shape, records, t)->scale);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            float *sum = sums + t * CPU_PANEL_ROWS + v * LANES;
            store(sum, fused(to_float(dots[t][v]) * input_scale, block->scales[v], load(sum)));
        }
    }
}

INLINE void add_block(integer_shape shape, const uint8_t *codes, const vf *scales, const uint8_t *records,
                      size_t tokens, float *sums)
{
    const uint32_t step = !WIDE_DOT ? 1 : shape.input == CPU_INPUT_SPLIT16 ? PLANES_AT_ONCE / 2 : PLANES_AT_ONCE;
    for (size_t first = 0; first < PANEL_VECTORS; first += STRIP_VECTORS) {
        strip block;
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            unpack_block(shape, codes + (first + v) * VECTOR_BYTES, block.weights[v]);
            block.scales[v] = scales[first + v];
        }
        const uint8_t *record = records;
        float *sum = sums + first * LANES;
        size_t left = tokens;
        for (; left >= step; left -= step, sum += step * CPU_PANEL_ROWS) {
            add_tokens(shape, &block, record, step, sum);
            record = (const uint8_t *)record_at(shape, record, step);
        }
        for (size_t t = 0; t < left; t++)
            add_tokens(shape, &block, (const uint8_t *)record_at(shape, record, t), 1, sum + t * CPU_PANEL_ROWS);
    }
}

/* The blocks were multiplied as if every zero point were the code offset. This adds what one group's really are. */
static void add_zero_points(const cpu_encoding *input, const uint8_t *zeros, const vf *scales, const uint8_t *records,
                            size_t blocks, size_t tokens, float *sums)
{
    vf factors[PANEL_VECTORS];
    __builtin_prefetch(zeros + PREFETCH_BYTES / 4);
    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        factors[v] = to_float(load_u8(zeros + v * LANES) - input->code_offset) / (float)input->code_offset * scales[v];
    for (size_t t = 0; t < tokens; t++) {
        float correction = 0;
        for (size_t b = 0; b < blocks; b++) {
            const cpu_record *record = (const cpu_record *)(records + (b * tokens + t) * input->record_bytes);
            correction += (float)record->correction * record->scale;
        }
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            float *sum = sums + t * CPU_PANEL_ROWS + v * LANES;
            store(sum, fused(factors[v], splat(correction), load(sum)));
        }
    }
}

INLINE void add_panel(integer_shape shape, const cpu_layout *layout, const cpu_matrix *matrix, uint32_t panel,
                      const uint8_t *records, size_t tokens, float *sums)
{
    const uint8_t *codes = matrix->codes + panel * layout->codes_bytes;
    const uint8_t *next_scales = matrix->scales + panel * layout->scales_bytes;
    const uint8_t *zeros = matrix->zeros ? matrix->zeros + panel * layout->zeros_bytes : NULL;
    const moe_dtype scale_type = layout->scale_type;
    const size_t group_blocks = layout->group_cols / shape.block_cols;
    for (size_t left = layout->padded_cols / shape.block_cols; left > 0;) {
        const size_t blocks = MOE_MIN(group_blocks, left);
        vf scales[PANEL_VECTORS];
        next_scales = load_scales(scale_type, next_scales, scales);
        if (shape.element != MOE_FP4_E2M1 && zeros) {
            add_zero_points(&layout->input, zeros, scales, records, blocks, tokens, sums);
            zeros += CPU_PANEL_ROWS;
        }
        for (size_t b = 0; b < blocks; b++) {
            prefetch_ahead(codes, block_bytes_of(shape));
            add_block(shape, codes, scales, records, tokens, sums);
            codes += block_bytes_of(shape);
            records = (const uint8_t *)record_at(shape, records, tokens);
        }
        left -= blocks;
    }
}

/* One token's, a column at a time and in f32, while the panel is still in the cache. */
static void add_outliers(const cpu_layout *layout, const cpu_matrix *matrix, uint32_t panel,
                         const cpu_outlier *outliers, uint32_t count, float *sums)
{
    const bool has_nibbles = layout->element != MOE_INT8;
    const uint8_t *codes = matrix->codes + panel * layout->codes_bytes;
    const uint8_t *panel_scales = matrix->scales + panel * layout->scales_bytes;
    const uint8_t *zeros = matrix->zeros ? matrix->zeros + panel * layout->zeros_bytes : NULL;
    const size_t group_bytes = (uint32_t)layout->scales_bytes / layout->groups;
    for (const cpu_outlier *each = outliers; each < outliers + count; each++) {
        const size_t group = each->col / layout->group_cols;
        const uint8_t *unit = codes + (size_t)(has_nibbles ? each->col / 8 : each->col / 4) * CPU_PANEL_ROWS * 4;
        const uint32_t shift = each->col % 4 * 8 + (has_nibbles ? each->col & 4 : 0);
        vf scales[PANEL_VECTORS];
        load_scales(layout->scale_type, panel_scales + group * group_bytes, scales);
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            vi weights = (vi)((vu)load(unit + v * VECTOR_BYTES) >> shift) & (has_nibbles ? 0xf : 0xff);
            if (layout->element == MOE_FP4_E2M1)
                weights = look_up(fp4_values, weights) & 0xff;
            weights -=
                zeros ? load_u8(zeros + group * CPU_PANEL_ROWS + v * LANES) : splat_int(layout->input.code_offset);
            store(sums + v * LANES, fused(to_float(weights) * scales[v], splat(each->value), load(sums + v * LANES)));
        }
    }
}

/* Each instance is a function of its own, which keeps the register allocator's task small. */
#define INTEGER_KERNEL(name, element, input, block_cols)                                                               \
    static __attribute__((noinline)) void name(const cpu_layout *layout, const cpu_matrix *matrix, uint32_t panel,     \
                                               const uint8_t *records, size_t tokens, float *sums)                     \
    {                                                                                                                  \
        add_panel((integer_shape){element, input, block_cols}, layout, matrix, panel, records, tokens, sums);          \
    }

#define INTEGER_KERNELS(name, element)                                                                                 \
    INTEGER_KERNEL(name##_a8_k16, element, CPU_INPUT_INT8, 16)                                                         \
    INTEGER_KERNEL(name##_a8_k32, element, CPU_INPUT_INT8, 32)                                                         \
    INTEGER_KERNEL(name##_a16_k16, element, CPU_INPUT_SPLIT16, 16)                                                     \
    INTEGER_KERNEL(name##_a16_k32, element, CPU_INPUT_SPLIT16, 32)                                                     \
    static panel_kernel *const name[2][2] = {{name##_a8_k16, name##_a8_k32}, {name##_a16_k16, name##_a16_k32}};

INTEGER_KERNELS(int4_panel, MOE_INT4)
INTEGER_KERNELS(fp4_panel, MOE_FP4_E2M1)
#if WIDE_DOT
INTEGER_KERNELS(int8_panel, MOE_INT8)
#else
INTEGER_KERNEL(int8_panel_a16_k16, MOE_INT8, CPU_INPUT_INT16, 16)
#endif

static panel_kernel *integer_kernel(const cpu_layout *layout)
{
    const bool split = layout->input.type == CPU_INPUT_SPLIT16;
    const bool deep = layout->input.block_cols == 32;
    if (layout->element != MOE_INT8)
        return (layout->element == MOE_INT4 ? int4_panel : fp4_panel)[split][deep];
#if WIDE_DOT
    return int8_panel[split][deep];
#else
    return int8_panel_a16_k16;
#endif
}

#endif
