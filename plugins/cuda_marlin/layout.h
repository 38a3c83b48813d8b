/* The packed layout of a matrix. One packing serves every kernel and architecture.
 *
 * A strip is 32 rows: two 16-row tensor-core fragments, which one warp multiplies. A chunk is 64 columns: four steps
 * of 16. A tile is 8 strips, and the last of a matrix may have fewer. An expert is its tiles in order, and a tile is
 *
 *     codes    [chunk][strip][fragment][piece][lane] 16 bytes, ready to be the A operand: see dequantize.cuh
 *     groups   [group][strip] the scales of its 32 rows, then their zero points
 *     factors  [strip] 4 floats, of which the first two multiply the sums of the fragments' low and high halves
 *     biases   [strip][32] floats, if there are any
 *
 * so that all that a block needs for one chunk is two runs of bytes.
 *
 * Lanes 4g to 4g + 3 hold four rows of a strip, at places 4g + 2 x fragment + half. In a plain matrix, the place is
 * the row. In an interleaved one, half 0 is row 2g + fragment of `gate` and half 1 is that row of `up`, so a thread
 * has both inputs of an activation. Either way a thread's outputs are neighbours in memory.
 *
 * Scales are stored relative to the largest of their half of the strip, whose size goes into the factor. That is how
 * global scales are applied, and how scales of any size fit 16 or 8 bits. */
#ifndef MOE_MARLIN_LAYOUT_H
#define MOE_MARLIN_LAYOUT_H

#include "cuda_marlin/block_layout.h"

#ifdef __CUDACC__
#define LAYOUT_FUNCTION __host__ __device__ static constexpr
#else
#define LAYOUT_FUNCTION static inline
#endif

enum {
    STRIP_ROWS = 32,
    TILE_STRIPS = 8,
    TILE_ROWS = STRIP_ROWS * TILE_STRIPS,
    STEP_COLS = 16,
    CHUNK_STEPS = 4,
    CHUNK_COLS = STEP_COLS * CHUNK_STEPS,
    PIECE_BYTES = 32 * 16, /* 16 for each lane */
    FACTOR_BYTES = 16,
    BIAS_BYTES = STRIP_ROWS * 4,
    GROUP_RATE_SHIFT = 24
};

/* How codes and scales are stored. Each has its own kernels. */
typedef enum coding {
    CODING_INT4,       /* 16-bit scales; the zero point is 8 */
    CODING_INT4_ZEROS, /* 16-bit scales and 8-bit zero points */
    CODING_INT8,       /* the same */
    CODING_FP8,        /* 16-bit scales */
    CODING_MXFP8,      /* 8-bit scales: 5 exponent and 3 mantissa bits, which hold E4M3 and E8M0 scales exactly */
    CODING_FP4,        /* the same */
    CODING_HALF,       /* the activations' own type, with no scales */
    CODING_COUNT,
    /* These two have the layout of block_layout.h, to which the functions below on sizes do not apply. */
    CODING_Q4_K,
    CODING_BLOCKS
} coding;

LAYOUT_FUNCTION int is_block_coding(coding c)
{
    return c > CODING_COUNT;
}

/* In block_layout.h: what a level of 1 is before its scale, and what multiplies a K-quant's unit and integer scale. */
LAYOUT_FUNCTION float block_level_gain(int is_bf16)
{
    return is_bf16 ? 0x1p-6F : 1;
}

LAYOUT_FUNCTION float block_scale_gain(void)
{
    return 0x1p-15F;
}

LAYOUT_FUNCTION uint32_t code_bits(coding c)
{
    return c == CODING_HALF ? 16 : c == CODING_INT8 || c == CODING_FP8 || c == CODING_MXFP8 ? 8 : 4;
}

LAYOUT_FUNCTION uint32_t scale_bytes(coding c)
{
    return c == CODING_HALF ? 0 : c == CODING_MXFP8 || c == CODING_FP4 ? 1 : 2;
}

LAYOUT_FUNCTION uint32_t zero_bytes(coding c)
{
    return c == CODING_INT4_ZEROS || c == CODING_INT8;
}

/* Of one strip, for one chunk. */
LAYOUT_FUNCTION uint32_t strip_code_bytes(coding c)
{
    return STRIP_ROWS * CHUNK_COLS * code_bits(c) / 8;
}

/* Of one strip, for one group. */
LAYOUT_FUNCTION uint32_t strip_group_bytes(coding c)
{
    return STRIP_ROWS * (scale_bytes(c) + zero_bytes(c));
}

/* Moves the bits under `mask` from one place to another, in each half of a word. */
LAYOUT_FUNCTION uint32_t move_bits(uint32_t word, int from, int to, uint32_t mask)
{
    return (to >= from ? word << (to - from) : word >> (from - to)) & mask * 0x10001 << to;
}

/* Where an FP4 code for A register `reg` lies in its 16 bits: three magnitude bits and, apart from them, a sign. The
 * four codes interlock such that two of them reach their place in a bf16 or fp16 with a single shift. */
LAYOUT_FUNCTION int fp4_magnitude_bit(int is_bf16, int reg)
{
    return reg == 3 ? 0 : !is_bf16 ? 9 - 3 * reg : reg == 2 ? 9 : 6 - 3 * reg;
}

LAYOUT_FUNCTION int fp4_sign_bit(int reg)
{
    return reg == 0 ? 15 : reg == 1 ? 12 : 16 - reg;
}

/* An 8-bit scale with this exponent field is 2^126 as a bf16, and 2^15 as an fp16. */
enum {
    SMALL_SCALE_TOP = 30
};

typedef struct packed_matrix {
    const uint8_t *data;
    uint64_t expert_bytes;
    uint32_t strips;
    uint32_t chunks;
    uint32_t chunk_groups; /* groups that a chunk reads: 1, 2 or 4 */
    uint32_t group_rate;   /* groups for each chunk, times 2^GROUP_RATE_SHIFT */
    /* Where the sections of a tile start, and where it ends, in bytes for each of its strips. */
    uint32_t groups_at;
    uint32_t factors_at;
    uint32_t biases_at;
    uint32_t strip_bytes;
    block_layout blocks; /* with a block coding, whose spans count as groups */
} packed_matrix;

LAYOUT_FUNCTION int has_biases(const packed_matrix *m)
{
    return m->biases_at != m->strip_bytes;
}

LAYOUT_FUNCTION uint32_t tile_count(const packed_matrix *m)
{
    return (m->strips + TILE_STRIPS - 1) / TILE_STRIPS;
}

LAYOUT_FUNCTION uint32_t tile_strips(const packed_matrix *m, uint32_t tile)
{
    const uint32_t left = m->strips - tile * TILE_STRIPS;
    return left < TILE_STRIPS ? left : (uint32_t)TILE_STRIPS;
}

LAYOUT_FUNCTION uint64_t tile_offset(const packed_matrix *m, uint32_t expert, uint32_t tile)
{
    return expert * m->expert_bytes + (uint64_t)tile * TILE_STRIPS * m->strip_bytes;
}

LAYOUT_FUNCTION uint32_t first_group(const packed_matrix *m, uint32_t chunk)
{
    return (uint32_t)((uint64_t)chunk * m->group_rate >> GROUP_RATE_SHIFT);
}

#endif
