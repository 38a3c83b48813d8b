#include "pack_codes.h"

static inline void transpose(const uint8_t *band, size_t stride, size_t unit_bytes, size_t row_bytes,
                             uint8_t *restrict panel)
{
    for (const uint8_t *column = band, *end = column + row_bytes; column < end; column += unit_bytes) {
#pragma GCC unroll 8
        for (size_t row = 0; row < CPU_PANEL_ROWS; row++, panel += unit_bytes)
            memcpy(panel, column + row * stride, unit_bytes);
    }
}

typedef uint32_t words __attribute__((vector_size(16), aligned(1), may_alias));

/* Exchanges the bits of `mask` with those `distance` above them, in each word. */
static inline words swap_bits(words values, uint32_t mask, uint32_t distance)
{
    const words differing = (values ^ values >> distance) & mask;
    return values ^ differing ^ differing << distance;
}

static inline words interleave(words a, words b, size_t half)
{
    return (words){a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
}

/* As `transpose` for units of 4 bytes, 4 x 4 of them at a time. Two swaps put nibbles in the order 04 15 26 37. */
static inline void transpose_words(const uint8_t *band, size_t stride, size_t row_bytes, bool nibbles,
                                   words *restrict panel)
{
    const size_t column_words = CPU_PANEL_ROWS / 4;
    for (size_t offset = 0; offset < row_bytes; offset += sizeof(words), panel += 4 * column_words) {
        const uint8_t *from = band + offset;
        for (size_t quad = 0; quad < column_words; quad++, from += 4 * stride) {
            const words *const rows[4] = {(const words *)from, (const words *)(from + stride),
                                          (const words *)(from + 2 * stride), (const words *)(from + 3 * stride)};
#pragma GCC unroll 4
            for (size_t i = 0; i < 4; i++) {
                const words column =
                    interleave(interleave(*rows[0], *rows[2], i / 2), interleave(*rows[1], *rows[3], i / 2), i % 2);
                panel[i * column_words + quad] =
                    nibbles ? swap_bits(swap_bits(column, 0x0000ff00, 8), 0x00f000f0, 4) : column;
            }
        }
    }
}

static inline __attribute__((always_inline)) void pack_low_bits(uint32_t bits, const uint8_t *band, size_t stride,
                                                                size_t parts, uint32_t *panel)
{
    for (size_t part = 0; part < parts; part++, panel += bits * CPU_PANEL_ROWS) {
        for (size_t row = 0; row < CPU_PANEL_ROWS; row++) {
            uint8_t codes[MOE_PART_COLS];
            uint32_t packed[8] = {0};
#pragma GCC unroll 32
            for (size_t col = 0; col < MOE_PART_COLS; col++)
                codes[col] = (uint8_t)moe_code_at(band + row * stride + part * bits * 4, bits, col);
            moe_panel_put_codes(codes, bits, packed);
            for (size_t word = 0; word < bits; word++)
                panel[word * CPU_PANEL_ROWS + row] = packed[word];
        }
    }
}

static inline __attribute__((always_inline)) void pack_blocks(moe_dtype type, const uint8_t *band, size_t stride,
                                                              size_t cols, uint8_t *codes, uint8_t *scales,
                                                              uint8_t *zeros)
{
    const moe_block_info info = moe_block_describe(type);
    for (size_t block = 0; block * info.cols < cols; block++) {
        for (uint32_t row = 0; row < CPU_PANEL_ROWS; row++)
            moe_panel_put_block(type, band + row * stride + block * info.bytes, row, block, codes, scales, zeros);
    }
}

void cpu_pack_codes(const cpu_layout *layout, const uint8_t *band, size_t stride, uint8_t *codes, uint8_t *scales,
                    uint8_t *zeros)
{
    const size_t row_bytes = layout->codes_bytes / CPU_PANEL_ROWS;
    switch (layout->element) {
#define PACK_BLOCKS(name, ...)                                                                                         \
    case MOE_BLOCK_##name:                                                                                             \
        pack_blocks(MOE_BLOCK_##name, band, stride, layout->cols, codes, scales, zeros);                               \
        break;
#define PACK_LOW_BITS(bits)                                                                                            \
    case MOE_INT##bits:                                                                                                \
        pack_low_bits(bits, band, stride, layout->padded_cols / MOE_PART_COLS, (uint32_t *)codes);                     \
        break;
        MOE_EACH_BLOCK_TYPE(PACK_BLOCKS)
        PACK_LOW_BITS(2)
        PACK_LOW_BITS(3)
        PACK_LOW_BITS(5)
        PACK_LOW_BITS(6)
    case MOE_FP8_E4M3:
        transpose(band, stride, 1, row_bytes, codes);
        break;
    case MOE_F16:
        transpose(band, stride, 2, row_bytes, codes);
        break;
    case MOE_INT4:
    case MOE_FP4_E2M1:
        transpose_words(band, stride, row_bytes, true, (words *)codes);
        break;
    default:
        transpose_words(band, stride, row_bytes, false, (words *)codes);
    }
}
