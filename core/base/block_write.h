/* The inverse of moe_block_read: from parts back to a stored block. For host code and kernels.
 * A block starts as zeros, takes each of its parts in any order, and is then finished. */
#ifndef MOE_BASE_BLOCK_WRITE_H
#define MOE_BASE_BLOCK_WRITE_H

#include "base/blocks.h"

/* Sets bits of a little-endian bit stream, which span two bytes at most. */
MOE_INLINE void moe_set_bits(uint8_t *bytes, size_t position, uint32_t value)
{
    value <<= position % 8;
    bytes[position / 8] |= (uint8_t)value;
    if (value >> 8)
        bytes[position / 8 + 1] |= (uint8_t)(value >> 8);
}

/* The inverse of moe_take_fields. */
MOE_INLINE void moe_give_fields(const uint8_t *codes, uint8_t *bytes, uint32_t count, uint32_t shift, uint32_t bits,
                                uint32_t place)
{
    for (uint32_t i = 0; i < count; i++)
        bytes[i] |= (uint8_t)(((uint32_t)codes[i] >> place & ((1U << bits) - 1)) << shift);
}

MOE_INLINE void moe_give_nibbles(const uint8_t *codes, uint8_t *bytes, uint32_t count)
{
    moe_give_fields(codes, bytes, count, 0, 4, 0);
    moe_give_fields(codes + count, bytes, count, 4, 4, 0);
}

/* Until the block is finished, a byte is the number that its digits make. */
MOE_INLINE void moe_give_ternary_digit(uint8_t *block, uint32_t col, uint32_t value)
{
    const uint32_t first = col < 160 ? 0 : col < 240 ? 160 : 240, run = col < 160 ? 32 : col < 240 ? 16 : 4;
    for (uint32_t digit = (col - first) / run; digit < 4; digit++)
        value *= 3;
    block[first / 5 + (col - first) % run] += (uint8_t)value;
}

MOE_INLINE void moe_write_codes(moe_dtype type, const uint8_t *codes, size_t k, uint8_t *block)
{
    const uint32_t quarter = (uint32_t)k % 4, odd = (uint32_t)k % 2, bytes = moe_block_describe(type).bytes;
    switch (type) {
    case MOE_BLOCK_Q5_0:
    case MOE_BLOCK_Q5_1:
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            moe_set_bits(block + bytes - 20, c, codes[c] >> 4);
        moe_give_nibbles(codes, block + bytes - 16, 16);
        break;
    case MOE_BLOCK_Q8_0:
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            block[2 + c] = codes[c] ^ 0x80;
        break;
    case MOE_BLOCK_Q3_K:
        moe_give_fields(codes, block, 32, (uint32_t)k, 1, 2);
        moe_give_fields(codes, block + 32 + k / 4 * 32, 32, 2 * quarter, 2, 0);
        break;
    case MOE_BLOCK_Q2_K:
    case MOE_BLOCK_TQ2_0:
        moe_give_fields(codes, block + (type == MOE_BLOCK_Q2_K ? 16 : 0) + k / 4 * 32, 32, 2 * quarter, 2, 0);
        break;
    case MOE_BLOCK_Q4_K:
        moe_give_fields(codes, block + 16 + k / 2 * 32, 32, 4 * odd, 4, 0);
        break;
    case MOE_BLOCK_Q5_K:
        moe_give_fields(codes, block + 16, 32, (uint32_t)k, 1, 4);
        moe_give_fields(codes, block + 48 + k / 2 * 32, 32, 4 * odd, 4, 0);
        break;
    case MOE_BLOCK_Q6_K:
        moe_give_fields(codes, block + k / 4 * 64 + k % 2 * 32, 32, quarter / 2 * 4, 4, 0);
        moe_give_fields(codes, block + 128 + k / 4 * 32, 32, 2 * quarter, 2, 4);
        break;
    case MOE_BLOCK_TQ1_0:
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            moe_give_ternary_digit(block, (uint32_t)k * MOE_PART_COLS + c, codes[c]);
        break;
    case MOE_BLOCK_NVFP4:
        moe_give_nibbles(codes, block + 4 + 16 * k, 8);
        moe_give_nibbles(codes + 16, block + 12 + 16 * k, 8);
        break;
    case MOE_BLOCK_IQ4_XS:
        moe_give_nibbles(codes, block + 8 + 16 * k, 16);
        break;
    default:
        moe_give_nibbles(codes, block + bytes - 16, 16);
    }
}

/* Columns 8j to 8j + 7 of part k. */
MOE_INLINE void moe_write_entries(moe_dtype type, const moe_block_part *part, size_t k, size_t j, uint8_t *block)
{
    const size_t eighth = 4 * k + j;
    const uint32_t signs = part->signs >> 8 * j & 0xff, low = part->entries[j] & 0xffU, high = part->entries[j] >> 8;
    switch (type) {
    case MOE_BLOCK_IQ2_XXS:
        block[2 + 8 * k + j] = (uint8_t)low;
        moe_set_bits(block + 6 + 8 * k, 7 * j, signs & 0x7f);
        break;
    case MOE_BLOCK_IQ2_XS:
        block[2 + 2 * eighth] = (uint8_t)low;
        block[3 + 2 * eighth] = (uint8_t)(high | signs << 1);
        break;
    case MOE_BLOCK_IQ2_S:
        block[2 + eighth] = (uint8_t)low;
        block[34 + eighth] = (uint8_t)signs;
        moe_set_bits(block + 66, 2 * eighth, high);
        break;
    case MOE_BLOCK_IQ3_XXS:
    case MOE_BLOCK_IQ3_S:
        for (size_t e = 2 * j; e < 2 * j + 2; e++) {
            block[2 + 8 * k + e] = (uint8_t)part->entries[e];
            moe_set_bits(block + 66 + k, e, part->entries[e] >> 8);
        }
        if (type == MOE_BLOCK_IQ3_S)
            block[74 + eighth] = (uint8_t)signs;
        else
            moe_set_bits(block + 66 + 4 * k, 7 * j, signs & 0x7f);
        break;
    case MOE_BLOCK_IQ1_S:
        block[2 + eighth] = (uint8_t)low;
        moe_set_bits(block + 34 + 2 * k, 3 * j, high);
        moe_set_bits(block + 34 + 2 * k, 15, signs & 1);
        break;
    default: /* IQ1_M */
        block[eighth] = (uint8_t)low;
        moe_set_bits(block + 32, 4 * eighth, high | (signs & 8));
    }
}

/* The inverse of moe_six_bits. */
MOE_INLINE void moe_write_six_bits(uint8_t *fields, size_t k, size_t second, uint32_t value)
{
    fields[4 * second + k % 4] |= (uint8_t)(k < 4 ? value : value >> 4 << 6);
    if (k >= 4)
        moe_set_bits(fields + 4 + k, 4 * second, value & 0xf);
}

/* Of the 16 columns from 16g on. */
MOE_INLINE void moe_write_scale(moe_dtype type, uint32_t field, uint32_t min, size_t g, uint8_t *block)
{
    const size_t k = g / 2;
    switch (type) {
    case MOE_BLOCK_Q2_K:
    case MOE_BLOCK_NVFP4:
        block[g] = (uint8_t)(field | min << 4);
        break;
    case MOE_BLOCK_Q3_K:
        moe_set_bits(block + 96 + g % 8, g / 8 * 4, field & 0xf);
        moe_set_bits(block + 104 + g % 4, g / 4 * 2, field >> 4);
        break;
    case MOE_BLOCK_Q4_K:
    case MOE_BLOCK_Q5_K:
        moe_write_six_bits(block + 4, k, 0, field);
        moe_write_six_bits(block + 4, k, 1, min);
        break;
    case MOE_BLOCK_Q6_K:
        block[192 + g] = (uint8_t)(field ^ 0x80);
        break;
    case MOE_BLOCK_IQ1_S:
        moe_set_bits(block + 35 + 2 * k, 4, field);
        break;
    case MOE_BLOCK_IQ1_M:
        moe_set_bits(block + 48 + g / 4 * 2, g % 4 * 3, field);
        break;
    case MOE_BLOCK_IQ2_XXS:
    case MOE_BLOCK_IQ3_XXS:
        moe_set_bits(block + (type == MOE_BLOCK_IQ2_XXS ? 9 + 8 * k : 69 + 4 * k), 4, field);
        break;
    case MOE_BLOCK_IQ2_XS:
    case MOE_BLOCK_IQ2_S:
        moe_set_bits(block + (type == MOE_BLOCK_IQ2_XS ? 66 : 74), 4 * g, field);
        break;
    case MOE_BLOCK_IQ3_S:
        moe_set_bits(block + 106, 4 * k, field);
        break;
    case MOE_BLOCK_IQ4_XS:
        moe_set_bits(block + 4, 4 * k, field & 0xf);
        moe_set_bits(block + 2, 2 * k, field >> 4);
        break;
    default:
        break;
    }
}

/* Reads the part's codes, entries, signs, scale fields and minimums. */
MOE_INLINE __attribute__((always_inline)) void moe_block_write(moe_dtype type, const moe_block_part *part, size_t k,
                                                               uint8_t *block)
{
    const moe_block_info info = moe_block_describe(type);
    if (!info.entry_cols)
        moe_write_codes(type, part->codes, k, block);
    for (size_t j = 0; info.entry_cols && j < 4; j++)
        moe_write_entries(type, part, k, j, block);
    for (size_t half = 0; half < 2; half++)
        moe_write_scale(type, part->scale_fields[half], (uint32_t)part->mins[half], 2 * k + half, block);
}

/* The codes are those of moe_block_unit_code and moe_block_min_unit_code. */
MOE_INLINE void moe_block_finish(moe_dtype type, uint32_t unit_code, uint32_t min_unit_code, uint8_t *block)
{
    const moe_block_info info = moe_block_describe(type);
    uint8_t *at = block + info.unit_at;
    for (size_t i = 0; type == MOE_BLOCK_TQ1_0 && i < info.unit_at; i++)
        block[i] = (uint8_t)((block[i] * 256 + 242) / 243);
    for (size_t i = 0; type == MOE_BLOCK_IQ1_M && i < 4; i++)
        moe_set_bits(at + 2 * i, 12, unit_code >> 4 * i & 0xf);
    if (type != MOE_BLOCK_IQ1_M && type != MOE_BLOCK_NVFP4)
        moe_set_bits(at, 0, unit_code);
    if (info.has_mins)
        moe_set_bits(at + 2, 0, min_unit_code ^ (info.min_bits ? 0 : 0x8000));
}

#endif
