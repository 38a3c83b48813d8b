#include "layers.h"

#include "verify/compare.h"

#include <stdlib.h>

moe_runtime *runtime;
moe_device *cpu, *gpus[NUM_GPUS];
moe_error error;

int open_devices(void **state)
{
    (void)state;
    const moe_runtime_options options =
        MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK | MOE_RUNTIME_NO_ENVIRONMENT);
    assert_ok(moe_runtime_open(&options, &runtime, &error));
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &cpu, &error));
    for (uint32_t i = 0; i < NUM_GPUS; i++)
        assert_ok(moe_device_open(runtime, MOE_PLATFORM_XPU, i, &gpus[i], &error));
    return 0;
}

/* The emulator aborts if a context is destroyed with anything left in it. */
int close_devices(void **state)
{
    (void)state;
    for (uint32_t i = 0; i < NUM_GPUS; i++)
        moe_device_close(gpus[i]);
    moe_device_close(cpu);
    moe_runtime_close(runtime);
    return 0;
}

moe_layer_config small_config(void)
{
    static moe_expert_format format;
    assert_ok(moe_format_from_name("int4-g32", &format.up, &error));
    format.gate = format.down = format.up;
    return MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = 64, .intermediate_size = 32, .num_experts = 8,
                    .top_k = 2, .num_formats = 1, .formats = &format);
}

void sample_open(sample *self, moe_device *device, moe_layer_config config)
{
    *self = (sample){.config = config, .device = device};
    self->weights = synthetic_open(&self->config, (synthetic_options){.seed = 1});
    assert_ok(prepare_on(device, &self->config, "xpu_wna16", &self->weights, NULL, &self->layer, &error));
}

void sample_close(sample *self)
{
    moe_layer_free(self->layer);
    synthetic_close(&self->weights);
}

batch sample_batch(const sample *self, uint32_t tokens, routing kind, uint64_t seed)
{
    batch drawn = batch_for(&self->config, tokens);
    batch_draw_input(&drawn, seed);
    batch_draw_routing(&drawn, kind, seed);
    return drawn;
}

void sample_judge(const sample *self, const batch *tokens, const float *output)
{
    float *expected = allocate((size_t)tokens->tokens * tokens->hidden_size, sizeof *expected);
    double largest = 0;
    assert_ok(reference_output(cpu, &self->config, 0, &self->weights, tokens, NULL, expected, &error));
    assert_ok(judge_output(output, expected, tokens, tolerance_for(&self->config, 0), &largest, &error));
    free(expected);
}

const char *sample_check(const sample *self, uint32_t tokens, routing kind)
{
    batch drawn = sample_batch(self, tokens, kind, tokens);
    float *output = allocate((size_t)tokens * drawn.hidden_size, sizeof *output);
    xpu_emulator_take_launches();
    assert_ok(call_once(self->device, self->layer, &drawn, POISON_NAN, output, &error));
    sample_judge(self, &drawn, output);
    free(output);
    batch_free(&drawn);
    return xpu_emulator_take_launches();
}
