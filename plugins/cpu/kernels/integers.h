/* A panel of integer, FP4 or block weights times integer inputs, a slab at a time. */
#ifndef MOE_CPU_INTEGERS_H
#define MOE_CPU_INTEGERS_H

#include "dots.h"
#if TILES
#include "tiles.h"
#endif

enum {
    MINS_AT_ONCE = REGISTERS / 4,
    /* With more planes of inputs, unpacking a slab costs less than a kernel for many tokens saves. */
    MOST_PLANES_FOR_FEW = REGISTERS > 16 ? 24 : 3,
    /* With up to so many, unpacking takes about as long as the tiles do, and does half the lookahead. */
    MOST_PLANES_THAT_STREAM = 16
};

/* The minimums of `count` blocks, which stay in registers, meet the sums of their inputs. */
INLINE void subtract_some_mins(size_t count, const vf (*from)[PANEL_VECTORS], const cpu_factors *factors, size_t tokens,
                               float *sums)
{
    for (size_t first = 0; first < PANEL_VECTORS; first += STRIP_VECTORS) {
        vf mins[MINS_AT_ONCE][STRIP_VECTORS];
        UNROLL
        for (size_t i = 0; i < count * STRIP_VECTORS; i++)
            mins[i / STRIP_VECTORS][i % STRIP_VECTORS] = -from[i / STRIP_VECTORS][first + i % STRIP_VECTORS];
        for (size_t t = 0; t < tokens; t++) {
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++) {
                float *place = sums + t * CPU_PANEL_ROWS + (first + v) * LANES;
                vf sum = load(place);
                UNROLL
                for (size_t b = 0; b < count; b++)
                    sum = fused(mins[b][v], splat(factors[b * tokens + t].sum), sum);
                store(place, sum);
            }
        }
    }
}

static void subtract_mins(const slab *self, const cpu_factors *factors, size_t tokens, float *sums)
{
    size_t b = 0;
    for (; b + MINS_AT_ONCE <= self->blocks; b += MINS_AT_ONCE)
        subtract_some_mins(MINS_AT_ONCE, self->mins + b, factors + b * tokens, tokens, sums);
    for (; b < self->blocks; b++)
        subtract_some_mins(1, self->mins + b, factors + b * tokens, tokens, sums);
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
                unpack(source, part, part + 1, (lookahead){0}, unpacked);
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

/* Returns the parts that it did not unpack, a bit for each. */
INLINE uint32_t add_on_vectors(const cpu_layout *layout, const code_source *source, const slab *self,
                               const cpu_records *records, lookahead all, uint8_t *unpacked, float *sums)
{
    const size_t parts = self->cols / MOE_PART_COLS;
    const lookahead ahead = take_lookahead(&all, all.piece_bytes, SLAB_PARTS);
#if TILES
    if (layout->input.block_cols > MOE_PART_COLS) {
        add_long_dots(source, self, records, layout->input.block_cols, &ahead, sums);
        return UINT32_MAX;
    }
#endif
    slab_kernel *const kernel = own_kernel(layout, records->tokens * cpu_planes(layout->input.type));
    if (kernel) {
        kernel(source, self, records, &ahead, sums);
        return UINT32_MAX;
    }
    unpack(source, 0, parts, (lookahead){0}, unpacked);
    dot_instances[layout->bytes_kernel].kernel(&(code_source){source->codes, unpacked, 0}, self, records, &ahead, sums);
    return 0;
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
    uses_tiles = integers_use_tiles(&layout->input, tokens);
    const tiling tiles = uses_tiles ? configure_tiles(&layout->input, tokens) : (tiling){0};
#endif
    const bool is_signed = uses_tiles || (SIGNED_DOT && codes->largest > INT8_MAX);
    code_source source = {.codes = codes, .lowering = is_signed ? (uint8_t)codes->offset : 0};
    _Alignas(LINE_BYTES) uint8_t unpacked[SLAB_PARTS * PART_BYTES];
    slab self;
    self.weights = unpacked;
    self.offset = codes->offset - source.lowering;
    for (size_t col = 0; col < layout->padded_cols; col += CPU_SLAB_COLS) {
        lookahead ahead;
        const uint8_t *stored = place_slab(layout, panel, col, &self, &ahead);
        source.from = stored + (size_t)codes->words.codes_at * WORD_BYTES;
        read_scales(layout, panel, stored, &self);
        const uint32_t missing_parts =
            uses_tiles ? 0 : add_on_vectors(layout, &source, &self, records, ahead, unpacked, sums);
#if TILES
        if (uses_tiles) {
            const size_t early_bytes = tiles.all_rows <= MOST_PLANES_THAT_STREAM ? ahead.piece_bytes / 2 : 0;
            unpack(&source, 0, self.cols / MOE_PART_COLS, take_lookahead(&ahead, early_bytes, SLAB_PARTS), unpacked);
            add_on_tiles(&tiles, &self, records, &ahead, sums);
        }
#endif
        if (panel->zeros)
            subtract_mins(&self, records->factors + (uint32_t)col / layout->input.block_cols * tokens, tokens, sums);
        if (has_outliers)
            add_outliers(layout, &source, missing_parts, unpacked, &self, records, sums);
    }
}

#endif
