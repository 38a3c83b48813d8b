/* Random weights of a block type, for the self-check and the conformance suite. Any bytes are a valid block but for its
 * units, which are set here. It is all in the header, since the library exports none of it. */
#ifndef MOE_VERIFY_RANDOM_BLOCKS_H
#define MOE_VERIFY_RANDOM_BLOCKS_H

#include "base/code_books.h"

/* The size and the mean of a type's values are taken from this many columns. */
#define MOE_SURVEYED_COLS 4096

static inline void moe_set_block_units(moe_dtype type, uint8_t *block, float unit, float min_unit)
{
    const moe_block_info info = moe_block_describe(type);
    uint8_t *at = block + info.unit_at;
    const uint16_t codes[2] = {moe_f16_encode(unit), moe_f16_encode(info.min_bits ? min_unit : -min_unit)};
    if (type == MOE_BLOCK_MXFP4) {
        at[0] = moe_e8m0_encode(fabsf(unit) * 1.4F);
    } else if (type == MOE_BLOCK_NVFP4) {
        for (int g = 0; g < 4; g++)
            at[g] = moe_fp8_e4m3_encode(fmaxf(fabsf(unit) * (0.75F + (float)(block[4 + g] % 8) / 14), 0x1p-9F));
    } else if (type == MOE_BLOCK_IQ1_M) {
        for (int word = 0; word < 4; word++)
            at[2 * word + 1] = (uint8_t)((at[2 * word + 1] & 0xf) | (codes[0] >> 4 * word & 0xf) << 4);
    } else {
        memcpy(at, codes, info.has_mins ? 4 : 2);
    }
}

/* Makes blocks of random bytes into ones whose values have a mean near 0, and about this deviation. Their units vary
 * fourfold and in sign, so that taking a neighbour's shows. */
static inline void moe_shape_random_blocks(moe_dtype type, uint8_t *blocks, size_t count, float deviation)
{
    const moe_block_info info = moe_block_describe(type);
    const size_t surveyed = MOE_MIN(count, MOE_SURVEYED_COLS / MOE_MAX(info.cols, 1));
    double products = 0, mins = 0, squares = 0;
    float values[MOE_MAX_BLOCK_COLS] = {0}, min_ratio = 0;
    for (int pass = 0; pass < 3; pass++) {
        for (size_t b = 0; b < surveyed; b++) {
            uint8_t block[MOE_MAX_BLOCK_COLS];
            memcpy(block, blocks + b * info.bytes, info.bytes);
            moe_set_block_units(type, block, pass == 1 ? 0 : 1, pass == 1 ? 1 : min_ratio);
            moe_block_values(type, block, info.cols, values);
            for (uint32_t c = 0; c < info.cols; c++) {
                products += pass == 0 ? values[c] : 0;
                mins -= pass == 1 ? values[c] : 0;
                squares += pass == 2 ? values[c] * values[c] : 0;
            }
        }
        min_ratio = pass == 1 && info.has_mins ? (float)(products / mins) : min_ratio;
    }
    const float typical = deviation / sqrtf((float)(squares / (double)(surveyed * info.cols)));
    for (size_t b = 0; b < count; b++) {
        uint8_t *block = blocks + b * info.bytes;
        const uint32_t chance = block[info.unit_at];
        const float unit = typical * exp2f((float)(chance >> 1) / 64 - 1) * (chance & 1 ? -1.0F : 1.0F);
        moe_set_block_units(type, block, unit, unit * min_ratio);
    }
}

#endif
