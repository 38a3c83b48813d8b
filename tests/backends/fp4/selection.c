/* What cutlass_fp4 accepts, for GPUs that are only described. */
#include "layers.h"
#include "support/process.h"
#include "support/test.h"

#define FIXTURES MOE_SOURCE_DIR "/tests/fixtures/checkpoints/"

static const char *const blackwells[] = {"sm_100", "sm_103", "sm_120", "sm_121"};

static moe_runtime *runtime;
static moe_plan_info info;
static moe_error verdict;

/* "accepts", or its refusal. Leaves the plan's sizes in `info`. */
static const char *ask(const char *arch, const moe_layer_config *config, bool forced)
{
    moe_device *device = NULL;
    moe_plan *plan = NULL;
    if (moe_device_open_target(runtime, arch, &device, &verdict) != MOE_OK ||
        moe_plan_create(device, config, forced ? "cutlass_fp4" : NULL, &plan, &verdict) != MOE_OK)
        fail_msg("%s", verdict.message);
    const moe_verdict *first = moe_plan_verdict(plan, 0, 0);
    assert_string_equal(first->backend, "cutlass_fp4");
    assert_true(first->refusal || moe_plan_part(plan, 0)->quantizes_inputs);
    report(&verdict, MOE_OK, "%s", first->refusal ? first->refusal : "accepts");
    info = *moe_plan_get_info(plan);
    moe_plan_free(plan);
    moe_device_close(device);
    return verdict.message;
}

static const char *ask_about(const char *arch, moe_expert_format format, uint32_t flags, bool forced)
{
    moe_layer_config config = layer_of(shapes[0], &format);
    config.flags = flags;
    return ask(arch, &config, forced);
}

static void the_command_selects_it_for_modelopt_nvfp4(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(blackwells); i++) {
        const char *const argv[] = {
            MOE_BINARY_DIR "/bin/moe", "probe", FIXTURES "modelopt-nvfp4", "--target", blackwells[i], "--json", NULL};
        process ended = process_run(argv, 0);
        assert_int_equal(ended.status, 0);
        assert_contains(ended.out, "\"selected\": \"cutlass_fp4\"");
        process_free(&ended);
    }
}

static void hopper_must_be_forced(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(block_scaled); i++) {
        assert_contains(ask_about("sm_90", same_formats(block_scaled[i]), 0, false), "cuda_marlin is faster");
        assert_string_equal(ask_about("sm_90", same_formats(block_scaled[i]), 0, true), "accepts");
    }
}

static void other_devices_are_refused_even_so(void **state)
{
    (void)state;
    static const char *const archs[] = {"sm_75", "sm_89", "sm_101", "sm_110"};
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        assert_contains(ask_about(archs[i], same_formats("w4a4-nv"), 0, true), "the family of sm_100 or of sm_120");
        assert_contains(verdict.message, archs[i]);
    }
}

static void it_quantizes_only_what_is_declared_and_allowed(void **state)
{
    (void)state;
    assert_contains(ask_about("sm_100", same_formats("nvfp4"), 0, true),
                    "up is nvfp4; it takes NVFP4 weights that declare");
    assert_contains(ask_about("sm_100", same_formats("w8a8-mx"), 0, true), "up is mxfp8, fp8_e4m3 inputs; it takes");
    assert_contains(ask_about("sm_100", mixed_formats("w4a4-mx", "w4a4-mx", "bf16"), 0, true), "down is bf16");
    assert_contains(ask_about("sm_100", mixed_formats("w4a4-mx", "w4a8-mx", "w4a4-mx"), 0, true),
                    "gate and up declare different inputs");
    assert_contains(ask_about("sm_100", same_formats("w4a4-nv"), MOE_LAYER_KEEP_INPUTS, false), "asked to keep them");
}

static void any_shape_is_accepted_and_few_are_padded(void **state)
{
    (void)state;
    static const shape odd[] = {{"", 1, 1, 1, 1}, {"", 5, 2, 136, 72}, {"", 4096, 64, 2881, 683}};
    for (size_t i = 0; i < MOE_COUNT_OF(blackwells) * MOE_COUNT_OF(block_scaled); i++) {
        const moe_expert_format format = same_formats(block_scaled[i / MOE_COUNT_OF(blackwells)]);
        for (size_t s = 0; s < MOE_COUNT_OF(odd); s++) {
            const moe_layer_config config = layer_of(odd[s], &format);
            assert_string_equal(ask(blackwells[i % MOE_COUNT_OF(blackwells)], &config, false), "accepts");
        }
        for (size_t s = 0; s < MOE_COUNT_OF(shapes); s++) {
            const moe_layer_config config = layer_of(shapes[s], &format);
            assert_string_equal(ask(blackwells[i % MOE_COUNT_OF(blackwells)], &config, false), "accepts");
            assert_in_range(info.resident_bytes, info.stored_bytes, info.stored_bytes * 105 / 100);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_command_selects_it_for_modelopt_nvfp4),
        cmocka_unit_test(hopper_must_be_forced),
        cmocka_unit_test(other_devices_are_refused_even_so),
        cmocka_unit_test(it_quantizes_only_what_is_declared_and_allowed),
        cmocka_unit_test(any_shape_is_accepted_and_few_are_padded),
    };
    if (moe_runtime_open(&MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_ENVIRONMENT), &runtime, NULL) != MOE_OK)
        return 1;
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    moe_runtime_close(runtime);
    return failed;
}
