/* What route.c and the routing kernels agree on. */
#ifndef MOE_CUDA_ROUTE_KERNELS_H
#define MOE_CUDA_ROUTE_KERNELS_H

#include "moe/config.h"

MOE_BEGIN_DECLS

enum {
    LOGITS_THREADS = 128,
    LOGITS_TILE_ROWS = 64,
    LOGITS_TILE_TOKENS = 128,
    LOGITS_CHUNK_COLS = 64,
    LOGITS_STAGES = 4, /* they fit the 99 KiB of a GeForce, and twice in an H100 */
    LOGITS_SHARED_BYTES = LOGITS_STAGES * (LOGITS_TILE_ROWS + LOGITS_TILE_TOKENS) * LOGITS_CHUNK_COLS * 2,
    CHOOSE_FIXED_BYTES = 1024, /* of shared memory */
    CHOOSE_BYTES_PER_EXPERT = 10,
    CHOOSE_MAX_BYTES = 64 << 10, /* enough for MOE_MAX_EXPERTS, and their sums */
    CHOOSE_MAX_THREADS = 128,
    IDENTITY_THREADS = 128,
    IDENTITY_COLS = 8,
    FUSED_WARPS = 16,
    FUSED_STEP_COLS = 32,
    FUSED_BLOCK_ROWS = 16,
    FUSED_BLOCK_TOKENS = 8,
    FUSED_MAX_SPLITS = 4,
    FUSED_BYTES_PER_ROW = CHOOSE_BYTES_PER_EXPERT + 12, /* a sum and two biases */
    PACKET_BYTES_PER_ROW = 8
};

/* The router's rows, then the shared gate's. Rounding a router's weights would change its choices, so a router of
 * another type than the input's is kept as a sum of several planes. The gate chooses nothing, and may be rounded. */
typedef struct router_matrix {
    const uint16_t *data; /* [planes][rows][stride], padded with zeros */
    uint32_t planes;
    uint32_t rows;   /* a multiple of LOGITS_TILE_ROWS */
    uint32_t stride; /* a multiple of FUSED_STEP_COLS */
} router_matrix;

/* Launch with tiles of rows x tiles of tokens x splits. */
typedef struct logits_args {
    router_matrix matrix;
    const uint16_t *input;
    float *sums; /* [tokens][splits][matrix.rows] */
    uint32_t tokens;
    uint32_t cols;
    uint32_t first_row;
} logits_args;

typedef struct norm_args {
    const uint16_t *input; /* NULL if this run needs no norm */
    uint16_t *output;      /* NULL if only the logits need it */
    const float *weight;
    uint32_t cols;
    float epsilon;
} norm_args;

/* Launch with a block for each token. */
typedef struct choose_args {
    const float *sums;
    const float *logits; /* the host's, in place of the sums and their bias; or NULL */
    const float *biases;
    int32_t *ids; /* NULL if only the shared gate is wanted */
    float *weights;
    float *shared_weights; /* NULL if there is no shared gate */
    uint32_t sums_stride;
    uint32_t splits;
    uint32_t first_row; /* this and the next: the rows that have sums */
    uint32_t end_row;
    uint32_t sums_at; /* in shared memory, after the choice's own */
    uint32_t experts;
    uint32_t top_k;
    moe_router router;
    /* Only the extended kernels read the rest. Each pointer may be NULL. */
    const float *expert_scales;
    const float *token_table;
    const float *image_bias;
    const int32_t *token_ids;
    norm_args norm;
} choose_args;

/* Launch with a block for each token that chooses, and then token blocks x row_blocks x splits small ones that
 * multiply. The pointers to the sums are not used. */
typedef struct fused_route_args {
    logits_args logits;
    choose_args choose;
    void *packets; /* [tokens][splits][row_blocks][8], each of two rows */
    uint32_t row_blocks;
    uint32_t splits; /* of the columns */
} fused_route_args;

/* Launch with a block of IDENTITY_THREADS for each token and IDENTITY_THREADS * IDENTITY_COLS columns. */
typedef struct identity_args {
    const uint16_t *input;
    uint16_t *output;
    const int32_t *ids;
    const float *weights;
    uint32_t cols;
    uint32_t top_k;
    uint32_t first_id;
    uint32_t num_ids;
} identity_args;

const void *identity_kernel(moe_dtype type);

/* The extended kernels also implement ROUTE_EXTRA_NEEDS. They are apart so that no other family pays for that. */
const void *fused_route_kernel(moe_dtype type, int extended);
const void *logits_kernel(moe_dtype type);
const void *choose_kernel(moe_dtype type, int extended);

MOE_END_DECLS

#endif
