/* Stored arrays. This code copies fields out of any layout into plain rows, without interpreting them. Only it and
 * low_bits.c know a moe_packing. */
#ifndef MOE_QUANT_ARRAY_H
#define MOE_QUANT_ARRAY_H

#include "moe/matrix.h"

/* Enough rows that a transposed layout uses whole cache lines, and few enough that they stay in the cache. */
#define MOE_REGION_ROWS 64

/* Any rows, and a run of columns that is not empty. */
typedef struct moe_region {
    uint32_t rows[MOE_REGION_ROWS];
    uint32_t num_rows;
    uint32_t first_col;
    uint32_t cols;
} moe_region;

typedef struct moe_rows {
    uint8_t *data;
    size_t stride_bytes;
} moe_rows;

static inline uint8_t *moe_row(moe_rows rows, size_t index)
{
    return rows.data + index * rows.stride_bytes;
}

static inline int moe_packs_rows(moe_packing packing)
{
    return packing == MOE_PACK_ROWS_32 || packing == MOE_PACK_ROWS_32_AWQ || packing == MOE_PACK_ROWS_32_DENSE ||
           packing == MOE_PACK_ROWS_32_PLANES;
}

static inline int moe_has_planes(moe_packing packing)
{
    return packing == MOE_PACK_COLS_32_PLANES || packing == MOE_PACK_ROWS_32_PLANES;
}

/* Of the first of two planes. */
static inline uint32_t moe_low_plane_bits(uint32_t bits)
{
    return bits < 4 ? 2 : 4;
}

/* Why a packing and a type do not go together; NULL if they do. */
const char *moe_array_flaw(const moe_array *array);

/* The size of the words that hold the fields. */
uint32_t moe_array_word_bytes(const moe_array *array);

/* The first bit of element `index` along the packed axis, counted through its words. Not for AWQ's order or planes. */
uint64_t moe_array_field_bit(const moe_array *array, uint32_t index);

/* The words that hold the first `count` elements along that axis. */
uint32_t moe_array_words(const moe_array *array, uint32_t count);

/* The bytes that hold the first `cols` columns of a run of rows. They start `*offset` bytes from the array's data. */
uint64_t moe_array_extent(const moe_array *array, uint32_t first_row, uint32_t last_row, uint32_t cols,
                          int64_t *offset);

/* Copies a region's fields, which have 4 bits or whole bytes, tightly packed along each row; after an odd number of
 * 4-bit fields the spare half is 0. `addend` is added to each word before its fields are taken out. Only words that
 * hold a wanted field are read. */
void moe_array_copy(const moe_array *array, const moe_region *region, uint32_t addend, moe_rows to);

#endif
