/* The linear op, for the route op to call. */
#ifndef MOE_CPU_LINEAR_H
#define MOE_CPU_LINEAR_H

#include "cpu.h"

/* output = op->up * input + its bias, in `output_type`: the linear op, which is also the first half of routing. */
void cpu_run_linear(const cpu_op *op, const void *input, uint32_t num_tokens, moe_dtype output_type, void *output,
                    void *workspace);
uint64_t cpu_linear_workspace_bytes(const moe_op_config *config, uint32_t cols, uint32_t num_tokens);

#endif
