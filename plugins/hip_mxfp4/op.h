/* The ops. Each is up to three GEMMs and a kernel that finishes their rows: a weighted sum, or the choice of experts.
 */
#ifndef MOE_HIP_OP_H
#define MOE_HIP_OP_H

#include "gemm.h"

#include "base/numeric.h"
#include "common/route/extras.h"
#include "common/route/logit_bias.h"

typedef struct rocm_op {
    const moe_op_config *config;
    const struct rocm_op_kind *kind;
    rocm_module *module;
    rocm_routing routing; /* without what a run supplies */
    uint32_t num_gemms;
    rocm_gemm gemms[3]; /* gate with up, and down; gate, up and down; or the op's one matrix */
    route_extras extras;
    const float *logit_bias; /* NULL unless it is kept apart */
} rocm_op;

typedef struct rocm_op_kind {
    /* Fills in the routing and the GEMMs from the config. */
    void (*describe)(rocm_op *op);
    uint64_t (*workspace_bytes)(const rocm_op *op, uint32_t tokens);
    /* Queues `tokens` of the run's tokens, from `first` on. */
    moe_status (*run)(const rocm_op *op, const moe_op_args *args, uint32_t first, uint32_t tokens, moe_error *error);
} rocm_op_kind;

extern const rocm_op_kind rocm_experts_op;
extern const rocm_op_kind rocm_linear_op;
extern const rocm_op_kind rocm_route_op;

static inline uint64_t rocm_row_bytes(moe_dtype type, uint32_t cols)
{
    return (uint64_t)cols * (type == MOE_F32 ? 4 : 2);
}

/* A caller's array, from row `first` on. */
static inline rocm_rows rocm_rows_from(const void *array, moe_dtype type, uint32_t cols, uint32_t first)
{
    return (rocm_rows){.data = (char *)array + first * rocm_row_bytes(type, cols), .cols = cols, .type = type};
}

#endif
