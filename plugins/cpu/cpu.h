/* What the parts of the CPU backend share. */
#ifndef MOE_CPU_CPU_H
#define MOE_CPU_CPU_H

#include "base/team/team.h"
#include "common/route/extras.h"
#include "common/route/logit_bias.h"
#include "host.h"
#include "pack.h"

typedef struct cpu_op {
    const moe_op_config *config;
    const cpu_kernels *kernels;
    uint32_t threads; /* the most that a job may use */
    cpu_projection gate;
    cpu_projection up; /* also the matrix of a linear op, and the router's */
    cpu_projection down;
    const int32_t *expert_map;
    const float *choice_bias;
    const float *shared_weight;
    route_extras extras;
    const float *logit_bias;    /* NULL unless it is kept apart */
    const uint16_t *silu_table; /* by the bits of a gate */
} cpu_op;

static inline bool cpu_rounds_inputs(const moe_op_config *config, const moe_format *format)
{
    return (config->needs & MOE_NEEDS_QUANTIZED_INPUTS) && format->input_element != MOE_DTYPE_NONE;
}

static inline void cpu_run_job(const cpu_op *op, const cpu_job *job)
{
    cpu_parallel_for(op->threads, job);
}

/* The life of one kind of op. Sizes are the same for every instruction set and thread count. */
typedef struct cpu_op_table {
    void (*measure)(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes);
    moe_status (*prepare)(cpu_op *op, moe_source *source, moe_error *error);
    void (*run)(const cpu_op *op, const moe_op_args *args);
} cpu_op_table;

extern const cpu_op_table cpu_experts_op, cpu_route_op, cpu_linear_op, cpu_silu_quantize_op;
extern const moe_device_table cpu_device_table;

#endif
