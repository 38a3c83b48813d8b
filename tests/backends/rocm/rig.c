#include "rig.h"

#include <stdlib.h>

moe_runtime *runtime;
moe_device *gpu, *cpu;
moe_error error;

int rig_open(void **state)
{
    (void)state;
    const moe_runtime_options options =
        MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK, .num_threads = 1);
    assert_ok(moe_runtime_open(&options, &runtime, &error));
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &cpu, &error));
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_ROCM, 0, &gpu, &error));
    assert_string_equal(moe_device_get_info(gpu)->arch, emulator_arch());
    return 0;
}

int rig_close(void **state)
{
    (void)state;
    moe_device_close(gpu);
    moe_device_close(cpu);
    moe_runtime_close(runtime);
    /* CMocka reports a failed group teardown, but leaves it out of its result. */
    if (emulator_live_objects() != 0) {
        print_error("objects were left on the GPU\n");
        exit(EXIT_FAILURE);
    }
    return 0;
}

bool is_gfx950(void)
{
    return strcmp(emulator_arch(), "gfx950") == 0;
}

moe_expert_format expert_format(const char *name)
{
    moe_format format;
    assert_ok(moe_format_from_name(name, &format, &error));
    return (moe_expert_format){format, format, format};
}

moe_layer_config layer_config(moe_dtype dtype, const moe_expert_format *format, uint32_t experts, uint32_t top_k,
                              uint32_t hidden, uint32_t intermediate)
{
    return MOE_INIT(moe_layer_config, .dtype = dtype, .hidden_size = hidden, .intermediate_size = intermediate,
                    .num_experts = experts, .top_k = top_k, .num_formats = 1, .formats = format);
}

batch draw_batch(const moe_layer_config *config, uint32_t tokens, routing kind)
{
    batch drawn = batch_for(config, tokens);
    batch_draw_input(&drawn, tokens);
    batch_draw_routing(&drawn, kind, tokens);
    return drawn;
}

float *run_on_gpu(const moe_layer_config *config, const moe_weights *weights, const batch *tokens)
{
    float *output = allocate((size_t)tokens->tokens * tokens->hidden_size, sizeof *output);
    moe_layer *layer = NULL;
    assert_ok(prepare_on(gpu, config, "hip_mxfp4", weights, NULL, &layer, &error));
    emulator_take_log();
    assert_ok(call_once(gpu, layer, tokens, POISON_NAN, output, &error));
    moe_layer_free(layer);
    return output;
}

uint32_t reported_quantizing(const moe_layer_config *config)
{
    moe_plan *plan = NULL;
    assert_ok(plan_or_fail(gpu, config, "hip_mxfp4", &plan, &error));
    const uint32_t parts = quantizing_parts(plan);
    moe_plan_free(plan);
    return parts;
}

void assert_right(const moe_layer_config *config, const moe_weights *weights, const batch *tokens, const float *output)
{
    float *expected = allocate((size_t)tokens->tokens * tokens->hidden_size, sizeof *expected);
    double largest = 0;
    const uint32_t quantizing = reported_quantizing(config);
    assert_ok(reference_output(cpu, config, quantizing, weights, tokens, NULL, expected, &error));
    assert_ok(judge_output(output, expected, tokens, tolerance_for(config, quantizing), &largest, &error));
    free(expected);
}

const char *check_layer(const moe_layer_config *config, uint32_t tokens, routing kind)
{
    moe_weights weights = synthetic_open(config, (synthetic_options){.seed = 1});
    batch drawn = draw_batch(config, tokens, kind);
    float *output = run_on_gpu(config, &weights, &drawn);
    assert_right(config, &weights, &drawn, output);
    free(output);
    batch_free(&drawn);
    synthetic_close(&weights);
    return emulator_take_log();
}
