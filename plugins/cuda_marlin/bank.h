/* A bank of experts as this plugin holds it. A linear op is a bank of one shared expert with only a last matrix. */
#ifndef MOE_MARLIN_BANK_H
#define MOE_MARLIN_BANK_H

#include "common/cuda/batch.h"
#include "cuda_marlin/kernels.h"

typedef struct projection {
    const moe_op_config *config;
    moe_role role; /* MOE_ROLE_GATE if interleaved */
    bool interleaved;
    bool biased;
    moe_format format;
    coding coding;
    variant variant;
    uint32_t rows; /* of each source matrix */
    uint32_t cols;
    uint32_t group_cols; /* as packed: 16, 32, a multiple of 64, or MOE_WHOLE */
    uint32_t groups;
    packed_matrix packed;
    const int32_t *order; /* on the device, [experts][cols]; NULL if the columns are in plain order */
} projection;

typedef struct bank {
    const moe_op_config *config;
    routing routing; /* without a run's pointers and tokens */
    moe_activation activation;
    uint32_t num_first; /* 0 for a linear op; 1 if ungated or interleaved; 2 for gate and then up */
    projection first[2];
    projection last;
    bool fused;           /* the first GEMM's epilogue applies the activation */
    bool gathers;         /* the input's columns need reordering or padding */
    bool hopper;          /* the kernels have wgmma */
    bool pdl;             /* they have programmatic dependent launch, and there is a GEMM for decode */
    uint32_t batch_limit; /* the most tokens that pass through the kernels at once */
} bank;

static inline uint32_t bank_input_cols(const bank *b)
{
    return b->num_first ? b->first[0].cols : b->last.cols;
}

/* ---- bank.c ---- */

const char *bank_probe(const moe_op_config *config, moe_error *reason);
void bank_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes);
moe_status bank_prepare(const moe_op_config *config, moe_source *source, bank *b, moe_error *error);

/* ---- block_layout.c ---- */

/* For a block coding. It reads the config, the format and group_cols. */
block_layout describe_blocks(const projection *p);

/* ---- tiling.c ---- */

/* Whether the sorted path takes gemm.cuh's kernel for prefill rather than that for decode. */
bool prefers_prefill(const bank *b, uint32_t tokens);
tiling choose_tiling(const bank *b, bool prefill, uint32_t tokens);

/* Sets the stages and the burst, given the bytes of a stage. */
void choose_stages(const bank *b, const projection *p, bool prefill, pipeline_args *pipeline);

bool prefers_gemv(const bank *b, uint32_t tokens);

/* How many of a strip's two fragments a block of the second matrix-vector launch takes. */
uint32_t choose_gemv_fragments(const bank *b, uint32_t tokens);

/* Whether so many tokens take the kernel of linear.cu, and the most warps that its blocks are to have. */
bool prefers_linear(const bank *b, uint32_t tokens);
uint32_t choose_linear_warps(const bank *b, uint32_t tokens, uint32_t warp_bytes);

/* ---- run.c ---- */

/* What a batch needs beyond batch_workspace_bytes and batch_sort_bytes. */
uint64_t bank_buffer_bytes(const bank *b, uint32_t tokens);
moe_status bank_run(const bank *b, const moe_op_args *args, moe_error *error);

static inline const void *gemm_kernel(moe_dtype type, variant v, bool prefill)
{
    if (v > VARIANT_COUNT)
        return type == MOE_BF16 ? block_gemm_kernel_bf16(v, prefill) : block_gemm_kernel_fp16(v, prefill);
    return type == MOE_BF16 ? gemm_kernel_bf16(v, prefill) : gemm_kernel_fp16(v, prefill);
}

static inline const void *gemv_kernel(const projection *p, uint32_t fragments)
{
    const moe_dtype type = p->config->dtype;
    return is_block_coding(p->coding) ? block_gemv_kernel(type, p->variant, &p->packed.blocks, fragments)
                                      : wna16_gemv_kernel(type, p->variant, fragments);
}

#endif
