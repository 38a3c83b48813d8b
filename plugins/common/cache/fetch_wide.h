/* The tiles of block types and of narrow integers, whose panels take more than a transposition to undo. */
#ifndef MOE_CACHE_FETCH_WIDE_H
#define MOE_CACHE_FETCH_WIDE_H

#include "common/cache/fetch.h"

/* Such a tile's copy has its codes, and then two runs of units. */
enum {
    FETCH_WIDE_CODE_BYTES = FETCH_WIDE_COLS * MOE_PANEL_ROWS,
    FETCH_WIDE_UNIT_BYTES = 16 * MOE_PANEL_ROWS,
    FETCH_WIDE_TILE_BYTES = FETCH_WIDE_CODE_BYTES + 2 * FETCH_WIDE_UNIT_BYTES,
    FETCH_MOST_BLOCK_BYTES = 210 /* Q6_K's */
};

/* `which` is 1 for the blocks' units, and 2 for those of their minimums. */
MOE_INLINE uint32_t fetch_units_at(uint32_t which)
{
    return FETCH_WIDE_CODE_BYTES + (which - 1) * FETCH_WIDE_UNIT_BYTES;
}

/* The units that go with a tile of codes. They may be no bytes. */
MOE_INLINE fetch_tile fetch_locate_units(const fetch_tile *blocks, uint32_t expert, uint32_t which)
{
    const moe_fetch_array *codes = blocks->array, *array = codes + which;
    fetch_tile tile = {array, NULL, 0, 0, 0};
    if (codes->kind != MOE_FETCH_BLOCKS || array->kind != MOE_FETCH_UNITS)
        return tile;
    const uint64_t start = blocks->first_byte * array->row_bytes / codes->row_bytes;
    tile.from = (const uint8_t *)array->from + expert * array->from_bytes +
                ((uint64_t)blocks->panel * array->row_bytes + start) * MOE_PANEL_ROWS;
    tile.bytes = blocks->bytes * array->row_bytes / codes->row_bytes;
    return tile;
}

/* These two return where the row's bytes end. */
MOE_INLINE uint8_t *fetch_write_bits(const fetch_tile *tile, const uint8_t *copy, uint32_t lane, uint8_t *to)
{
    const uint32_t bits = moe_integer_bits(tile->array->type), cols = tile->bytes / MOE_PANEL_ROWS * 8 / bits;
    uint64_t stream = 0;
    for (uint32_t col = 0, held = 0; col < cols; col++) {
        stream |= (uint64_t)moe_panel_code(copy, bits, lane, col) << held;
        held += bits;
        if (held >= 32) {
            *(uint32_t *)to = (uint32_t)stream;
            to += 4;
            stream >>= 32;
            held -= 32;
        }
    }
    return to;
}

MOE_INLINE uint8_t *fetch_write_blocks(const fetch_tile *tile, const uint8_t *copy, uint32_t lane, uint8_t *to)
{
    const moe_dtype type = tile->array->type;
    const uint32_t bytes = moe_block_describe(type).bytes;
    const uint32_t blocks = tile->bytes / (4 * moe_panel_describe(type).words * MOE_PANEL_ROWS);
    for (uint32_t block = 0; block < blocks; block++, to += bytes) {
        uint16_t stored[FETCH_MOST_BLOCK_BYTES / 2];
        moe_panel_restore_block(type, copy, copy + fetch_units_at(1), copy + fetch_units_at(2), lane, block,
                                (uint8_t *)stored);
        for (uint32_t i = 0; bytes % 2 && i < bytes; i++)
            to[i] = ((const uint8_t *)stored)[i];
        for (uint32_t i = 0; bytes % 2 == 0 && i < bytes / 2; i++)
            ((uint16_t *)to)[i] = stored[i];
    }
    return to;
}

/* As fetch_write. */
MOE_INLINE void fetch_write_wide(const fetch_tile *tile, const piece *copy, uint32_t lane, uint8_t *record)
{
    const moe_fetch_array *array = tile->array;
    const uint32_t row = tile->panel * MOE_PANEL_ROWS + lane, step = fetch_step_bytes(array);
    if (row >= array->rows)
        return;
    uint8_t *const start = record + array->to_offset + row * array->to_bytes;
    uint8_t *to = start + moe_row_bytes(array->type, (uint32_t)tile->first_byte / step * (uint64_t)FETCH_WIDE_COLS);
    to = array->kind == MOE_FETCH_BITS ? fetch_write_bits(tile, (const uint8_t *)copy, lane, to)
                                       : fetch_write_blocks(tile, (const uint8_t *)copy, lane, to);
    while (tile->first_byte + step >= array->row_bytes && to < start + array->to_bytes)
        *to++ = 0;
}

#endif
