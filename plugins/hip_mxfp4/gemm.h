/* One grouped GEMM: its shape, the choice of a kernel for it, and its launch. */
#ifndef MOE_HIP_GEMM_H
#define MOE_HIP_GEMM_H

#include "module.h"

/* How a matrix is packed, which names its decoder. */
typedef enum rocm_weights {
    ROCM_DENSE,
    ROCM_MXFP4,
    ROCM_NVFP4,
    ROCM_INT4,
    ROCM_INT8,
    ROCM_FP8,
    /* These two have no decoder, and meet FP8 activations. */
    ROCM_FP8_BY_STEP,
    ROCM_MXFP8
} rocm_weights;

/* All but the device pointers follows from an op's config. */
typedef struct rocm_gemm {
    moe_role role;
    const moe_format *format;
    uint32_t rows; /* outputs; with `gated`, each has a gate row and an up row */
    uint32_t cols;
    moe_dtype input_type; /* MOE_BF16, MOE_F16 or MOE_F32, as is the output's */
    moe_dtype output_type;
    rocm_epilogue epilogue;
    bool gated;
    bool has_bias;
    /* MOE_ROLE_ROUTER only. */
    uint32_t router_terms; /* the rows that add up to one expert's */
    uint32_t router_rows;  /* of all experts; the shared gate's follow */
    uint64_t choice_bias_bytes;
    const float *choice_bias;
    /* From rocm_gemm_describe. */
    const moe_op_config *config;
    const rocm_family *family;
    uint32_t step_cols;
    rocm_weights weights;
    bool ordered;      /* the codes are in activation order, and `columns` has each expert's */
    moe_dtype operand; /* what the matrix cores multiply: MOE_BF16, MOE_F16, MOE_FP8_E4M3 or MOE_FP4_E2M1 */
    uint32_t terms;    /* the operands that add up to a value of the input */
    rocm_fp8_rule fp8;
    rocm_matrix matrix;
    const uint32_t *columns;
} rocm_gemm;

/* With activations in 16 bits. */
rocm_weights rocm_weights_of(const moe_format *format);

static inline bool rocm_has_stored_input_scale(const rocm_gemm *gemm)
{
    return gemm->operand == MOE_FP8_E4M3 && gemm->format->flags & MOE_FORMAT_STATIC_INPUT;
}

/* Whether an op quantizes inputs. It does so for all that its formats declare and in every run, or not at all. */
bool rocm_quantizes_inputs(const moe_op_config *config);

rocm_gemm rocm_gemm_describe(rocm_gemm gemm, const moe_op_config *config);

/* The length of an output row, whose columns past `rows` are zero. */
uint32_t rocm_gemm_output_cols(const rocm_gemm *gemm);

/* The room in which the input may be padded, reordered, split into terms or quantized. */
uint64_t rocm_gemm_staging_bytes(const rocm_gemm *gemm, uint64_t tokens, uint32_t per_token);

/* The pairs in a tile that suit this many tokens, for GEMMs that one sort serves. */
uint32_t rocm_choose_tile(const rocm_gemm *gemms, uint32_t count, const rocm_routing *routing);

/* `params` has its schedule, rows and activation. The input's rows may have any length. */
moe_status rocm_gemm_run(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params params, void *staging,
                         moe_error *error);

#endif
