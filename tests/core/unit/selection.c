/* Which backend gets each part, and the self-check that stands between a probe and trust. */
#include "model.h"

#include <stdio.h>

static const char *chosen(const moe_plan *plan, uint32_t part)
{
    const char *name = moe_plan_part(plan, part)->backend;
    return name ? name : "none";
}

static const char *refuse_int4(const moe_op_config *config, moe_error *reason)
{
    if (config->experts && config->experts->format.up.element == MOE_INT4)
        return host->refuse(reason, "no int4 at hidden %u", config->experts->hidden_size);
    return NULL;
}

static const char *only_experts_when_forced(const moe_op_config *config, moe_error *reason)
{
    (void)reason;
    if (!config->experts)
        return "experts only";
    return config->flags & MOE_OP_FORCED ? NULL : "slow";
}

static model *routed_model(const char *format)
{
    model *m = new_model(named(format), 64, 64);
    add_router(m);
    return m;
}

TEST(each_part_takes_the_first_that_accepts)
{
    puppets[0].probe = refuse_int4;
    open_puppets(0);
    const moe_plan *plan = make_plan(&routed_model("int4-g32")->config, NULL);
    assert_string_equal(chosen(plan, 0), "second");
    assert_string_equal(chosen(plan, 1), "first");
    assert_string_equal(moe_plan_verdict(plan, 0, 0)->refusal, "no int4 at hidden 64");
    assert_string_equal(moe_plan_verdict(plan, 0, 3)->backend, "reference");
    assert_null(moe_plan_verdict(plan, 0, 3)->refusal);
    assert_null(moe_plan_verdict(plan, 0, 4));
}

TEST(the_core_refuses_what_a_plugin_does_not_implement)
{
    puppets[0].implements = MOE_NEEDS_BIAS;
    open_puppets(0);
    model *m = routed_model("bf16");
    m->config.flags = MOE_LAYER_BIAS | MOE_LAYER_BATCH_INVARIANT;
    m->config.activation.limit = 7;
    assert_string_equal(moe_plan_verdict(make_plan(&m->config, NULL), 0, 0)->refusal,
                        "does not implement an activation with a limit, an offset or an alpha; nor batch invariance");
}

TEST(a_backend_of_release_1_0_is_not_given_what_newer_families_need)
{
    puppets[0].implements = MOE_NEEDS_ACCUMULATE | MOE_NEEDS_CLAMPS;
    open_puppets(0);
    model *m = routed_model("bf16");
    moe_router router = *m->config.router;
    router.logit_cap = 2;
    router.flags |= MOE_ROUTER_CHOICE_BIAS | MOE_ROUTER_CHOOSE_BY_LOGIT;
    m->config.router = &router;
    m->config.num_identity_experts = 1;
    m->config.activation.limit = 7;
    m->config.activation.flags |= MOE_ACTIVATION_LIMIT_AFTER;
    const moe_plan *plan = make_plan(&m->config, NULL);
    assert_string_equal(moe_plan_verdict(plan, 0, 0)->refusal, "does not implement a limit after the activation");
    assert_string_equal(moe_plan_verdict(plan, 1, 0)->refusal,
                        "does not implement a cap on the router's logits; nor choosing experts by their logits");
    assert_contains(moe_plan_verdict(plan, 2, 0)->refusal, "identity experts");
}

TEST(a_forced_backend_binds_only_the_routed_experts)
{
    puppets[1].probe = only_experts_when_forced;
    setenv("MOE_BACKEND", "second", 1);
    open_puppets(0);
    model *m = routed_model("bf16");
    add_shared(m, named("f16"), 8, 0);
    const moe_plan *plan = make_plan(&m->config, NULL);
    assert_string_equal(chosen(plan, 0), "second");
    assert_string_equal(chosen(plan, 1), "second");
    assert_string_equal(chosen(plan, 2), "first");
    assert_string_equal(chosen(make_plan(&m->config, "reference"), 0), "reference");
    open_puppets(MOE_RUNTIME_NO_ENVIRONMENT);
    assert_string_equal(moe_plan_verdict(make_plan(&m->config, NULL), 0, 1)->refusal, "slow");
}

TEST(a_forced_backend_that_refuses_names_those_that_would_work)
{
    puppets[0].probe = puppets[1].probe = refuse_int4;
    puppets[1].name = "cpu";
    open_puppets(0);
    model *m = routed_model("int4-g32");
    const moe_plan *plan = make_plan(&m->config, "first");
    const moe_plan_info *info = moe_plan_get_info(plan);
    assert_string_equal(chosen(plan, 0), "none");
    assert_contains(info->refusal, "first was asked for, but cannot run the routed experts on ");
    assert_contains(info->refusal, ": no int4 at hidden 64. Backends that would work: reference");
    assert_true(info->stored_bytes > 0 && info->resident_bytes == 0);
    moe_layer *layer = NULL;
    assert_fails(try_prepare(plan, &m->weights, &layer), MOE_ERROR_UNSUPPORTED, info->refusal);
}

TEST(a_backend_of_another_platform_or_no_backend)
{
    puppets[0].platform = MOE_PLATFORM_CUDA;
    puppets[0].name = "cuda_marlin";
    setenv("MOE_BACKEND", "marlin", 1);
    open_puppets(0);
    const model *m = routed_model("bf16");
    assert_contains(moe_plan_get_info(make_plan(&m->config, NULL))->refusal,
                    "it runs on cuda devices, and this is a cpu device");

    setenv("MOE_BACKEND", "fastest", 1);
    open_puppets(0);
    moe_plan *plan = NULL;
    assert_fails(moe_plan_create(device, &m->config, NULL, &plan, &error), MOE_ERROR_ARGUMENT,
                 "MOE_BACKEND: unknown backend \"fastest\"; the backends are ");
    assert_contains(error.message, "reference");
}

/* ---- The self-check. The first puppet is the reference, with a fault. ---- */

static enum {
    NO_FAULT,
    SLIGHTLY_OFF,
    ONE_NAN,
    WRONG_IN_MIDDLING_BATCHES,
    WRONG_IN_LARGE_BATCHES,
    WRITES_NOTHING,
    FAILS,
    IGNORES_CLAMPS,
    IGNORES_ACCUMULATE,
    IGNORES_EXPERT_MAP,
    IGNORES_WEIGHT_ON_INPUT,
    IGNORES_SHARED_WEIGHTS,
    NUM_EXPERT_FAULTS,
    WRONG_ID,
    WRONG_GATE
} fault;
static int prepared;
static const moe_experts_config *last_bank;

/* Ids that the map takes to the slots which the given ids would pick without it. */
static int32_t *undo_map(const moe_op_args *args)
{
    const size_t pairs = (size_t)args->num_tokens * last_bank->top_k;
    int32_t *ids = memset(scratch(pairs * sizeof *ids), 0xff, pairs * sizeof *ids);
    for (size_t pair = 0; pair < pairs; pair++) {
        for (uint32_t id = 0; id < last_bank->num_ids; id++)
            ids[pair] = last_bank->expert_map[id] == args->expert_ids[pair] ? (int32_t)id : ids[pair];
    }
    return ids;
}

static moe_status faulty_prepare(const moe_op_config *config, moe_source *source, void **op, moe_error *cause)
{
    moe_op_config *altered = memcpy(scratch(sizeof *config), config, sizeof *config);
    prepared++;
    if (config->experts) {
        moe_experts_config *bank = memcpy(scratch(sizeof *bank), config->experts, sizeof *bank);
        altered->experts = bank;
        bank->activation.limit *= fault != IGNORES_CLAMPS;
        last_bank = bank;
        altered->needs &= ~(uint64_t)(fault == IGNORES_ACCUMULATE ? MOE_NEEDS_ACCUMULATE : 0);
        altered->needs &= ~(uint64_t)(fault == IGNORES_WEIGHT_ON_INPUT ? MOE_NEEDS_WEIGHT_ON_INPUT : 0);
    }
    return reference->prepare(altered, source, op, cause);
}

static moe_status faulty_run(const void *op, const moe_op_args *args, moe_error *cause)
{
    moe_op_args altered = *args;
    float *output = args->output;
    if (fault == FAILS)
        return host->fail(cause, MOE_ERROR_DEVICE, "no kernel image");
    if (fault == IGNORES_EXPERT_MAP && output)
        altered.expert_ids = undo_map(args);
    if (fault == IGNORES_SHARED_WEIGHTS && output)
        altered.shared_weights = NULL;
    const moe_status status = fault == WRITES_NOTHING ? MOE_OK : reference->run(op, &altered, cause);
    if (!output) {
        args->expert_ids[0] = (args->expert_ids[0] + (fault == WRONG_ID)) % 4;
        if (fault == WRONG_GATE)
            args->shared_weights[0] = 1 - args->shared_weights[0];
        return status;
    }
    const int off = fault == SLIGHTLY_OFF || (fault == WRONG_IN_LARGE_BATCHES && args->num_tokens > 256) ||
                    (fault == WRONG_IN_MIDDLING_BATCHES && args->num_tokens > 16 && args->num_tokens <= 20);
    for (size_t i = 0; off && i < (size_t)args->num_tokens * 256; i++)
        output[i] *= 1.015F;
    if (fault == ONE_NAN)
        output[1] = NAN;
    return status;
}

/* Its second bank needs every feature at once. */
static const moe_plan *plan_with_fault(uint32_t layer_flags, uint32_t runtime_flags)
{
    puppets[0].prepare = faulty_prepare;
    puppets[0].run = faulty_run;
    open_puppets(runtime_flags);
    model *m = routed_model("bf16");
    m->config.flags = MOE_LAYER_BIAS | MOE_LAYER_WEIGHT_ON_INPUT | layer_flags;
    m->config.activation.limit = 7;
    m->config.num_formats = 4;
    m->formats[3] = alike(int4(32, MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GROUP_MAP));
    add_shared(m, m->formats[3].up, 200, MOE_SHARED_BIAS | MOE_SHARED_GATED);
    return make_plan(&m->config, NULL);
}

TEST(wrong_numbers_become_a_refusal_and_selection_goes_on)
{
    fault = NO_FAULT;
    assert_string_equal(chosen(plan_with_fault(0, 0), 1), "first");
    for (fault = SLIGHTLY_OFF; fault < NUM_EXPERT_FAULTS; fault++) {
        const moe_plan *plan = plan_with_fault(0, 0);
        assert_string_equal(chosen(plan, 1), "second");
        assert_contains(moe_plan_verdict(plan, 1, 0)->refusal, "failed its self-check on ");
        assert_contains(moe_plan_verdict(plan, 1, 0)->refusal, fault == FAILS ? "no kernel image" : "output differs");
    }
}

static void append_line(void *context, moe_log_level level, const char *message)
{
    fprintf(context, "%s: %s\n", level == MOE_LOG_WARNING ? "warning" : "info", message);
}

TEST(the_host_hears_of_plugins_choices_and_failed_checks)
{
    fault = FAILS;
    puppets[0].prepare = faulty_prepare;
    puppets[0].run = faulty_run;
    char *text = NULL;
    size_t length = 0;
    FILE *log = open_memstream(&text, &length);
    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .log = append_line, .log_context = log,
                                                 .plugin_path = UNIT_DIR "/puppets:" UNIT_DIR "/strangers");
    assert_ok(moe_runtime_open(&options, &runtime, &error));
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, &error));
    moe_plan *plan = NULL;
    assert_ok(moe_plan_create(device, &routed_model("bf16")->config, NULL, &plan, &error));
    moe_plan_free(plan);
    moe_device_close(device);
    moe_runtime_close(runtime);
    fclose(log);

    assert_contains(text, "info: loaded first from " UNIT_DIR "/puppets/first.so\n");
    assert_contains(text, "warning: " UNIT_DIR "/strangers/newer.so is not a plugin");
    assert_contains(text, "warning: first failed its self-check on ");
    assert_contains(text, "info: first does not run the routed experts: failed its self-check");
    assert_contains(text, "info: second runs the routed experts\n");
    assert_lacks(text, "not installed");
    free(text);
}

TEST(routers_are_checked_too)
{
    for (fault = WRONG_ID; fault <= WRONG_GATE; fault++) {
        const moe_plan *plan = plan_with_fault(0, 0);
        assert_string_equal(chosen(plan, 0), "first");
        assert_contains(moe_plan_verdict(plan, 2, 0)->refusal, fault == WRONG_ID ? "routing differs" : "gate differs");
    }
}

TEST(the_host_can_loosen_the_check_or_turn_it_off)
{
    fault = SLIGHTLY_OFF;
    assert_string_equal(chosen(plan_with_fault(MOE_LAYER_ALLOW_INT8_INPUTS, 0), 1), "first");
    prepared = 0;
    assert_string_equal(chosen(plan_with_fault(0, MOE_RUNTIME_NO_SELF_CHECK), 1), "first");
    assert_int_equal(prepared, 0);
}

TEST(each_format_is_checked_once_whatever_the_shape)
{
    static const char *const names[] = {"int4-g128", "int4-g32", "int4-channel", "int8-channel", "fp8-block",
                                        "mxfp8",     "mxfp4",    "nvfp4",        "bf16",         "f16"};
    fault = NO_FAULT;
    puppets[0].prepare = faulty_prepare;
    open_puppets(0);
    prepared = 0;
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(names); i++) {
        model *m = new_model(named(names[i / 2]), i % 2 ? 4096 : 2048, i % 2 ? 14336 : 768);
        m->config.num_experts = i % 2 ? 8 : 128;
        m->config.dtype = MOE_F16;
        assert_string_equal(chosen(make_plan(&m->config, NULL), 0), "first");
        assert_int_equal(prepared, i / 2 + 1);
    }
}

/* As a backend would be that multiplied FP4 by FP4 where that is faster, and did not say so. */
static moe_status coarse_for_many_rows(const void *op, const moe_op_args *args, moe_error *cause)
{
    const moe_status status = reference->run(op, args, cause);
    for (size_t i = 0; args->num_tokens > 32 && i < (size_t)args->num_tokens * 256; i++)
        ((float *)args->output)[i] *= 1.2F;
    return status;
}

TEST(declared_fp4_inputs_excuse_no_coarse_result)
{
    moe_format declared = named("mxfp4");
    declared.input_element = MOE_FP4_E2M1;
    declared.input_scale_type = MOE_E8M0;
    declared.input_block_rows = 1;
    declared.input_block_cols = 32;
    model *m = new_model(declared, 64, 64);
    puppets[0].run = coarse_for_many_rows;
    open_puppets(0);
    assert_contains(moe_plan_verdict(make_plan(&m->config, NULL), 0, 0)->refusal, "for 48 tokens, its output differs");
}

static const char *only_hidden_48(const moe_op_config *config, moe_error *reason)
{
    (void)reason;
    return config->linear || config->experts->hidden_size == 48 ? NULL : "hidden must be 48";
}

TEST(a_backend_for_one_shape_is_checked_at_that_shape)
{
    fault = ONE_NAN;
    puppets[0].probe = puppets[1].probe = only_hidden_48;
    puppets[0].run = faulty_run;
    open_puppets(0);
    model *m = new_model(named("mxfp4"), 64, 32);
    add_latent(m, named("int8-channel"), 48);
    const moe_plan *plan = make_plan(&m->config, NULL);
    for (uint32_t part = 0; part < 3; part++) {
        assert_contains(moe_plan_verdict(plan, part, 0)->refusal, "relative error of nan");
        assert_string_equal(chosen(plan, part), "second");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(each_part_takes_the_first_that_accepts),
        UNIT_TEST(the_core_refuses_what_a_plugin_does_not_implement),
        UNIT_TEST(a_backend_of_release_1_0_is_not_given_what_newer_families_need),
        UNIT_TEST(a_forced_backend_binds_only_the_routed_experts),
        UNIT_TEST(a_forced_backend_that_refuses_names_those_that_would_work),
        UNIT_TEST(a_backend_of_another_platform_or_no_backend),
        UNIT_TEST(wrong_numbers_become_a_refusal_and_selection_goes_on),
        UNIT_TEST(the_host_hears_of_plugins_choices_and_failed_checks),
        UNIT_TEST(routers_are_checked_too),
        UNIT_TEST(the_host_can_loosen_the_check_or_turn_it_off),
        UNIT_TEST(each_format_is_checked_once_whatever_the_shape),
        UNIT_TEST(declared_fp4_inputs_excuse_no_coarse_result),
        UNIT_TEST(a_backend_for_one_shape_is_checked_at_that_shape),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
