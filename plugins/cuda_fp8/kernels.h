/* What the host code and the kernels of the FP8 experts agree on.
 *
 * A tile of weights is two halves of 128 rows: gate and up of the same channels, or else 256 rows in a run. It is
 * stored chunk by chunk, each ready to be copied into a stage:
 *
 *     codes     [256 rows][128 columns], swizzled as wgmma_descriptor says; fp8_source_row orders the rows
 *     scales    [groups][256] floats in the rows' own order, or [groups][2] if the rows of each half all agree
 *
 * Where a scale spans a whole row, these are 1, and the real ones are kept apart like the biases. */
#ifndef MOE_FP8_KERNELS_H
#define MOE_FP8_KERNELS_H

#include "common/cuda/gemv.h"
#include "common/cuda/glu.h"
#include "moe/plugin.h"

#ifdef __CUDACC__
#define MOE_FP8_FUNCTION __host__ __device__ static constexpr
#else
#define MOE_FP8_FUNCTION static inline
#endif

/* Whether this pass of the compiler has FP8 products and conversions: from Ada on. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define MOE_FP8_PRODUCTS 1
#else
#define MOE_FP8_PRODUCTS 0
#endif

MOE_BEGIN_DECLS

enum {
    FP8_WARPGROUP_TOKENS = 64,
    FP8_HALF_ROWS = PIPELINE_TILE_ROWS / 2,
    FP8_SHUFFLED_ROWS = 32, /* fp8_source_row keeps a row within these */
    FP8_CHUNK_COLS = PIPELINE_TOKEN_BYTES,
    FP8_CODE_BYTES = PIPELINE_TILE_ROWS * FP8_CHUNK_COLS,
    FP8_MAX_SCALE_BYTES = 2 * PIPELINE_TILE_ROWS * 4,
    FP8_STAGE_TAIL_BYTES = 2048, /* see stage.cuh */
    FP8_MAX_STAGES = 4,
    FP8_QUANTIZE_THREADS = 256,
    FP8_PACK_THREADS = PIPELINE_TILE_ROWS,
    FP8_GEMV_UNITS = FP8_HALF_ROWS / 8,
    FP8_GEMV_CODE_BYTES = FP8_CODE_BYTES / FP8_GEMV_UNITS,
    FP8_GEMV_SCALE_BYTES = 32 * 4,
    FP8_GEMV_STAGE_BYTES = FP8_GEMV_CODE_BYTES + FP8_GEMV_SCALE_BYTES + 4 * FP8_CHUNK_COLS,
    FP8_GEMV_STAGES = 2
};

/* Without wgmma a thread has registers for half as many sums. Two such stages fit in 99 KiB. */
MOE_FP8_FUNCTION uint32_t fp8_tile_tokens(int hopper)
{
    return hopper ? 2 * FP8_WARPGROUP_TOKENS : 64;
}

/* A tile's tokens are padded to a multiple of this. */
MOE_FP8_FUNCTION uint32_t fp8_token_unit(int hopper)
{
    return hopper ? FP8_WARPGROUP_TOKENS : 16;
}

MOE_FP8_FUNCTION uint32_t fp8_stage_bytes(int hopper)
{
    return fp8_tile_tokens(hopper) * PIPELINE_TOKEN_BYTES + FP8_CODE_BYTES + FP8_MAX_SCALE_BYTES + FP8_STAGE_TAIL_BYTES;
}

/* The row that the tensor cores see as their column n. It gives each thread runs of 8 neighbouring outputs. */
MOE_FP8_FUNCTION uint32_t fp8_source_row(uint32_t n)
{
    return n / FP8_SHUFFLED_ROWS * FP8_SHUFFLED_ROWS + n % 8 / 2 * 8 + n % FP8_SHUFFLED_ROWS / 8 * 2 + n % 2;
}

/* Rows of FP8 codes with their scales, and the rule that makes them. */
typedef struct fp8_rows {
    uint8_t *codes;
    float *scales;             /* [rows][groups] */
    const float *stored_scale; /* for each expert; NULL if the scales come from the values */
    uint32_t stride;           /* whole chunks, padded with zeros */
    uint32_t groups;
    uint32_t group_shift; /* column >> this is its group: 6, 7, or 31 for one group */
    uint32_t power_of_two;
} fp8_rows;

typedef enum fp8_epilogue {
    FP8_GATED,   /* activate and quantize */
    FP8_UNGATED, /* the same, by the formula of glu.h without its `up` */
    FP8_RELU2,   /* the same */
    FP8_TO_BF16, /* weigh and round */
    FP8_TO_FP16
} fp8_epilogue;

typedef struct fp8_operands {
    const uint8_t *weights;  /* [experts][tiles][chunks] */
    const float *row_scales; /* this and the next: [experts][tiles][256]; or NULL */
    const float *biases;
    fp8_rows input;
    const float *row_weight; /* before an activation's bias, or after a product's; NULL means 1 */
    uint32_t chunk_bytes;
    uint32_t last_code_bytes; /* what the last tile needs of a chunk's codes */
    fp8_epilogue epilogue;
} fp8_operands;

/* A launch has at most one GEMM that activates, and one that makes products. */
typedef struct fp8_gemm_args {
    pipeline_args pipeline;
    fp8_operands operands[PIPELINE_MAX_GEMMS];
    fp8_rows activated;
    float *unrounded; /* in place of `activated`, if a scale spans more than a tile has */
    uint16_t *products;
    uint32_t product_stride;
    uint32_t plain_silu; /* `glu` has no clamps and no factors */
    glu_args glu;
} fp8_gemm_args;

/* The first launch quantizes 16-bit tokens and writes f32 activations, which the second quantizes in turn. */
typedef struct fp8_gemv_args {
    gemv_plan plan;
    const uint8_t *weights;
    const float *row_scales;
    const float *biases;
    fp8_rows rule; /* its buffers are not used */
    void *output;
    uint32_t cols; /* of the output */
    uint32_t chunk_bytes;
    uint32_t groups;
    uint32_t scales_by_row;
    fp8_epilogue epilogue;
    glu_args glu;
} fp8_gemv_args;

/* Launch with a block for each row. */
typedef struct fp8_quantize_args {
    const void *input;
    const row_totals *totals;  /* NULL if the rows are tokens rather than sorted rows */
    const uint32_t *input_row; /* NULL if the input has the same rows */
    const uint32_t *expert;
    fp8_rows output;
    uint32_t cols;
} fp8_quantize_args;

/* The input as the host has quantized it. Launch with a block for each token. */
typedef struct fp8_codes_args {
    const uint8_t *codes; /* this and the next: of the whole run */
    const void *scales;
    moe_scale_layout layout;
    float global_scale;
    uint32_t first_token, run_tokens;
    fp8_rows output;
    uint32_t cols;
} fp8_codes_args;

/* A slot's arrays. */
enum {
    FP8_WEIGHTS,
    FP8_ROW_SCALES,
    FP8_BIASES,
    FP8_INPUT_SCALES
};

/* Launch with chunks x tiles x slots. */
typedef struct fp8_pack_args {
    moe_device_tiles tiles;
    uint32_t slot_tiles;
    uint32_t num_roles;
    uint32_t block_cols[2]; /* of the formats of a tile's halves */
    uint32_t chunk_bytes;
    uint32_t groups;
    uint32_t scales_by_row;
} fp8_pack_args;

/* `groups` is the number of scales along a chunk: 1 or 2. */
const void *fp8_gemm_kernel(uint32_t groups, int scales_by_row);
const void *fp8_gemv_kernel(moe_dtype type, int second);
const void *fp8_quantize_kernel(moe_dtype input_type);
const void *fp8_codes_kernel(void);
const void *fp8_pack_kernel(void);

MOE_END_DECLS

#endif
