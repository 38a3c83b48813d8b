/* MOE_OP_SILU_QUANTIZE. It has no weights and no workspace, so there is nothing to measure. */
#ifndef MOE_CUDA_FP8_SILU_H
#define MOE_CUDA_FP8_SILU_H

#include "common/cuda/launch.h"

typedef struct silu_op {
    const moe_op_config *config;
    const void *kernel;
    bool pdl;
} silu_op;

const char *silu_probe(const moe_op_config *config, moe_error *reason);
moe_status silu_prepare(const moe_op_config *config, silu_op *op, moe_error *error);
moe_status silu_run(const silu_op *op, const moe_op_args *args, moe_error *error);

#endif
