/* What the host code and the kernels agree on. */
#ifndef MOE_MARLIN_KERNELS_H
#define MOE_MARLIN_KERNELS_H

#include "common/cuda/gemv.h"
#include "common/cuda/glu.h"
#include "cuda_marlin/layout.h"
#include "moe/plugin.h"

MOE_BEGIN_DECLS

/* Each kernel has a variant for each coding, which takes groups of any size. The commonest formats have one more, which
 * is spared the scales that the steps of a chunk have in common. */
typedef enum variant {
    VARIANT_INT4_BY_CHUNK = CODING_COUNT,
    VARIANT_INT4_ZEROS_BY_CHUNK,
    VARIANT_FP4_BY_HALF_CHUNK,
    VARIANT_COUNT,
    VARIANT_Q4_K, /* the kernels of these two are in the files block_* */
    VARIANT_BLOCKS
} variant;

LAYOUT_FUNCTION variant variant_for(coding c, uint32_t chunk_groups)
{
    if (is_block_coding(c))
        return c == CODING_Q4_K ? VARIANT_Q4_K : VARIANT_BLOCKS;
    if (chunk_groups == 1 && (c == CODING_INT4 || c == CODING_INT4_ZEROS))
        return c == CODING_INT4 ? VARIANT_INT4_BY_CHUNK : VARIANT_INT4_ZEROS_BY_CHUNK;
    return chunk_groups <= 2 && c == CODING_FP4 ? VARIANT_FP4_BY_HALF_CHUNK : (variant)c;
}

typedef enum epilogue_kind {
    EPILOGUE_NONE,  /* a plain matrix: its sums */
    EPILOGUE_RELU2, /* a plain matrix: max(min(sum, limit), 0) squared */
    EPILOGUE_GLU    /* an interleaved matrix: the formula of glu.h */
} epilogue_kind;

/* output[row] = kind(sums * row_scale[row] + bias) * row_weight[row]. Rows are padded to whole strips. */
typedef struct epilogue {
    void *output;
    const float *row_scale;  /* NULL means 1 */
    const float *row_weight; /* NULL means 1 */
    uint32_t stride;         /* in elements */
    epilogue_kind kind;
    uint32_t f32; /* the output is f32 rather than 16-bit */
    /* It is one of the usual two, which have code of their own: SwiGLU or the sums, with no bias. In bf16 nothing is by
     * row and the output is 16-bit. In fp16 SwiGLU is stored as f32, and the sums have both factors by row. */
    uint32_t simple;
    glu_args glu;
} epilogue;

/* ---- The grouped GEMM: gemm.cuh ---- */

enum {
    GEMM_BARRIER_BYTES = 128, /* 16 are used; the rest keeps what follows aligned */
    BLOCK_STAGE_RECORDS_AT = GEMM_BARRIER_BYTES + TILE_STRIPS * (FACTOR_BYTES + 4 * STRIP_ROWS)
};

/* The most tokens in a tile. Only on Hopper do the warps that load give registers to those that hold sums. */
LAYOUT_FUNCTION uint32_t gemm_max_tokens(int hopper, int prefill)
{
    if (hopper)
        return prefill ? (uint32_t)PIPELINE_MAX_TOKENS : 32;
    return prefill ? 64 : 24;
}

/* A tile's tokens are padded to a multiple of this. */
LAYOUT_FUNCTION uint32_t gemm_token_unit(int prefill)
{
    return prefill ? 16 : 8;
}

/* There is a mainloop for each multiple of this many tokens. Each holds a whole decoder, which for any block type is
 * long. */
LAYOUT_FUNCTION uint32_t gemm_token_step(coding c, int hopper, int prefill)
{
    return c != CODING_BLOCKS ? gemm_token_unit(prefill) : gemm_max_tokens(hopper, prefill) / (hopper + prefill + 1);
}

/* What a stage of the ring holds: see stage.cuh and block_gemm.cuh. */
LAYOUT_FUNCTION uint32_t gemm_stage_bytes(coding c, const packed_matrix *m, uint32_t tile_tokens)
{
    const uint32_t strip = strip_code_bytes(c) + FACTOR_BYTES + m->chunk_groups * strip_group_bytes(c);
    const uint32_t weights = is_block_coding(c) ? BLOCK_STAGE_RECORDS_AT + TILE_STRIPS * m->blocks.record_bytes
                                                : TILE_STRIPS * strip + GEMM_BARRIER_BYTES;
    return (tile_tokens * PIPELINE_TOKEN_BYTES + weights + 1023) / 1024 * 1024;
}

typedef struct gemm_args {
    pipeline_args pipeline;
    packed_matrix weights[PIPELINE_MAX_GEMMS];
    epilogue epilogues[PIPELINE_MAX_GEMMS];
} gemm_args;

/* ---- The matrix-vector kernel for a few tokens: gemv.cu ---- */

LAYOUT_FUNCTION uint32_t gemv_stages(coding c, uint32_t fragments)
{
    if (c == CODING_BLOCKS)
        return 5 - fragments;
    return code_bits(c) == 4 ? 8 - 2 * fragments : (code_bits(c) == 8 ? 4 : 3) - (fragments - 1);
}

/* With fp16, the token may be in f32. */
LAYOUT_FUNCTION uint32_t gemv_stage_bytes(coding c, uint32_t fragments, int is_bf16)
{
    return strip_code_bytes(c) / 2 * fragments + CHUNK_STEPS * strip_group_bytes(c) + CHUNK_COLS * (is_bf16 ? 2 : 4);
}

/* The most bytes of fields in a record of block_layout.h, and where the codes follow those, the units and the token. */
LAYOUT_FUNCTION uint32_t block_field_room(coding c)
{
    return STRIP_ROWS * (c == CODING_Q4_K ? 4 : 12);
}

LAYOUT_FUNCTION uint32_t block_gemv_codes_at(coding c, int is_bf16)
{
    return block_field_room(c) + 4 * STRIP_ROWS + CHUNK_COLS * (is_bf16 ? 2 : 4);
}

LAYOUT_FUNCTION uint32_t gemv_warp_bytes(coding c, const packed_matrix *m, uint32_t fragments, moe_dtype type)
{
    const uint32_t of_blocks = block_gemv_codes_at(c, type == MOE_BF16) + fragments * m->blocks.fragment_bytes;
    return gemv_stages(c, fragments) *
           (is_block_coding(c) ? of_blocks : gemv_stage_bytes(c, fragments, type == MOE_BF16));
}

/* In the second launch, the epilogue has only an output, and its stride is the exact width. */
typedef struct gemv_args {
    gemv_plan plan;
    packed_matrix weights;
    epilogue epilogue;
    uint32_t f32_input; /* for fp16 only */
} gemv_args;

/* ---- The linear op for a few tokens: linear.cu, with the arguments of a second matrix-vector launch ---- */

enum {
    LINEAR_STAGES = 2,
    LINEAR_MAX_WARPS = 16,
    LINEAR_TOKEN_BYTES = 2 * CHUNK_COLS + 16 /* so that the same columns of eight tokens lie in different banks */
};

LAYOUT_FUNCTION uint32_t linear_stage_bytes(coding c, uint32_t tokens)
{
    return strip_code_bytes(c) + CHUNK_STEPS * strip_group_bytes(c) + (tokens + 7) / 8 * 8 * LINEAR_TOKEN_BYTES;
}

/* ---- Packing: pack.cu and block_pack.cu ---- */

enum {
    PACK_THREADS = 256,
    BLOCK_PACK_THREADS = 128,
    PACK_BLOCK_CHUNKS = 64 /* a block for a whole strip of a long row would leave most of the device idle */
};

/* A slot's arrays. */
enum {
    PACKED_TILES,
    PACKED_ORDER
};

/* Launch with the tiles' strips x any number of blocks x slots. */
typedef struct pack_args {
    moe_device_tiles tiles;
    packed_matrix packed;
    coding coding;
    moe_dtype dtype; /* of the activations */
    moe_dtype element;
    moe_dtype scale_type;
    uint32_t interleaved;
    uint32_t cols;
    uint32_t block_cols; /* of the format */
    uint32_t group_cols; /* this and the next: as packed */
    uint32_t groups;
} pack_args;

/* ---- Kernels for the uncommon cases, a block for each row: rows.cu ---- */

enum {
    ROW_MAX_THREADS = 1024
};

/* Copies tokens to sorted rows, putting their columns in an expert's order and padding them with zeros. */
typedef struct gather_args {
    const uint16_t *input;
    const int32_t *order; /* [experts][cols]; NULL if plain */
    sorted_rows sorted;
    uint16_t *output;
    uint32_t cols;
    uint32_t stride;
} gather_args;

/* Turns f32 rows into 16-bit ones. An fp16 row that would overflow is divided by a power of two, kept in row_scale. */
typedef struct activate_args {
    const float *gate; /* NULL if there is none, or if `up` is activated already */
    const float *up;
    uint16_t *output;
    float *row_scale;
    uint32_t cols;
    uint32_t stride;
    uint32_t apply; /* 0 if `up` is activated already */
    moe_function function;
    glu_args glu;
} activate_args;

const void *gemm_kernel_bf16(variant v, int prefill);
const void *gemm_kernel_fp16(variant v, int prefill);
const void *wna16_gemv_kernel(moe_dtype type, variant v, uint32_t fragments);
const void *linear_kernel(moe_dtype type, variant v);
const void *pack_kernel(void);
const void *block_gemm_kernel_bf16(variant v, int prefill);
const void *block_gemm_kernel_fp16(variant v, int prefill);
const void *block_gemv_kernel(moe_dtype type, variant v, const block_layout *layout, uint32_t fragments);
const void *block_pack_kernel(void);
const void *gather_kernel(void);
const void *activate_kernel(moe_dtype type);

MOE_END_DECLS

#endif
