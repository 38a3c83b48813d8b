/* From the parts of base/blocks.h to levels and values. For host code. */
#ifndef MOE_BASE_CODE_BOOKS_H
#define MOE_BASE_CODE_BOOKS_H

#include "base/blocks.h"
#include "base/code_book_data.h"

/* A type's table of 16 levels, or its book: [1 << code_bits][entry_cols]. NULL for a linear type. */
static inline const int8_t *moe_code_book(moe_dtype type)
{
    switch (type) {
    case MOE_BLOCK_IQ1_S:
    case MOE_BLOCK_IQ1_M:
        return (const int8_t *)moe_book_iq1;
    case MOE_BLOCK_IQ2_XXS:
        return (const int8_t *)moe_book_iq2_xxs;
    case MOE_BLOCK_IQ2_XS:
        return (const int8_t *)moe_book_iq2_xs;
    case MOE_BLOCK_IQ2_S:
        return (const int8_t *)moe_book_iq2_s;
    case MOE_BLOCK_IQ3_XXS:
        return (const int8_t *)moe_book_iq3_xxs;
    case MOE_BLOCK_IQ3_S:
        return (const int8_t *)moe_book_iq3_s;
    case MOE_BLOCK_IQ4_NL:
    case MOE_BLOCK_IQ4_XS:
        return (const int8_t *)moe_book_iq4;
    case MOE_BLOCK_MXFP4:
    case MOE_BLOCK_NVFP4:
        return (const int8_t *)moe_book_fp4;
    default:
        return NULL;
    }
}

static inline void moe_block_levels(moe_dtype type, const moe_block_part *part, int8_t levels[MOE_PART_COLS])
{
    const moe_block_info info = moe_block_describe(type);
    const int8_t *book = moe_code_book(type);
    if (!info.entry_cols) {
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            levels[c] = (int8_t)(book ? book[part->codes[c]] : part->codes[c] - info.zero);
        return;
    }
    for (size_t first = 0, e = 0; first < MOE_PART_COLS; first += info.entry_cols, e++)
        memcpy(levels + first, book + (size_t)part->entries[e] * info.entry_cols, info.entry_cols);
    for (uint32_t c = 0; c < MOE_PART_COLS; c++) {
        const int sign = part->signs >> c & 1 ? -1 : 1;
        levels[c] = (int8_t)(info.kind == MOE_BLOCK_GRID ? sign * levels[c] : 8 * levels[c] + sign);
    }
}

/* Decodes `cols` columns, which are whole blocks. Every product is exact, so a value is rounded once at most. */
static inline void moe_block_values(moe_dtype type, const uint8_t *blocks, uint64_t cols, float *values)
{
    const moe_block_info info = moe_block_describe(type);
    for (uint64_t first = 0; info.cols && first < cols; first += MOE_PART_COLS) {
        moe_block_part part;
        int8_t levels[MOE_PART_COLS];
        moe_block_read(type, blocks + first / info.cols * info.bytes, first % info.cols / MOE_PART_COLS, &part);
        moe_block_levels(type, &part, levels);
        for (size_t half = 0; half < 2; half++) {
            const float scale = part.unit * (float)part.scales[half], min = part.min_unit * (float)part.mins[half];
            for (size_t c = 16 * half; c < 16 * half + 16; c++)
                values[first + c] = scale * (float)levels[c] - min;
        }
    }
}

#endif
