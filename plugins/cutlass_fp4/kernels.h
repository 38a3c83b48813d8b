/* What the host code and our own kernels agree on. A batch of more tokens than gemv.h takes is five launches:
 *
 *     gather -> GEMM (gate and up) -> activate -> GEMM (down) -> combine
 *
 * Weights and rows are stored alike: codes row after row, padded with zeros to FP4_PADDING columns, and scales in
 * MOE_SCALES_128X4. An expert's rows follow the last one's at once, but its scales start a new tile. */
#ifndef MOE_FP4_KERNELS_H
#define MOE_FP4_KERNELS_H

#include "base/block_inputs.h"
#include "common/cuda/glu.h"
#include "common/cuda/rows.h"
#include "cutlass_fp4/gemm.h"
#include "moe/plugin.h"

MOE_BEGIN_DECLS

enum {
    FP4_PADDING = 128,   /* rows: a tile of scales. Columns: what the copy engine needs of FP4 beside FP8. */
    FP4_PIECE_COLS = 16, /* that one thread quantizes */
    FP4_GATHER_THREADS = 1024,
    FP4_ACTIVATE_THREADS = 256,
    FP4_PACK_THREADS = 256
};

/* The global scales of one projection of an expert; 1 where its format has none. */
typedef struct fp4_factors {
    float weights[2]; /* of gate and up, or of the one matrix twice */
    float input;      /* with which its input is quantized */
} fp4_factors;

/* One projection of every expert. Gate and up are one matrix, gate first. */
typedef struct fp4_weights {
    const uint8_t *codes, *scales;
    const fp4_factors *factors;
    uint32_t rows, cols; /* of an expert, padded */
    moe_block_kind kind; /* of its input; the weights have the same blocks */
} fp4_weights;

/* A GEMM's quantized input, and its output. */
typedef struct fp4_product {
    fp4_weights weights;
    uint8_t *codes, *scales;
    uint16_t *sums; /* [rows][weights.rows] */
    fp4_groups groups;
} fp4_product;

/* What `gather` leaves `activate` about each row. */
typedef struct __attribute__((aligned(16))) fp4_row {
    float gate, up; /* what multiplies those sums: the global scales of both operands, and a routing weight */
    float activation_scale;
    uint32_t scale_row;
} fp4_row;

/* A row's scales lie four to a sector, and scattering those costs more than all its codes. So a cooperative launch of
 * `gather` first stores them as whole rows, once for all rows that have the same, and ends by writing whole tiles. */
typedef struct fp4_staging {
    uint8_t *scales;     /* [rows][fp4_staged_bytes]; NULL in an ordinary launch */
    uint32_t *source;    /* for each row of the tiles: the row here that has its scales */
    uint32_t *tile_rows; /* for each tile down: the expert's rows from there on */
    uint32_t *counts;    /* [blocks][experts]: routed pairs, so that a block need count only its own */
} fp4_staging;

/* The input as the host has quantized it. */
typedef struct fp4_codes {
    const uint8_t *codes;  /* of this batch; NULL if there are none */
    const uint8_t *scales; /* of the whole run */
    moe_scale_layout layout;
    float global_scale;
    uint32_t first_token, run_tokens;
} fp4_codes;

/* Launch with a block for every block_tokens tokens, which have no more routed pairs than it has threads, and with 8
 * bytes of shared memory for each expert. */
typedef struct fp4_gather_args {
    routing routing;
    sorted_rows sorted;
    fp4_row *rows;
    float *sum_weight; /* for each row: its output weight times down's global scales */
    fp4_staging staging;
    fp4_product first, down;
    const void *input;
    fp4_codes given;
    uint32_t input_cols;
    uint32_t block_tokens;
    uint32_t num_groups; /* the experts that have rows come first, and then empty groups */
} fp4_gather_args;

/* Launch with a thread for each piece of each row that there can be. */
typedef struct fp4_activate_args {
    const uint16_t *sums;
    uint8_t *codes, *scales;
    const row_totals *totals;
    const fp4_row *rows;
    const uint32_t *expert; /* of each row */
    const float *biases;    /* [experts][a row of sums]; or NULL */
    uint32_t cols;
    uint32_t gated;
    moe_function function;
    glu_args glu;
} fp4_activate_args;

/* A slot's arrays. */
enum {
    FP4_CODES,
    FP4_SCALES,
    FP4_BIASES,
    FP4_FACTORS
};

/* Launch with a block for every FP4_PADDING columns x each tile's roles x slots. */
typedef struct fp4_pack_args {
    moe_device_tiles tiles;
    fp4_weights weights;
    uint32_t num_roles;
    uint32_t cols;          /* unpadded */
    uint32_t block_cols[2]; /* of the roles' formats */
} fp4_pack_args;

MOE_INLINE uint32_t fp4_staged_bytes(moe_block_kind kind, uint32_t cols)
{
    return (moe_block_count(kind, cols) + 31) / 32 * 32;
}

MOE_INLINE fp4_scale_tiles fp4_scale_tiles_of(moe_block_kind kind, uint32_t rows, uint32_t cols)
{
    const int32_t down = (int32_t)(moe_scale_tokens(MOE_SCALES_128X4, rows) / 128);
    const int32_t across = (int32_t)(moe_scale_groups(MOE_SCALES_128X4, moe_block_count(kind, cols)) / 4);
    const fp4_scale_tiles tiles = {down, across, 1, 512 * across, 512 * across * down};
    return tiles;
}

const void *fp4_gather_kernel(moe_block_kind kind, moe_dtype type);
const void *fp4_gather_codes_kernel(moe_block_kind kind);
const void *fp4_activate_kernel(moe_block_kind kind);
const void *fp4_pack_kernel(void);

/* What stands in for CUTLASS on sm_90. */
fp4_gemm fp4_hopper_gemm(moe_block_kind kind);

MOE_END_DECLS

#endif
