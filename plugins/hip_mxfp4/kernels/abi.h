/* What the host code and the kernels agree on: the packed layout, the list of kernels, and each one's argument.
 * Every pointer here is a device address. Valid as C and as C++. */
#ifndef MOE_HIP_ABI_H
#define MOE_HIP_ABI_H

#include "moe/config.h"

enum {
    ROCM_LANES = 64,
    ROCM_WAVES = 4, /* in a workgroup, unless the list of kernels says otherwise */
    ROCM_THREADS = ROCM_WAVES * ROCM_LANES,
    ROCM_SORT_THREADS = 1024,
    ROCM_BLOCK_COLS = 32,          /* the columns that share a scale, and that one lane holds */
    ROCM_STEP_COLS = 128,          /* the columns that a wave takes at once */
    ROCM_FRAGMENT_ROWS = 16,       /* the side of an MFMA */
    ROCM_PANEL_ROWS = 32,          /* two fragments: gate and up of the same 16 outputs, or else 32 outputs */
    ROCM_DECODE_TILE = 16,         /* the pairs in a tile of the decode kernels */
    ROCM_DENSE_PIECES = 4,         /* the 16-byte loads that fill a lane with a block of 16-bit weights */
    ROCM_F32_TERMS = 3,            /* the bf16 values that add up to an f32 exactly */
    ROCM_SUM_COLS = 4,             /* for each thread of the sum kernel */
    ROCM_COPY_COLS = 8,            /* for each thread of the pad and quantize kernels */
    ROCM_PREFILL_MXFP4_PANELS = 2, /* for each wave of a prefill kernel */
    ROCM_PREFILL_DENSE_PANELS = 1
};

/* The packed layout is [expert][panel][step] of the following, so that a wave streams through memory in order:
 *
 *     codes    [fragment][piece][lane] of 16 bytes; MXFP4 has one piece
 *     scales   [lane][fragment] of one E8M0 byte; MXFP4 only
 *
 * Lane l holds row l % 16 of its fragment and block l / 16 of its step. That is the operand of the block-scaled MFMA.
 * The 16-bit MFMAs take it eight columns at a time, with the activations' columns permuted to match. */
#define ROCM_CODES_INDEX(pieces, step, fragment, piece, lane)                                                          \
    ((((step)*2 + (fragment)) * (pieces) + (piece)) * ROCM_LANES + (lane))

typedef struct rocm_matrix {
    const void *codes;
    const void *scales;
    const float *row_factors; /* [expert][panel][32]: restores the range that packing took out of each row */
    const float *bias;        /* the same shape; NULL if there is none */
    uint32_t panels;
    uint32_t steps;
} rocm_matrix;

/* Which expert each pair goes to. Pair `token * slots + slot` is one row of work; slots past top_k are shared. */
typedef struct rocm_picks {
    const int32_t *ids;
    const int32_t *map; /* NULL if ids name this bank's experts */
    const float *weights;
    const float *shared_weights; /* NULL means 1 */
    uint32_t tokens;
    uint32_t slots;
    uint32_t top_k;
    uint32_t num_experts; /* routed */
    uint32_t num_ids;
    uint32_t weight_on_input;
} rocm_picks;

/* A run of pairs that share an expert. */
typedef struct rocm_tile {
    uint32_t expert;
    uint32_t first; /* in the sorted order */
    uint32_t count;
} rocm_tile;

typedef enum rocm_schedule_kind {
    ROCM_SCHEDULE_DIRECT = 0, /* top_k is 0, so every expert takes every token */
    ROCM_SCHEDULE_BALLOT = 1, /* at most 64 pairs: each wave finds its own, which saves the sort's launch */
    ROCM_SCHEDULE_SORTED = 2
} rocm_schedule_kind;

typedef struct rocm_schedule {
    rocm_picks picks;
    uint32_t *order; /* pairs by expert. The sort kernel writes these three. */
    rocm_tile *tiles;
    uint32_t *num_tiles;
    rocm_schedule_kind kind;
    uint32_t tile_pairs;
} rocm_schedule;

/* Rows of activations. Their length is a multiple of 32, and their starts are aligned to 16 bytes. */
typedef struct rocm_rows {
    void *data;
    uint8_t *scales; /* MOE_FP4_E2M1 only: [rows][cols / 32] */
    uint32_t cols;
    moe_dtype type;
} rocm_rows;

typedef struct rocm_gemm_params {
    rocm_schedule schedule;
    rocm_matrix matrix;
    rocm_rows input;
    rocm_rows output; /* a row for each pair */
    moe_activation activation;
    uint32_t activate;      /* 1 to apply it, and any routing weight that belongs on the input */
    uint32_t pairs_per_row; /* of the input: `slots` if it has a row for each token, else 1 */
    uint32_t groups_x;      /* the grid's width */
    uint32_t steps;         /* of the input: those of the matrix, each once for every term of an f32 input */
    uint32_t step_ratio;    /* the matrix's steps over these, in 65536ths, rounded up */
    uint32_t split_log2;    /* decode: 1 << this many waves share a panel, each taking a part of the columns */
} rocm_gemm_params;

/* For the pad and quantize kernels. Rows that are padded may have any length and alignment. */
typedef struct rocm_copy_params {
    rocm_rows from;
    rocm_rows to;
} rocm_copy_params;

typedef struct rocm_sum_params {
    rocm_picks picks;
    rocm_rows partials;
    rocm_rows output; /* of any length */
    uint32_t accumulate;
    uint32_t reserved;
} rocm_sum_params;

/* A logit is the sum of `terms` values that lie `term_stride` apart. */
typedef struct rocm_logits {
    const float *data; /* NULL if they are not wanted */
    uint32_t token_stride;
    uint32_t term_stride;
    uint32_t terms;
    uint32_t reserved;
} rocm_logits;

typedef struct rocm_select_params {
    rocm_logits experts;
    rocm_logits shared;
    const float *choice_bias; /* NULL if there is none */
    int32_t *ids;
    float *weights;
    float *shared_weights;
    moe_router router;
    uint32_t num_experts;
    uint32_t top_k;
} rocm_select_params;

typedef struct rocm_rate_params {
    const void *memory;
    float *sink; /* written only if a sum has a value that it cannot have, which keeps the work alive */
    uint32_t rounds;
    uint32_t reserved;
} rocm_rate_params;

enum {
    ROCM_RATE_UNROLL = 8 /* the 16-byte loads, or the 16x16x32 products, in one round */
};

/* X(name, threads, argument, body). GEMMs are named by weights, activations and the pairs in a tile. */
#define ROCM_KERNELS_COMMON(X)                                                                                         \
    X(decode_mxfp4_bf16_n16, ROCM_THREADS, rocm_gemm_params, (gemm_decode<Mxfp4Weights<MOE_BF16>>))                    \
    X(prefill_mxfp4_bf16_n32, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<Mxfp4Weights<MOE_BF16>, 32>>))    \
    X(prefill_mxfp4_bf16_n64, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<Mxfp4Weights<MOE_BF16>, 64>>))    \
    X(decode_mxfp4_f16_n16, ROCM_THREADS, rocm_gemm_params, (gemm_decode<Mxfp4Weights<MOE_F16>>))                      \
    X(prefill_mxfp4_f16_n32, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<Mxfp4Weights<MOE_F16>, 32>>))      \
    X(prefill_mxfp4_f16_n64, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<Mxfp4Weights<MOE_F16>, 64>>))      \
    X(decode_dense_bf16_n16, ROCM_THREADS, rocm_gemm_params, (gemm_decode<DenseWeights<MOE_BF16>>))                    \
    X(prefill_dense_bf16_n32, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<DenseWeights<MOE_BF16>, 32>>))    \
    X(prefill_dense_bf16_n64, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<DenseWeights<MOE_BF16>, 64>>))    \
    X(decode_dense_f16_n16, ROCM_THREADS, rocm_gemm_params, (gemm_decode<DenseWeights<MOE_F16>>))                      \
    X(prefill_dense_f16_n32, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<DenseWeights<MOE_F16>, 32>>))      \
    X(prefill_dense_f16_n64, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<WideFeed<DenseWeights<MOE_F16>, 64>>))      \
    X(sort_pairs, ROCM_SORT_THREADS, rocm_schedule, (sort_by_expert))                                                  \
    X(pad_rows, ROCM_THREADS, rocm_copy_params, (pad))                                                                 \
    X(sum_slots, ROCM_THREADS, rocm_sum_params, (weighted_sum))                                                        \
    X(select_experts, ROCM_LANES, rocm_select_params, (select_for_token))                                              \
    X(rate_read, ROCM_THREADS, rocm_rate_params, (read_memory))                                                        \
    X(rate_multiply, ROCM_THREADS, rocm_rate_params, (keep_multiplying))

#define ROCM_KERNELS_CDNA4(X)                                                                                          \
    X(prefill_mxfp4_mxfp4_n64, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<Fp4Feed<64>>))                            \
    X(prefill_mxfp4_mxfp4_n128, ROCM_THREADS, rocm_gemm_params, (gemm_prefill<Fp4Feed<128>>))                          \
    X(quantize_rows, ROCM_THREADS, rocm_copy_params, (quantize))

#endif
