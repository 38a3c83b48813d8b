#include "rig.h"

#include "verify/compare.h"

#include <stdlib.h>

cache_rig rig;
emulated_settings *emulator;

const char *usual_format(void)
{
    const char *backend = subject.backend->name;
    return strcmp(backend, "cuda_fp8") == 0      ? "w8a8-block"
           : strcmp(backend, "cutlass_fp4") == 0 ? "w4a4-nv"
                                                 : "int4-g32";
}

void rig_start(const char *format)
{
    rig_close();
    rig.layers = 2;
    rig.formats[0] = same_formats(format);
    rig.config =
        MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = 128, .intermediate_size = emulator ? 32 : 128,
                 .num_experts = RIG_EXPERTS, .top_k = 4, .num_formats = 1, .formats = rig.formats,
                 .flags = rig.formats[0].up.input_element ? MOE_LAYER_QUANTIZE_INPUTS : 0);
}

bool rig_plan(void)
{
    assert_ok(moe_plan_create(subject.device, &rig.config, subject.backend->name, &rig.plan, &error));
    rig.tolerance = tolerance_for(&rig.config, quantizing_parts(rig.plan));
    for (uint32_t i = 0; i < rig.layers; i++)
        rig.weights[i] =
            synthetic_open(&rig.config, (synthetic_options){.seed = i + 1, .flags = SYNTHETIC_OWN_INPUT_SCALES});
    return !moe_plan_get_info(rig.plan)->refusal;
}

moe_cache_config rig_cache_config(const char *size)
{
    static const moe_plan *plans[RIG_LAYERS];
    for (uint32_t i = 0; i < RIG_LAYERS; i++)
        plans[i] = rig.plan;
    return MOE_INIT(moe_cache_config, .flags = rig.flags, .size = size, .plans = plans, .num_plans = rig.layers);
}

void rig_load(const char *size)
{
    const moe_cache_config config = rig_cache_config(size);
    assert_ok(moe_cache_create(subject.device, &config, &rig.cache, &error));
    for (uint32_t i = 0; i < rig.layers; i++) {
        assert_ok(moe_cache_prepare(rig.cache, rig.plan, &rig.weights[i], NULL, &rig.cached[i], &error));
        assert_ok(moe_layer_prepare(rig.plan, &rig.weights[i], NULL, &rig.resident[i], &error));
    }
}

void rig_open(const char *size)
{
    if (!rig_plan()) {
        assert_null(emulator);
        subject_skip(moe_plan_get_info(rig.plan)->refusal);
    }
    rig_load(size);
}

void rig_close(void)
{
    (void)moe_device_wait(subject.device, NULL);
    moe_cache_free(rig.cache);
    for (uint32_t i = 0; i < RIG_LAYERS; i++) {
        moe_layer_free(rig.cached[i]);
        moe_layer_free(rig.resident[i]);
        if (rig.weights[i].get)
            synthetic_close(&rig.weights[i]);
    }
    moe_plan_free(rig.plan);
    rig = (cache_rig){0};
}

int rig_tear_down(void **state)
{
    (void)state;
    rig_close();
    if (!emulator)
        return 0;
    const uint64_t pinned = emulator->pinned_bytes, used = emulator->used_bytes;
    *emulator = (emulated_settings)EMULATED_DEFAULTS;
    emulator->used_bytes = used;
    return pinned != 0;
}

batch rig_draw(uint32_t tokens, routing kind)
{
    batch drawn = batch_for(&rig.config, tokens);
    batch_draw_input(&drawn, ++rig.seed);
    batch_draw_routing(&drawn, kind, ++rig.seed);
    /* Only the first and last tokens of a prompt pick experts, which spares the emulator the others' arithmetic. */
    const uint32_t busy = 24;
    for (uint32_t i = busy * drawn.top_k; emulator && drawn.ids && i / drawn.top_k + 1 < tokens; i++)
        drawn.ids[i] = -1;
    return drawn;
}

void rig_compare(uint32_t layer, const batch *tokens)
{
    float *expected = subject_run(rig.resident[layer], tokens), *actual = subject_run(rig.cached[layer], tokens);
    double largest = 0;
    const moe_status status = rig.config.flags & MOE_LAYER_BATCH_INVARIANT
                                  ? judge_bits(actual, expected, tokens, "with a cache", &error)
                                  : judge_output(actual, expected, tokens, rig.tolerance, &largest, &error);
    free(expected);
    free(actual);
    char format[128];
    if (status != MOE_OK)
        fail_msg("%u tokens, %s: %s", tokens->tokens, moe_format_describe(&rig.formats[0].up, format, sizeof format),
                 error.message);
}

void rig_check(uint32_t layer, uint32_t tokens, routing kind, bool in_place)
{
    batch drawn = rig_draw(tokens, kind);
    drawn.in_place = in_place;
    rig_compare(layer, &drawn);
    batch_free(&drawn);
}

moe_cache_info rig_info(void)
{
    moe_cache_info info = {.struct_size = sizeof info};
    assert_ok(moe_device_wait(subject.device, &error));
    assert_ok(moe_cache_get_info(rig.cache, &info, &error));
    return info;
}

bool rig_cpu_helps(void)
{
    return !moe_rounds_sums(&rig.formats[0].up);
}

void require_emulator(void)
{
    if (!emulator)
        subject_skip("it needs the emulated GPU's controls");
}
