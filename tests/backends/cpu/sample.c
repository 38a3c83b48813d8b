#include "sample.h"

const moe_layer_config small_layer = {.hidden_size = 128, .intermediate_size = 64, .num_experts = 3, .top_k = 2};

moe_status cpu_session_open(cpu_session *session, uint32_t threads, moe_error *error)
{
    const moe_runtime_options options =
        MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK, .num_threads = threads);
    *session = (cpu_session){0};
    MOE_TRY(moe_runtime_open(&options, &session->runtime, error));
    return moe_device_open(session->runtime, MOE_PLATFORM_CPU, 0, &session->device, error);
}

void cpu_session_close(cpu_session *session)
{
    moe_device_close(session->device);
    moe_runtime_close(session->runtime);
}

size_t values_of(const sample *s)
{
    return (size_t)s->tokens.tokens * s->config.hidden_size;
}

void sample_open(sample *s, const char *format, uint32_t tokens, moe_layer_config config)
{
    *s = (sample){.config = config};
    if (moe_format_from_name(format, &s->formats.up, NULL) != MOE_OK)
        abort();
    s->formats.gate = s->formats.down = s->formats.up;
    s->config.struct_size = sizeof config;
    s->config.dtype = config.dtype ? config.dtype : MOE_F32;
    s->config.num_formats = 1;
    s->config.formats = &s->formats;
    s->weights = s->random_weights = synthetic_open(&s->config, (synthetic_options){.seed = 1});
    s->tokens = batch_for(&s->config, tokens);
    batch_draw_input(&s->tokens, 2);
    batch_draw_routing(&s->tokens, config.router ? ROUTING_HIDDEN_STATES : ROUTING_SKEWED, 3);
    s->output = allocate(values_of(s), sizeof(float));
    s->other = allocate(values_of(s), sizeof(float));
}

void sample_close(sample *s)
{
    synthetic_close(&s->random_weights);
    batch_free(&s->tokens);
    free(s->output);
    free(s->other);
}

moe_status run_on_cpu(moe_device *device, const sample *s, const batch *tokens, float *output, moe_error *error)
{
    moe_layer *layer = NULL;
    MOE_TRY(prepare_on(device, &s->config, "cpu", &s->weights, NULL, &layer, error));
    const moe_status status = call_once(device, layer, tokens, POISON_NAN, output, error);
    moe_layer_free(layer);
    return status;
}

moe_status measure_error(moe_device *device, const sample *s, double tolerance, double *distance, moe_error *error)
{
    *distance = 0;
    MOE_TRY(run_on_cpu(device, s, &s->tokens, s->output, error));
    MOE_TRY(reference_output(device, &s->config, 0, &s->weights, &s->tokens, NULL, s->other, error));
    return judge_output(s->output, s->other, &s->tokens, tolerance, distance, error);
}
