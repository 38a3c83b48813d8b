#include "single.h"

#include "base/silu_quantize.h"
#include "call.h"

moe_status single_plan(const test_case *entry, moe_device *device, const char *backend, moe_plan **plan,
                       moe_error *error)
{
    if (entry->fused.struct_size)
        return moe_plan_create_silu_quantize(device, &entry->fused, backend, plan, error);
    moe_linear_layer_config config =
        MOE_INIT(moe_linear_layer_config, .flags = entry->layer_flags, .dtype = entry->dtype,
                 .input_size = entry->hidden, .output_size = entry->intermediate, .format = entry->format.up);
    return moe_plan_create_linear(device, &config, backend, plan, error);
}

/* Whether f32 arithmetic may round this gate's SiLU either way. For every other gate the result is exact. */
static bool is_near_tie(moe_dtype type, double gate)
{
    double silu = gate / (1 + exp(-gate));
    float ends[] = {(float)(silu * (1 - 0x1p-21)), (float)(silu * (1 + 0x1p-21))};
    round_to(type, ends, MOE_COUNT_OF(ends));
    return ends[0] != ends[1];
}

/* Groups differ in size so that a misplaced scale shows. Some are zero, and some fall below the least scale. */
static void shape_row(const moe_silu_quantize_config *config, float *gates, uint64_t *state)
{
    static const float sizes[] = {1, 0, 4, 0x1p-7F, 32, 0x1p-19F, 1};
    for (uint32_t first = 0; first < config->width; first += config->group_size) {
        float size = sizes[random_below(state, MOE_COUNT_OF(sizes))];
        for (uint32_t i = first; i < MOE_MIN(first + config->group_size, config->width); i++) {
            gates[i] *= size;
            gates[config->width + i] *= size;
        }
    }
}

void single_draw_input(const test_case *entry, batch *tokens)
{
    const moe_silu_quantize_config *config = &entry->fused;
    uint64_t state = entry->weights.seed;
    batch_draw_input(tokens, state);
    tokens->output_size = entry->intermediate;
    if (!config->struct_size)
        return;
    tokens->fused = config;
    tokens->output_size = config->width + moe_silu_groups(config);
    for (size_t token = 0; token < tokens->tokens; token++) {
        float *gates = tokens->input + token * tokens->hidden_size;
        shape_row(config, gates, &state);
        if (entry->flags & CASE_EVERY_GATE) {
            gates[0] = moe_half_decode(config->dtype, (uint16_t)token);
            gates[config->width] = 1;
        }
        round_to(config->dtype, gates, tokens->hidden_size);
        for (uint32_t i = 0; i < config->width; i++) {
            if (!isfinite(gates[i]) || is_near_tie(config->dtype, gates[i]))
                gates[i] = 0;
        }
    }
}

moe_status single_reference_output(const test_case *entry, moe_device *cpu, uint32_t quantizing,
                                   const moe_weights *weights, const batch *tokens, float *output, moe_error *error)
{
    test_case exact = *entry;
    batch exact_tokens = *tokens;
    if (!tokens->fused)
        exact.dtype = exact_tokens.dtype = MOE_F32;
    exact.layer_flags &= ~(uint32_t)MOE_LAYER_MUTABLE;
    if (quantizing)
        exact.layer_flags |= MOE_LAYER_QUANTIZE_INPUTS;
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    moe_status status = single_plan(&exact, cpu, "reference", &plan, error);
    if (status == MOE_OK)
        status = moe_layer_prepare(plan, weights, NULL, &layer, error);
    if (status == MOE_OK)
        status = call_once(cpu, layer, &exact_tokens, POISON_NAN, output, error);
    moe_layer_free(layer);
    moe_plan_free(plan);
    return status;
}
