/* A slab times integer inputs, in vector registers, for any number of tokens.
 *
 * The weights stay and the tokens move. A part of a strip of rows is decoded into registers, and every token of the
 * batch passes by, so there is no tile whose edge needs care. Sums within a block are exact integers. */
#ifndef MOE_CPU_DOTS_H
#define MOE_CPU_DOTS_H

#include "decode.h"

enum {
    STRIP_VECTORS = 2,  /* at most. Two share each broadcast of an input, which pays for many tokens. */
    PLANES_AT_ONCE = 4, /* a wide dot product waits for the one before, so several run side by side */
    /* On Zen 5, asking again from nearby makes codes of 4 bits or more 5% faster, as if it dropped some prefetches. */
    PREFETCHES_TWICE = BF16_DOT && !TILES
};

/* Adds a slab's products but for its minimums. It takes a step of the lookahead for each part. */
typedef void slab_kernel(const code_source *source, const slab *self, const cpu_records *records,
                         const lookahead *planned, float *sums);

/* The constants that an instance of the kernel is compiled for. */
typedef struct dot_shape {
    code_shape codes;
    cpu_input_type input;
    uint32_t block_cols;
    uint32_t run;     /* without WIDE_DOT: the quads whose products fit 16-bit sums */
    bool is_for_many; /* otherwise it is a fifth of the size, and good for a few tokens */
} dot_shape;

typedef struct strip {
    vi weights[STRIP_VECTORS][PART_QUADS];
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

INLINE size_t width_of(dot_shape shape)
{
    return shape.is_for_many || REGISTERS > 16 ? STRIP_VECTORS : 1;
}

INLINE void take_block(dot_shape shape, const vi *quads, vi *weights)
{
    UNROLL
    for (size_t i = 0; i < shape.block_cols / 4; i++) {
        if (shape.input == CPU_INPUT_INT16) {
            weights[2 * i] = (vi)((vu16)quads[i] & 0xff);
            weights[2 * i + 1] = (vi)((vu16)quads[i] >> 8);
        } else {
            weights[i] = quads[i];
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
        for (size_t v = 0; v < width_of(shape); v++)
            sums[p][v] = splat_int(p % planes == 0 ? inputs.factors[p / planes].correction & corrects : 0);
    }
    UNROLL
    for (size_t i = 0; i < depth_of(shape); i++) {
        UNROLL
        for (size_t p = 0; p < tokens * planes; p++) {
            UNROLL
            for (size_t v = 0; v < width_of(shape); v++)
                sums[p][v] = dot_bytes(sums[p][v], block->weights[v][i], inputs.values + p * LINE_BYTES, i);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        UNROLL
        for (size_t v = 0; v < width_of(shape); v++)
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
            for (size_t v = 0; v < width_of(shape); v++)
                sums[v] = in_order(dot_bytes(sums[v], block->weights[v][i], inputs, i));
        }
        UNROLL
        for (size_t v = 0; v < width_of(shape); v++)
            dots[v] = in_order(dots[v] + dot_words(sums[v], splat_int(factor * 0x10001)));
    }
}

INLINE void dot_block(dot_shape shape, const strip *block, block_inputs inputs, int32_t corrects, uint32_t tokens,
                      vi dots[PLANES_AT_ONCE][STRIP_VECTORS])
{
    (void)tokens; /* always 1 */
    UNROLL
    for (size_t v = 0; v < width_of(shape); v++)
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
        for (size_t v = 0; v < width_of(shape); v++)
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
        for (size_t v = 0; v < width_of(shape); v++) {
            float *sum = *sums + t * CPU_PANEL_ROWS + v * LANES;
            store(sum, fused(to_float(dots[t][v]) * input_scale, block->scales[v], load(sum)));
        }
    }
    inputs->values += tokens * cpu_planes(shape.input) * LINE_BYTES;
    inputs->factors += tokens;
    *sums += tokens * CPU_PANEL_ROWS;
}

INLINE void add_block(dot_shape shape, const strip *block, block_inputs inputs, int32_t corrects, size_t tokens,
                      float *sums)
{
    const uint32_t step = WIDE_DOT && shape.is_for_many ? PLANES_AT_ONCE / cpu_planes(shape.input) : 1;
    for (; step > 1 && tokens >= step; tokens -= step)
        add_tokens(shape, block, &inputs, corrects, step, &sums);
    for (; tokens > 0; tokens--)
        add_tokens(shape, block, &inputs, corrects, 1, &sums);
}

/* The most that a part takes, with its share of the fields. */
INLINE uint32_t stored_bytes_of(code_shape shape)
{
    const uint32_t bits = shape.kind == CPU_CODES_LINEAR  ? shape.bits
                          : shape.kind == CPU_CODES_TABLE ? 4
                          : shape.entry_cols == 4         ? 3
                                                          : 2;
    return bits * WORD_BYTES + (bits < 8 ? LINE_BYTES : 0);
}

INLINE void add_parts(dot_shape shape, const code_source *source, const slab *self, const cpu_records *records,
                      size_t tokens, const lookahead *planned, float *sums)
{
    const size_t parts = self->cols / MOE_PART_COLS;
    lookahead ahead = *planned;
    const size_t part_blocks = MOE_PART_COLS / shape.block_cols;
    const int32_t corrects = SIGNED_DOT && self->offset == 0 ? 0 : -1;
    const uint32_t scale_shift = shape.input == CPU_INPUT_INT16 ? self->scale_shift : 0;
    const uint8_t *lines = records->lines + cpu_values_offset(shape.input, self->col, tokens);
    const cpu_factors *factors = records->factors + self->col / shape.block_cols * tokens;
    _Alignas(LINE_BYTES) found_entries found;
    decoder codes = start_decoding(shape.codes, source, 0, parts, &found, &ahead);
    if (!SIGNED_DOT || shape.codes.bits != 8) /* a table has been lowered already, and the others fit signed bytes */
        codes.lowering = 0;
    for (size_t part = 0; part < parts; part++, factors += part_blocks * tokens) {
        if (!is_searched_in_memory(shape.codes))
            look_ahead_by(&ahead, stored_bytes_of(shape.codes) / STREAMS);
        if (PREFETCHES_TWICE && stored_bytes_of(shape.codes) > 4 * WORD_BYTES)
            prefetch_ahead(source->from + part * (source->codes->slab_bytes / SLAB_PARTS),
                           stored_bytes_of(shape.codes));
        const int8_t *values = (const int8_t *)lines + cpu_values_offset(shape.input, part * MOE_PART_COLS, tokens);
        ROLLED
        for (size_t first = 0; first < PANEL_VECTORS; first += width_of(shape)) {
            vi quads[STRIP_VECTORS][PART_QUADS];
            UNROLL
            for (size_t b = 0; b < part_blocks; b++) {
                strip block;
                UNROLL
                for (size_t v = 0; v < width_of(shape); v++) {
                    /* Only a book's two blocks share work. The others' would wait in registers that the sums need. */
                    if (b == 0 || shape.codes.kind != CPU_CODES_BOOK)
                        decode(shape.codes, &codes, part, (first + v) * VECTOR_BYTES, quads[v]);
                    take_block(shape, quads[v] + b * shape.block_cols / 4, block.weights[v]);
                    block.scales[v] = self->scales[(part * part_blocks + b) >> scale_shift][first + v];
                }
                const block_inputs inputs = {values + cpu_values_offset(shape.input, b * shape.block_cols, tokens),
                                             factors + b * tokens};
                add_block(shape, &block, inputs, corrects, tokens, sums + first * LANES);
            }
        }
    }
}

#if TILES

/* The long blocks of tiles, for a batch that would leave them nearly empty. Each token decodes the weights anew. */
INLINE void add_long_blocks(code_shape codes_shape, const code_source *source, const slab *self,
                            const cpu_records *records, size_t block_cols, lookahead ahead, float *sums)
{
    const dot_shape shape = {codes_shape, CPU_INPUT_SPLIT16, MOE_PART_COLS, 0, false};
    const size_t tokens = records->tokens, parts = self->cols / MOE_PART_COLS;
    const cpu_factors *factors = records->factors + (uint32_t)self->col / (uint32_t)block_cols * tokens;
    decoder codes = start_decoding(codes_shape, source, 0, parts, NULL, NULL);
    codes.lowering = 0;
    for (size_t b = 0, first = 0; first < parts; b++, first += block_cols / MOE_PART_COLS, factors += tokens) {
        for (size_t t = 0; t < tokens; t++) {
            /* Only the corrected total is sure to fit a signed integer. */
            vu totals[STRIP_VECTORS] = {(vu)splat_int(factors[t].correction), (vu)splat_int(factors[t].correction)};
            for (size_t part = first; part < MOE_MIN(first + block_cols / MOE_PART_COLS, parts); part++) {
                const size_t offset = cpu_values_offset(shape.input, self->col + part * MOE_PART_COLS, tokens);
                strip block;
                vi dots[PLANES_AT_ONCE][STRIP_VECTORS];
                if (t == 0)
                    look_ahead_by(&ahead, stored_bytes_of(codes_shape) / STREAMS);
                decode(codes_shape, &codes, part, 0, block.weights[0]);
                decode(codes_shape, &codes, part, VECTOR_BYTES, block.weights[1]);
                const block_inputs inputs = {(const int8_t *)records->lines + offset + t * 2 * LINE_BYTES, factors};
                dot_block(shape, &block, inputs, 0, 1, dots);
                totals[0] += (vu)dots[0][0];
                totals[1] += (vu)dots[0][1];
            }
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++) {
                float *sum = sums + t * CPU_PANEL_ROWS + v * LANES;
                store(sum, fused(to_float((vi)totals[v]) * factors[t].scale, self->scales[b][v], load(sum)));
            }
        }
    }
}

/* No book has long blocks. */
static void add_long_dots(const code_source *source, const slab *self, const cpu_records *records, size_t block_cols,
                          const lookahead *ahead, float *sums)
{
    switch (code_key(source->codes)) {
#define ADD_LONG(kind, bits, entry_cols)                                                                               \
    case CODE_KEY(CPU_CODES_##kind, bits, entry_cols):                                                                 \
        add_long_blocks((code_shape){CPU_CODES_##kind, bits, entry_cols}, source, self, records, block_cols, *ahead,   \
                        sums);                                                                                         \
        break;
        EACH_PLAIN_SHAPE(ADD_LONG)
    default:
        break;
    }
}

#endif

/* ---- Instances ----
 *
 * Bytes and nibbles have kernels for many tokens. Other codes share the one for bytes, by way of a slab, and have
 * small kernels of their own for a few tokens, where storing the slab would double the time.
 *
 * A row is X(kind, bits, entry_cols, block_cols, is_for_many), and then the input and the run with and without int8
 * inputs, on a set without WIDE_DOT. Each block type has a row, and whatever has none goes by way of bytes. */

/* clang-format off */
#define EACH_DOT_SHAPE(X)                                                                                              \
    X(LINEAR, 4, 0, 32, true,  INT8, 8, SPLIT16, 8)                                                                    \
    X(TABLE,  0, 0, 32, true,  INT8, 4, SPLIT16, 4)                                                                    \
    X(TABLE,  0, 0, 16, true,  INT8, 4, SPLIT16, 4)                                                                    \
    X(LINEAR, 2, 0, 16, false, INT8, 4, SPLIT16, 4)                                                                    \
    X(LINEAR, 2, 0, 32, false, INT8, 8, SPLIT16, 8)                                                                    \
    X(LINEAR, 3, 0, 16, false, INT8, 4, SPLIT16, 4)                                                                    \
    X(LINEAR, 3, 0, 32, false, INT8, 8, SPLIT16, 8)                                                                    \
    X(LINEAR, 5, 0, 32, false, INT8, 4, SPLIT16, 4)                                                                    \
    X(LINEAR, 6, 0, 16, false, INT8, 2, SPLIT16, 2)                                                                    \
    X(TRITS,  0, 0, 32, false, INT8, 8, SPLIT16, 8)                                                                    \
    X(BOOK,   0, 4, 32, false, INT8, 1, INT16,   0)                                                                    \
    X(BOOK,   1, 4, 32, false, INT8, 4, SPLIT16, 4)                                                                    \
    X(BOOK,   0, 8, 32, false, INT8, 1, INT16,   0)                                                                    \
    X(BOOK,   1, 8, 16, false, INT8, 1, INT16,   0)                                                                    \
    X(BOOK,   2, 8, 16, false, INT8, 1, INT16,   0)                                                                    \
    X(BOOK,   4, 8, 16, false, INT8, 4, SPLIT16, 4)                                                                    \
    X(BOOK,   4, 8, 32, false, INT8, 4, SPLIT16, 4)

#if WIDE_DOT
#define BOTH_INPUTS(kind, bits, entry_cols, block_cols, is_for_many, ...)                                              \
    INSTANCE(kind, bits, entry_cols, block_cols, is_for_many, INT8, 0)                                                 \
    INSTANCE(kind, bits, entry_cols, block_cols, is_for_many, SPLIT16, 0)
#define EACH_INSTANCE                                                                                                  \
    EACH_DOT_SHAPE(BOTH_INPUTS)                                                                                        \
    BOTH_INPUTS(LINEAR, 8, 0, 16, true, )                                                                              \
    BOTH_INPUTS(LINEAR, 8, 0, 32, true, )
#else
#define BOTH_INPUTS(kind, bits, entry_cols, block_cols, is_for_many, coarse, coarse_run, fine, fine_run)               \
    INSTANCE(kind, bits, entry_cols, block_cols, is_for_many, coarse, coarse_run)                                      \
    INSTANCE(kind, bits, entry_cols, block_cols, is_for_many, fine, fine_run)
#define EACH_INSTANCE /* longer runs first */                                                                          \
    EACH_DOT_SHAPE(BOTH_INPUTS)                                                                                        \
    BOTH_INPUTS(LINEAR, 8, 0, 16, true, INT8, 4, SPLIT16, 4)                                                           \
    BOTH_INPUTS(LINEAR, 8, 0, 32, true, INT8, 4, SPLIT16, 4)                                                           \
    BOTH_INPUTS(LINEAR, 8, 0, 16, true, INT8, 2, SPLIT16, 2)                                                           \
    BOTH_INPUTS(LINEAR, 8, 0, 32, true, INT8, 2, SPLIT16, 2)                                                           \
    BOTH_INPUTS(LINEAR, 8, 0, 16, true, INT8, 1, INT16,   0)                                                           \
    INSTANCE(LINEAR, 8, 0, 32, true, INT8, 1)                                                                          \
    INSTANCE(TABLE, 0, 0, 16, false, INT16, 0)
#endif
/* clang-format on */

#define BLOCK_COLS_OF(input, block_cols) (CPU_INPUT_##input == CPU_INPUT_INT16 ? 16 : (block_cols))
#define KERNEL_NAME(kind, bits, entry_cols, block_cols, input, run)                                                    \
    dots_##kind##_##bits##_##entry_cols##_k##block_cols##_##input##_##run

/* Each is a function of its own, which keeps the register allocator's task small. A loop of its own saves one token
 * an eighth of the time. */
#define INSTANCE(kind, bits, entry_cols, block_cols, is_for_many, input, run)                                          \
    static void KERNEL_NAME(kind, bits, entry_cols, block_cols, input,                                                 \
                            run)(const code_source *source, const slab *self, const cpu_records *records,              \
                                 const lookahead *planned, float *sums)                                                \
    {                                                                                                                  \
        const dot_shape shape = {{CPU_CODES_##kind, bits, entry_cols},                                                 \
                                 CPU_INPUT_##input,                                                                    \
                                 BLOCK_COLS_OF(input, block_cols),                                                     \
                                 run,                                                                                  \
                                 is_for_many};                                                                         \
        if (records->tokens == 1)                                                                                      \
            add_parts(shape, source, self, records, 1, planned, sums);                                                 \
        else                                                                                                           \
            add_parts(shape, source, self, records, records->tokens, planned, sums);                                   \
    }
EACH_INSTANCE
#undef INSTANCE

typedef struct dot_instance {
    uint32_t key;
    uint8_t run;
    bool is_for_many;
    slab_kernel *kernel;
} dot_instance;

#define DOT_KEY(code, input, block_cols) ((code) << 12 | (input) << 9 | (block_cols))
#define INSTANCE(kind, bits, entry_cols, block_cols, is_for_many, input, run)                                          \
    {DOT_KEY(CODE_KEY(CPU_CODES_##kind, bits, entry_cols), CPU_INPUT_##input, BLOCK_COLS_OF(input, block_cols)), run,  \
     is_for_many, KERNEL_NAME(kind, bits, entry_cols, block_cols, input, run)},
static const dot_instance dot_instances[] = {EACH_INSTANCE};

/* The instance that multiplies these codes by the layout's inputs, or -1. */
static int32_t find_dots(const cpu_layout *layout, uint32_t code)
{
    const uint32_t key = DOT_KEY(code, layout->input.type, layout->input.block_cols);
    for (int32_t i = 0; i < (int32_t)MOE_COUNT_OF(dot_instances); i++) {
        /* A quad adds two products to each 16-bit sum. */
        if (dot_instances[i].key == key && dot_instances[i].run * 2 * 128 * layout->codes.largest <= INT16_MAX)
            return i;
    }
    return -1;
}

#endif
