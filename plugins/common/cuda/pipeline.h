/* What every grouped GEMM is given, whatever its arithmetic: schedule.cuh deals out its work and pipeline.cuh feeds it.
 *
 * A block has 8 warps that multiply and 4 that feed them. It stays until there are no more jobs. A job is up to 256
 * weight rows times up to 144 tokens, in chunks of 128 bytes of each token. A launch is one GEMM, or two of which the
 * second multiplies the output of the first. */
#ifndef MOE_CUDA_PIPELINE_H
#define MOE_CUDA_PIPELINE_H

#include "common/cuda/rows.h"

enum {
    PIPELINE_WARPS = 8,
    PIPELINE_THREADS = 384,
    PIPELINE_TILE_ROWS = 256,
    PIPELINE_MAX_TOKENS = 144,
    PIPELINE_TOKEN_BYTES = 128,
    PIPELINE_MAX_GEMMS = 2,
    PIPELINE_MAX_SPLITS = 32,
    PIPELINE_MAX_STAGES = 8,
    PIPELINE_JOBS_BYTES = 1024 /* of shared memory, before the stages */
};

/* Rows that are each aligned to 16 bytes, and together span less than 4 GiB. */
typedef struct input_rows {
    const void *data;
    uint32_t stride_bytes;
    uint32_t bytes; /* of a row, a multiple of 16; the weights' padding columns meet zeros instead */
} input_rows;

typedef struct pipeline_gemm {
    input_rows input;
    const uint32_t *input_row; /* for each sorted row; NULL if the input is sorted already */
    uint32_t weight_tiles;     /* of each expert */
    uint32_t chunks;
} pipeline_gemm;

typedef struct pipeline_args {
    pipeline_gemm gemms[PIPELINE_MAX_GEMMS];
    uint32_t num_gemms;
    uint32_t blocks; /* that the device holds at once; fewer are launched if there cannot be work for all */
    const row_totals *totals;
    const row_tile *tiles;
    uint32_t *tickets;  /* a counter, from 0 */
    uint32_t *finished; /* rows times tiles of the first of two GEMMs, from 0: in all, and then of each expert */
    float *partials;    /* [gemms][partial_tiles][partial_tokens * PIPELINE_TILE_ROWS] */
    uint32_t *flags;    /* [gemms][partial_tiles][PIPELINE_WARPS], zero before and after */
    uint32_t may_split;
    uint32_t partial_tiles;
    uint32_t partial_tokens;
    uint32_t tile_tokens;
    uint32_t token_unit; /* an expert's rows are dealt out to its tiles in multiples of this */
    uint32_t stages;
    uint32_t stage_bytes; /* a multiple of 1024 */
    uint32_t ring_bytes;
    uint32_t burst;        /* the weights of this many stages are asked for together; 0 means 1 */
    uint32_t follows_sort; /* the sort may still be running, so that nothing may be read early */
} pipeline_args;

#endif
