/* What the host code and the kernels agree on: the packed layout, the list of kernels, and each one's argument.
 * Every pointer here is a device address. Valid as C and as C++. */
#ifndef MOE_HIP_ABI_H
#define MOE_HIP_ABI_H

#include "moe/config.h"

enum {
    ROCM_THREADS = 256, /* in a workgroup, unless the list of kernels says otherwise */
    ROCM_ONE_WAVE = 0,  /* in that list: 64 threads on CDNA, and 32 on RDNA */
    ROCM_SORT_THREADS = 1024,
    ROCM_BLOCK_COLS = 32,    /* the columns that share a scale, and that one lane holds */
    ROCM_FRAGMENT_ROWS = 16, /* the side of a matrix instruction: an MFMA on CDNA, a WMMA on RDNA */
    ROCM_PANEL_ROWS = 32,    /* two fragments: gate and up of the same 16 outputs, or else 32 outputs */
    ROCM_DECODE_TILE = 16,   /* the pairs in a tile of the decode kernels */
    ROCM_SHORT_TILE = 32,    /* and of the prefill kernels */
    ROCM_MEDIUM_TILE = 64,
    ROCM_TALL_TILE = 128,
    ROCM_BALLOT_PAIRS = 64,   /* the bits of a ballot's mask */
    ROCM_DECODER_KERNELS = 3, /* the tiles up to the medium one */
    ROCM_F32_TERMS = 3,       /* the bf16 values that add up to an f32 exactly */
    ROCM_F16_TERMS = 2,       /* and to an f16 */
    ROCM_SUM_COLS = 4,        /* for each thread of the sum kernel */
    ROCM_COPY_COLS = 8,       /* for each thread of the pad and quantize kernels */
    ROCM_FP8_ROW_COLS = 128   /* the most that neighbouring lanes of the FP8 quantize kernel find one scale for */
};

/* The columns that a wave takes at once: a block for each slice of 16 lanes. */
#define ROCM_STEP_COLS_OF(lanes) ((lanes) / ROCM_FRAGMENT_ROWS * ROCM_BLOCK_COLS)

/* The panels of a wave in a prefill kernel, which are what its registers have room for. */
#define ROCM_PREFILL_PANELS(lanes, dense) ((lanes) == 64 && !(dense) ? 2 : 1)

/* The packed layout is [slot][panel][step] of the following, so that a wave streams through memory in order:
 *
 *     codes    [fragment][piece][lane] of 16 bytes; there is a piece for every 4 bits of a code
 *     scales   MXFP4 and MXFP8: [lane][fragment] of one E8M0 byte
 *              NVFP4: [lane][fragment][half of the block] of one byte, the one that follows the sign in an f16
 *
 * Integers and FP8 have their scales by group instead, as [slot][panel][group][row of a fragment][fragment] of 16 bits.
 * Those of `scales` are the top of an f32. Those of `tails` are its next 8 bits, above the zero point. A format that
 * needs neither has a single group of tails. FP8 for the FP8 instructions has [slot][panel][group][row] of f32.
 *
 * Lane l holds row l % 16 of its fragment, and block l / 16 of its step. That is the FP4 operand of the block-scaled
 * MFMA. The other instructions take it eight columns at a time, with the activations' columns permuted to match. There
 * are two exceptions:
 *
 *     RDNA 3   Its WMMA leaves even rows in one half of the wave and odd rows in the other. So lane l holds row
 *              l % 2 * 8 + l % 16 / 2, which gives each lane the sums of consecutive rows, as elsewhere.
 *     MXFP8    Piece p of lane l has the 16 columns from 64 p + 16 (l / 16) on. Its scale is still that of block l
 * / 16. */
#define ROCM_CODES_INDEX(lanes, pieces, step, fragment, piece, lane)                                                   \
    ((((step)*2 + (fragment)) * (pieces) + (piece)) * (lanes) + (lane))

typedef struct rocm_groups {
    const void *data;
    uint32_t count;       /* in a panel */
    uint32_t blocks_log2; /* in a group */
} rocm_groups;

typedef struct rocm_matrix {
    const void *codes;
    rocm_groups scales;
    rocm_groups tails;
    const float *row_factors; /* [slot][panel][32]: restores the range that packing took out of each row */
    const float *bias;        /* the same shape; NULL if there is none */
    uint32_t panels;
    uint32_t steps;
} rocm_matrix;

/* Which expert each pair goes to. Pair `token * per_token + choice` is one row of work. A token's first
 * top_k choices are routed, and the rest are the shared experts. */
typedef struct rocm_routing {
    const int32_t *ids;
    const int32_t *map; /* NULL if ids name this bank's experts */
    const float *weights;
    const float *shared_weights; /* NULL means 1 */
    uint32_t tokens;
    uint32_t per_token;
    uint32_t top_k;
    uint32_t num_experts; /* routed */
    uint32_t num_ids;
    uint32_t weight_on_input;
} rocm_routing;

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
    rocm_routing routing;
    uint32_t *order; /* pairs by expert. The sort kernel writes these three. */
    rocm_tile *tiles;
    uint32_t *num_tiles;
    rocm_schedule_kind kind;
    uint32_t tile_pairs;
} rocm_schedule;

/* Rows of activations. Their length is a multiple of 32, and their starts are aligned to 16 bytes. */
typedef struct rocm_rows {
    void *data;
    uint8_t *scales; /* of codes, a word for each step of a row: an E8M0 for each block, or one f32 */
    uint32_t cols;
    moe_dtype type;
} rocm_rows;

/* How activations become FP8. */
typedef struct rocm_fp8_rule {
    const float *stored_scales; /* [slot]; NULL if the scales come from the values */
    uint32_t group_cols;        /* that share one: 32, 64, ROCM_FP8_ROW_COLS or MOE_WHOLE */
    uint16_t power_of_two;
    uint16_t by_block; /* 1 if they are written as E8M0, for the block-scaled MFMA */
} rocm_fp8_rule;

typedef enum rocm_epilogue {
    ROCM_EPILOGUE_STORE = 0,
    ROCM_EPILOGUE_GATE = 1,    /* also applies a routing weight that belongs on the input */
    ROCM_EPILOGUE_ACTIVATE = 2 /* and then the activation */
} rocm_epilogue;

typedef struct rocm_gemm_params {
    rocm_schedule schedule;
    rocm_matrix matrix;
    rocm_rows input;
    rocm_rows output; /* a row for each pair */
    rocm_rows gates;  /* in f32, if gate had a GEMM of its own; else its data is NULL */
    rocm_fp8_rule fp8;
    moe_activation activation;
    rocm_epilogue epilogue;
    uint32_t rounds_sums;   /* 1 to round each sum to bf16 first, as moe/config.h has it for FP4 inputs */
    uint32_t pairs_per_row; /* of the input: `per_token` if it has a row for each token, else 1 */
    uint32_t groups_x;      /* the grid's width */
    uint32_t steps;         /* of the input: those of the matrix, each once for every term of the input */
    uint32_t step_ratio;    /* the matrix's steps over these, in 65536ths, rounded up */
    uint32_t split_k_log2;  /* decode: split-K over 1 << this many waves */
    uint32_t reserved;
} rocm_gemm_params;

/* For the pad and quantize kernels. The rows that they read may have any length. */
typedef struct rocm_copy_params {
    rocm_rows from;
    rocm_rows to;
    /* pad, with activation order: a row is written for each pair, whose expert has the column that each one takes */
    const uint32_t *columns; /* [slot][the columns of whole steps]; else NULL */
    rocm_fp8_rule fp8;       /* with stored scales, too, a row is written for each pair */
    rocm_routing routing;
    uint32_t terms;         /* pad: above 1, each value becomes this many of bf16 that add up to it */
    uint32_t pairs_per_row; /* the rows that are written for each one that is read */
} rocm_copy_params;

typedef struct rocm_sum_params {
    rocm_routing routing;
    rocm_rows partials;
    rocm_rows output; /* of any length */
    uint32_t accumulate;
    uint32_t reserved;
} rocm_sum_params;

/* A logit is the sum of `terms` neighbouring values. */
typedef struct rocm_logits {
    const float *data; /* NULL if they are not wanted */
    uint32_t token_stride;
    uint32_t terms;
} rocm_logits;

typedef struct rocm_select_params {
    rocm_logits experts;
    rocm_logits shared;
    const float *choice_bias; /* NULL if there is none */
    int32_t *ids;
    float *weights;
    float *shared_weights;
    /* As in route_extras. */
    const float *expert_scales;
    const float *norm_weight;
    const float *token_table;
    const float *image_bias;
    const float *logit_bias;
    const int32_t *token_ids;
    rocm_rows input;  /* these two serve the norm and identity experts */
    rocm_rows output; /* its data is NULL if only the logits need the norm */
    float norm_epsilon;
    uint32_t has_host_logits; /* which no factor multiplies */
    moe_router router;
    uint32_t num_experts;
    uint32_t top_k;
    uint32_t num_identity_experts; /* if there are any, the ids and weights are read */
    uint32_t reserved;
} rocm_select_params;

typedef struct rocm_rate_params {
    const void *memory;
    float *sink; /* written only if a sum has a value that it cannot have, which keeps the work alive */
    uint32_t rounds;
    uint32_t reserved;
} rocm_rate_params;

enum {
    ROCM_RATE_UNROLL = 8 /* the 16-byte loads, or the products of eight values a lane, in one round */
};

/* X(name, threads, argument, body). A GEMM's name gives its weights, its activations and the pairs in a tile. In a code
 * object each name ends in the family, as in grouped_gemm_mxfp4_bf16_m16_gfx942. */
#define ROCM_GEMM(X, name, body) X(grouped_gemm_##name, ROCM_THREADS, rocm_gemm_params, body)

/* A decoder's kernels follow each other by the size of their tile. */
/* NOLINTBEGIN(bugprone-macro-parentheses): Weights is a type */
#define ROCM_GEMMS(X, name, Weights)                                                                                   \
    ROCM_GEMM(X, name##_m16, (gemm_decode<Step16<Weights>>))                                                           \
    ROCM_GEMM(X, name##_m32, (gemm_prefill<Feed16<Weights, ROCM_SHORT_TILE>>))                                         \
    ROCM_GEMM(X, name##_m64, (gemm_prefill<Feed16<Weights, ROCM_MEDIUM_TILE>>))

/* Those for FP8 activations. The first three quantize them in registers, and follow each other as moe_dtype does. */
#define ROCM_FP8_GEMMS(X, name, Weights)                                                                               \
    ROCM_GEMM(X, name##_fp8_from_f32_m16, (gemm_decode<Fp8Step<Weights, MOE_F32>>))                                    \
    ROCM_GEMM(X, name##_fp8_from_f16_m16, (gemm_decode<Fp8Step<Weights, MOE_F16>>))                                    \
    ROCM_GEMM(X, name##_fp8_from_bf16_m16, (gemm_decode<Fp8Step<Weights, MOE_BF16>>))                                  \
    ROCM_GEMM(X, name##_fp8_m16, (gemm_decode<CodeStep<Weights>>))                                                     \
    ROCM_GEMM(X, name##_fp8_m64, (gemm_prefill<CodeFeed<Weights, ROCM_MEDIUM_TILE>>))
/* NOLINTEND(bugprone-macro-parentheses) */

/* The decoders come in the order of rocm_weights, each for bf16 and then for f16. */
#define ROCM_KERNELS_COMMON(X)                                                                                         \
    ROCM_GEMMS(X, bf16_bf16, DenseWeights<MOE_BF16>)                                                                   \
    ROCM_GEMMS(X, f16_f16, DenseWeights<MOE_F16>)                                                                      \
    ROCM_GEMMS(X, mxfp4_bf16, Mxfp4Weights<MOE_BF16>)                                                                  \
    ROCM_GEMMS(X, mxfp4_f16, Mxfp4Weights<MOE_F16>)                                                                    \
    ROCM_GEMMS(X, nvfp4_bf16, Nvfp4Weights<MOE_BF16>)                                                                  \
    ROCM_GEMMS(X, nvfp4_f16, Nvfp4Weights<MOE_F16>)                                                                    \
    ROCM_GEMMS(X, int4_bf16, Int4Weights<MOE_BF16>)                                                                    \
    ROCM_GEMMS(X, int4_f16, Int4Weights<MOE_F16>)                                                                      \
    ROCM_GEMMS(X, int8_bf16, Int8Weights<MOE_BF16>)                                                                    \
    ROCM_GEMMS(X, int8_f16, Int8Weights<MOE_F16>)                                                                      \
    ROCM_GEMMS(X, fp8_bf16, Fp8Weights<MOE_BF16>)                                                                      \
    ROCM_GEMMS(X, fp8_f16, Fp8Weights<MOE_F16>)                                                                        \
    X(sort_pairs, ROCM_SORT_THREADS, rocm_schedule, (sort_by_expert))                                                  \
    X(pad_rows, ROCM_THREADS, rocm_copy_params, (pad))                                                                 \
    X(combine_pairs, ROCM_THREADS, rocm_sum_params, (weighted_sum))                                                    \
    X(select_experts, ROCM_ONE_WAVE, rocm_select_params, (select_for_token))                                           \
    X(rate_read, ROCM_THREADS, rocm_rate_params, (read_memory))                                                        \
    X(rate_multiply, ROCM_THREADS, rocm_rate_params, (keep_multiplying))

#define ROCM_KERNELS_FP8(X)                                                                                            \
    ROCM_FP8_GEMMS(X, fp8, Fp8Product)                                                                                 \
    X(quantize_rows_fp8, ROCM_THREADS, rocm_copy_params, (quantize_to_fp8))

#define ROCM_KERNELS_CDNA4(X)                                                                                          \
    ROCM_FP8_GEMMS(X, mxfp8, Mxfp8Product)                                                                             \
    ROCM_FP8_GEMMS(X, mxfp4, Mxfp4Fp8Product)                                                                          \
    ROCM_GEMM(X, mxfp4_mxfp4_from_f32_m16, (gemm_decode<Fp4Step<MOE_F32>>))                                            \
    ROCM_GEMM(X, mxfp4_mxfp4_from_f16_m16, (gemm_decode<Fp4Step<MOE_F16>>))                                            \
    ROCM_GEMM(X, mxfp4_mxfp4_from_bf16_m16, (gemm_decode<Fp4Step<MOE_BF16>>))                                          \
    ROCM_GEMM(X, mxfp4_mxfp4_m64, (gemm_prefill<CodeFeed<Mxfp4Product, ROCM_MEDIUM_TILE>>))                            \
    ROCM_GEMM(X, mxfp4_mxfp4_m128, (gemm_prefill<CodeFeed<Mxfp4Product, ROCM_TALL_TILE>>))                             \
    X(quantize_rows_mxfp4, ROCM_THREADS, rocm_copy_params, (quantize_to_fp4))

#endif
