/* Banks: mixed precision, and when and how the shared expert joins the routed ones. */
#include "model.h"

static uint32_t is_fused(const model *m)
{
    const moe_plan *plan = make_plan(&m->config, "reference");
    const uint32_t fused = moe_plan_get_info(plan)->shared_expert_fused;
    uint32_t apart = 0;
    for (uint32_t i = 0; moe_plan_part(plan, i); i++)
        apart += moe_plan_part(plan, i)->kind == MOE_PART_SHARED;
    assert_int_equal(apart, !fused);
    return fused;
}

static model *with_shared(moe_format format)
{
    model *m = new_model(named("mxfp4"), 64, 64);
    add_shared(m, format, 64, MOE_SHARED_GATED);
    return m;
}

TEST(the_shared_expert_fuses_only_if_it_computes_alike)
{
    model *models[8];
    for (size_t i = 0; i < MOE_COUNT_OF(models); i++)
        models[i] = with_shared(named(i == 2 ? "bf16" : "mxfp4"));
    models[1]->shared.activation.alpha = 1; /* the default, spelled out */
    models[3]->shared.format.down = named("nvfp4");
    models[4]->shared.activation.limit = 1;
    models[5]->shared.flags |= MOE_SHARED_BIAS;
    models[6]->config.flags |= MOE_LAYER_KEEP_SHARED_APART;
    add_latent(models[7], named("bf16"), 64);
    for (size_t i = 0; i < MOE_COUNT_OF(models); i++) {
        assert_int_equal(is_fused(models[i]), i < 2);
        assert_right(models[i], 1, 1);
    }
}

TEST(an_unread_gate_format_has_no_bearing)
{
    model *m = with_shared(named("mxfp4"));
    m->config.activation = (moe_activation){.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED};
    m->shared.activation = m->config.activation;
    m->shared.format.gate.element = MOE_F16;
    assert_true(is_fused(m));
}

TEST(a_shared_expert_of_another_width_is_cut_and_padded)
{
    static const struct {
        uint32_t group, routed, shared, pieces;
    } cases[] = {
        {32, 64, 192, 3}, {32, 64, 160, 3},  {32, 128, 32, 1},        {32, 64, 77, 2},
        {32, 80, 160, 3}, {128, 96, 256, 4}, {MOE_WHOLE, 33, 100, 4},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        model *m = new_model(int4(cases[i].group, MOE_FORMAT_ZERO_POINTS), 24, cases[i].routed);
        m->config.flags = MOE_LAYER_BIAS | MOE_LAYER_WEIGHT_ON_INPUT;
        m->config.activation = (moe_activation){.alpha = 1.702F, .limit = 1, .up_offset = 1};
        add_shared(m, m->formats[0].up, cases[i].shared, MOE_SHARED_BIAS | MOE_SHARED_GATED);
        seen_matrix seen;
        assert_ok(spy_on(&m->config, &m->weights, MOE_ROLE_UP, 0, &seen));
        assert_int_equal(seen.bank.num_shared, cases[i].pieces);
        assert_int_equal(seen.bank.intermediate_size, cases[i].routed);
        assert_int_equal(seen.config.needs,
                         MOE_NEEDS_SHARED | MOE_NEEDS_BIAS | MOE_NEEDS_CLAMPS | MOE_NEEDS_WEIGHT_ON_INPUT);
        assert_right(m, 1, 1);
        assert_right(m, 3, 2);
    }
}

TEST(padding_is_canonical_zero)
{
    model *m = new_model(named("int4-g32"), 5, 67);
    add_shared(m, named("int4-g32"), 3, 0);
    seen_matrix seen;
    assert_ok(spy_on(&m->config, &m->weights, MOE_ROLE_UP, 4, &seen));
    assert_memory_equal(seen.codes + 3 * seen.stride, "\x88\x88\x08", 3);
    assert_near(seen.scales[3], 1, 0);
    assert_int_equal(seen.zeros[66], 8);

    assert_ok(spy_on(&m->config, &m->weights, MOE_ROLE_DOWN, 4, &seen));
    assert_int_equal(seen.codes[1] >> 4, 8);
    assert_int_equal(seen.codes[32], 0x88);
    assert_int_equal(seen.codes[33], 0x08);
    assert_near(seen.scales[2], 1, 0);
}

TEST(experts_of_mixed_precision_make_a_bank_each)
{
    model *m = new_model(named("int4-g32"), 48, 96);
    m->config.num_formats = 4;
    m->config.flags = MOE_LAYER_BIAS;
    m->formats[1] = (moe_expert_format){named("nvfp4"), named("f16"), named("fp8-block")};
    m->formats[3] = alike(named("int8-channel"));
    add_shared(m, named("int8-channel"), 100, MOE_SHARED_BIAS);

    const moe_plan *plan = make_plan(&m->config, "reference");
    assert_true(moe_plan_get_info(plan)->shared_expert_fused);
    assert_int_equal(moe_plan_part(plan, 0)->num_experts, 2);
    assert_int_equal(moe_plan_part(plan, 1)->num_experts, 1);
    assert_int_equal(moe_plan_part(plan, 2)->num_experts, 1);
    assert_null(moe_plan_part(plan, 3));
    assert_right(m, 1, 1);
    assert_right(m, 4, 1);
    assert_right(m, 2, 2); /* the shared expert's rank has no routed expert of its format */
}

static int route_runs;
static int routes_asked;

static moe_status count_routing(const void *op, const moe_op_args *args, moe_error *cause)
{
    route_runs += !args->output;
    routes_asked += !args->output && args->expert_ids;
    return reference->run(op, args, cause);
}

TEST(the_route_op_runs_only_when_it_has_work)
{
    puppets[0].run = count_routing;
    open_puppets(MOE_RUNTIME_NO_SELF_CHECK);
    for (int gated = 0; gated < 2; gated++) {
        model *m = new_model(named("bf16"), 8, 16);
        add_router(m);
        add_shared(m, named("bf16"), 16, gated ? MOE_SHARED_GATED : 0);
        moe_layer *layer = NULL;
        assert_ok(try_prepare(make_plan(&m->config, "first"), &m->weights, &layer));
        route_runs = routes_asked = 0;
        run_layer(layer, &m->config,
                  (moe_run_args){
                      .num_tokens = 1, .input = m->input, .expert_ids = m->ids, .expert_weights = m->routing_weights});
        assert_int_equal(route_runs, gated);
        assert_int_equal(routes_asked, 0);
        run_layer(layer, &m->config, (moe_run_args){.num_tokens = 1, .input = m->input});
        assert_int_equal(routes_asked, 1);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(the_shared_expert_fuses_only_if_it_computes_alike),
        UNIT_TEST(an_unread_gate_format_has_no_bearing),
        UNIT_TEST(a_shared_expert_of_another_width_is_cut_and_padded),
        UNIT_TEST(padding_is_canonical_zero),
        UNIT_TEST(experts_of_mixed_precision_make_a_bank_each),
        UNIT_TEST(the_route_op_runs_only_when_it_has_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
