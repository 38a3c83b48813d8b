/* A panel of integer, FP4 or block weights times integer inputs, a slab at a time. */
#ifndef MOE_CPU_INTEGERS_H
#define MOE_CPU_INTEGERS_H

#include "dots.h"
#if TILES
#include "tiles.h"
#endif

enum {
    /* With more planes of inputs, unpacking a slab costs less than a kernel for many tokens saves. */
    MOST_PLANES_FOR_FEW = REGISTERS > 16 ? 24 : 3,
    /* With up to so many, unpacking takes about as long as the tiles do, and does half the lookahead. */
    MOST_PLANES_THAT_STREAM = 16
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

/* A bit for each part of the slab. Only those that an outlier meets are unpacked for it. */
static void add_outliers(const cpu_layout *layout, const code_source *source, uint32_t missing_parts, uint8_t *unpacked,
                         const slab *self, const cpu_records *records, float *sums)
{
    for (size_t t = 0; t < records->tokens; t++, sums += CPU_PANEL_ROWS) {
        const cpu_outlier *outliers = records->outliers + t * records->outliers_stride;
        for (size_t i = 0; i < records->headers[t].num_outliers; i++) {
            const size_t part = (outliers[i].col - self->col) / MOE_PART_COLS;
            if (part >= SLAB_PARTS)
                continue;
            if (missing_parts >> part & 1)
                unpack(source, part, part + 1, (lookahead){source->from, 0}, unpacked);
            missing_parts &= ~(1U << part);
            add_outlier(self, layout->input.block_cols, source->lowering, layout->zeros_bytes != 0, outliers[i], sums);
        }
    }
}

static void choose_kernels(cpu_layout *layout)
{
    layout->own_kernel = find_dots(layout, code_key(&layout->codes));
    layout->bytes_kernel = find_dots(layout, CODE_KEY(CPU_CODES_LINEAR, 8, 0));
}

/* The kernel that reads the codes as they are stored, or NULL if they are to be unpacked first. */
INLINE slab_kernel *own_kernel(const cpu_layout *layout, size_t planes)
{
    const dot_instance *own = layout->own_kernel < 0 ? NULL : &dot_instances[layout->own_kernel];
    return own && (own->is_for_many || planes <= MOST_PLANES_FOR_FEW) ? own->kernel : NULL;
}

static void add_integer_panel(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums)
{
    const cpu_codes *codes = &layout->codes;
    const size_t tokens = records->tokens, planes = tokens * cpu_planes(layout->input.type);
    uint32_t has_outliers = 0;
    for (size_t t = 0; t < tokens; t++)
        has_outliers |= records->headers[t].num_outliers;

    bool uses_tiles = false;
#if TILES
    uses_tiles = integers_use_tiles(&layout->input, tokens);
    const tiling tiles = uses_tiles ? configure_tiles(&layout->input, tokens) : (tiling){0};
#endif
    slab_kernel *const kernel = uses_tiles ? NULL : own_kernel(layout, planes);
    const bool is_signed = uses_tiles || (SIGNED_DOT && codes->largest > INT8_MAX);
    code_source source = {.codes = codes, .lowering = is_signed ? (uint8_t)codes->offset : 0};
    _Alignas(LINE_BYTES) uint8_t unpacked[SLAB_PARTS * PART_BYTES];
    slab self;
    self.weights = unpacked;
    self.offset = codes->offset - source.lowering;
    for (size_t col = 0; col < layout->padded_cols; col += CPU_SLAB_COLS) {
        const uint8_t *next = NULL;
        const uint8_t *stored = place_slab(layout, panel, col, &self, &next);
        const size_t parts = self.cols / MOE_PART_COLS;
        const size_t early_bytes = uses_tiles && planes <= MOST_PLANES_THAT_STREAM ? codes->slab_bytes / 2 : 0;
        source.from = stored + (size_t)codes->words.codes_at * WORD_BYTES;
        read_scales(layout, panel, stored, &self);
        if (kernel)
            kernel(&source, &self, records, next, sums);
        else
            unpack(&source, 0, parts, plan_lookahead(next, early_bytes, parts), unpacked);
        if (!kernel && !uses_tiles)
            dot_instances[layout->bytes_kernel].kernel(&(code_source){codes, unpacked, 0}, &self, records, next, sums);
#if TILES
        if (uses_tiles)
            add_on_tiles(&tiles, &self, records, next + early_bytes, codes->slab_bytes - early_bytes, sums);
#endif
        if (panel->zeros)
            subtract_mins(&self, records->factors + (uint32_t)col / layout->input.block_cols * tokens, tokens, sums);
        if (has_outliers)
            add_outliers(layout, &source, kernel ? UINT32_MAX : 0, unpacked, &self, records, sums);
    }
}

#endif
