/* From a slab's codes to a byte for each weight. base/block_panels.h has their layout. */
#ifndef MOE_CPU_UNPACK_H
#define MOE_CPU_UNPACK_H

#include "slab.h"

enum {
    PART_QUADS = MOE_PART_COLS / 4,
    PART_BYTES = PART_QUADS * WORD_BYTES, /* unpacked */
    SLAB_PARTS = CPU_SLAB_COLS / MOE_PART_COLS
};

/* Unpacks `parts` of 32 columns, each with one step of the lookahead. `lowering` is taken from every byte. */
typedef void unpacker(const cpu_codes *codes, const uint8_t *from, size_t parts, uint8_t lowering, lookahead ahead,
                      uint8_t *to);

INLINE void store_quad(uint8_t *part, size_t quad, vi bytes)
{
    store(part + quad * WORD_BYTES, (vf)bytes);
}

INLINE vi lowered(vu bytes, uint8_t lowering)
{
    return (vi)((vu8)bytes - lowering);
}

INLINE uint32_t in_each_byte(uint32_t bits)
{
    return (bits & 0xff) * 0x01010101;
}

INLINE void unpack_linear(uint32_t bits, const uint8_t *from, size_t parts, uint8_t lowering, lookahead ahead,
                          uint8_t *to)
{
    if (!TILES && bits < 8) /* the others lower only what does not fit a signed byte */
        lowering = 0;
    for (size_t part = 0; part < parts; part++, from += bits * WORD_BYTES, to += PART_BYTES) {
        look_ahead(&ahead);
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            vu words[8];
            UNROLL
            for (size_t i = 0; i < bits; i++)
                words[i] = (vu)load(from + i * WORD_BYTES + v);
            UNROLL
            for (size_t quad = 0; quad < PART_QUADS; quad++) {
                const size_t first = quad * bits / 8;
                const uint32_t shift = quad * bits % 8, mask = (1U << bits) - 1, low = 0xff >> shift & mask;
                vu bytes = words[first] >> shift & in_each_byte(low);
                if (low != mask)
                    bytes |= words[first + 1] << (8 - shift) & in_each_byte(mask ^ low);
                store_quad(to + v, quad, lowered(bytes, lowering));
            }
        }
    }
}

static void unpack_trits(const cpu_codes *codes, const uint8_t *from, size_t parts, uint8_t lowering, lookahead ahead,
                         uint8_t *to)
{
    for (size_t word = 0; word < codes->words.words; word++, from += WORD_BYTES) {
        if (word < parts)
            look_ahead(&ahead);
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            vu16 even = (vu16)load(from + v), odd = even >> 8;
            UNROLL
            for (size_t digit = 0; digit < MOE_PANEL_TRITS; digit++) {
                even = (even & 0xff) * 3;
                odd = (odd & 0xff) * 3;
                /* The last word has a quad to spare, for which `to` has room. */
                store_quad(to + v, word * MOE_PANEL_TRITS + digit, lowered((vu)(even >> 8 | (odd & 0xff00)), lowering));
            }
        }
    }
}

static void unpack_table(const cpu_codes *codes, const uint8_t *from, size_t parts, uint8_t lowering, lookahead ahead,
                         uint8_t *to)
{
    const vi levels = lowered((vu)repeat_table(codes->levels), lowering);
    for (size_t part = 0; part < parts; part++, from += 4 * WORD_BYTES, to += PART_BYTES) {
        look_ahead(&ahead);
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            UNROLL
            for (size_t word = 0; word < 4; word++) {
                const vu nibbles = (vu)load(from + word * WORD_BYTES + v);
                store_quad(to + v, 2 * word, look_up(levels, (vi)nibbles));
                store_quad(to + v, 2 * word + 1, look_up(levels, (vi)(nibbles >> 4)));
            }
        }
    }
}

/* ---- Books ----
 *
 * An entry is 16 bits of small fields, and a vector of entries unpacks as 2- or 4-bit codes do: each quad takes the
 * same field of four bytes. That transposes each 16 columns, so their inputs are transposed too. */

/* The constants that an instance is compiled for. */
typedef struct book_shape {
    uint32_t entry_cols;
    uint32_t high_bits; /* 4 for the ternary types, with the sign on top */
} book_shape;

INLINE size_t words_of_part(book_shape shape)
{
    return PART_QUADS / shape.entry_cols;
}

INLINE bool is_searched_by_permutes(book_shape shape)
{
    return BYTE_PERMUTES && 256 << shape.high_bits <= CPU_MOST_PLANE_ENTRIES;
}

/* The high bits that go with a word of entries' numbers, at the bottom of each byte, and other bits above them. */
INLINE vi load_high_bits(book_shape shape, const uint8_t *from, size_t word)
{
    const size_t bit = word * shape.high_bits;
    if (!shape.high_bits)
        return splat_int(0);
    return (vi)((vu)load(from + (SLAB_PARTS * words_of_part(shape) + bit / 8) * WORD_BYTES) >> bit % 8);
}

typedef uint16_t found_entries[SLAB_PARTS * 2][2][CPU_PANEL_ROWS * 2];

/* One entry at a time, which no gather instruction does faster. Each pass covers the slab, since a load stalls if it
 * meets recent stores of another width. */
INLINE void find_in_memory(book_shape shape, const cpu_book *book, const uint8_t *from, lookahead ahead,
                           found_entries found)
{
    const size_t words = SLAB_PARTS * words_of_part(shape);
    for (size_t word = 0; word < words; word++) {
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            const int32_t mask = (int32_t)in_each_byte((1U << MOE_MIN(shape.high_bits, 3)) - 1);
            vi numbers[2] = {(vi)load(from + word * WORD_BYTES + v), load_high_bits(shape, from + v, word) & mask};
            cross_bytes(numbers);
            store(&found[word][0][v / 2], (vf)numbers[0]);
            store(&found[word][1][v / 2], (vf)numbers[1]);
        }
    }
    uint16_t *each = (uint16_t *)found;
    for (size_t part = 0; part < SLAB_PARTS; part++) {
        look_ahead(&ahead);
        for (const uint16_t *end = each + words_of_part(shape) * CPU_PANEL_ROWS * 4; each < end; each += 16) {
            UNROLL
            for (size_t i = 0; i < 16; i++)
                each[i] = book->entries[each[i]];
        }
    }
}

/* Entries of eight columns come as two vectors of 16-bit lanes, and those of four as their two planes of bytes. */
INLINE void load_entries(book_shape shape, const cpu_book *book, const uint8_t *from, found_entries found, size_t word,
                         size_t v, vi entries[2])
{
    UNROLL
    for (size_t i = 0; i < 2; i++) {
#if BYTE_PERMUTES
        if (is_searched_by_permutes(shape)) {
            entries[i] = look_up_far(book->planes[i], 8 + shape.high_bits, (vi)load(from + word * WORD_BYTES + v),
                                     load_high_bits(shape, from + v, word));
            continue;
        }
#endif
        entries[i] = (vi)load(&found[word][i][v / 2]);
    }
    (void)book;
    (void)from;
    if (is_searched_by_permutes(shape) == (shape.entry_cols == 8))
        cross_bytes(entries);
}

/* Two quads of a part, from the nibbles of `fields` and the top bit of each nibble of `signs`. */
INLINE void store_signed_quads(uint8_t *part, size_t quad, vi levels, vu fields, vu signs)
{
    const vu nibbles = fields | (signs & 0x88888888);
    store_quad(part, quad, look_up(levels, (vi)nibbles));
    store_quad(part, quad + 2, look_up(levels, (vi)(nibbles >> 4)));
}

INLINE void unpack_book(book_shape shape, const cpu_codes *codes, const uint8_t *from, uint8_t lowering,
                        lookahead ahead, uint8_t *to)
{
    const vi levels = lowered((vu)repeat_table(codes->levels), lowering);
    const cpu_book *book = codes->book;
    const uint8_t *all_signs = from + (size_t)(codes->words.signs_at - codes->words.codes_at) * WORD_BYTES;
    _Alignas(LINE_BYTES) found_entries found;
    if (!is_searched_by_permutes(shape))
        find_in_memory(shape, book, from, ahead, found);
    for (size_t part = 0; part < SLAB_PARTS; part++, to += PART_BYTES) {
        if (is_searched_by_permutes(shape))
            look_ahead(&ahead);
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            vi entries[2][2];
            UNROLL
            for (size_t i = 0; i < words_of_part(shape); i++)
                load_entries(shape, book, from, found, part * words_of_part(shape) + i, v, entries[i]);
            const bool is_ternary = shape.high_bits == 4;
            const vu16 bits = (vu16)(is_ternary ? load_high_bits(shape, from + v, part)
                                                : (vi)load(all_signs + part * WORD_BYTES + v));
            UNROLL
            for (size_t i = 0; i < 4; i++) {
                const size_t sixteen = i / 2, odd = i % 2;
                const vu fields =
                    shape.entry_cols == 8 ? (vu)entries[0][sixteen] >> 2 * odd & 0x33333333 : (vu)entries[sixteen][odd];
                const vu16 signs = is_ternary ? (bits >> 8 * sixteen & 8) * 0x1111 : bits << (3 - i);
                store_signed_quads(to + v, 4 * sixteen + odd, levels, fields, (vu)signs);
            }
        }
    }
}

#define LINEAR_UNPACKER(bits)                                                                                          \
    static void unpack_linear_##bits(const cpu_codes *codes, const uint8_t *from, size_t parts, uint8_t lowering,      \
                                     lookahead ahead, uint8_t *to)                                                     \
    {                                                                                                                  \
        (void)codes;                                                                                                   \
        unpack_linear(bits, from, parts, lowering, ahead, to);                                                         \
    }

#define BOOK_UNPACKER(entry_cols, high_bits)                                                                           \
    static void unpack_book_##entry_cols##_##high_bits(const cpu_codes *codes, const uint8_t *from, size_t parts,      \
                                                       uint8_t lowering, lookahead ahead, uint8_t *to)                 \
    {                                                                                                                  \
        (void)parts;                                                                                                   \
        unpack_book((book_shape){entry_cols, high_bits}, codes, from, lowering, ahead, to);                            \
    }

LINEAR_UNPACKER(2)
LINEAR_UNPACKER(3)
LINEAR_UNPACKER(4)
LINEAR_UNPACKER(5)
LINEAR_UNPACKER(6)
LINEAR_UNPACKER(8)
BOOK_UNPACKER(4, 0)
BOOK_UNPACKER(4, 1)
BOOK_UNPACKER(8, 0)
BOOK_UNPACKER(8, 1)
BOOK_UNPACKER(8, 2)
BOOK_UNPACKER(8, 4)

static unpacker *unpacker_of(const cpu_codes *codes)
{
    static unpacker *const linear[] = {[2] = unpack_linear_2, unpack_linear_3, unpack_linear_4,
                                       unpack_linear_5,       unpack_linear_6, [8] = unpack_linear_8};
    static unpacker *const books[2][5] = {{unpack_book_4_0, unpack_book_4_1},
                                          {unpack_book_8_0, unpack_book_8_1, unpack_book_8_2, [4] = unpack_book_8_4}};
    if (codes->kind == CPU_CODES_BOOK)
        return books[codes->block.entry_cols == 8][codes->words.high_bits];
    if (codes->kind == CPU_CODES_LINEAR)
        return linear[codes->bits];
    return codes->kind == CPU_CODES_TABLE ? unpack_table : unpack_trits;
}

#endif
