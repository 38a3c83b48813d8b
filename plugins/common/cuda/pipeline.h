/* What every grouped GEMM is given, whatever its arithmetic: schedule.cuh deals out its work and pipeline.cuh feeds it.
 *
 * A block has 8 warps that multiply, 2 that gather tokens and 2 for the weights. It stays until the schedule has no
 * more jobs for it. A job is up to 256 weight rows times up to 128 tokens, in chunks of 128 bytes of each token. */
#ifndef MOE_CUDA_PIPELINE_H
#define MOE_CUDA_PIPELINE_H

#include "common/cuda/rows.h"

enum {
    PIPELINE_WARPS = 8,
    PIPELINE_THREADS = 384,
    PIPELINE_TILE_ROWS = 256,
    PIPELINE_MAX_TOKENS = 128,
    PIPELINE_TOKEN_BYTES = 128,
    PIPELINE_MAX_PARTS = 32
};

/* Rows that are each aligned to 16 bytes, and together span less than 4 GiB. */
typedef struct input_rows {
    const void *data;
    uint32_t stride_bytes;
    uint32_t bytes; /* of a row, a multiple of 16; the weights' padding columns meet zeros instead */
} input_rows;

typedef struct pipeline_args {
    input_rows input;
    const uint32_t *input_row; /* for each sorted row; NULL if the input is sorted already */
    const row_totals *totals;
    const row_tile *tiles;
    float *partials; /* [blocks][PIPELINE_TILE_ROWS * tile_tokens] */
    uint32_t *flags; /* [blocks][PIPELINE_WARPS], zero before and after */
    uint32_t tile_tokens;
    uint32_t token_unit;   /* an expert's rows are dealt out to its tiles in multiples of this */
    uint32_t weight_tiles; /* of each expert */
    uint32_t chunks;
    uint32_t stages;
    uint32_t stage_bytes;  /* a multiple of 1024 */
    uint32_t max_parts;    /* the most blocks that share one item's chunks */
    uint32_t split_below;  /* split the last wave's items only if it has fewer than this */
    uint32_t follows_sort; /* the kernel just before is the sort, so that nothing may be read early */
} pipeline_args;

#endif
