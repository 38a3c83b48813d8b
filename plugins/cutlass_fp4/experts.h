/* A bank of FP4 experts with block-scaled inputs. kernels.h has the steps. */
#ifndef MOE_FP4_EXPERTS_H
#define MOE_FP4_EXPERTS_H

#include "common/cuda/batch.h"
#include "cutlass_fp4/gemms.h"

typedef struct fp4_matrix {
    const moe_op_config *config;
    fp4_weights weights;
    moe_role first_role; /* it is this role's matrix, and then that of the next if there are two */
    uint32_t num_roles;
    uint32_t rows, cols; /* of each, unpadded */
    const float *biases; /* on the device, [experts][weights.rows]; or NULL */
    fp4_gemm gemms[FP4_TILES];
} fp4_matrix;

typedef struct fp4_experts {
    const moe_op_config *config;
    routing routing;
    fp4_matrix first, down;
    uint32_t batch_limit;
} fp4_experts;

const char *fp4_experts_probe(const moe_op_config *config, moe_error *reason);

/* Without its pointers. For an accepted config. */
fp4_experts fp4_experts_describe(const moe_op_config *config);

void fp4_experts_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes);
moe_status fp4_experts_prepare(const moe_op_config *config, moe_source *source, fp4_experts *e, moe_error *error);
moe_status fp4_experts_run(const fp4_experts *e, const moe_op_args *args, moe_error *error);

#endif
