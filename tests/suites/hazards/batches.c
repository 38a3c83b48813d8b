/* What else is in the batch, on the device or in the bank must not change a token's result. */
#include "hazards.h"

#include <pthread.h>

static void assert_same_rows(const specimen *layer, const float *one, const float *other, size_t count)
{
    assert_true(isfinite(one[0]) && one[0] != 0);
    assert_memory_equal(one, other, count * layer->config.hidden_size * sizeof *one);
}

/* A host that gathers tokens by expert has 64 places for each, of which one is used here. */
static void nan_in_unused_rows(void)
{
    const size_t experts = 8, places = 64, hidden = 128;
    specimen *layer = specimen_new(hidden, 128, experts, 1);
    specimen_prepare(layer);
    batch *tokens = draw_batch(layer, experts * places, ROUTING_UNIFORM);
    const float *outputs[2];
    for (int dirty = 0; dirty < 2; dirty++) {
        for (size_t row = 0; row < tokens->tokens; row++) {
            tokens->ids[row] = row % places ? -1 : (int32_t)(row / places);
            for (size_t i = 0; row % places && i < hidden; i++)
                tokens->input[row * hidden + i] = tokens->weights[row] = dirty ? NAN : 0;
        }
        outputs[dirty] = run_batch(layer, tokens);
    }
    assert_same_rows(layer, outputs[0], outputs[1], tokens->tokens);
    assert_right(layer, tokens, outputs[1]);
}

static uint32_t swapped(uint32_t expert)
{
    return expert == 0 || expert == 3 ? 3 - expert : expert;
}

static moe_status get_swapped(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    const moe_weights *original = context;
    return original->get(original->context, role, swapped(expert), matrix, cause);
}

/* Synthetic global scales differ from expert to expert. */
static void scales_move_with_their_expert(void)
{
    specimen *before = specimen_new(128, 128, 4, 2);
    specimen *after = specimen_new(128, 128, 4, 2);
    after->weights = MOE_INIT(moe_weights, .context = &before->weights, .get = get_swapped);
    specimen_plan(before);
    specimen_prepare(after);
    const batch *tokens = draw_batch(before, 40, ROUTING_UNIFORM);
    batch *remapped = draw_batch(before, 40, ROUTING_UNIFORM);
    for (size_t pair = 0; pair < (size_t)tokens->tokens * tokens->top_k; pair++)
        remapped->ids[pair] = (int32_t)swapped((uint32_t)tokens->ids[pair]);
    assert_right(before, tokens, run_batch(after, remapped));
}

static void assert_invariant(uint32_t input_flag)
{
    specimen *layer = specimen_new(256, 128, 2, 2);
    layer->config.flags = MOE_LAYER_BATCH_INVARIANT | input_flag;
    specimen_prepare(layer);
    batch *pair = draw_batch(layer, 2, ROUTING_UNIFORM);
    for (size_t i = 0; i < pair->hidden_size; i++)
        pair->input[pair->hidden_size + i] *= 1024;
    const batch alone = batch_window(pair, 0, 1);
    assert_same_rows(layer, run_batch(layer, &alone), run_batch(layer, pair), 1);
}

static void a_far_larger_neighbour(void)
{
    assert_invariant(0);
}

static void a_far_larger_neighbour_with_fp8_required(void)
{
    assert_invariant(MOE_LAYER_QUANTIZE_INPUTS);
}

/* ---- Streams ---- */

typedef struct lane {
    moe_device *device;
    moe_layer *layer;
    const batch *tokens;
    const float *expected;
    moe_status status;
    moe_error error;
} lane;

/* Many runs are queued between looks, so that both streams stay busy. */
static moe_status run_and_compare(lane *self, call *run, float *output)
{
    const int runs = subject.small ? 2 : 20;
    const size_t bytes = sizeof *output * self->tokens->tokens * self->tokens->hidden_size;
    for (int look = 0; look < runs / 2; look++) {
        for (int i = 0; i < runs; i++)
            MOE_TRY(call_enqueue(run, &self->error));
        MOE_TRY(call_read(run, 0, self->tokens->tokens, output, &self->error));
        if (memcmp(output, self->expected, bytes) != 0)
            return report(&self->error, MOE_ERROR_DEVICE, "the output has other bits than on its own");
    }
    return MOE_OK;
}

static void *run_lane(void *context)
{
    lane *self = context;
    call run;
    float *output = allocate((size_t)self->tokens->tokens * self->tokens->hidden_size, sizeof *output);
    self->status = call_open(&run, self->device, self->layer, self->tokens, &self->error);
    if (self->status == MOE_OK)
        self->status = run_and_compare(self, &run, output);
    call_close(&run);
    free(output);
    return NULL;
}

/* Opening the device again gives a second stream. The shared expert is a layer of one expert. */
static void routed_and_shared_on_two_streams(void)
{
    const uint32_t hidden = subject.small ? 256 : subject.backend->platform == MOE_PLATFORM_CPU ? 512 : 4096;
    specimen *layers[] = {specimen_new(hidden, 256, 8, 2), specimen_new(hidden, 256, 1, 1)};
    lane lanes[2] = {0};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        specimen_prepare(layers[i]);
        lanes[i].tokens = draw_batch(layers[i], 24, ROUTING_UNIFORM);
        lanes[i].expected = run_batch(layers[i], lanes[i].tokens);
        assert_right(layers[i], lanes[i].tokens, lanes[i].expected);
    }
    for (int i = 0; i < 2; i++) {
        assert_ok(
            moe_device_open(subject.runtime, (moe_platform)subject.backend->platform, 0, &lanes[i].device, &error));
        assert_ok(prepare_on(lanes[i].device, &layers[i]->config, subject.backend->name, &layers[i]->weights, NULL,
                             &lanes[i].layer, &error));
    }
    if (subject.backend->platform != MOE_PLATFORM_CPU)
        assert_ptr_not_equal(moe_device_stream(lanes[0].device), moe_device_stream(lanes[1].device));
    for (int i = 0; i < 2; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_lane, &lanes[i]), 0);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++) {
        moe_layer_free(lanes[i].layer);
        moe_device_close(lanes[i].device);
        assert_string_equal(lanes[i].error.message, "");
    }
}

const hazard batch_hazards[] = {HAZARD(nan_in_unused_rows, MANY_FORMATS),
                                HAZARD(scales_move_with_their_expert, "nvfp4 w4a4-nv w8a8-tensor"),
                                HAZARD(a_far_larger_neighbour, "w8a8-tensor " SOME_FORMATS),
                                HAZARD(a_far_larger_neighbour_with_fp8_required, "w8a8-tensor w8a8-block"),
                                HAZARD(routed_and_shared_on_two_streams, SOME_FORMATS),
                                {0}};
