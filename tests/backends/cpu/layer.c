#include "layer.h"

#include "support/test.h"
#include "verify/call.h"
#include "verify/synthetic.h"

#include <stdlib.h>

void test_layer_open(test_layer *self, const char *format, moe_layer_config config, uint32_t tokens, uint64_t seed)
{
    *self = (test_layer){.config = config, .values = (size_t)tokens * config.hidden_size};
    assert_int_equal(moe_format_from_name(format, &self->formats.up, NULL), MOE_OK);
    self->formats.gate = self->formats.down = self->formats.up;
    self->config.struct_size = sizeof config;
    self->config.dtype = MOE_F32;
    self->config.num_formats = 1;
    self->config.formats = &self->formats;
    self->weights = synthetic_open(&self->config, (synthetic_options){.seed = seed});

    self->input = allocate(self->values, sizeof(float));
    self->output = allocate(self->values, sizeof(float));
    uint64_t state = 1;
    for (size_t i = 0; i < self->values; i++)
        self->input[i] = random_bell(&state);
    const size_t pairs = (size_t)tokens * config.top_k;
    int32_t *ids = allocate(pairs, sizeof *ids);
    float *weights = allocate(pairs, sizeof *weights);
    for (size_t i = 0; i < pairs; i++) {
        ids[i] = (int32_t)((i / config.top_k + i % config.top_k) % config.num_experts);
        weights[i] = 0.5F;
    }
    self->args = MOE_INIT(moe_run_args, .num_tokens = tokens, .input = self->input, .output = self->output,
                          .expert_ids = ids, .expert_weights = weights);
}

void test_layer_prepare(test_layer *self, moe_device *device, const char *backend)
{
    moe_error error;
    if (prepare_on(device, &self->config, backend, &self->weights, NULL, &self->layer, &error) != MOE_OK)
        fail_msg("%s", error.message);
    self->args.workspace_bytes = moe_layer_workspace_bytes(self->layer, self->args.num_tokens);
    self->args.workspace = allocate(self->args.workspace_bytes, 1);
}

void test_layer_run(const test_layer *self)
{
    moe_error error;
    if (moe_layer_run(self->layer, &self->args, &error) != MOE_OK)
        fail_msg("%s", error.message);
}

void test_layer_close(test_layer *self)
{
    moe_layer_free(self->layer);
    synthetic_close(&self->weights);
    free(self->input);
    free(self->output);
    free((void *)self->args.expert_ids);
    free((void *)self->args.expert_weights);
    free(self->args.workspace);
}

double test_layer_distance(const test_layer *actual, const test_layer *expected)
{
    double difference = 0;
    double norm = 0;
    for (size_t i = 0; i < expected->values; i++) {
        difference += pow((double)actual->output[i] - expected->output[i], 2);
        norm += pow(expected->output[i], 2);
    }
    return sqrt(difference / norm);
}
