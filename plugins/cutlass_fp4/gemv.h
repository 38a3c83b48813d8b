/* A layer of a few tokens on the matrix-vector kernel of gemv.cu, which reads the weights as the GEMMs have them:
 *
 *     gate and up, activated -> down, summed
 *     gate and up, activated -> down -> combine          if many tokens share experts
 *
 * Nothing is sorted: row token * pairs + pair belongs to that pair. Each launch quantizes its own input.
 *
 * A warp multiplies a fragment of 16 weight rows. The warps of a team have the same columns of different rows, and so
 * share the quantized input. A block has a team for each split of the columns, and if it sums a token's pairs, for each
 * pair. The splits take stages in turn, so that a block reads its rows in long runs. */
#ifndef MOE_FP4_GEMV_H
#define MOE_FP4_GEMV_H

#include "common/cuda/gemv.h"
#include "cutlass_fp4/kernels.h"

MOE_BEGIN_DECLS

enum {
    FP4_GEMV_MAX_ROWS = 512,
    FP4_GEMV_GROUP_ROWS = 8, /* of one expert, that a block takes at once: the columns of mma.sync */
    FP4_GEMV_FRAGMENT_ROWS = 16,
    FP4_GEMV_CHUNK_COLS = FP4_PADDING,
    FP4_GEMV_STAGE_CHUNKS = 2, /* a whole line of the cache from each row */
    FP4_GEMV_STAGES = 2,
    FP4_GEMV_STAGE_BYTES = FP4_GEMV_STAGE_CHUNKS * (1024 + 128), /* codes and scales */
    FP4_GEMV_INPUT_BYTES = 1024,                                 /* a piece from each lane, in 16 bits */
    FP4_GEMV_WARP_BYTES = FP4_GEMV_STAGES * FP4_GEMV_STAGE_BYTES + FP4_GEMV_INPUT_BYTES
};

/* What blockIdx.y stands for. */
typedef enum fp4_gemv_rows {
    FP4_BY_PAIR,
    FP4_BY_FIRST_PAIR, /* all pairs of its expert. The block ends at once if the expert has an earlier one. */
    FP4_BY_EXPERT,     /* the same, where the experts are fewer than the pairs */
    FP4_BY_TOKEN       /* all its pairs, which the block adds up */
} fp4_gemv_rows;

/* How a launch divides its work. For all pairs of an expert, a team has four warps or more. */
typedef struct fp4_gemv_split {
    fp4_gemv_rows by;
    uint32_t team_warps; /* a power of two, whose fragments lie in one tile of scales */
    uint32_t splits;
} fp4_gemv_split;

/* Launch with a tile's teams x pairs, experts or tokens x tiles. */
typedef struct fp4_gemv_args {
    routing routing;
    fp4_weights weights;
    const float *biases;
    const void *input;    /* 16-bit tokens, or for `down` a padded f32 row for each pair */
    void *output;         /* those f32 rows; for `down` the layer's output, or by expert weighted bf16 rows */
    int32_t *row_of_pair; /* for `combine`; NULL unless this launch is to write it */
    uint32_t hidden_size; /* a multiple of 8 */
    uint32_t is_bf16, gated, accumulate;
    moe_function function;
    glu_args glu;
    fp4_gemv_split split;
    uint32_t split_chunks; /* the most that one has */
    uint32_t team_shift;
    uint32_t per_split, per_pair; /* as in gemv_plan */
    /* 2, 16 and 256. Multiplying by numbers that it cannot see keeps ptxas from shifting on the busier pipe. */
    uint32_t shifts[3];
} fp4_gemv_args;

const void *fp4_gemv_kernel(moe_block_kind kind, int down, int grouped);

MOE_END_DECLS

#endif
