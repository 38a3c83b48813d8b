/* The packed layout of GGUF's block types, and of integers of 2, 3, 5 and 6 bits. It is data, which one set of kernels
 * reads, so a type costs no kernel. Nothing is widened to 16 bits or rounded but a scale that was f32.
 *
 * Strips, chunks, tiles, places, factors and biases are those of layout.h. A tile's first two sections are
 *
 *     records  [chunk][strip] the codes of fragment 0, those of fragment 1, each row's scale fields, its minimum fields
 *     units    [span][strip][32 rows] an f16 that multiplies the scales, and perhaps one for the minimums
 *
 * where a span is a block, or a group of 64 columns or more. A fragment's codes are planes, each [lane][its bytes],
 * from which block_decode.cuh makes a lane's eight words: word 2 * step + j has a byte for each weight of A registers
 * 2j and 2j + 1. A weight is then (byte - centre) * scale + offset, in 16 bits. Working from the middle of the codes'
 * range keeps both terms as small as the weights, and so their rounding errors. */
#ifndef MOE_MARLIN_BLOCK_LAYOUT_H
#define MOE_MARLIN_BLOCK_LAYOUT_H

#include "moe/matrix.h"

typedef enum code_form {
    FORM_BITS,  /* planes of 4, 2 and 1 bits, which make up a code from its low end */
    FORM_BYTES, /* the eight words themselves, in two planes */
    FORM_TRITS, /* a word with five base-3 digits in each byte, and three bytes of four 2-bit codes */
    FORM_TABLE, /* a word for each step, whose nibbles pick bytes from a table */
    FORM_BOOK   /* entries of a book, which holds such nibbles, and their signs */
} code_form;

/* The largest unit of a half of a strip is stored times the power of two that gives it this exponent. */
enum {
    UNIT_EXPONENT = 14
};

/* A row's scales or minimums for one chunk. Each is moved to the top of a word, and then is an f32 that comes out as
 * (word >> shift & mask | fill) * factor + addend, with an arithmetic shift. That serves integers, f16 and E4M3. */
typedef struct field_layout {
    uint32_t at; /* in the record */
    uint32_t bits;
    uint32_t shift;
    uint32_t mask;
    uint32_t fill;
    float factor;
    float addend;
} field_layout;

typedef struct block_layout {
    code_form form;
    uint32_t fragment_bytes;
    uint32_t record_bytes;
    uint32_t unit_bytes; /* of a row: 0, 2 or 4 */

    /* FORM_BITS. The plane of 4 bits comes first, if there is one. A mask has the bits of each byte that its plane
     * fills, and is 0 without the plane. */
    uint32_t has_fours;
    uint32_t twos_at;
    uint32_t twos_mask;
    uint32_t ones_at;
    uint32_t ones_mask;

    /* FORM_BOOK. Lane t of four holds the entries of A register t, for each step: their low bytes in one word, or in
     * two where an entry has four columns; then their other bits, and then the signs. */
    uint32_t book; /* its first word, of all books' */
    uint32_t short_entries;
    uint32_t high_at;
    uint32_t high_bits;      /* of an entry */
    uint32_t high_lane_bits; /* with a sign for each entry at the top, if signs_at is 0 */
    uint32_t signs_at;
    uint32_t sign_mask; /* the bit of each nibble that a sign sets */
    uint32_t table[4];  /* 16 bytes; 8 if the sign is bit 2 */

    uint32_t groups; /* of a chunk: 2 or 4 */
    field_layout scales;
    field_layout mins;
    uint32_t has_mins;
    uint32_t has_zero_points; /* the minimums count in scales */
    float centre_offset;      /* the offset that the centre adds, in scales */
    uint32_t minus_centre;    /* as the pair that block_decode.cuh adds */
    uint32_t fills_bytes;     /* the codes need all eight bits */
    float gain;               /* of the weights that the kernels multiply by, before the units' power of two */
} block_layout;

#endif
