/* How the CPU's panels of 32 rows hold block types and integers of 2 to 6 bits. For host code and kernels.
 *
 * A row's codes are 32-bit words, and a panel is [words][32 rows]. The words are arranged so that shifts and masks of a
 * vector of them give *quads*: four columns of one row, a byte each. Nothing is lost, and a block grows by at most 8%.
 *
 * A part of 32 columns takes as many words as its codes have bits. Byte j of those words is a little-endian bit stream
 * of the codes of columns j, j + 4, j + 8 and so on. A block has these words, where its type needs them:
 *
 *     fields   its groups' scales and then their minimums, in nibbles or bytes
 *     codes    as above; or TQ1_0's base-3 digits, five quads to a word; or the low bytes of a book's entries
 *     high     the rest of the entries' bits, and for a ternary type their signs
 *     signs    a word for each part
 *
 * The blocks' units are a panel's scales, and the units of their minimums take the place of its zero points. Both are
 * [blocks][32 rows]. NVFP4 has no unit, and its groups' scales stand there. */
#ifndef MOE_BASE_BLOCK_PANELS_H
#define MOE_BASE_BLOCK_PANELS_H

#include "base/block_write.h"

enum {
    MOE_PANEL_WORD_STRIDE = 32, /* from one of a row's words to the next */
    MOE_PANEL_MOST_WORDS = 52,  /* of a block: Q6_K's */
    MOE_PANEL_TRITS = 5         /* in a byte */
};

/* Positions are in words, within one row's block. */
typedef struct moe_panel_info {
    uint32_t field_bits; /* 0, 4 or 8 */
    uint32_t mins_at;    /* equal to codes_at without fields for minimums */
    uint32_t codes_at;
    uint32_t high_at;
    uint32_t high_bits; /* 0, 1, 2 or 4 */
    uint32_t signs_at;
    uint32_t words;
    moe_dtype scale_type;
    uint32_t scale_cols;
} moe_panel_info;

MOE_INLINE __attribute__((always_inline)) moe_panel_info moe_panel_describe(moe_dtype type)
{
    const moe_block_info block = moe_block_describe(type);
    const uint32_t entry_words = block.entry_cols ? block.cols / block.entry_cols / 4 : 0;
    moe_panel_info info;
    info.field_bits = type == MOE_BLOCK_NVFP4 ? 0 : (block.scale_bits + 3) / 4 * 4;
    info.mins_at = info.field_bits ? block.cols / block.group_cols * info.field_bits / 32 : 0;
    info.codes_at = info.mins_at * (block.min_bits ? 2 : 1);
    info.high_at = info.codes_at + (entry_words               ? entry_words
                                    : type == MOE_BLOCK_TQ1_0 ? block.cols / 4 / MOE_PANEL_TRITS + 1
                                                              : block.cols / MOE_PART_COLS * block.code_bits);
    info.high_bits = entry_words ? block.code_bits - 8 + (block.kind == MOE_BLOCK_TERNARY) : 0;
    info.signs_at = info.high_at + entry_words * info.high_bits / 8;
    info.words = info.signs_at + (block.kind == MOE_BLOCK_GRID ? block.cols / MOE_PART_COLS : 0);
    info.scale_type = type == MOE_BLOCK_NVFP4 ? MOE_FP8_E4M3 : type == MOE_BLOCK_MXFP4 ? MOE_E8M0 : MOE_F16;
    info.scale_cols = type == MOE_BLOCK_NVFP4 ? block.group_cols : block.cols;
    return info;
}

/* ---- Where a row's bits are ---- */

/* The byte of its word that holds entry e of four. Entries of 8 columns are looked up in pairs, as 16-bit lanes. */
MOE_INLINE uint32_t moe_panel_entry_byte(uint32_t entry_cols, uint32_t e)
{
    return entry_cols == 8 ? e % 2 * 2 + e / 2 : e;
}

/* The bit of a part's word of signs for a column. Signs join the nibbles of two quads at a time, by one shift. */
MOE_INLINE uint32_t moe_panel_sign_bit(uint32_t col)
{
    return col % 16 / 4 * 8 + col % 4 / 2 * 4 + col / 16 * 2 + col % 2;
}

/* The same for all of a part's signs at once. */
MOE_INLINE uint32_t moe_panel_signs(uint32_t signs)
{
    uint32_t word = 0;
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t spread = signs >> 16 * half & 0xffff;
        spread = (spread | spread << 8) & 0x00ff00ff;
        spread = (spread | spread << 4) & 0x0f0f0f0f;
        word |= ((spread | spread << 2) & 0x33333333) << 2 * half;
    }
    return word;
}

/* ---- Into a panel. `words` are one row's, side by side, and start as zeros. ---- */

MOE_INLINE __attribute__((always_inline)) void moe_panel_put_codes(const uint8_t codes[MOE_PART_COLS], uint32_t bits,
                                                                   uint32_t *words)
{
    for (size_t i = 0; i < MOE_PART_COLS / 4; i++) {
        const uint32_t shift = (uint32_t)i * bits % 8;
        uint32_t quad = 0;
        memcpy(&quad, codes + 4 * i, sizeof quad);
        const uint32_t low = quad & (0xffU >> shift) * 0x01010101;
        words[i * bits / 8] |= low << shift;
        if (shift + bits > 8)
            words[i * bits / 8 + 1] |= (quad ^ low) >> (8 - shift);
    }
}

/* While a block is put, each byte is the number that its digits make. */
MOE_INLINE void moe_panel_put_trits(const uint8_t codes[MOE_PART_COLS], size_t k, uint32_t *words)
{
    const uint32_t weights[MOE_PANEL_TRITS] = {81, 27, 9, 3, 1};
    for (size_t i = 0, quad = 8 * k; i < 8; i++, quad++)
        words[quad / MOE_PANEL_TRITS] += moe_load_u32(codes + 4 * i) * weights[quad % MOE_PANEL_TRITS];
}

MOE_INLINE __attribute__((always_inline)) void moe_panel_put_entries(moe_dtype type, const moe_block_part *part,
                                                                     size_t k, uint32_t *words)
{
    const moe_block_info block = moe_block_describe(type);
    const moe_panel_info info = moe_panel_describe(type);
    const uint32_t count = block.entry_cols == 8 ? 4 : 8;
    for (uint32_t e = 0; e < count; e++) {
        const uint32_t word = ((uint32_t)k * count + e) / 4, place = 8 * moe_panel_entry_byte(block.entry_cols, e % 4);
        const uint32_t sign = block.kind == MOE_BLOCK_TERNARY ? part->signs >> 8 * e & 1 : 0;
        words[info.codes_at + word] |= (part->entries[e] & 0xffU) << place;
        if (info.high_bits)
            words[info.high_at + word * info.high_bits / 8] |= ((uint32_t)part->entries[e] >> 8 | sign << 3)
                                                               << (place + word * info.high_bits % 8);
    }
    if (block.kind == MOE_BLOCK_GRID)
        words[info.signs_at + k] = moe_panel_signs(part->signs);
}

/* Puts a stored block at `index` of a row. The three arrays are a panel's. */
MOE_INLINE __attribute__((always_inline)) void moe_panel_put_block(moe_dtype type, const uint8_t *stored, uint32_t row,
                                                                   size_t index, uint8_t *codes, uint8_t *scales,
                                                                   uint8_t *zeros)
{
    const moe_block_info block = moe_block_describe(type);
    const moe_panel_info info = moe_panel_describe(type);
    uint32_t words[MOE_PANEL_MOST_WORDS];
    memset(words, 0, info.words * sizeof *words);
    for (size_t k = 0; k < block.cols / MOE_PART_COLS; k++) {
        moe_block_part part;
        moe_block_read(type, stored, k, &part);
        if (block.entry_cols)
            moe_panel_put_entries(type, &part, k, words);
        else if (type == MOE_BLOCK_TQ1_0)
            moe_panel_put_trits(part.codes, k, words);
        else
            moe_panel_put_codes(part.codes, block.code_bits, words + info.codes_at + k * block.code_bits);
        for (size_t half = 0; half < 2; half++) {
            const size_t group = block.group_cols == 16 ? 2 * k + half : k, bit = group * info.field_bits;
            const uint8_t field = part.scale_fields[half];
            if (info.field_bits)
                words[bit / 32] |= (uint32_t)field << bit % 32;
            if (block.min_bits)
                words[info.mins_at + bit / 32] |= (uint32_t)part.mins[half] << bit % 32;
            if (type == MOE_BLOCK_NVFP4) /* as a signed E4M3 of the same value */
                scales[(4 * index + group) * MOE_PANEL_WORD_STRIDE + row] = field == 0x7f ? 0 : field & 0x7f;
        }
    }
    /* As a fraction of 256, a byte gives up its digits to multiplications by 3. */
    for (size_t byte = 0; type == MOE_BLOCK_TQ1_0 && byte < info.words * sizeof *words; byte++)
        ((uint8_t *)words)[byte] = (uint8_t)((((uint8_t *)words)[byte] * 256 + 242) / 243);
    for (size_t word = 0; word < info.words; word++)
        memcpy(codes + ((index * info.words + word) * MOE_PANEL_WORD_STRIDE + row) * 4, &words[word], 4);

    const uint16_t unit = moe_block_unit_code(type, stored), min_unit = moe_block_min_unit_code(type, stored);
    const size_t at = index * MOE_PANEL_WORD_STRIDE + row;
    if (info.scale_type == MOE_F16)
        memcpy(scales + 2 * at, &unit, 2);
    if (info.scale_type == MOE_E8M0)
        scales[at] = (uint8_t)unit;
    if (block.has_mins)
        memcpy(zeros + 2 * at, &min_unit, 2);
}

/* ---- Out of a panel, which is aligned to 4 bytes ---- */

MOE_INLINE uint32_t moe_panel_word(const uint8_t *codes, uint32_t row, size_t word)
{
    return ((const uint32_t *)codes)[word * MOE_PANEL_WORD_STRIDE + row];
}

/* One code of a row whose parts follow each other from `codes` on, as those of integers do. */
MOE_INLINE uint32_t moe_panel_code(const uint8_t *codes, uint32_t bits, uint32_t row, size_t col)
{
    const size_t bit = col / 4 * bits;
    const uint32_t place = (uint32_t)col % 4 * 8, shift = (uint32_t)(bit % 8);
    const uint32_t low = moe_panel_word(codes, row, bit / 8) >> place & 0xff;
    const uint32_t high = shift + bits > 8 ? moe_panel_word(codes, row, bit / 8 + 1) >> place & 0xff : 0;
    return (low | high << 8) >> shift & ((1U << bits) - 1);
}

MOE_INLINE uint8_t moe_panel_trit(const uint8_t *codes, uint32_t row, size_t col)
{
    uint32_t fraction = moe_panel_word(codes, row, col / 4 / MOE_PANEL_TRITS) >> col % 4 * 8 & 0xff;
    for (size_t digit = col / 4 % MOE_PANEL_TRITS; digit; digit--)
        fraction = fraction * 3 % 256;
    return (uint8_t)(fraction * 3 / 256);
}

MOE_INLINE __attribute__((always_inline)) void moe_panel_get_entries(moe_dtype type, const uint8_t *codes, uint32_t row,
                                                                     size_t k, moe_block_part *part)
{
    const moe_block_info block = moe_block_describe(type);
    const moe_panel_info info = moe_panel_describe(type);
    const uint32_t count = block.entry_cols == 8 ? 4 : 8;
    for (uint32_t e = 0; e < count; e++) {
        const uint32_t word = ((uint32_t)k * count + e) / 4, place = 8 * moe_panel_entry_byte(block.entry_cols, e % 4);
        const uint32_t bit = word * info.high_bits;
        const uint32_t high =
            info.high_bits ? moe_panel_word(codes, row, info.high_at + bit / 8) >> (place + bit % 8) : 0;
        const uint32_t low = moe_panel_word(codes, row, info.codes_at + word) >> place & 0xff;
        part->entries[e] = (uint16_t)((low | high << 8) & ((1U << block.code_bits) - 1));
        if (block.kind == MOE_BLOCK_TERNARY && high & 8)
            part->signs |= 0xffU << 8 * e;
    }
    for (uint32_t c = 0; block.kind == MOE_BLOCK_GRID && c < MOE_PART_COLS; c++)
        part->signs |= (moe_panel_word(codes, row, info.signs_at + k) >> moe_panel_sign_bit(c) & 1) << c;
}

/* Writes the block at `index` of a row as GGUF stores it. Where several byte strings mean the same, it picks one. */
MOE_INLINE __attribute__((always_inline)) void moe_panel_restore_block(moe_dtype type, const uint8_t *codes,
                                                                       const uint8_t *scales, const uint8_t *zeros,
                                                                       uint32_t row, size_t index, uint8_t *stored)
{
    const moe_block_info block = moe_block_describe(type);
    const moe_panel_info info = moe_panel_describe(type);
    const uint32_t field_mask = (1U << info.field_bits) - 1;
    codes += index * info.words * MOE_PANEL_WORD_STRIDE * 4;
    memset(stored, 0, block.bytes);
    for (size_t k = 0; k < block.cols / MOE_PART_COLS; k++) {
        moe_block_part part;
        memset(&part, 0, sizeof part);
        if (block.entry_cols)
            moe_panel_get_entries(type, codes, row, k, &part);
        for (size_t c = 0, col = k * MOE_PART_COLS; !block.entry_cols && c < MOE_PART_COLS; c++, col++)
            part.codes[c] = type == MOE_BLOCK_TQ1_0
                                ? moe_panel_trit(codes, row, col)
                                : (uint8_t)moe_panel_code(codes + (size_t)info.codes_at * MOE_PANEL_WORD_STRIDE * 4,
                                                          block.code_bits, row, col);
        for (size_t half = 0; half < 2; half++) {
            const size_t group = block.group_cols == 16 ? 2 * k + half : k, bit = group * info.field_bits;
            part.scale_fields[half] = type == MOE_BLOCK_NVFP4
                                          ? scales[(4 * index + group) * MOE_PANEL_WORD_STRIDE + row]
                                          : (uint8_t)(moe_panel_word(codes, row, bit / 32) >> bit % 32 & field_mask);
            if (block.min_bits)
                part.mins[half] =
                    (int32_t)(moe_panel_word(codes, row, info.mins_at + bit / 32) >> bit % 32 & field_mask);
        }
        moe_block_write(type, &part, k, stored);
    }
    const size_t at = index * MOE_PANEL_WORD_STRIDE + row;
    moe_block_finish(type, info.scale_type == MOE_F16 ? moe_load_u16(scales + 2 * at) : scales[at],
                     block.has_mins ? moe_load_u16(zeros + 2 * at) : 0, stored);
}

#endif
