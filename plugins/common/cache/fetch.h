/* The `fetch` of moe/cache_plugin.h, in C and CUDA alike. Work is cut into tiles, each a run of host memory that 32
 * lanes first copy as it is, since the link wants long reads. Each lane then takes its own row out of the copy. */
#ifndef MOE_CACHE_FETCH_H
#define MOE_CACHE_FETCH_H

#include "base/block_panels.h"
#include "moe/cache_plugin.h"

enum {
    FETCH_ROW_WORDS = 16,
    FETCH_ROW_BYTES = 4 * FETCH_ROW_WORDS,
    FETCH_TILE_BYTES = FETCH_ROW_BYTES * MOE_PANEL_ROWS,
    FETCH_WIDE_COLS = 256 /* in a tile of fetch_wide.h */
};

typedef struct __attribute__((aligned(16))) piece {
    uint32_t words[4];
} piece;

/* A moe_fetch, with no pointer into the caller's memory. */
typedef struct fetch_job {
    const int32_t *experts;
    uint8_t *records;
    uint64_t record_bytes;
    uint32_t count;
    uint32_t beside;
    uint32_t has_wide_tiles;
    uint32_t tiles;                       /* of an expert */
    uint32_t end_tiles[MOE_FETCH_ARRAYS]; /* where each array's tiles end */
    moe_fetch_array arrays[MOE_FETCH_ARRAYS];
} fetch_job;

typedef struct fetch_tile {
    const moe_fetch_array *array;
    const uint8_t *from;
    uint32_t bytes; /* a multiple of 4; the rest of the copy is to be zeros */
    uint32_t panel;
    uint64_t first_byte; /* of a row in its panel, or of a plain array */
} fetch_tile;

MOE_INLINE int fetch_is_wide(const moe_fetch_array *array)
{
    return array->kind == MOE_FETCH_BITS || array->kind == MOE_FETCH_BLOCKS;
}

/* Of one row in a tile. In a job, a wide array has that in place of its unit's. */
MOE_INLINE uint32_t fetch_step_bytes(const moe_fetch_array *array)
{
    return fetch_is_wide(array) ? array->unit_bytes : (uint32_t)FETCH_ROW_BYTES;
}

static inline uint32_t fetch_wide_bytes(moe_dtype type)
{
    if (moe_is_block_type(type))
        return 4 * moe_panel_describe(type).words * (FETCH_WIDE_COLS / moe_block_describe(type).cols);
    return (uint32_t)moe_row_bytes(type, FETCH_WIDE_COLS);
}

MOE_INLINE uint32_t fetch_row_tiles(const moe_fetch_array *array)
{
    const uint32_t step = fetch_step_bytes(array);
    const int is_padded = array->kind == MOE_FETCH_CODES || array->kind == MOE_FETCH_NIBBLES;
    return ((is_padded ? (uint32_t)array->to_bytes : array->row_bytes) + step - 1) / step;
}

static inline fetch_job fetch_describe(const moe_fetch *fetch)
{
    fetch_job job;
    memset(&job, 0, sizeof job);
    job.experts = fetch->experts;
    job.records = (uint8_t *)fetch->records;
    job.record_bytes = fetch->record_bytes;
    job.count = fetch->count;
    job.beside = fetch->beside;
    for (uint32_t i = 0; i < fetch->num_arrays; i++) {
        moe_fetch_array *array = &job.arrays[i];
        *array = fetch->arrays[i];
        if (fetch_is_wide(array)) {
            array->unit_bytes = fetch_wide_bytes(array->type);
            job.has_wide_tiles = 1;
        }
        if (array->kind == MOE_FETCH_PLAIN)
            job.tiles += (uint32_t)moe_ceil_div(array->to_bytes, FETCH_TILE_BYTES);
        else if (array->kind != MOE_FETCH_UNITS)
            job.tiles += (uint32_t)moe_ceil_div(array->rows, MOE_PANEL_ROWS) * fetch_row_tiles(array);
        job.end_tiles[i] = job.tiles;
    }
    return job;
}

MOE_INLINE fetch_tile fetch_locate(const fetch_job *job, uint32_t expert, uint32_t index)
{
    uint32_t which = 0;
    while (index >= job->end_tiles[which])
        which++;
    index -= which ? job->end_tiles[which - 1] : 0;
    const moe_fetch_array *array = &job->arrays[which];
    fetch_tile tile = {array, (const uint8_t *)array->from + expert * array->from_bytes, 0, 0, 0};
    if (array->kind == MOE_FETCH_PLAIN) {
        tile.first_byte = (uint64_t)index * FETCH_TILE_BYTES;
        tile.from += tile.first_byte;
        tile.bytes = (uint32_t)MOE_MIN(array->to_bytes - tile.first_byte, (uint64_t)FETCH_TILE_BYTES);
        return tile;
    }
    const uint32_t row_tiles = fetch_row_tiles(array), step = fetch_step_bytes(array);
    const uint32_t first_byte = index % row_tiles * step;
    const uint32_t start = MOE_MIN(first_byte, array->row_bytes);
    tile.panel = index / row_tiles;
    tile.first_byte = first_byte;
    tile.from += ((uint64_t)tile.panel * array->row_bytes + start) * MOE_PANEL_ROWS;
    tile.bytes = MOE_MIN(array->row_bytes - start, step) * MOE_PANEL_ROWS;
    return tile;
}

/* Exchanges the bits of `mask` with those `distance` above them. */
MOE_INLINE uint32_t fetch_swap_bits(uint32_t word, uint32_t mask, uint32_t distance)
{
    const uint32_t differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
}

/* Unit `index` of a row. */
MOE_INLINE uint32_t fetch_unit(const piece *copy, uint32_t unit_bytes, uint32_t row, uint32_t index)
{
    const uint32_t at = (index * MOE_PANEL_ROWS + row) * unit_bytes;
    const uint32_t word = copy[at / sizeof(piece)].words[at / 4 % 4];
    return unit_bytes == 4 ? word : word >> at % 4 * 8 & ((1U << 8 * unit_bytes) - 1);
}

MOE_INLINE uint32_t fetch_word(const moe_fetch_array *array, const piece *copy, uint32_t row, uint32_t index)
{
    if (array->unit_bytes == 1)
        return fetch_unit(copy, 1, row, 4 * index) | fetch_unit(copy, 1, row, 4 * index + 1) << 8 |
               fetch_unit(copy, 1, row, 4 * index + 2) << 16 | fetch_unit(copy, 1, row, 4 * index + 3) << 24;
    if (array->unit_bytes == 2)
        return fetch_unit(copy, 2, row, 2 * index) | fetch_unit(copy, 2, row, 2 * index + 1) << 16;
    const uint32_t word = fetch_unit(copy, 4, row, index);
    return array->kind == MOE_FETCH_NIBBLES ? fetch_swap_bits(fetch_swap_bits(word, 0x00f000f0, 4), 0x0000ff00, 8)
                                            : word;
}

MOE_INLINE float fetch_scale(moe_dtype type, uint32_t unit)
{
    if (type == MOE_F32)
        return moe_f32_from_bits(unit);
    if (type == MOE_E8M0)
        return moe_e8m0_decode((uint8_t)unit);
    return type == MOE_FP8_E4M3 ? moe_fp8_e4m3_decode((uint8_t)unit) : moe_half_decode(type, (uint16_t)unit);
}

MOE_INLINE void fetch_write_plain(const fetch_tile *tile, const piece *copy, uint32_t lane, uint8_t *to)
{
    const uint32_t whole = tile->bytes / sizeof(piece);
    for (uint32_t i = lane; i < whole; i += MOE_PANEL_ROWS)
        ((piece *)to)[i] = copy[i];
    if (lane < tile->bytes / 4 % 4)
        ((uint32_t *)to)[4 * whole + lane] = copy[whole].words[lane];
}

/* One lane's share of writing a tile's copy to its expert's record. */
MOE_INLINE void fetch_write(const fetch_tile *tile, const piece *copy, uint32_t lane, uint8_t *record)
{
    const moe_fetch_array *array = tile->array;
    const uint32_t row = tile->panel * MOE_PANEL_ROWS + lane;
    if (array->kind == MOE_FETCH_PLAIN)
        fetch_write_plain(tile, copy, lane, record + array->to_offset + tile->first_byte);
    if (array->kind == MOE_FETCH_PLAIN || row >= array->rows)
        return;
    uint8_t *to = record + array->to_offset + row * array->to_bytes;
    if (array->kind == MOE_FETCH_CODES || array->kind == MOE_FETCH_NIBBLES) {
        for (uint32_t i = 0; i < FETCH_ROW_WORDS; i += 4) {
            const piece four = {{fetch_word(array, copy, lane, i), fetch_word(array, copy, lane, i + 1),
                                 fetch_word(array, copy, lane, i + 2), fetch_word(array, copy, lane, i + 3)}};
            ((piece *)(to + tile->first_byte))[i / 4] = four;
        }
        return;
    }
    const uint32_t groups = (uint32_t)array->to_bytes / (array->kind == MOE_FETCH_SCALES ? 4 : 1);
    const uint32_t first = (uint32_t)tile->first_byte / array->unit_bytes;
    const uint32_t end = MOE_MIN(first + FETCH_ROW_BYTES / array->unit_bytes, groups);
    for (uint32_t group = first; group < end; group++) {
        const uint32_t unit = fetch_unit(copy, array->unit_bytes, lane, group - first);
        if (array->kind == MOE_FETCH_SCALES)
            ((float *)to)[group] = fetch_scale(array->type, unit);
        else
            to[group] = (uint8_t)unit;
    }
}

#endif
