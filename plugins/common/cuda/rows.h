/* The kernels on either side of a grouped GEMM. Each (token, expert) pair is a row; `sort` puts the rows of an expert
 * together, and `combine` adds each token's rows up again. */
#ifndef MOE_CUDA_ROWS_H
#define MOE_CUDA_ROWS_H

#include "moe/matrix.h"

MOE_BEGIN_DECLS

enum {
    SORT_MAX_EXPERTS = 6000, /* two counters each, in 48 KB of shared memory */
    COMBINE_THREADS = 128,
    COMBINE_COLS = 8 /* for each thread */
};

/* A token has top_k routed pairs, then num_shared pairs for the experts after the routed ones. */
typedef struct routing {
    const int32_t *ids;
    const float *weights;
    const float *shared_weights; /* NULL means 1 */
    const int32_t *expert_map;   /* NULL means that an id is its expert */
    uint32_t tokens;
    uint32_t top_k;
    uint32_t num_ids;
    uint32_t num_experts;
    uint32_t num_shared;
    uint32_t weight_on_input;
} routing;

/* An expert's rows are cut into as few tiles as will hold them. There is one of these for each tile. */
typedef struct __attribute__((aligned(16))) row_tile {
    uint32_t expert;
    uint32_t first_row;  /* of the expert */
    uint32_t rows;       /* of the expert */
    uint32_t first_tile; /* of the expert */
} row_tile;

typedef struct row_totals {
    uint32_t tiles;
    uint32_t rows;
} row_totals;

/* The rows of an expert are in the order of their tokens, so that results never depend on timing. */
typedef struct sorted_rows {
    row_totals *totals;
    row_tile *tiles;
    int32_t *row_of_pair; /* [tokens][pairs]; -1 if skipped */
    uint32_t *token;      /* this and the rest: [rows] */
    uint32_t *expert;
    float *input_weight;
    float *output_weight;
} sorted_rows;

/* An expert's last tile may be short. Addresses and sizes are multiples of 16. */
typedef struct weight_tiles {
    const uint8_t *data;
    uint64_t expert_bytes;
    uint32_t tile_bytes;
    uint32_t tiles; /* of each expert */
} weight_tiles;

/* Each of the first `blocks` sorts block_pairs routed pairs. It needs at least as many threads, and 8 bytes of shared
 * memory for each expert. On Hopper, each further block prefetches the start of one tile of one pair's weights. */
typedef struct sort_args {
    routing routing;
    sorted_rows sorted;
    uint32_t tile_rows;
    uint32_t blocks;
    uint32_t block_pairs;
    uint32_t num_counters; /* a multiple of 4 */
    uint32_t *counters;    /* zeroed for the kernels that follow */
    weight_tiles weights;
    uint32_t prefetch_bytes; /* at most tile_bytes */
} sort_args;

/* Launch with tokens x column blocks. */
typedef struct combine_args {
    const void *rows;
    const int32_t *row_of_pair;
    const float *row_weight; /* NULL means 1 */
    void *output;
    uint32_t row_stride; /* a multiple of COMBINE_COLS, in elements */
    uint32_t cols;
    uint32_t pairs;
    uint32_t accumulate;
    /* For a biased kernel: each row adds bias_weight[row] * biases[row_expert[row]], whose stride is the rows'. */
    const float *biases;
    const float *bias_weight;
    const uint32_t *row_expert;
} combine_args;

const void *sort_kernel(void);
const void *combine_kernel(moe_dtype type);
const void *combine_bf16_kernel(moe_dtype type, int biased); /* its rows are bf16, whatever the output's type */

MOE_END_DECLS

#endif
