/* The reference backend, against results worked out by hand. */
#include "model.h"

static void set_f32(model *m, moe_role role, uint32_t expert, const float *values)
{
    moe_matrix *view = &matrix_of(m, role, expert)->view;
    memcpy((void *)view->codes.data, values, sizeof(float) * view->rows * view->cols);
}

/* One expert of one weight a matrix. */
static float activate(moe_activation activation, float gate, float up)
{
    model *m = new_model(named("f32"), 1, 1);
    m->config.num_experts = m->config.top_k = 1;
    m->config.activation = activation;
    m->input[0] = 1;
    set_f32(m, MOE_ROLE_GATE, 0, &gate);
    set_f32(m, MOE_ROLE_UP, 0, &up);
    set_f32(m, MOE_ROLE_DOWN, 0, m->input);
    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    const moe_run_args args = {
        .num_tokens = 1, .input = m->input, .expert_ids = (int32_t[]){0}, .expert_weights = m->input};
    return *(float *)run_layer(layer, &m->config, args);
}

TEST(activations)
{
    assert_near(activate((moe_activation){0}, 1, 2), 1.4621172, 1e-6);
    assert_near(activate((moe_activation){.function = MOE_GELU}, 1, 2), 1.6826895, 1e-6);
    assert_near(activate((moe_activation){.function = MOE_GELU_TANH}, 1, 2), 1.6823840, 1e-6);
    assert_near(activate((moe_activation){.function = MOE_RELU2}, 3, 2), 18, 0);
    assert_near(activate((moe_activation){.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED, .limit = 3}, 1, 5), 9,
                0);
    assert_near(activate((moe_activation){.limit = 10}, 20, 20), 99.99546, 1e-4);
    /* The gate has no lower limit, and up has. */
    assert_near(activate((moe_activation){.alpha = 0.5F, .limit = 1, .up_offset = 3}, -2, -9), -1.0757657, 1e-6);
    assert_near(activate((moe_activation){0}, 300, 300), 90000, 0);
}

TEST(sixteen_bit_layers_round_once)
{
    const moe_dtype types[] = {MOE_BF16, MOE_F16};
    for (size_t t = 0; t < MOE_COUNT_OF(types); t++) {
        model *m = new_model(named("int4-g32"), 40, 48);
        const size_t count = (size_t)MODEL_TOKENS * 40;
        const double *expected = expected_output(m);
        void *input = scratch(count * 2);
        assert_ok(moe_convert(types[t], input, MOE_F32, m->input, count, &error));
        m->config.dtype = types[t];
        moe_layer *layer = NULL;
        assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
        const void *output = run_layer(layer, &m->config,
                                       (moe_run_args){.num_tokens = MODEL_TOKENS,
                                                      .input = input,
                                                      .expert_ids = m->ids,
                                                      .expert_weights = m->routing_weights});
        for (size_t i = 0; i < count; i++)
            assert_near(moe_load_float(types[t], output, i), expected[i],
                        fabs(expected[i]) * (t ? 0x1p-11 : 0x1p-8) + 1e-7);
    }
}

TEST(a_token_gives_the_same_bits_anywhere_in_a_large_batch)
{
    const size_t tokens = 150;
    model *m = new_model(named("nvfp4"), 32, 32);
    add_router(m);
    add_shared(m, named("bf16"), 8, MOE_SHARED_GATED);
    float *input = scratch(tokens * 32 * sizeof *input);
    for (size_t i = 0; i < tokens * 32; i++)
        input[i] = m->input[i % ((size_t)MODEL_TOKENS * 32)];
    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    const float *all = run_layer(layer, &m->config, (moe_run_args){.num_tokens = tokens, .input = input});
    for (size_t token = 0; token < tokens; token += 7) {
        const float *alone = run_layer(layer, &m->config, (moe_run_args){.num_tokens = 1, .input = input + token * 32});
        assert_true(isnormal(alone[0]));
        assert_memory_equal(alone, all + token * 32, 32 * sizeof *alone);
    }
}

static int32_t ids[2];
static float weights[2];

static moe_status keep_routing(const void *op, const moe_op_args *args, moe_error *cause)
{
    if (args->output) {
        memcpy(ids, args->expert_ids, sizeof ids);
        memcpy(weights, args->expert_weights, sizeof weights);
    }
    return reference->run(op, args, cause);
}

/* Top-2 of 6. The logits go in once as the router's matrix times an input of 1, and once as they are. */
static void require_routing(moe_router router, const float *logits, const float *bias, const int32_t *expected_ids,
                            const double *expected_weights)
{
    puppets[0].run = keep_routing;
    open_puppets(MOE_RUNTIME_NO_SELF_CHECK);
    model *m = new_model(named("f32"), 1, 1);
    m->config.num_experts = 6;
    m->config.router = &m->router;
    m->router = router;
    m->router.struct_size = sizeof router;
    m->router.format = named("f32");
    set_f32(m, MOE_ROLE_ROUTER, 0, logits);
    if (bias)
        set_f32(m, MOE_ROLE_CHOICE_BIAS, 0, bias);
    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "first"), &m->weights, &layer));

    for (int given = 0; given < 2; given++) {
        m->input[0] = given ? -5 : 1;
        run_layer(layer, &m->config,
                  (moe_run_args){.num_tokens = 1, .input = m->input, .logits = given ? logits : NULL});
        assert_memory_equal(ids, expected_ids, sizeof ids);
        for (size_t pair = 0; expected_weights && pair < 2; pair++)
            assert_near(weights[pair], expected_weights[pair], 1e-6);
    }
}

TEST(softmax_routing)
{
    const float shares[] = {logf(1) - 9, logf(2) - 9, logf(6) - 9, logf(2) - 9, logf(4) - 9, logf(5) - 9};
    require_routing((moe_router){0}, shares, NULL, (int32_t[]){2, 5}, (double[]){0.3, 0.25});
    require_routing((moe_router){.flags = MOE_ROUTER_NORMALIZE, .scaling = 2.2F}, shares, NULL, (int32_t[]){2, 5},
                    (double[]){1.2, 1});
    require_routing((moe_router){.flags = MOE_ROUTER_NORMALIZE, .norm_min = 2}, shares, NULL, (int32_t[]){2, 5},
                    (double[]){0.15, 0.125});
}

TEST(groups_rank_by_biased_scores_and_weights_stay_unbiased)
{
    const float logits[] = {logf(9), -30, 0, 0, logf(3), -30}; /* scores 0.9, 0 | 0.5, 0.5 | 0.75, 0 */
    moe_router router = {.scoring = MOE_SCORE_SIGMOID, .num_groups = 3, .top_groups = 1, .group_top = 1};
    require_routing(router, logits, NULL, (int32_t[]){0, 1}, (double[]){0.9, 0});
    router.group_top = 2;
    require_routing(router, logits, NULL, (int32_t[]){2, 3}, (double[]){0.5, 0.5});
    /* Every biased score is negative, and still no expert of a dropped group is chosen. */
    router.flags = MOE_ROUTER_CHOICE_BIAS;
    require_routing(router, logits, (float[]){-3, -3, -3, -3, -3, -2}, (int32_t[]){5, 4}, (double[]){0, 0.75});
}

TEST(ties_and_nans_go_to_the_lower_index)
{
    const moe_router grouped = {.scoring = MOE_SCORE_SIGMOID, .num_groups = 3, .top_groups = 1};
    require_routing((moe_router){0}, (float[]){0, 1, 0, 1, 1, 0}, NULL, (int32_t[]){1, 3}, NULL);
    require_routing(grouped, (float[]){0, 0, 0, 1, 1, 0}, NULL, (int32_t[]){3, 2}, NULL);
    require_routing(grouped, (float[]){NAN, NAN, NAN, NAN, NAN, NAN}, NULL, (int32_t[]){0, 1}, NULL);
    require_routing((moe_router){0}, (float[]){NAN, NAN, NAN, -9, NAN, NAN}, NULL, (int32_t[]){3, 0}, NULL);
}

TEST(sparsemixer_weighs_each_choice_against_its_near_rivals)
{
    /* Within 10%: of 10, only 9.5; of 9.5, only 8.9. */
    require_routing((moe_router){.scoring = MOE_SCORE_SPARSEMIXER, .jitter = 0.05F},
                    (float[]){8.9F, 10, 1, 9.5F, -20, 8}, NULL, (int32_t[]){1, 3},
                    (double[]){1 / (1 + exp(-0.5)), 1 / (1 + exp(-0.6))});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(activations),
        UNIT_TEST(sixteen_bit_layers_round_once),
        UNIT_TEST(a_token_gives_the_same_bits_anywhere_in_a_large_batch),
        UNIT_TEST(softmax_routing),
        UNIT_TEST(groups_rank_by_biased_scores_and_weights_stay_unbiased),
        UNIT_TEST(ties_and_nans_go_to_the_lower_index),
        UNIT_TEST(sparsemixer_weighs_each_choice_against_its_near_rivals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
