/* Cases of the single ops of moe/ops.h: what conformance.c needs in order to run them as it runs layers. */
#ifndef MOE_VERIFY_SINGLE_H
#define MOE_VERIFY_SINGLE_H

#include "test_case.h"

static inline bool is_single_op(const test_case *entry)
{
    return entry->flags & CASE_LINEAR || entry->fused.struct_size;
}

moe_status single_plan(const test_case *entry, moe_device *device, const char *backend, moe_plan **plan,
                       moe_error *error);

/* Makes a batch for the case's layer config into one for its op, and draws the input. */
void single_draw_input(const test_case *entry, batch *tokens);

/* As reference_output. */
moe_status single_reference_output(const test_case *entry, moe_device *cpu, uint32_t quantizing,
                                   const moe_weights *weights, const batch *tokens, float *output, moe_error *error);

#endif
