/* A panel of integer, FP4 or block weights times integer inputs, a slab at a time. */
#ifndef MOE_CPU_INTEGERS_H
#define MOE_CPU_INTEGERS_H

#include "dots.h"
#include "unpack.h"
#if TILES
#include "tiles.h"
#endif

enum {
    /* With up to so many planes of inputs, unpacking takes about as long as multiplying, and does half the lookahead.
     */
    MOST_PLANES_THAT_STREAM = 4
};

/* Each block's minimum meets the sum of its inputs. */
static void subtract_mins(const slab *self, const cpu_factors *factors, size_t tokens, float *sums)
{
    for (size_t t = 0; t < tokens; t++, sums += CPU_PANEL_ROWS) {
        vf totals[PANEL_VECTORS] = {{0}};
        for (size_t b = 0; b < self->blocks; b++) {
            UNROLL
            for (size_t v = 0; v < PANEL_VECTORS; v++)
                totals[v] = fused(self->mins[b][v], splat(factors[b * tokens + t].sum), totals[v]);
        }
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            store(sums + v * LANES, load(sums + v * LANES) - totals[v]);
    }
}

/* One column times one value, in f32. */
static void add_outlier(const slab *self, uint32_t block_cols, bool is_signed, bool has_mins, cpu_outlier outlier,
                        float *sums)
{
    const uint32_t col = outlier.col % CPU_SLAB_COLS, block = col / block_cols;
    const uint8_t *quads = self->weights + (size_t)col / 4 * WORD_BYTES;
    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        const vu top = (vu)load(quads + v * VECTOR_BYTES) << (24 - col % 4 * 8);
        vf weights = to_float(is_signed ? (vi)top >> 24 : (vi)(top >> 24) - self->offset) *
                     self->scales[block >> self->scale_shift][v];
        if (has_mins)
            weights -= self->mins[block][v];
        store(sums + v * LANES, fused(weights, splat(outlier.value), load(sums + v * LANES)));
    }
}

static void add_outliers(const cpu_layout *layout, const slab *self, const cpu_records *records, float *sums)
{
    const bool is_signed = self->offset != layout->codes.offset;
    for (size_t t = 0; t < records->tokens; t++, sums += CPU_PANEL_ROWS) {
        const cpu_outlier *outliers = records->outliers + t * records->outliers_stride;
        for (size_t i = 0; i < records->headers[t].num_outliers; i++) {
            if (outliers[i].col - self->col < CPU_SLAB_COLS)
                add_outlier(self, layout->input.block_cols, is_signed, layout->zeros_bytes != 0, outliers[i], sums);
        }
    }
}

static void add_integer_panel(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums)
{
    const cpu_codes *codes = &layout->codes;
    const size_t tokens = records->tokens;
    uint32_t has_outliers = 0;
    for (size_t t = 0; t < tokens; t++)
        has_outliers |= records->headers[t].num_outliers;

    bool uses_tiles = false;
#if TILES
    tiling tiles = {0};
    uses_tiles = integers_use_tiles(&layout->input, tokens);
    if (uses_tiles)
        tiles = configure_tiles(&layout->input, tokens);
#endif
    const uint8_t lowering = uses_tiles || (SIGNED_DOT && codes->largest > INT8_MAX) ? (uint8_t)codes->offset : 0;
    unpacker *const unpack =
        codes->kind == CPU_CODES_LINEAR && codes->bits == 8 && !lowering ? NULL : unpacker_of(codes);
    const bool streams = unpack && tokens * cpu_planes(layout->input.type) <= MOST_PLANES_THAT_STREAM;
    _Alignas(LINE_BYTES) uint8_t unpacked[SLAB_PARTS * PART_BYTES + WORD_BYTES];
    slab self;
    self.offset = codes->offset - lowering;
    for (size_t col = 0; col < layout->padded_cols; col += CPU_SLAB_COLS) {
        const uint8_t *next = NULL;
        const uint8_t *stored = place_slab(layout, panel, col, &self, &next);
        const size_t parts = self.cols / MOE_PART_COLS;
        const size_t next_bytes = next ? codes->slab_bytes : 0, early_bytes = streams ? next_bytes / 2 : 0;
        next = next ? next : stored;
        read_scales(layout, panel, stored, &self);
        self.weights = unpack ? unpacked : stored;
        if (unpack)
            unpack(codes, stored + (size_t)codes->words.codes_at * WORD_BYTES, parts, lowering,
                   plan_lookahead(next, early_bytes, parts), unpacked);
#if TILES
        if (uses_tiles)
            add_on_tiles(&tiles, &self, records, next + early_bytes, next_bytes - early_bytes, sums);
#endif
        if (!uses_tiles)
            dot_kernel(layout)(&self, records,
                               plan_lookahead(next + early_bytes, next_bytes - early_bytes, self.blocks), sums);
        if (panel->zeros)
            subtract_mins(&self, records->factors + (uint32_t)col / layout->input.block_cols * tokens, tokens, sums);
        if (has_outliers)
            add_outliers(layout, &self, records, sums);
    }
}

#endif
