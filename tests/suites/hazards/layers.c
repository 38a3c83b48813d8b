#include "hazards.h"

/* A skip leaves a test at once, so what it made is freed from here. */
static struct {
    specimen specimens[8];
    batch batches[16];
    void *blocks[64];
    size_t num_specimens, num_batches, num_blocks;
} made;

static void *keep(void *block)
{
    assert_true(made.num_blocks < MOE_COUNT_OF(made.blocks));
    return made.blocks[made.num_blocks++] = block;
}

void *test_memory(size_t count, size_t size)
{
    return keep(allocate(count, size));
}

specimen *specimen_new(uint32_t hidden, uint32_t intermediate, uint32_t experts, uint32_t top_k)
{
    assert_true(made.num_specimens < MOE_COUNT_OF(made.specimens));
    specimen *self = &made.specimens[made.num_specimens++];
    self->config =
        MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = hidden, .intermediate_size = intermediate,
                 .num_experts = experts, .top_k = top_k, .num_formats = 1, .formats = &format);
    self->weights = self->random_weights = synthetic_open(&self->config, (synthetic_options){.seed = 1});
    return self;
}

void specimen_plan(specimen *self)
{
    assert_ok(moe_plan_create(subject.device, &self->config, subject.backend->name, &self->plan, &error));
    const char *refusal = subject_refusal(self->plan);
    if (refusal)
        subject_skip(refusal);
}

void specimen_prepare(specimen *self)
{
    specimen_plan(self);
    assert_ok(moe_layer_prepare(self->plan, &self->weights, NULL, &self->layer, &error));
}

batch *draw_batch(const specimen *self, uint32_t count, routing kind)
{
    assert_true(made.num_batches < MOE_COUNT_OF(made.batches));
    batch *tokens = &made.batches[made.num_batches++];
    *tokens = batch_for(&self->config, count);
    batch_draw_input(tokens, count);
    batch_draw_routing(tokens, kind, count);
    return tokens;
}

float *run_batch(const specimen *self, const batch *tokens)
{
    return keep(subject_run(self->layer, tokens));
}

void assert_right(const specimen *self, const batch *tokens, const float *output)
{
    const uint32_t quantizing = quantizing_parts(self->plan);
    float *expected = test_memory((size_t)tokens->tokens * tokens->hidden_size, sizeof *expected);
    assert_ok(reference_output(subject.cpu, &self->config, quantizing, &self->weights, tokens, NULL, expected, &error));
    assert_ok(judge_output(output, expected, tokens, tolerance_for(&self->config, quantizing), &(double){0}, &error));
}

int free_specimens(void **state)
{
    (void)state;
    for (specimen *each = made.specimens; each < made.specimens + made.num_specimens; each++) {
        moe_layer_free(each->layer);
        moe_plan_free(each->plan);
        synthetic_close(&each->random_weights);
    }
    for (size_t i = 0; i < made.num_batches; i++)
        batch_free(&made.batches[i]);
    for (size_t i = 0; i < made.num_blocks; i++)
        free(made.blocks[i]);
    memset(&made, 0, sizeof made);
    return 0;
}
