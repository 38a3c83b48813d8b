/* A bank: a chain of packed projections that each pair's row goes through, and the weighted sum at its end.
 * A linear op and a router's logits are banks too, of one shared expert with one projection. */
#ifndef XPU_BANK_H
#define XPU_BANK_H

#include "matrix.h"
#include "stream.h"

typedef struct xpu_projection {
    xpu_matrix matrix;
    xpu_input input;
    xpu_epilogue epilogue;
    xpu_kernel *gemv;
    xpu_kernel *short_gemm;
    xpu_kernel *tall_gemm;
} xpu_projection;

typedef struct xpu_bank {
    const moe_op_config *config;
    xpu_routing routing; /* `tokens` is the most in one pass */
    uint32_t experts;
    bool has_xmx;
    uint32_t num_projections;
    xpu_projection projections[3]; /* up with gate, and down; or gate, up and down */
    const int32_t *expert_map;     /* in device memory; may be NULL */
    xpu_kernel *sort;
    xpu_kernel *stage;
    xpu_kernel *combine;
} xpu_bank;

/* Pure. The config is an accepted one of any kind; a route op must have a router. */
void xpu_bank_plan(xpu_bank *bank, const moe_op_config *config);
void xpu_bank_measure(const xpu_bank *bank, uint32_t num_tokens, moe_op_sizes *sizes);

moe_status xpu_bank_prepare(xpu_bank *bank, xpu_library *library, moe_source *source, moe_error *error);

/* What the last projection leaves in the workspace. */
typedef struct xpu_results {
    const float *values;
    uint32_t stride;
    const uint32_t *pair_rows; /* NULL if each pair has the row of its own number, as it has with one expert anyway */
} xpu_results;

/* Each of these queues one pass, of at most bank->routing.tokens tokens. */
xpu_results xpu_bank_multiply(const xpu_bank *bank, const moe_op_args *args, xpu_stream *stream);
void xpu_bank_combine(const xpu_bank *bank, const moe_op_args *args, xpu_results results, xpu_stream *stream);

#endif
