#include "life.h"

#include "verify/compare.h"

#include <stdlib.h>

enum {
    HIDDEN = 128,
    TOKENS = 5
};

static moe_status get_view(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    model *self = context;
    moe_matrix *view = &self->views[role][expert];
    if (!view->rows) {
        view->struct_size = sizeof *view;
        MOE_TRY(self->random_weights.get(self->random_weights.context, role, expert, view, cause));
    }
    *matrix = *view;
    return MOE_OK;
}

static void configure(model *self, model_kind kind, moe_expert_format format)
{
    const moe_format bf16 = {.element = MOE_BF16};
    moe_layer_config *config = &self->config;
    *config = MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = HIDDEN, .intermediate_size = 128,
                       .num_experts = MOE_COUNT_OF(self->formats), .top_k = 2, .num_formats = 1,
                       .formats = self->formats, .flags = kind == MODEL_AT_LOAD ? MOE_LAYER_QUANTIZE : 0);
    for (size_t i = 0; i < MOE_COUNT_OF(self->formats); i++)
        self->formats[i] = format;
    if (kind == MODEL_PLAIN || kind == MODEL_AT_LOAD)
        return;
    self->router = MOE_INIT(moe_router, .flags = MOE_ROUTER_CHOICE_BIAS, .format = bf16);
    self->shared = MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED | MOE_SHARED_BIAS, .intermediate_size = 128,
                            .format = format);
    config->flags = MOE_LAYER_BIAS;
    config->router = &self->router;
    config->shared = &self->shared;
    if (kind == MODEL_WHOLE)
        return;
    self->latent = MOE_INIT(moe_latent, .size = HIDDEN, .in = bf16, .out = bf16);
    self->formats[1] = (moe_expert_format){bf16, bf16, bf16};
    config->latent = &self->latent;
    config->num_formats = config->num_experts;
}

static moe_plan *plan_in_some_format(model *self, model_kind kind)
{
    static const char *const names[] = {"int4-g32-ordered", "int4-g32", "mxfp4", "w8a8-block", "w4a4-nv"};
    moe_plan *plan = NULL;
    for (size_t i = kind != MODEL_MIXED; !plan && i < MOE_COUNT_OF(names); i++) {
        configure(self, kind, format_named(names[i]));
        (void)plan_or_fail(subject.device, &self->config, subject.backend->name, &plan, &error);
    }
    return plan;
}

model *model_new(model_kind kind)
{
    model *self = allocate(1, sizeof *self);
    moe_plan *plan = plan_in_some_format(self, kind);
    if (!plan) {
        free(self);
        subject_skip(error.message);
    }
    const uint32_t quantizing = quantizing_parts(plan);
    moe_plan_free(plan);

    const synthetic_options options = {.seed = 1, .flags = kind == MODEL_AT_LOAD ? SYNTHETIC_UNQUANTIZED : 0};
    self->random_weights = synthetic_open(&self->config, options);
    self->weights = MOE_INIT(moe_weights, .context = self, .get = get_view);
    self->tokens = batch_for(&self->config, TOKENS);
    batch_draw_input(&self->tokens, 1);
    batch_draw_routing(&self->tokens, self->config.router ? ROUTING_HIDDEN_STATES : ROUTING_UNIFORM, 1);
    self->expected = allocate((size_t)TOKENS * HIDDEN, sizeof *self->expected);
    self->tolerance = tolerance_for(&self->config, quantizing);
    assert_ok(reference_output(subject.cpu, &self->config, quantizing, &self->weights, &self->tokens, NULL,
                               self->expected, &error));
    return self;
}

void model_free(model *self)
{
    synthetic_close(&self->random_weights);
    batch_free(&self->tokens);
    free(self->expected);
    free(self);
}

life life_begin(const model *layer, uint32_t runtime_flags, uint32_t num_threads)
{
    return (life){.model = layer,
                  .runtime_options = MOE_INIT(moe_runtime_options, .flags = runtime_flags, .num_threads = num_threads)};
}

moe_status life_prepare(life *self)
{
    if (!self->runtime)
        MOE_TRY(moe_runtime_open(&self->runtime_options, &self->runtime, &self->error));
    if (!self->device)
        MOE_TRY(
            moe_device_open(self->runtime, (moe_platform)subject.backend->platform, 0, &self->device, &self->error));
    if (!self->plan)
        MOE_TRY(moe_plan_create(self->device, &self->model->config, subject.backend->name, &self->plan, &self->error));
    if (self->layer)
        return MOE_OK;
    return moe_layer_prepare(self->plan, &self->model->weights, self->prepare_options, &self->layer, &self->error);
}

moe_status life_run(life *self, bool recorded)
{
    const model *layer = self->model;
    float output[TOKENS * HIDDEN];
    call run;
    moe_recording *recording = NULL;
    moe_status status = call_open(&run, self->device, self->layer, &layer->tokens, &self->error);
    if (status == MOE_OK && recorded)
        status = moe_device_record(self->device, call_enqueue, &run, &recording, &self->error);
    if (status == MOE_OK)
        status = recorded ? moe_recording_replay(recording, NULL, &self->error) : call_enqueue(&run, &self->error);
    if (status == MOE_OK)
        status = call_read(&run, 0, TOKENS, output, &self->error);
    if (status == MOE_OK)
        status = judge_output(output, layer->expected, &layer->tokens, layer->tolerance, &(double){0}, &self->error);
    else
        (void)moe_device_wait(self->device, NULL); /* what was queued still uses the call's memory */
    moe_recording_free(recording);
    call_close(&run);
    return status;
}

void life_end(life *self)
{
    moe_layer_free(self->layer);
    moe_plan_free(self->plan);
    moe_device_close(self->device);
    moe_runtime_close(self->runtime);
}
