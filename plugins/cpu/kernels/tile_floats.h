/* A panel of bf16, FP8 or f16 weights times bf16 inputs, on AMX. No weight is rounded: bf16 is read where it lies,
 * every FP8 value is a bf16, and an f16 is the sum of two. */
#ifndef MOE_CPU_TILE_FLOATS_H
#define MOE_CPU_TILE_FLOATS_H

#include "tiles.h"

enum {
    CONVERSION_STEP_PAIRS = 8 /* of columns, for each step of the lookahead */
};

/* A vector holds two columns of the 32 rows. */
static void convert_fp8(const cpu_book *book, const uint8_t *from, size_t pairs, lookahead ahead, vi *to)
{
    /* After cross_bytes, the first vector has both columns of the first 16 rows, and the second those of the others. */
    const vu rows = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vi order = (vi)(rows * 0x01010101 + 0x30201000);
    for (size_t pair = 0; pair < pairs; pair++, from += VECTOR_BYTES, to += 2) {
        if (pair % CONVERSION_STEP_PAIRS == 0)
            look_ahead(&ahead);
        const vi codes = permute_bytes((vi)load(from), order);
        vi halves[2] = {look_up_far(book->planes[0], 7, codes, codes),
                        look_up_far(book->planes[1], 7, codes, codes) | (codes & (int32_t)0x80808080)};
        cross_bytes(halves);
        to[0] = halves[0];
        to[1] = halves[1];
    }
}

/* The first 8 of each weight's 11 bits, or the rest. */
static void convert_f16(bool is_rest, const uint8_t *from, size_t pairs, vi *to)
{
    for (size_t pair = 0; pair < pairs; pair++, from += WORD_BYTES) {
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            vf columns[2];
            UNROLL
            for (size_t i = 0; i < 2; i++) {
                columns[i] = load_f16(from + (i * CPU_PANEL_ROWS + v * LANES) * 2);
                if (is_rest)
                    columns[i] -= (vf)((vu)columns[i] & 0xffff0000);
            }
            *to++ = (vi)((vu)columns[0] >> 16 | ((vu)columns[1] & 0xffff0000));
        }
    }
}

static void add_bf16_panel(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums)
{
    const tiling tiles = configure_tiles(&layout->input, records->tokens);
    vi converted[CPU_SLAB_COLS / 2 * PANEL_VECTORS];
    slab self;
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        self.scales[0][v] = splat(1); /* without scales, a slab is one block */
    for (size_t col = 0; col < layout->padded_cols; col += CPU_SLAB_COLS) {
        lookahead ahead;
        const uint8_t *stored = place_slab(layout, panel, col, &self, &ahead);
        const size_t pairs = self.cols / 2;
        self.weights = layout->element == MOE_BF16 ? stored : (const uint8_t *)converted;
        if (layout->element == MOE_FP8_E4M3) {
            read_groups(layout, panel, &self);
            convert_fp8(layout->codes.book, stored, pairs,
                        take_lookahead(&ahead, ahead.piece_bytes / 2, pairs / CONVERSION_STEP_PAIRS), converted);
        } else if (layout->element == MOE_F16) {
            lookahead early = take_lookahead(&ahead, ahead.piece_bytes / 2, 1);
            early.piece_bytes = ahead.piece_bytes;
            convert_f16(true, stored, pairs, converted);
            add_on_tiles(&tiles, &self, records, &early, sums);
            convert_f16(false, stored, pairs, converted);
        }
        add_on_tiles(&tiles, &self, records, &ahead, sums);
    }
}

#endif
