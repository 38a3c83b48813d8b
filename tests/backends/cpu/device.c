/* The choice of an instruction set, and the ceilings that the backend measures. */
#include "checks.h"
#include "cpu_flags.h"
#include "support/test.h"

static moe_error error;

static const char *best_set(void)
{
    static const char *const sets[] = {"amx",  "avx512_bf16", "avx512_vnni", "avx512",  "avx_vnni",
                                       "avx2", "neon_dot",    "neon",        "portable"};
    size_t i = 0;
    while (!cpu_runs(sets[i]) || (i == 1 && cpuinfo_has("GenuineIntel")))
        i++;
    return sets[i];
}

static moe_plan *plan_layer(moe_device *device)
{
    const moe_format bf16 = {.element = MOE_BF16};
    const moe_expert_format formats = {bf16, bf16, bf16};
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = 64, .intermediate_size = 32, .num_experts = 2,
                 .top_k = 1, .num_formats = 1, .formats = &formats);
    moe_plan *plan = NULL;
    assert_int_equal(moe_plan_create(device, &config, NULL, &plan, &error), MOE_OK);
    return plan;
}

static void the_best_set_is_the_default(void **state)
{
    (void)state;
    setenv("MOE_CPU_ISA", "", 1);
    cpu_session session;
    assert_int_equal(cpu_session_open(&session, 0, &error), MOE_OK);
    assert_string_equal(strrchr(moe_device_get_info(session.device)->name, ' ') + 1, best_set());
    moe_plan *plan = plan_layer(session.device);
    assert_string_equal(moe_plan_part(plan, 0)->backend, "cpu");
    moe_plan_free(plan);
    cpu_session_close(&session);
}

static void a_set_that_cannot_run_is_refused(void **state)
{
    (void)state;
    setenv("MOE_CPU_ISA", cpu_runs("neon") ? "avx2" : "neon", 1);
    cpu_session session;
    assert_int_equal(cpu_session_open(&session, 0, &error), MOE_OK);
    moe_plan *plan = plan_layer(session.device);
    const moe_verdict *verdict = moe_plan_verdict(plan, 0, 0);
    assert_string_equal(verdict->backend, "cpu");
    assert_contains(verdict->refusal, "MOE_CPU_ISA must name");
    assert_contains(verdict->refusal, best_set());
    moe_plan_free(plan);
    cpu_session_close(&session);
}

/* A loop that the compiler had removed would measure far more than a core can do. */
static void the_ceilings_are_those_of_a_core(void **state)
{
    (void)state;
    unsetenv("MOE_CPU_ISA");
    cpu_session session;
    moe_device_rates rates = {.struct_size = sizeof rates};
    assert_int_equal(cpu_session_open(&session, 1, &error), MOE_OK);
    assert_int_equal(moe_device_measure(session.device, &rates, &error), MOE_OK);
    assert_in_range(rates.read_bytes_per_second, 1e7, 3e11);
    assert_in_range(rates.operations_per_second, 1e7, 6e11);
    cpu_session_close(&session);
}

int main(void)
{
    unsetenv("MOE_BACKEND");
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_best_set_is_the_default),
                                       cmocka_unit_test(a_set_that_cannot_run_is_refused),
                                       cmocka_unit_test(the_ceilings_are_those_of_a_core)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
