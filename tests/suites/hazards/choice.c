/* Choices: of experts by a router, and of a backend or a format by the runtime. */
#include "hazards.h"

enum {
    EXPERTS = 64,
    TOP_K = 8,
    MOST_TOKENS = 300
};

typedef struct picks {
    int32_t ids[MOST_TOKENS][TOP_K];
    float weights[MOST_TOKENS][TOP_K];
} picks;

static specimen *routed_layer(moe_router router)
{
    specimen *layer = specimen_new(128, 128, EXPERTS, TOP_K);
    router.struct_size = sizeof router;
    router.format.element = MOE_BF16;
    layer->config.router = memcpy(test_memory(1, sizeof router), &router, sizeof router);
    specimen_prepare(layer);
    return layer;
}

static const picks *route(const specimen *layer, const batch *tokens)
{
    picks *result = test_memory(1, sizeof *result);
    picks *on_device = NULL;
    call run;
    assert_ok(moe_device_allocate(subject.device, sizeof *result, (void **)&on_device, &error));
    assert_ok(
        moe_device_upload(subject.device, on_device, memset(result, 0xff, sizeof *result), sizeof *result, &error));
    assert_ok(call_open(&run, subject.device, layer->layer, tokens, &error));
    run.args.output = NULL;
    assert_ok(moe_layer_route(layer->layer, &run.args, on_device->ids[0], on_device->weights[0], &error));
    assert_ok(moe_device_download(subject.device, result, on_device, sizeof *result, &error));
    call_close(&run);
    moe_device_free(subject.device, on_device);
    return result;
}

/* Every token has these logits, in a small batch and in a large one. `weights` may be NULL. */
static void assert_picks(const specimen *layer, const float *logits, const int32_t *ids, const double *weights)
{
    for (uint32_t count = 1; count <= MOST_TOKENS; count += MOST_TOKENS - 1) {
        batch *tokens = draw_batch(layer, count, ROUTING_LOGITS);
        for (size_t token = 0; token < count; token++)
            memcpy(tokens->logits + token * EXPERTS, logits, EXPERTS * sizeof *logits);
        const picks *found = route(layer, tokens);
        for (size_t token = 0; token < count; token++) {
            assert_memory_equal(found->ids[token], ids, sizeof found->ids[token]);
            for (size_t pair = 0; weights && pair < TOP_K; pair++)
                assert_true(fabs(found->weights[token][pair] - weights[pair]) <= 1e-5 * weights[pair]);
        }
    }
}

static void nan_logits_give_distinct_valid_ids(void)
{
    const specimen *layer = routed_layer((moe_router){.flags = MOE_ROUTER_NORMALIZE});
    float logits[EXPERTS];
    for (size_t i = 0; i < EXPERTS; i++)
        logits[i] = NAN;
    assert_picks(layer, logits, (int32_t[]){0, 1, 2, 3, 4, 5, 6, 7}, NULL);

    batch *tokens = draw_batch(layer, 3, ROUTING_LOGITS);
    const picks *clean = route(layer, tokens);
    memcpy(tokens->logits + EXPERTS, logits, sizeof logits);
    const picks *spoiled = route(layer, tokens);
    for (size_t token = 0; token < 3; token += 2) {
        assert_memory_equal(spoiled->ids[token], clean->ids[token], sizeof clean->ids[token]);
        assert_memory_equal(spoiled->weights[token], clean->weights[token], sizeof clean->weights[token]);
    }
}

/* A maximum that starts from 0, or padding lanes that hold 0, would win over all of these. */
static void every_logit_is_negative(void)
{
    float logits[EXPERTS];
    int32_t ids[TOP_K];
    double weights[TOP_K];
    for (int i = 0; i < EXPERTS; i++)
        logits[i] = -200 + 0.5F * (float)i;
    for (int pair = 0; pair < TOP_K; pair++) {
        ids[pair] = EXPERTS - 1 - pair;
        weights[pair] = exp(-0.5 * pair) * (1 - exp(-0.5)) / (1 - exp(-0.5 * TOP_K));
    }
    assert_picks(routed_layer((moe_router){.flags = MOE_ROUTER_NORMALIZE}), logits, ids, weights);
}

static void ties_go_to_the_lower_index(void)
{
    float logits[EXPERTS] = {[5] = 1, [9] = 1, [20] = 1, [31] = 1, [32] = 1, [33] = 1, [40] = 1, [47] = 1, [63] = 2};
    assert_picks(routed_layer((moe_router){0}), logits, (int32_t[]){63, 5, 9, 20, 31, 32, 33, 40}, NULL);

    /* Of eight groups, the last is best, and the first is the lowest of those that are level for the second place. */
    const moe_router grouped = {.scoring = MOE_SCORE_SIGMOID, .num_groups = 8, .top_groups = 2, .group_top = 1};
    assert_picks(routed_layer(grouped), logits, (int32_t[]){63, 5, 0, 1, 2, 3, 4, 6}, NULL);
}

/* ---- Backends ---- */

static moe_plan *plan_with(const specimen *layer, const char *backend)
{
    moe_plan *plan = NULL;
    assert_ok(moe_plan_create(subject.device, &layer->config, backend, &plan, &error));
    return plan;
}

/* Forces each backend of the platform. One that refuses must suggest exactly those that do not. */
static void assert_true_advice(const specimen *layer, const moe_plan *unforced)
{
    const moe_verdict *forced = NULL;
    const moe_verdict *other = NULL;
    for (uint32_t i = 0; (forced = moe_plan_verdict(unforced, 0, i)); i++) {
        moe_plan *plan = plan_with(layer, forced->backend);
        const char *refusal = moe_plan_get_info(plan)->refusal;
        const char *advice = refusal ? strstr(refusal, "Backends that would work") : NULL;
        for (uint32_t j = 0; refusal && (other = moe_plan_verdict(unforced, 0, j)); j++) {
            moe_plan *instead = plan_with(layer, other->backend);
            assert_int_equal(advice && strstr(advice, other->backend), !moe_plan_get_info(instead)->refusal);
            moe_plan_free(instead);
        }
        moe_plan_free(plan);
    }
}

static void gpt_oss_activation_finds_a_backend(void)
{
    specimen *layer = specimen_new(256, 128, 4, 2);
    layer->config.activation = (moe_activation){.alpha = 1.702F, .limit = 7, .up_offset = 1};
    moe_plan *unforced = plan_with(layer, NULL);
    assert_true_advice(layer, unforced);
    const char *chosen = moe_plan_part(unforced, 0)->backend;
    const moe_verdict *verdict = NULL;
    for (uint32_t i = 0; (verdict = moe_plan_verdict(unforced, 0, i)) && verdict->backend != chosen; i++)
        assert_true(verdict->refusal && *verdict->refusal);
    moe_plan_free(unforced);

    specimen_prepare(layer);
    assert_non_null(chosen);
    batch *tokens = draw_batch(layer, 40, ROUTING_UNIFORM);
    for (size_t i = 0; i < (size_t)tokens->tokens * tokens->hidden_size; i++)
        tokens->input[i] *= 4; /* so that the limit is reached */
    assert_right(layer, tokens, run_batch(layer, tokens));
}

/* ---- Formats ---- */

static moe_status get_relabelled(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    const moe_weights *original = context;
    MOE_TRY(original->get(original->context, role, expert, matrix, cause));
    matrix->format.scale_type = MOE_E8M0;
    return MOE_OK;
}

static void f32_scales_never_pass_for_powers_of_two(void)
{
    specimen *stored = specimen_new(128, 128, 2, 2);
    moe_expert_format *wanted = memcpy(test_memory(1, sizeof format), &format, sizeof format);
    wanted->gate.scale_type = wanted->up.scale_type = wanted->down.scale_type = MOE_E8M0;
    const moe_weights relabelled = MOE_INIT(moe_weights, .context = &stored->weights, .get = get_relabelled);
    for (uint32_t flags = 0; flags <= MOE_LAYER_QUANTIZE; flags += MOE_LAYER_QUANTIZE) {
        specimen *layer = specimen_new(128, 128, 2, 2);
        layer->config.formats = wanted;
        layer->config.flags = flags;
        specimen_plan(layer);
        assert_int_not_equal(moe_layer_prepare(layer->plan, &stored->weights, NULL, &layer->layer, &error), MOE_OK);
        assert_contains(error.message, "e8m0");
        assert_int_not_equal(moe_layer_prepare(layer->plan, &relabelled, NULL, &layer->layer, &error), MOE_OK);
        assert_contains(error.message, "e8m0");
    }
}

const hazard choice_hazards[] = {HAZARD(nan_logits_give_distinct_valid_ids, SOME_FORMATS),
                                 HAZARD(every_logit_is_negative, SOME_FORMATS),
                                 HAZARD(ties_go_to_the_lower_index, SOME_FORMATS),
                                 HAZARD(gpt_oss_activation_finds_a_backend, "nvfp4 " SOME_FORMATS),
                                 HAZARD(f32_scales_never_pass_for_powers_of_two, "fp8-tensor w8a8-tensor"),
                                 {0}};
