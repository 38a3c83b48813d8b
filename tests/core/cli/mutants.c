/* The self-check and moe verify, against the example plugin with one bug at a time. */
#include "base/numeric.h"
#include "command.h"
#include "moe/moe.h"
#include "verify/tolerance.h"

#include <stdio.h>

static const struct {
    const char *name;
    const char *cases;    /* the group of the suite that is there to catch it */
    bool past_self_check; /* it takes more to show than the self-check can afford */
} mutants[] = {
    {"input-mod-16", "rows/15-to-65", false},
    {"input-mod-256", "rows/thousands", false},
    {"input-mod-1024", "rows/thousands", true},
    {"last-input-repeats", "rows/15-to-65", false},
    {"ids-mod-32", "rows/spread", false},
    {"weights-mod-8", "rows/spread", false},
    {"first-weight", "rows/spread", false},
    {"two-pairs", "rows/spread", false},
    {"eight-pairs", "routing/512-experts", false},
    {"two-pairs-in-prefill", "rows/spread", false},
    {"repeats-count-once", "routing/repeated", false},
    {"clamps-large-ids", "routing/some-skipped", false},
    {"clamps-negative-ids", "routing/some-skipped", false},
    {"expert-mod-8", "routing/skewed", false},
    {"expert-mod-256", "routing/512-experts", true},
    {"128-rows-an-expert", "routing/all-on-one", false},
    {"rounds-to-bf16", "rows/1-to-9", false},
    {"whole-tiles-only", "width/129x63", false},
    {"one-row-off", "rows/thousands", false},
    {"does-not-clear", "rows/1-to-9", false},
    {"says-it-runs-in-place", "in-place/one-bank", false},
    {"believes-a-tag", "workspace/given-ids", true},
};

static void use_mutation(const char *name)
{
    setenv("MOE_PLUGIN_PATH", PLUGIN_FOLDER("mutant"), 1);
    setenv("MUTATION", name, 1);
    unsetenv("NARROW");
}

/* The mutant's refusal of a layer of a real model's size; empty if it is chosen. */
static moe_error verdict_on_a_real_layer(void)
{
    moe_expert_format format = {0};
    assert_int_equal(moe_format_from_name("mxfp4", &format.up, NULL), MOE_OK);
    format.gate = format.down = format.up;
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .dtype = MOE_F32, .hidden_size = 2880, .intermediate_size = 512, .num_experts = 512,
                 .top_k = 10, .num_formats = 1, .formats = &format);
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    moe_plan *plan = NULL;
    moe_error verdict = {""};
    assert_int_equal(moe_runtime_open(NULL, &runtime, NULL), MOE_OK);
    assert_int_equal(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, NULL), MOE_OK);
    assert_int_equal(moe_plan_create(device, &config, "mutant", &plan, NULL), MOE_OK);
    if (moe_plan_get_info(plan)->refusal)
        snprintf(verdict.message, sizeof verdict.message, "%s", moe_plan_get_info(plan)->refusal);
    moe_plan_free(plan);
    moe_device_close(device);
    moe_runtime_close(runtime);
    return verdict;
}

static void the_self_check_refuses_the_mutants(void **state)
{
    (void)state;
    use_mutation("none");
    assert_string_equal(verdict_on_a_real_layer().message, "");
    size_t trusted = 0;
    for (size_t i = 0; i < MOE_COUNT_OF(mutants); i++) {
        use_mutation(mutants[i].name);
        if (!mutants[i].past_self_check && !strstr(verdict_on_a_real_layer().message, "its output differs")) {
            print_error("%s is trusted\n", mutants[i].name);
            trusted++;
        }
    }
    assert_int_equal(trusted, 0);
}

static void verify_fails_the_mutants(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(mutants); i++) {
        use_mutation("none");
        moe(0, "verify --backend mutant --case %s/mxfp4", mutants[i].cases);
        use_mutation(mutants[i].name);
        assert_contains(moe(1, "verify --backend mutant --case %s/mxfp4", mutants[i].cases)->out,
                        "FAILED with f32 activations: ");
    }
}

static void a_backend_without_slots_misses_no_update_unseen(void **state)
{
    (void)state;
    use_mutation("says-it-is-mutable");
    assert_contains(moe(1, "verify --backend mutant --case mutable/quantized-at-load/mxfp4")->out,
                    "FAILED with f32 activations: after moe_layer_set_expert");
}

/* What remains are features that it lacks, and cases that are about another dtype. */
static void the_example_meets_every_case_that_it_can(void **state)
{
    (void)state;
    use_mutation("");
    json_object *answer =
        moe_json(0, "verify --backend mutant --small --case rows/*/mxfp4,routing/*/mxfp4,width/*/mxfp4");
    assert_true(length_of(answer, "results") >= 30);
    assert_int_equal(length_of(answer, "skipped"), 1);
    assert_string_equal(text_of(item_of(answer, "skipped", 0), "case"), "rows/191-to-289/mxfp4");
    assert_string_equal(text_of(item_of(answer, "results", 0), "variant"), "f32 activations");
    assert_true(number_of(item_of(answer, "results", 0), "tolerance") == MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);
}

static void a_backend_for_one_format_and_round_sizes_is_caught_too(void **state)
{
    (void)state;
    for (int status = 0; status < 2; status++) {
        use_mutation(status ? "clamps-negative-ids" : "none");
        setenv("NARROW", "1", 1);
        json_object *answer = moe_json(status, "verify --backend mutant --case routing/some-skipped/*");
        assert_int_equal(length_of(answer, "results"), 1);
        assert_string_equal(text_of(item_of(answer, "results", 0), "variant"),
                            "f32 activations, f16 weights, round sizes");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(the_self_check_refuses_the_mutants),
        command_test(verify_fails_the_mutants),
        command_test(a_backend_without_slots_misses_no_update_unseen),
        command_test(the_example_meets_every_case_that_it_can),
        command_test(a_backend_for_one_format_and_round_sizes_is_caught_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
