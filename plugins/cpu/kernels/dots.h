/* A slab of bytes times integer inputs, in vector registers, for any number of tokens.
 *
 * The weights stay and the tokens move. One block of columns of a strip of rows is loaded into registers, and every
 * token of the batch passes by, so there is no tile whose edge needs care. Sums within a block are exact integers. */
#ifndef MOE_CPU_DOTS_H
#define MOE_CPU_DOTS_H

#include "slab.h"

enum {
    STRIP_VECTORS = 2, /* two share each broadcast of an input, which pays even with 16 registers */
    MAX_DEPTH = 8,     /* vectors to a block, along the columns */
    PLANES_AT_ONCE = 4 /* a wide dot product waits for the one before, so several run side by side */
};

/* Adds a slab's products but for its minimums, with one step of the lookahead for each block. */
typedef void slab_kernel(const slab *self, const cpu_records *records, lookahead ahead, float *sums);

/* The constants that an instance of the kernel is compiled for. */
typedef struct dot_shape {
    cpu_input_type input;
    uint32_t block_cols;
    uint32_t run; /* without WIDE_DOT: the quads whose products fit 16-bit sums */
} dot_shape;

typedef struct strip {
    vi weights[STRIP_VECTORS][MAX_DEPTH];
    vf scales[STRIP_VECTORS];
} strip;

/* One block of a token's inputs, and of those after it. */
typedef struct block_inputs {
    const int8_t *values;
    const cpu_factors *factors;
} block_inputs;

INLINE uint32_t depth_of(dot_shape shape)
{
    return shape.block_cols / (shape.input == CPU_INPUT_INT16 ? 2 : 4);
}

INLINE void load_block(dot_shape shape, const uint8_t *bytes, vi *weights)
{
    UNROLL
    for (size_t i = 0; i < shape.block_cols / 4; i++) {
        const vu16 quad = (vu16)load(bytes + i * WORD_BYTES);
        if (shape.input == CPU_INPUT_INT16) {
            weights[2 * i] = (vi)(quad & 0xff);
            weights[2 * i + 1] = (vi)(quad >> 8);
        } else {
            weights[i] = (vi)quad;
        }
    }
}

#if WIDE_DOT

/* `corrects` is 0 if the weights have lost their offset, and otherwise has every bit set. */
INLINE void dot_block(dot_shape shape, const strip *block, block_inputs inputs, int32_t corrects, uint32_t tokens,
                      vi dots[PLANES_AT_ONCE][STRIP_VECTORS])
{
    const uint32_t planes = cpu_planes(shape.input);
    vi sums[PLANES_AT_ONCE][STRIP_VECTORS];
    UNROLL
    for (size_t p = 0; p < tokens * planes; p++) {
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            sums[p][v] = splat_int(p % planes == 0 ? inputs.factors[p / planes].correction & corrects : 0);
    }
    UNROLL
    for (size_t i = 0; i < depth_of(shape); i++) {
        UNROLL
        for (size_t p = 0; p < tokens * planes; p++) {
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                sums[p][v] = dot_bytes(sums[p][v], block->weights[v][i], inputs.values + p * LINE_BYTES, i);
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
INLINE void dot_plane(dot_shape shape, const strip *block, const int8_t *inputs, int32_t factor, vi *dots)
{
    const uint32_t run = MOE_MIN(shape.run, depth_of(shape));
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
            dots[v] = in_order(dots[v] + dot_words(sums[v], splat_int(factor * 0x10001)));
    }
}

INLINE void dot_block(dot_shape shape, const strip *block, block_inputs inputs, int32_t corrects, uint32_t tokens,
                      vi dots[PLANES_AT_ONCE][STRIP_VECTORS])
{
    (void)tokens; /* always 1 */
    UNROLL
    for (size_t v = 0; v < STRIP_VECTORS; v++)
        dots[0][v] = splat_int(inputs.factors->correction & corrects);
    if (shape.input != CPU_INPUT_INT16) {
        dot_plane(shape, block, inputs.values, 1, dots[0]);
        if (shape.input == CPU_INPUT_SPLIT16)
            dot_plane(shape, block, inputs.values + LINE_BYTES, 256, dots[0]);
        return;
    }
    UNROLL
    for (size_t i = 0; i < depth_of(shape); i++) {
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            dots[0][v] = in_order(dots[0][v] + dot_words(block->weights[v][i], splat_word(inputs.values + i * 4)));
    }
}

#endif

/* Adds so many tokens' products, and moves on to the next token. */
INLINE void add_tokens(dot_shape shape, const strip *block, block_inputs *inputs, int32_t corrects, uint32_t tokens,
                       float **sums)
{
    vi dots[PLANES_AT_ONCE][STRIP_VECTORS];
    dot_block(shape, block, *inputs, corrects, tokens, dots);
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        const vf input_scale = splat(inputs->factors[t].scale);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            float *sum = *sums + t * CPU_PANEL_ROWS + v * LANES;
            store(sum, fused(to_float(dots[t][v]) * input_scale, block->scales[v], load(sum)));
        }
    }
    inputs->values += tokens * cpu_planes(shape.input) * LINE_BYTES;
    inputs->factors += tokens;
    *sums += tokens * CPU_PANEL_ROWS;
}

INLINE void add_blocks(dot_shape shape, const slab *self, const cpu_records *records, size_t tokens, lookahead ahead,
                       float *sums)
{
    const uint32_t step = WIDE_DOT ? PLANES_AT_ONCE / cpu_planes(shape.input) : 1;
    const int32_t corrects = SIGNED_DOT && self->offset == 0 ? 0 : -1;
    const uint32_t scale_shift = shape.input == CPU_INPUT_INT16 ? self->scale_shift : 0;
    const uint8_t *lines = records->lines + cpu_values_offset(shape.input, self->col, tokens);
    const cpu_factors *factors = records->factors + self->col / shape.block_cols * tokens;
    const uint8_t *bytes = self->weights;
    for (size_t b = 0, blocks = self->blocks; b < blocks; b++, bytes += shape.block_cols * CPU_PANEL_ROWS) {
        look_ahead(&ahead);
        for (size_t first = 0; first < PANEL_VECTORS; first += STRIP_VECTORS) {
            strip block;
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++) {
                load_block(shape, bytes + (first + v) * VECTOR_BYTES, block.weights[v]);
                block.scales[v] = self->scales[b >> scale_shift][first + v];
            }
            block_inputs inputs = {(const int8_t *)lines + cpu_values_offset(shape.input, b * shape.block_cols, tokens),
                                   factors + b * tokens};
            float *sum = sums + first * LANES;
            size_t left = tokens;
            for (; step > 1 && left >= step; left -= step)
                add_tokens(shape, &block, &inputs, corrects, step, &sum);
            for (; left > 0; left--)
                add_tokens(shape, &block, &inputs, corrects, 1, &sum);
        }
    }
}

/* Each instance is a function of its own, which keeps the register allocator's task small. One token has a loop of its
 * own, in which each weight is loaded by the instruction that uses it. */
#define SLAB_KERNEL(name, input, block_cols, run)                                                                      \
    static __attribute__((noinline)) void name(const slab *self, const cpu_records *records, lookahead ahead,          \
                                               float *sums)                                                            \
    {                                                                                                                  \
        if (records->tokens == 1)                                                                                      \
            add_blocks((dot_shape){input, block_cols, run}, self, records, 1, ahead, sums);                            \
        else                                                                                                           \
            add_blocks((dot_shape){input, block_cols, run}, self, records, records->tokens, ahead, sums);              \
    }

#define SLAB_KERNELS(name, run)                                                                                        \
    SLAB_KERNEL(name##_a8_k16, CPU_INPUT_INT8, 16, run)                                                                \
    SLAB_KERNEL(name##_a8_k32, CPU_INPUT_INT8, 32, run)                                                                \
    SLAB_KERNEL(name##_a16_k16, CPU_INPUT_SPLIT16, 16, run)                                                            \
    SLAB_KERNEL(name##_a16_k32, CPU_INPUT_SPLIT16, 32, run)                                                            \
    static slab_kernel *const name[2][2] = {{name##_a8_k16, name##_a8_k32}, {name##_a16_k16, name##_a16_k32}};

#if WIDE_DOT
SLAB_KERNELS(wide_dots, 0)
#else
SLAB_KERNELS(runs_of_4, 4)
SLAB_KERNELS(runs_of_2, 2)
SLAB_KERNEL(runs_of_8_a8_k32, CPU_INPUT_INT8, 32, 8)
SLAB_KERNEL(runs_of_8_a16_k32, CPU_INPUT_SPLIT16, 32, 8)
SLAB_KERNEL(runs_of_1_a8_k16, CPU_INPUT_INT8, 16, 1)
SLAB_KERNEL(runs_of_1_a8_k32, CPU_INPUT_INT8, 32, 1)
SLAB_KERNEL(word_dots_k16, CPU_INPUT_INT16, 16, 0)
#endif

static slab_kernel *dot_kernel(const cpu_layout *layout)
{
    const bool split = layout->input.type == CPU_INPUT_SPLIT16;
    const bool deep = layout->input.block_cols == 32;
#if WIDE_DOT
    return wide_dots[split][deep];
#else
    const int32_t run = INT16_MAX / (2 * 128 * layout->codes.largest); /* a quad adds two products to each sum */
    if (layout->input.type == CPU_INPUT_INT16)
        return word_dots_k16;
    if (run >= 8 && deep)
        return split ? runs_of_8_a16_k32 : runs_of_8_a8_k32;
    if (run >= 2)
        return (run >= 4 ? runs_of_4 : runs_of_2)[split][deep];
    return deep ? runs_of_1_a8_k32 : runs_of_1_a8_k16;
#endif
}

#endif
