/* Panels of FP8, f16, bf16 or f32 weights times floating-point inputs.
 *
 * A tile keeps the sums of a panel's 32 rows and a few tokens in registers. One or two tokens convert weights as they
 * stream past. More tokens convert a stretch of columns once, into the first-level cache, and run tiles over that.
 * Either way a sum takes its products in column order, so both give the same bits. */
#ifndef MOE_CPU_FLOATS_H
#define MOE_CPU_FLOATS_H

#include "vector.h"

enum {
    LINE_WORDS = LINE_BYTES / 4,
    TILE_TOKENS = REGISTERS * 3 / 4 / PANEL_VECTORS,
    STRETCH_BLOCKS = 8,
    F32_BLOCK_BYTES = LINE_WORDS * CPU_PANEL_ROWS * 4
};

/* In place of an element type: pairs of bf16 weights that meet pairs of bf16 inputs. They move like f32. */
#define BF16_PAIRS MOE_DTYPE_NONE

/* A position in a panel. It advances a block, the 16 words of a line of inputs, at a time. */
typedef struct float_cursor {
    const uint8_t *codes;
    const uint8_t *ahead; /* what to prefetch, while the codes are a stretch's */
    const uint8_t *next_scales;
    moe_dtype scale_type;
    uint32_t group_blocks;
    uint32_t blocks_left; /* in the group whose scales these are */
    vf scales[PANEL_VECTORS];
} float_cursor;

INLINE uint32_t column_bytes(moe_dtype element)
{
    return CPU_PANEL_ROWS * (element == MOE_FP8_E4M3 ? 1 : element == MOE_F16 || element == MOE_BF16 ? 2 : 4);
}

INLINE void begin_block(moe_dtype element, float_cursor *cursor)
{
    if (element != MOE_FP8_E4M3 || cursor->blocks_left-- > 0)
        return;
    cursor->blocks_left = cursor->group_blocks - 1;
    cursor->next_scales = load_scales(cursor->scale_type, cursor->next_scales, cursor->scales);
    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        cursor->scales[v] *= (float)FP8_FACTOR;
}

/* Vector `v` of the first or the second column at the cursor. */
INLINE vf load_weights(moe_dtype element, const float_cursor *cursor, size_t column, size_t v)
{
    if (element == MOE_BF16) {
        const vu pairs = (vu)load(cursor->codes + v * VECTOR_BYTES);
        return (vf)(column ? pairs & 0xffff0000 : pairs << 16);
    }
    const size_t index = column * CPU_PANEL_ROWS + v * LANES;
    if (element == MOE_FP8_E4M3)
        return load_fp8(cursor->codes + index) * cursor->scales[v];
    return load_as_float(element == BF16_PAIRS ? MOE_F32 : element, cursor->codes, index);
}

INLINE vf add_product(moe_dtype element, vf weights, vf input, vf sum)
{
#if BF16_DOT
    if (element == BF16_PAIRS)
        return dot_bf16(weights, input, sum);
#endif
    (void)element;
    return fused(weights, input, sum);
}

/* Of weights and inputs, the fewer are held in registers while the others pass. */
INLINE void add_column(moe_dtype element, const float_cursor *cursor, size_t column, const uint8_t *inputs,
                       size_t tokens, vf tile[][PANEL_VECTORS])
{
    UNROLL
    for (size_t outer = 0; outer < MOE_MAX(tokens, PANEL_VECTORS); outer++) {
        UNROLL
        for (size_t inner = 0; inner < MOE_MIN(tokens, PANEL_VECTORS); inner++) {
            const size_t t = tokens > PANEL_VECTORS ? outer : inner;
            const size_t v = tokens > PANEL_VECTORS ? inner : outer;
            const void *word = inputs + t * LINE_BYTES;
            const vf input = element == BF16_PAIRS ? (vf)splat_word(word) : splat(*(const float *)word);
            tile[t][v] = add_product(element, load_weights(element, cursor, column, v), input, tile[t][v]);
        }
    }
}

/* Multiplies `blocks` blocks by `tokens` of a batch's records. `streams` says that the weights come from memory. */
INLINE void add_tile(moe_dtype element, bool streams, size_t tokens, float_cursor *cursor, size_t blocks,
                     const uint8_t *records, size_t batch, float *sums)
{
    vf tile[MOE_MAX(TILE_TOKENS, 2)][PANEL_VECTORS];
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            tile[t][v] = load(sums + t * CPU_PANEL_ROWS + v * LANES);
    }
    for (size_t b = 0; b < blocks; b++, records += batch * LINE_BYTES) {
        begin_block(element, cursor);
        ROLLED
        for (size_t word = 0; word < LINE_WORDS; word += 2) {
            if (streams) {
                prefetch_ahead(cursor->codes, 2 * column_bytes(element));
            } else {
                __builtin_prefetch(cursor->ahead, 0, 2);
                cursor->ahead += LINE_BYTES;
            }
            add_column(element, cursor, 0, records + word * 4, tokens, tile);
            add_column(element, cursor, 1, records + word * 4 + 4, tokens, tile);
            cursor->codes += 2 * column_bytes(element);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            store(sums + t * CPU_PANEL_ROWS + v * LANES, tile[t][v]);
    }
}

/* Runs tiles over a stretch for the whole batch, and meanwhile fetches the `ahead_bytes` that the next stretch comes
 * from. */
INLINE void add_stretch(moe_dtype element, const uint8_t *stretch, size_t blocks, const uint8_t *ahead,
                        size_t ahead_bytes, const uint8_t *records, size_t batch, float *sums)
{
    float_cursor cursor;
    cursor.ahead = ahead;
    for (size_t t = 0, tokens = 0; t < batch; t += tokens) {
        const size_t left = batch - t;
        const uint8_t *inputs = records + t * LINE_BYTES;
        float *tile = sums + t * CPU_PANEL_ROWS;
        cursor.codes = stretch;
        if (cursor.ahead >= ahead + ahead_bytes)
            cursor.ahead = ahead;
        tokens = left >= TILE_TOKENS ? TILE_TOKENS : left >= 4 ? 4 : MOE_MIN(left, 2);
        if (tokens == TILE_TOKENS)
            add_tile(element, false, TILE_TOKENS, &cursor, blocks, inputs, batch, tile);
        else if (TILE_TOKENS > 4 && tokens == 4)
            add_tile(element, false, 4, &cursor, blocks, inputs, batch, tile);
        else if (TILE_TOKENS > 2 && tokens == 2)
            add_tile(element, false, 2, &cursor, blocks, inputs, batch, tile);
        else
            add_tile(element, false, 1, &cursor, blocks, inputs, batch, tile);
    }
}

static __attribute__((noinline)) void add_f32_stretch(const uint8_t *stretch, size_t blocks, const uint8_t *ahead,
                                                      size_t ahead_bytes, const uint8_t *records, size_t batch,
                                                      float *sums)
{
    add_stretch(MOE_F32, stretch, blocks, ahead, ahead_bytes, records, batch, sums);
}

INLINE void convert_stretch(moe_dtype element, float_cursor *cursor, size_t blocks, vf *stretch)
{
    for (size_t b = 0; b < blocks; b++) {
        begin_block(element, cursor);
        ROLLED
        for (size_t word = 0; word < LINE_WORDS; word += 2) {
            prefetch_ahead(cursor->codes, 2 * column_bytes(element));
            UNROLL
            for (size_t i = 0; i < 2 * PANEL_VECTORS; i++)
                *stretch++ = load_weights(element, cursor, i / PANEL_VECTORS, i % PANEL_VECTORS);
            cursor->codes += 2 * column_bytes(element);
        }
    }
}

INLINE void add_float_panel(moe_dtype element, const cpu_layout *layout, const cpu_panel *panel, const uint8_t *records,
                            size_t tokens, float *sums)
{
    const size_t num_blocks = layout->padded_cols / cpu_line_cols(layout->input.type);
    float_cursor cursor = {.codes = panel->codes,
                           .next_scales = panel->scales,
                           .scale_type = layout->scale_type,
                           .group_blocks = layout->group_cols / LINE_WORDS};
    if (tokens == 1) {
        add_tile(element, true, 1, &cursor, num_blocks, records, 1, sums);
        return;
    }
    if (tokens == 2 && TILE_TOKENS >= 2) {
        add_tile(element, true, 2, &cursor, num_blocks, records, 2, sums);
        return;
    }
    const size_t stored_bytes = STRETCH_BLOCKS * LINE_WORDS * column_bytes(element);
    for (size_t first = 0; first < num_blocks; first += STRETCH_BLOCKS) {
        const size_t blocks = MOE_MIN(num_blocks - first, STRETCH_BLOCKS);
        const uint8_t *inputs = records + first * tokens * LINE_BYTES;
        const uint8_t *stretch = cursor.codes;
        vf converted[STRETCH_BLOCKS * LINE_WORDS * PANEL_VECTORS];
        if (element == MOE_F32 || element == BF16_PAIRS) {
            cursor.codes += blocks * F32_BLOCK_BYTES;
        } else {
            convert_stretch(element, &cursor, blocks, converted);
            stretch = (const uint8_t *)converted;
        }
        if (element == BF16_PAIRS)
            add_stretch(element, stretch, blocks, cursor.codes, stored_bytes, inputs, tokens, sums);
        else
            add_f32_stretch(stretch, blocks, cursor.codes, stored_bytes, inputs, tokens, sums);
    }
}

#define FLOAT_KERNEL(name, element)                                                                                    \
    static void name(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums)        \
    {                                                                                                                  \
        add_float_panel(element, layout, panel, records->lines, records->tokens, sums);                                \
    }

FLOAT_KERNEL(fp8_panel, MOE_FP8_E4M3)
FLOAT_KERNEL(f16_panel, MOE_F16)
FLOAT_KERNEL(bf16_panel, MOE_BF16)
FLOAT_KERNEL(f32_panel, MOE_F32)
FLOAT_KERNEL(bf16_pairs_panel, BF16_PAIRS)

static panel_kernel *float_kernel(const cpu_layout *layout)
{
    if (BF16_DOT && !TILES && layout->input.type == CPU_INPUT_BF16)
        return bf16_pairs_panel;
    if (layout->element == MOE_BF16)
        return bf16_panel;
    return layout->element == MOE_FP8_E4M3 ? fp8_panel : layout->element == MOE_F16 ? f16_panel : f32_panel;
}

#endif
