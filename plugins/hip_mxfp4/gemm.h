/* One grouped GEMM: its shape, the choice of a kernel for it, and its launch. */
#ifndef MOE_HIP_GEMM_H
#define MOE_HIP_GEMM_H

#include "module.h"

/* All but the device pointers follows from an op's config. */
typedef struct rocm_gemm {
    moe_role role;
    uint32_t rows; /* outputs; a gated GEMM has a gate row and an up row for each */
    uint32_t cols;
    moe_dtype input_type; /* MOE_BF16, MOE_F16 or MOE_F32 */
    bool input_padded;    /* its rows are another GEMM's output */
    bool gated;
    bool has_bias;
    /* MOE_ROLE_ROUTER only. */
    uint32_t router_terms; /* the rows that add up to one expert's */
    uint32_t router_rows;  /* of all experts; the shared gate's follow */
    uint64_t choice_bias_bytes;
    const float *choice_bias;
    /* From rocm_gemm_describe. */
    const rocm_arch *arch;
    bool mxfp4;             /* else the weights are packed in 16 bits */
    uint32_t block_cols[2]; /* MXFP4: of each fragment's matrix, in whole blocks of ours */
    moe_dtype operand;      /* what the matrix cores multiply: MOE_BF16, MOE_F16 or MOE_FP4_E2M1 */
    uint32_t terms;         /* the operands that add up to a value of the input */
    bool fixed_order;       /* sums must not depend on the number of tokens */
    uint32_t compute_units;
    rocm_matrix matrix;
} rocm_gemm;

/* Whether an op quantizes inputs. It does so for all that its formats declare and in every run, or not at all. */
bool rocm_quantizes_inputs(const moe_op_config *config);

/* Completes a GEMM. The formats are those of a panel's two fragments. */
rocm_gemm rocm_gemm_describe(rocm_gemm gemm, const moe_op_config *config, const moe_format *first,
                             const moe_format *second);

/* The length of an output row, whose columns past `rows` are zero. */
uint32_t rocm_gemm_output_cols(const rocm_gemm *gemm);

/* The room in which one input row may be padded, split or quantized. */
uint64_t rocm_gemm_staging_bytes(const rocm_gemm *gemm);

/* The pairs in a tile that suit this many tokens. */
uint32_t rocm_gemm_choose_tile(const rocm_gemm *gemm, const rocm_routing *routing);

/* The same for two GEMMs that one sort serves. */
uint32_t rocm_gemm_share_tile(const rocm_gemm *first, const rocm_gemm *second, const rocm_routing *routing);

/* The most tiles that a schedule can have. */
uint32_t rocm_max_tiles(const rocm_schedule *schedule);

/* `params` has its schedule, input, output, activation and pairs_per_row. The input's rows may have any length. */
moe_status rocm_gemm_run(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params params, void *staging,
                         moe_error *error);

#endif
