/* GGUF's block types, and rows of any element type. For host code and kernels.
 *
 * This is the only code that knows how a block is stored. It reads one in parts of 32 columns, where column c means
 *
 *     unit * scales[c / 16] * level(c) - min_unit * mins[c / 16]
 *
 * A level is an integer that fits int8, and is found in one of four ways. So a backend needs code for those four, and
 * none for a type. base/code_books.h has the levels. */
#ifndef MOE_BASE_BLOCKS_H
#define MOE_BASE_BLOCKS_H

#include "base/numeric.h"

enum {
    MOE_PART_COLS = 32,
    MOE_MAX_BLOCK_COLS = 256
};

typedef enum moe_level_kind {
    MOE_BLOCK_LINEAR, /* codes[c] - zero */
    MOE_BLOCK_TABLE,  /* table[codes[c]], of 16 */
    MOE_BLOCK_GRID,   /* book[entries[c / entry_cols]][c % entry_cols], negated if bit c of `signs` is set */
    MOE_BLOCK_TERNARY /* 8 times the book's -1, 0 or 1, minus 1 if bit c of `signs` is set, and else plus 1 */
} moe_level_kind;

typedef struct moe_block_info {
    uint32_t cols; /* 0 if the type is not a block type */
    uint32_t bytes;
    moe_level_kind kind;
    uint32_t code_bits; /* of a code, or of the number of a book's entry */
    int32_t zero;
    uint32_t entry_cols; /* 0 without a book */
    uint32_t group_cols; /* that share a scale: 16 or 32 */
    /* A scale is scale_base + scale_step * its field of scale_bits. NVFP4's is not: its field is an unsigned E4M3. */
    uint32_t scale_bits;
    int32_t scale_base;
    int32_t scale_step;
    uint32_t has_mins;
    uint32_t min_bits;  /* 0 if they are all 1 */
    uint32_t unit_at;   /* the first byte of the unit, which the minimums' unit follows; IQ1_M scatters its own */
    int32_t unit_shift; /* the unit is what is stored times 2 to this power: an f16, MXFP4's E8M0, or for NVFP4 1 */
} moe_block_info;

/* clang-format off */
#define MOE_EACH_BLOCK_TYPE(X)                                                                                         \
    /*                       cols bytes kind    bits zero entry group scale:bits base step mins:bits unit:at shift */  \
    X(Q4_0,    "q4_0",        32,  18, LINEAR,   4,   8,  0,   32,        0,    1, 0,    0, 0,        0,   0)          \
    X(Q4_1,    "q4_1",        32,  20, LINEAR,   4,   0,  0,   32,        0,    1, 0,    1, 0,        0,   0)          \
    X(Q5_0,    "q5_0",        32,  22, LINEAR,   5,  16,  0,   32,        0,    1, 0,    0, 0,        0,   0)          \
    X(Q5_1,    "q5_1",        32,  24, LINEAR,   5,   0,  0,   32,        0,    1, 0,    1, 0,        0,   0)          \
    X(Q8_0,    "q8_0",        32,  34, LINEAR,   8, 128,  0,   32,        0,    1, 0,    0, 0,        0,   0)          \
    X(Q2_K,    "q2_k",       256,  84, LINEAR,   2,   0,  0,   16,        4,    0, 1,    1, 4,       80,   0)          \
    X(Q3_K,    "q3_k",       256, 110, LINEAR,   3,   4,  0,   16,        6,  -32, 1,    0, 0,      108,   0)          \
    X(Q4_K,    "q4_k",       256, 144, LINEAR,   4,   0,  0,   32,        6,    0, 1,    1, 6,        0,   0)          \
    X(Q5_K,    "q5_k",       256, 176, LINEAR,   5,   0,  0,   32,        6,    0, 1,    1, 6,        0,   0)          \
    X(Q6_K,    "q6_k",       256, 210, LINEAR,   6,  32,  0,   16,        8, -128, 1,    0, 0,      208,   0)          \
    X(IQ1_S,   "iq1_s",      256,  50, TERNARY, 11,   0,  8,   32,        3,    1, 2,    0, 0,        0,  -3)          \
    X(IQ1_M,   "iq1_m",      256,  56, TERNARY, 11,   0,  8,   16,        3,    1, 2,    0, 0,       48,  -3)          \
    X(IQ2_XXS, "iq2_xxs",    256,  66, GRID,     8,   0,  8,   32,        4,    1, 2,    0, 0,        0,  -3)          \
    X(IQ2_XS,  "iq2_xs",     256,  74, GRID,     9,   0,  8,   16,        4,    1, 2,    0, 0,        0,  -3)          \
    X(IQ2_S,   "iq2_s",      256,  82, GRID,    10,   0,  8,   16,        4,    1, 2,    0, 0,        0,  -3)          \
    X(IQ3_XXS, "iq3_xxs",    256,  98, GRID,     8,   0,  4,   32,        4,    1, 2,    0, 0,        0,  -2)          \
    X(IQ3_S,   "iq3_s",      256, 110, GRID,     9,   0,  4,   32,        4,    1, 2,    0, 0,        0,   0)          \
    X(IQ4_NL,  "iq4_nl",      32,  18, TABLE,    4,   0,  0,   32,        0,    1, 0,    0, 0,        0,   0)          \
    X(IQ4_XS,  "iq4_xs",     256, 136, TABLE,    4,   0,  0,   32,        6,  -32, 1,    0, 0,        0,   0)          \
    X(TQ1_0,   "tq1_0",      256,  54, LINEAR,   2,   1,  0,   32,        0,    1, 0,    0, 0,       52,   0)          \
    X(TQ2_0,   "tq2_0",      256,  66, LINEAR,   2,   1,  0,   32,        0,    1, 0,    0, 0,       64,   0)          \
    X(MXFP4,   "gguf-mxfp4",  32,  17, TABLE,    4,   0,  0,   32,        0,    1, 0,    0, 0,        0,  -1)          \
    X(NVFP4,   "gguf-nvfp4",  64,  36, TABLE,    4,   0,  0,   16,        8,    0, 0,    0, 0,        0, -10)
/* clang-format on */

MOE_INLINE moe_block_info moe_block_describe(moe_dtype type)
{
    switch (type) {
#define MOE_DESCRIBE_BLOCK(name, text, cols, bytes, kind, ...)                                                         \
    case MOE_BLOCK_##name: {                                                                                           \
        const moe_block_info info = {cols, bytes, MOE_BLOCK_##kind, __VA_ARGS__};                                      \
        return info;                                                                                                   \
    }
        MOE_EACH_BLOCK_TYPE(MOE_DESCRIBE_BLOCK)
#undef MOE_DESCRIBE_BLOCK
    default: {
        const moe_block_info none = {0, 0, MOE_BLOCK_LINEAR, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0};
        return none;
    }
    }
}

MOE_INLINE int moe_is_block_type(moe_dtype type)
{
    return moe_block_describe(type).cols != 0;
}

/* ---- Rows ---- */

/* For the six integer elements; 0 for any other type. */
MOE_INLINE uint32_t moe_integer_bits(moe_dtype element)
{
    switch (element) {
    case MOE_INT2:
        return 2;
    case MOE_INT3:
        return 3;
    case MOE_INT4:
        return 4;
    case MOE_INT5:
        return 5;
    case MOE_INT6:
        return 6;
    case MOE_INT8:
        return 8;
    default:
        return 0;
    }
}

MOE_INLINE int moe_is_low_bit(moe_dtype element)
{
    return moe_integer_bits(element) && !moe_is_integer(element);
}

/* The type of an array that holds an integer element's canonical codes. Any other type is its own. */
MOE_INLINE moe_dtype moe_unsigned_type(moe_dtype element)
{
    if (moe_is_low_bit(element))
        return (moe_dtype)(element - MOE_INT2 + MOE_UINT2);
    return element == MOE_INT4 ? MOE_UINT4 : element == MOE_INT8 ? MOE_UINT8 : element;
}

/* What moe_dtype_bits returns. */
MOE_INLINE uint32_t moe_type_bits(moe_dtype type)
{
    switch (type) {
    case MOE_INT64:
        return 64;
    case MOE_F32:
    case MOE_INT32:
        return 32;
    case MOE_F16:
    case MOE_BF16:
        return 16;
    case MOE_FP8_E4M3:
    case MOE_E8M0:
    case MOE_UINT8:
        return 8;
    case MOE_UINT6:
        return 6;
    case MOE_UINT5:
        return 5;
    case MOE_FP4_E2M1:
    case MOE_UINT4:
        return 4;
    case MOE_UINT3:
        return 3;
    case MOE_UINT2:
        return 2;
    default:
        return moe_integer_bits(type);
    }
}

/* The bytes of `count` columns of a canonical row. */
MOE_INLINE uint64_t moe_row_bytes(moe_dtype type, uint64_t count)
{
    const moe_block_info info = moe_block_describe(type);
    return info.cols ? moe_ceil_div(count, info.cols) * info.bytes : (count * moe_type_bits(type) + 7) / 8;
}

/* The columns of a format that belong together: a block of a block type, or a group. 0 for floating-point elements. */
MOE_INLINE uint32_t moe_format_unit_cols(const moe_format *format)
{
    return format->block_cols ? format->block_cols : moe_block_describe(format->element).cols;
}

/* Code `index` of a canonical row of codes of up to 8 bits. */
MOE_INLINE uint32_t moe_code_at(const uint8_t *row, uint32_t bits, uint64_t index)
{
    const uint8_t *first = row + index * bits / 8;
    const uint32_t shift = (uint32_t)(index * bits % 8);
    return (first[0] | (shift + bits > 8 ? (uint32_t)first[1] << 8 : 0U)) >> shift & ((1U << bits) - 1);
}

/* ---- Parts ---- */

/* What a type does not use is 0. The two halves have equal scales and minimums where a group has 32 columns. */
typedef struct moe_block_part {
    uint8_t codes[MOE_PART_COLS];
    uint16_t entries[8];
    uint32_t signs;
    int32_t scales[2];
    int32_t mins[2];
    float unit; /* these two are the same in every part of a block */
    float min_unit;
    /* For a packer that keeps them as small as they are stored. The codes are those of `unit` before its shift, and of
     * `min_unit`. */
    uint8_t scale_fields[2];
    uint16_t unit_code;
    uint16_t min_unit_code;
} moe_block_part;

MOE_INLINE uint32_t moe_load_u16(const uint8_t *at)
{
    return at[0] | (uint32_t)at[1] << 8;
}

MOE_INLINE uint32_t moe_load_u32(const uint8_t *at)
{
    return moe_load_u16(at) | moe_load_u16(at + 2) << 16;
}

/* Takes a field of `bits` at `shift` from each of `count` bytes, and makes it the bits from `place` on of a code. */
MOE_INLINE void moe_take_fields(uint8_t *codes, const uint8_t *bytes, uint32_t count, uint32_t shift, uint32_t bits,
                                uint32_t place)
{
    for (uint32_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(codes[i] | ((uint32_t)bytes[i] >> shift & ((1U << bits) - 1)) << place);
}

/* The low halves of `count` bytes, and then their high halves. */
MOE_INLINE void moe_take_nibbles(uint8_t *codes, const uint8_t *bytes, uint32_t count)
{
    moe_take_fields(codes, bytes, count, 0, 4, 0);
    moe_take_fields(codes + count, bytes, count, 4, 4, 0);
}

/* TQ1_0 keeps base-3 digits in bytes, as fractions of 256: five in each of 32 and of 16 bytes, and four in each of 4.
 */
MOE_INLINE uint8_t moe_ternary_digit(const uint8_t *block, uint32_t col)
{
    const uint32_t first = col < 160 ? 0 : col < 240 ? 160 : 240, run = col < 160 ? 32 : col < 240 ? 16 : 4;
    uint32_t fraction = block[first / 5 + (col - first) % run];
    for (uint32_t digit = (col - first) / run; digit; digit--)
        fraction = fraction * 3 % 256;
    return (uint8_t)(fraction * 3 / 256);
}

MOE_INLINE void moe_read_codes(moe_dtype type, const uint8_t *block, size_t k, uint8_t *codes)
{
    const uint32_t quarter = (uint32_t)k % 4, odd = (uint32_t)k % 2;
    switch (type) {
    case MOE_BLOCK_Q5_0:
    case MOE_BLOCK_Q5_1: {
        const uint8_t *fifth = block + (type == MOE_BLOCK_Q5_0 ? 2 : 4);
        const uint32_t bits = moe_load_u32(fifth);
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            codes[c] = (uint8_t)((bits >> c & 1) << 4);
        moe_take_nibbles(codes, fifth + 4, 16);
        break;
    }
    case MOE_BLOCK_Q8_0:
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            codes[c] = block[2 + c] ^ 0x80;
        break;
    case MOE_BLOCK_Q3_K:
        moe_take_fields(codes, block, 32, (uint32_t)k, 1, 2);
        moe_take_fields(codes, block + 32 + k / 4 * 32, 32, 2 * quarter, 2, 0);
        break;
    case MOE_BLOCK_Q2_K:
    case MOE_BLOCK_TQ2_0:
        moe_take_fields(codes, block + (type == MOE_BLOCK_Q2_K ? 16 : 0) + k / 4 * 32, 32, 2 * quarter, 2, 0);
        break;
    case MOE_BLOCK_Q4_K:
        moe_take_fields(codes, block + 16 + k / 2 * 32, 32, 4 * odd, 4, 0);
        break;
    case MOE_BLOCK_Q5_K:
        moe_take_fields(codes, block + 16, 32, (uint32_t)k, 1, 4);
        moe_take_fields(codes, block + 48 + k / 2 * 32, 32, 4 * odd, 4, 0);
        break;
    case MOE_BLOCK_Q6_K:
        moe_take_fields(codes, block + k / 4 * 64 + k % 2 * 32, 32, quarter / 2 * 4, 4, 0);
        moe_take_fields(codes, block + 128 + k / 4 * 32, 32, 2 * quarter, 2, 4);
        break;
    case MOE_BLOCK_TQ1_0:
        for (uint32_t c = 0; c < MOE_PART_COLS; c++)
            codes[c] = moe_ternary_digit(block, (uint32_t)k * MOE_PART_COLS + c);
        break;
    case MOE_BLOCK_NVFP4:
        moe_take_nibbles(codes, block + 4 + 16 * k, 8);
        moe_take_nibbles(codes + 16, block + 12 + 16 * k, 8);
        break;
    case MOE_BLOCK_IQ4_XS:
        moe_take_nibbles(codes, block + 8 + 16 * k, 16);
        break;
    default: /* Q4_0, Q4_1, IQ4_NL and MXFP4 end with them */
        moe_take_nibbles(codes, block + moe_block_describe(type).bytes - 16, 16);
    }
}

/* Some types store seven of each eight signs. The last makes the number of negative ones even. */
MOE_INLINE uint32_t moe_complete_signs(uint32_t bits)
{
    const uint32_t seven = bits & 0x7f;
    return seven | (0x6996U >> ((seven ^ seven >> 4) & 0xf) & 1) << 7;
}

/* Columns 8j to 8j + 7 of part k. Returns their signs. */
MOE_INLINE uint32_t moe_read_entries(moe_dtype type, const uint8_t *block, size_t k, size_t j, uint16_t *entries)
{
    const size_t eighth = 4 * k + j;
    switch (type) {
    case MOE_BLOCK_IQ2_XXS:
        entries[j] = block[2 + 8 * k + j];
        return moe_complete_signs(moe_load_u32(block + 6 + 8 * k) >> 7 * j);
    case MOE_BLOCK_IQ2_XS:
        entries[j] = (uint16_t)(moe_load_u16(block + 2 + 2 * eighth) & 0x1ff);
        return moe_complete_signs(block[3 + 2 * eighth] >> 1);
    case MOE_BLOCK_IQ2_S:
        entries[j] = (uint16_t)(block[2 + eighth] | (block[66 + k] >> 2 * j & 3) << 8);
        return block[34 + eighth];
    case MOE_BLOCK_IQ3_XXS:
        for (size_t e = 2 * j; e < 2 * j + 2; e++)
            entries[e] = block[2 + 8 * k + e];
        return moe_complete_signs(moe_load_u32(block + 66 + 4 * k) >> 7 * j);
    case MOE_BLOCK_IQ3_S:
        for (size_t e = 2 * j; e < 2 * j + 2; e++)
            entries[e] = (uint16_t)(block[2 + 8 * k + e] | (block[66 + k] >> e & 1) << 8);
        return block[74 + eighth];
    case MOE_BLOCK_IQ1_S:
        entries[j] = (uint16_t)(block[2 + eighth] | (moe_load_u16(block + 34 + 2 * k) >> 3 * j & 7) << 8);
        return block[35 + 2 * k] & 0x80 ? 0xff : 0;
    default: { /* IQ1_M */
        const uint32_t nibble = moe_nibble(block + 32, eighth);
        entries[j] = (uint16_t)(block[eighth] | (nibble & 7) << 8);
        return nibble & 8 ? 0xff : 0;
    }
    }
}

/* Q4_K and Q5_K: the six bits of part k's scale, or with `second` those of its minimum. */
MOE_INLINE uint32_t moe_six_bits(const uint8_t *fields, size_t k, size_t second)
{
    const uint32_t own = fields[4 * second + k % 4];
    return k < 4 ? own & 0x3f : (fields[4 + k] >> 4 * second & 0xfU) | own >> 6 << 4;
}

/* Of the 16 columns from 16g on. */
MOE_INLINE uint32_t moe_scale_field(moe_dtype type, const uint8_t *block, size_t g)
{
    const size_t k = g / 2;
    switch (type) {
    case MOE_BLOCK_Q2_K:
        return block[g] & 0xfU;
    case MOE_BLOCK_Q3_K:
        return (block[96 + g % 8] >> g / 8 * 4 & 0xfU) | (block[104 + g % 4] >> g / 4 * 2 & 3U) << 4;
    case MOE_BLOCK_Q4_K:
    case MOE_BLOCK_Q5_K:
        return moe_six_bits(block + 4, k, 0);
    case MOE_BLOCK_Q6_K:
        return block[192 + g] ^ 0x80U;
    case MOE_BLOCK_IQ1_S:
        return block[35 + 2 * k] >> 4 & 7U;
    case MOE_BLOCK_IQ1_M:
        return moe_load_u16(block + 48 + g / 4 * 2) >> g % 4 * 3 & 7;
    case MOE_BLOCK_IQ2_XXS:
        return block[9 + 8 * k] >> 4;
    case MOE_BLOCK_IQ2_XS:
        return moe_nibble(block + 66, g);
    case MOE_BLOCK_IQ2_S:
        return moe_nibble(block + 74, g);
    case MOE_BLOCK_IQ3_XXS:
        return block[69 + 4 * k] >> 4;
    case MOE_BLOCK_IQ3_S:
        return moe_nibble(block + 106, k);
    case MOE_BLOCK_IQ4_XS:
        return moe_nibble(block + 4, k) | (moe_load_u16(block + 2) >> 2 * k & 3) << 4;
    case MOE_BLOCK_NVFP4:
        return block[g];
    default:
        return 0;
    }
}

/* An unsigned E4M3 in units of its smallest step. Its NaN stands for 0. */
MOE_INLINE int32_t moe_nvfp4_scale(uint32_t field)
{
    const uint32_t exponent = field >> 3 & 0xf, mantissa = field & 7;
    return field == 0x7f ? 0 : (int32_t)(exponent ? (8 + mantissa) << (exponent - 1) : mantissa);
}

/* An f16, but for MXFP4's E8M0. */
MOE_INLINE uint16_t moe_block_unit_code(moe_dtype type, const uint8_t *block)
{
    const uint8_t *at = block + moe_block_describe(type).unit_at;
    if (type == MOE_BLOCK_IQ1_M) /* the top four bits of four words */
        return (uint16_t)(at[1] >> 4 | (at[3] & 0xf0) | (at[5] & 0xf0) << 4 | (at[7] & 0xf0) << 8);
    return (uint16_t)(type == MOE_BLOCK_MXFP4 ? at[0] : type == MOE_BLOCK_NVFP4 ? 0x3c00 : moe_load_u16(at));
}

/* An f16. Q4_1 and Q5_1 store what is added, and the others what is subtracted. */
MOE_INLINE uint16_t moe_block_min_unit_code(moe_dtype type, const uint8_t *block)
{
    const moe_block_info info = moe_block_describe(type);
    return (uint16_t)(info.has_mins ? moe_load_u16(block + info.unit_at + 2) ^ (info.min_bits ? 0 : 0x8000) : 0);
}

/* Reads columns 32k to 32k + 31 of a block, which may lie at any address. With a constant type it compiles to that
 * type's code alone. */
MOE_INLINE __attribute__((always_inline)) void moe_block_read(moe_dtype type, const uint8_t *block, size_t k,
                                                              moe_block_part *part)
{
    const moe_block_info info = moe_block_describe(type);
    memset(part, 0, sizeof *part);
    if (!info.entry_cols)
        moe_read_codes(type, block, k, part->codes);
    for (size_t j = 0; info.entry_cols && j < 4; j++)
        part->signs |= moe_read_entries(type, block, k, j, part->entries) << 8 * j;

    for (size_t half = 0; half < 2; half++) {
        const uint32_t field = moe_scale_field(type, block, 2 * k + half);
        part->scale_fields[half] = (uint8_t)field;
        part->scales[half] =
            type == MOE_BLOCK_NVFP4 ? moe_nvfp4_scale(field) : info.scale_base + info.scale_step * (int32_t)field;
        part->mins[half] = (int32_t)(info.min_bits == 4   ? (uint32_t)block[2 * k + half] >> 4
                                     : info.min_bits == 6 ? moe_six_bits(block + 4, k, 1)
                                                          : info.has_mins);
    }
    part->unit_code = moe_block_unit_code(type, block);
    part->min_unit_code = moe_block_min_unit_code(type, block);
    part->unit = type == MOE_BLOCK_MXFP4 ? moe_e8m0_decode((uint8_t)part->unit_code) : moe_f16_decode(part->unit_code);
    part->unit *= moe_f32_from_bits((uint32_t)(127 + info.unit_shift) << 23);
    part->min_unit = moe_f16_decode(part->min_unit_code);
}

#endif
