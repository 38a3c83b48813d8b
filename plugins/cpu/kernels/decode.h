/* From codes to quads, whose lanes are four bytes: four columns of a row. base/block_panels.h has the codes' layout.
 *
 * Each family of codes is decoded here once, a part of 32 columns at a time. dots.h multiplies the quads where they
 * are, in registers, and an unpacker stores them in a slab. */
#ifndef MOE_CPU_DECODE_H
#define MOE_CPU_DECODE_H

#include "slab.h"

enum {
    PART_QUADS = MOE_PART_COLS / 4,
    PART_BYTES = PART_QUADS * WORD_BYTES, /* unpacked */
    SLAB_PARTS = CPU_SLAB_COLS / MOE_PART_COLS,
    TERNARY_HIGH_BITS = 4, /* three of the entry's number, and its sign */
    MOST_PERMUTED_BITS = 9 /* for 16-bit permutes; a larger book is searched sooner by loads */
};

/* The constants that a decoder is compiled for. */
typedef struct code_shape {
    cpu_code_kind kind;
    uint32_t bits; /* of a linear code, or the high bits of an entry's number */
    uint32_t entry_cols;
} code_shape;

/* clang-format off */
#define EACH_PLAIN_SHAPE(X)                                                                                            \
    X(LINEAR, 2, 0) X(LINEAR, 3, 0) X(LINEAR, 4, 0) X(LINEAR, 5, 0) X(LINEAR, 6, 0) X(LINEAR, 8, 0)                    \
    X(TRITS, 0, 0) X(TABLE, 0, 0)
#define EACH_CODE_SHAPE(X)                                                                                             \
    EACH_PLAIN_SHAPE(X) X(BOOK, 0, 4) X(BOOK, 1, 4) X(BOOK, 0, 8) X(BOOK, 1, 8) X(BOOK, 2, 8) X(BOOK, 4, 8)
/* clang-format on */

/* A number for each shape, to switch on. */
#define CODE_KEY(kind, bits, entry_cols) ((kind) << 8 | (bits) << 4 | (entry_cols))

INLINE uint32_t code_key(const cpu_codes *codes)
{
    return CODE_KEY(codes->kind, codes->kind == CPU_CODES_LINEAR ? codes->bits : codes->words.high_bits,
                    codes->block.entry_cols);
}

/* A slab's codes, and what is to be taken from every byte that they decode to. */
typedef struct code_source {
    const cpu_codes *codes;
    const uint8_t *from;
    uint8_t lowering;
} code_source;

typedef uint16_t found_entries[SLAB_PARTS * 2][2][CPU_PANEL_ROWS * 2];

typedef struct decoder {
    const uint8_t *from;
    uint8_t lowering;
    vi levels;
    const cpu_book *book;
    const uint8_t *signs;
    found_entries *found;
} decoder;

INLINE vi lowered(vu bytes, uint8_t lowering)
{
    return (vi)((vu8)bytes - lowering);
}

INLINE uint32_t in_each_byte(uint32_t bits)
{
    return (bits & 0xff) * 0x01010101;
}

/* In what follows, `v` is the offset of a vector within a word of all the rows. */
INLINE vu load_word(const decoder *self, size_t word, size_t v)
{
    return (vu)load(self->from + word * WORD_BYTES + v);
}

INLINE void decode_linear(uint32_t bits, const decoder *self, size_t part, size_t v, vi quads[PART_QUADS])
{
    vu words[8];
    UNROLL
    for (size_t i = 0; i < bits; i++)
        words[i] = load_word(self, part * bits + i, v);
    UNROLL
    for (size_t quad = 0; quad < PART_QUADS; quad++) {
        const size_t first = quad * bits / 8;
        const uint32_t shift = quad * bits % 8, mask = (1U << bits) - 1, low = 0xff >> shift & mask;
        vu bytes = words[first] >> shift & in_each_byte(low);
        if (low != mask)
            bytes |= words[first + 1] << (8 - shift) & in_each_byte(mask ^ low);
        quads[quad] = lowered(bytes, self->lowering);
    }
}

/* Multiplying a fraction by 3 drops its first digit. */
INLINE void decode_trits(const decoder *self, size_t part, size_t v, vi quads[PART_QUADS])
{
    static const uint16_t powers[MOE_PANEL_TRITS] = {1, 3, 9, 27, 81};
    UNROLL
    for (size_t i = 0; i < PART_QUADS; i++) {
        const size_t quad = part * PART_QUADS + i;
        const vu16 word = (vu16)load_word(self, quad / MOE_PANEL_TRITS, v);
        const uint16_t power = powers[quad % MOE_PANEL_TRITS];
        const vu16 even = (word * power & 0xff) * 3, odd = ((word >> 8) * power & 0xff) * 3;
        quads[i] = lowered((vu)(even >> 8 | (odd & 0xff00)), self->lowering);
    }
}

INLINE void decode_table(const decoder *self, size_t part, size_t v, vi quads[PART_QUADS])
{
    UNROLL
    for (size_t quad = 0; quad < PART_QUADS; quad++)
        quads[quad] = look_up(self->levels, (vi)(load_word(self, part * 4 + quad / 2, v) >> quad % 2 * 4));
}

/* ---- Books ----
 *
 * An entry is 16 bits of small fields, and a vector of entries decodes as 2- or 4-bit codes do: each quad takes the
 * same field of four bytes. That transposes each 16 columns, so their inputs are transposed too. */

/* Of four entries' numbers each. */
INLINE size_t words_of_part(code_shape shape)
{
    return shape.entry_cols == 4 ? 2 : 1;
}

INLINE bool is_searched_in_memory(code_shape shape)
{
    return shape.kind == CPU_CODES_BOOK && (!BYTE_PERMUTES || 256 << shape.bits > CPU_MOST_PLANE_ENTRIES);
}

/* The high bits that go with such a word, at the bottom of each byte, and other bits above them. */
INLINE vi load_high_bits(code_shape shape, const decoder *self, size_t word, size_t v)
{
    const size_t bit = word * shape.bits;
    return shape.bits ? (vi)(load_word(self, SLAB_PARTS * words_of_part(shape) + bit / 8, v) >> bit % 8) : splat_int(0);
}

/* Replaces numbers, of `bits`, with their entries. Gather instructions are no faster than this. */
static __attribute__((noinline)) void look_up_entries(const cpu_book *book, uint32_t bits, uint8_t *numbers,
                                                      size_t bytes)
{
#if WORD_PERMUTES
    for (; bits <= MOST_PERMUTED_BITS && bytes > 0; bytes -= VECTOR_BYTES, numbers += VECTOR_BYTES)
        store(numbers, (vf)look_up_words(book->entries, bits, (vi)load(numbers)));
#endif
    (void)bits;
    for (; bytes > 0; bytes -= LINE_BYTES, numbers += LINE_BYTES) {
        UNROLL
        for (size_t at = 0; at < LINE_BYTES; at += sizeof(uint32_t)) {
            uint32_t two = 0;
            memcpy(&two, numbers + at, sizeof two);
            two = book->entries[two & 0xffff] | (uint32_t)book->entries[two >> 16] << 16;
            memcpy(numbers + at, &two, sizeof two);
        }
    }
}

/* A load stalls if it meets recent stores of another width, so each pass covers all the parts. */
INLINE void find_in_memory(code_shape shape, const decoder *self, size_t first, size_t end, lookahead *ahead)
{
    const int32_t mask = (int32_t)in_each_byte((1U << MOE_MIN(shape.bits, TERNARY_HIGH_BITS - 1)) - 1);
    const size_t words = words_of_part(shape);
    for (size_t word = first * words; word < end * words; word++) {
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            vi numbers[2] = {(vi)load_word(self, word, v), load_high_bits(shape, self, word, v) & mask};
            cross_bytes(numbers);
            store(&(*self->found)[word][0][v / 2], (vf)numbers[0]);
            store(&(*self->found)[word][1][v / 2], (vf)numbers[1]);
        }
    }
    for (size_t part = first; part < end; part++) {
        look_ahead(ahead);
        look_up_entries(self->book, 8 + shape.bits, (uint8_t *)self->found + part * words * 2 * WORD_BYTES,
                        words * 2 * WORD_BYTES);
    }
}

INLINE vi load_entry_half(code_shape shape, const decoder *self, size_t word, size_t v, size_t which)
{
#if BYTE_PERMUTES
    if (!is_searched_in_memory(shape))
        return look_up_far(self->book->planes[which], 8 + shape.bits, (vi)load_word(self, word, v),
                           load_high_bits(shape, self, word, v));
#endif
    (void)shape;
    return (vi)load(&(*self->found)[word][which][v / 2]);
}

INLINE void decode_book(code_shape shape, const decoder *self, size_t part, size_t v, vi quads[PART_QUADS])
{
    /* Entries of eight columns are needed as two vectors of 16-bit lanes, and those of four as two planes of bytes. */
    vi entries[2][2];
    UNROLL
    for (size_t i = 0; i < words_of_part(shape); i++) {
        entries[i][0] = load_entry_half(shape, self, part * words_of_part(shape) + i, v, 0);
        entries[i][1] = load_entry_half(shape, self, part * words_of_part(shape) + i, v, 1);
        if (is_searched_in_memory(shape) == (shape.entry_cols == 4))
            cross_bytes(entries[i]);
    }
    const bool is_ternary = shape.bits == TERNARY_HIGH_BITS;
    const vu16 bits =
        (vu16)(is_ternary ? load_high_bits(shape, self, part, v) : (vi)load(self->signs + part * WORD_BYTES + v));
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        const size_t sixteen = i / 2, odd = i % 2;
        const vu fields =
            shape.entry_cols == 8 ? (vu)entries[0][sixteen] >> 2 * odd & 0x33333333 : (vu)entries[sixteen][odd];
        const vu16 signs = is_ternary ? (bits >> 8 * sixteen & 8) * 0x1111 : bits << (3 - i);
        const vu nibbles = fields | ((vu)signs & 0x88888888);
        quads[4 * sixteen + odd] = look_up(self->levels, (vi)nibbles);
        quads[4 * sixteen + odd + 2] = look_up(self->levels, (vi)(nibbles >> 4));
    }
}

/* ---- Any of them ---- */

/* For the parts from `first` up to `end`. A search in memory takes a step of the lookahead for each. */
INLINE decoder start_decoding(code_shape shape, const code_source *source, size_t first, size_t end,
                              found_entries *found, lookahead *ahead)
{
    const cpu_codes *codes = source->codes;
    const decoder self = {.from = source->from,
                          .lowering = source->lowering,
                          .levels = lowered((vu)repeat_table(codes->levels), source->lowering),
                          .book = codes->book,
                          .signs = source->from + (size_t)(codes->words.signs_at - codes->words.codes_at) * WORD_BYTES,
                          .found = found};
    if (is_searched_in_memory(shape))
        find_in_memory(shape, &self, first, end, ahead);
    return self;
}

INLINE void decode(code_shape shape, const decoder *self, size_t part, size_t v, vi quads[PART_QUADS])
{
    if (shape.kind == CPU_CODES_LINEAR)
        decode_linear(shape.bits, self, part, v, quads);
    else if (shape.kind == CPU_CODES_TRITS)
        decode_trits(self, part, v, quads);
    else if (shape.kind == CPU_CODES_TABLE)
        decode_table(self, part, v, quads);
    else
        decode_book(shape, self, part, v, quads);
}

INLINE void unpack_parts(code_shape shape, const code_source *source, size_t first, size_t end, lookahead ahead,
                         uint8_t *slab_bytes)
{
    _Alignas(LINE_BYTES) found_entries found;
    const decoder self = start_decoding(shape, source, first, end, &found, &ahead);
    for (size_t part = first; part < end; part++) {
        if (!is_searched_in_memory(shape))
            look_ahead(&ahead);
        for (size_t v = 0; v < WORD_BYTES; v += VECTOR_BYTES) {
            vi quads[PART_QUADS];
            decode(shape, &self, part, v, quads);
            UNROLL
            for (size_t quad = 0; quad < PART_QUADS; quad++)
                store(slab_bytes + part * PART_BYTES + quad * WORD_BYTES + v, (vf)quads[quad]);
        }
    }
}

/* Stores the parts from `first` up to `end` in their places, with a step of the lookahead for each. */
static __attribute__((noinline)) void unpack(const code_source *source, size_t first, size_t end, lookahead ahead,
                                             uint8_t *slab_bytes)
{
    switch (code_key(source->codes)) {
#define UNPACK(kind, bits, entry_cols)                                                                                 \
    case CODE_KEY(CPU_CODES_##kind, bits, entry_cols):                                                                 \
        unpack_parts((code_shape){CPU_CODES_##kind, bits, entry_cols}, source, first, end, ahead, slab_bytes);         \
        break;
        EACH_CODE_SHAPE(UNPACK)
    default:
        break;
    }
}

#endif
