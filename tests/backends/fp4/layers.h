/* The layers that the tests of cutlass_fp4 share. */
#ifndef MOE_TESTS_FP4_LAYERS_H
#define MOE_TESTS_FP4_LAYERS_H

#include "shapes.h"
#include "verify/call.h"
#include "verify/case_list.h"

static const char *const block_scaled[] = {"w4a4-nv", "w4a4-mx", "w4a8-mx"};

static inline moe_layer_config layer_of(shape size, const moe_expert_format *format)
{
    return MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = size.hidden,
                    .intermediate_size = size.intermediate, .num_experts = size.experts, .top_k = size.top_k,
                    .num_formats = 1, .formats = format);
}

/* Prepares random weights on cutlass_fp4, and opens a call of random tokens. */
static inline moe_status open_random_call(moe_device *device, const moe_layer_config *config, uint32_t weight_flags,
                                          uint32_t num_tokens, call *opened, moe_error *error)
{
    moe_weights weights = synthetic_open(config, (synthetic_options){.flags = weight_flags});
    batch tokens = batch_for(config, num_tokens);
    batch_draw_input(&tokens, 1);
    batch_draw_routing(&tokens, ROUTING_UNIFORM, 1);
    moe_layer *layer = NULL;
    *opened = (call){0};
    moe_status status = prepare_on(device, config, "cutlass_fp4", &weights, NULL, &layer, error);
    if (status == MOE_OK)
        status = call_open(opened, device, layer, &tokens, error);
    batch_free(&tokens);
    synthetic_close(&weights);
    return status;
}

static inline void close_random_call(call *opened)
{
    moe_layer *layer = (moe_layer *)opened->layer;
    call_close(opened);
    moe_layer_free(layer);
}

#endif
