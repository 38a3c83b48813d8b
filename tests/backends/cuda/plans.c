/* What cuda_marlin and cuda_fp8 accept, and the memory that they ask for. Neither answer needs a GPU. */
#include "base/blocks.h"
#include "moe/moe.h"
#include "moe/plugin.h"
#include "support/test.h"

#include <dlfcn.h>

#define PLUGINS MOE_BINARY_DIR "/lib/moe/"
#define MIB (UINT64_C(1) << 20)

typedef struct shape {
    uint32_t experts, top_k, hidden, intermediate;
} shape;

/* Those of `moe bench`: qwen3-30b, mixtral, deepseek-v3-tp8, qwen3-next and gpt-oss-20b. */
static const shape benchmarks[] = {
    {128, 8, 2048, 768}, {8, 2, 4096, 14336}, {256, 8, 7168, 256}, {512, 10, 2048, 512}, {32, 4, 2880, 2880}};

static const char *const int4_formats[] = {"int4-g128", "int4-g32", "int4-channel"};

static moe_runtime *runtime;
static moe_device *device;
static moe_plan *plan;

static moe_format named(const char *name)
{
    moe_format format;
    assert_int_equal(moe_format_from_name(name, &format, NULL), MOE_OK);
    return format;
}

static moe_format with_fp8_inputs(const char *name)
{
    moe_format format = named(name);
    format.input_element = MOE_FP8_E4M3;
    format.input_scale_type = format.scale_type;
    format.input_block_rows = 1;
    format.input_block_cols = format.block_cols;
    return format;
}

static void forget_plan(void)
{
    moe_plan_free(plan);
    moe_device_close(device);
    plan = NULL;
    device = NULL;
}

/* Replaces `device` and `plan`, and returns the backend of the experts. */
static const char *force(const char *forced, const char *arch, shape size, moe_format format, uint32_t flags)
{
    const moe_expert_format formats = {format, format, format};
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .flags = flags, .dtype = MOE_BF16, .hidden_size = size.hidden,
                 .intermediate_size = size.intermediate, .num_experts = size.experts, .top_k = size.top_k,
                 .num_formats = 1, .formats = &formats);
    moe_error error;
    forget_plan();
    if (moe_device_open_target(runtime, arch, &device, &error) != MOE_OK ||
        moe_plan_create(device, &config, forced, &plan, &error) != MOE_OK)
        fail_msg("%s", error.message);
    const char *backend = moe_plan_part(plan, 0)->backend;
    return backend ? backend : "none";
}

static const char *choose(const char *arch, shape size, moe_format format, uint32_t flags)
{
    return force(NULL, arch, size, format, flags);
}

static const char *verdict_of(const char *backend)
{
    const moe_verdict *verdict;
    for (uint32_t i = 0; (verdict = moe_plan_verdict(plan, 0, i)); i++)
        if (strcmp(verdict->backend, backend) == 0)
            return verdict->refusal ? verdict->refusal : "accepts";
    return "not asked";
}

static void turing_is_refused_with_reasons(void **state)
{
    (void)state;
    const moe_format formats[] = {named("int4-g128"), with_fp8_inputs("fp8-block")};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        assert_string_equal(choose("sm_75", benchmarks[0], formats[i], 0), "none");
        assert_contains(verdict_of("cuda_marlin"), "the device is sm_75; it needs CUDA sm_80");
        assert_contains(verdict_of("cuda_fp8"), "the device is sm_75; its experts need sm_89");
        assert_contains(moe_plan_get_info(plan)->refusal, "The cpu platform can run this layer");
    }
}

static void ada_and_sm_120_have_fp8_products(void **state)
{
    (void)state;
    static const char *const archs[] = {"sm_89", "sm_120", "sm_121"};
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        assert_string_equal(choose(archs[i], benchmarks[0], named("int4-g128"), 0), "cuda_marlin");
        assert_string_equal(choose(archs[i], benchmarks[0], with_fp8_inputs("fp8-block"), 0), "cuda_fp8");
        assert_int_equal(moe_plan_part(plan, 0)->quantizes_inputs, 1);
    }
}

static void sm_100_quantizes_to_fp8_only_if_asked(void **state)
{
    (void)state;
    static const char *const archs[] = {"sm_100", "sm_103"};
    const moe_format fp8 = with_fp8_inputs("fp8-block");
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        assert_string_equal(choose(archs[i], benchmarks[0], fp8, 0), "cuda_marlin");
        assert_int_equal(moe_plan_part(plan, 0)->quantizes_inputs, 0);
        assert_contains(verdict_of("cuda_fp8"), "has no FP8 mma.sync, so it leaves experts to cuda_marlin");
        assert_string_equal(choose(archs[i], benchmarks[0], fp8, MOE_LAYER_QUANTIZE_INPUTS), "cuda_fp8");
        assert_string_equal(choose(archs[i], benchmarks[0], fp8, MOE_LAYER_INPUT_CODES), "cuda_fp8");
        assert_string_equal(force("cuda_fp8", archs[i], benchmarks[0], fp8, 0), "cuda_fp8");
    }
}

static void ampere_has_none(void **state)
{
    (void)state;
    static const char *const archs[] = {"sm_80", "sm_86"};
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        assert_string_equal(choose(archs[i], benchmarks[0], with_fp8_inputs("fp8-block"), 0), "cuda_marlin");
        assert_int_equal(moe_plan_part(plan, 0)->quantizes_inputs, 0);
        assert_contains(verdict_of("cuda_fp8"), archs[i]);
        assert_contains(verdict_of("cuda_fp8"), "its experts need sm_89");
    }
    assert_string_equal(choose("sm_80", benchmarks[0], with_fp8_inputs("fp8-block"), MOE_LAYER_QUANTIZE_INPUTS),
                        "none");
    assert_contains(verdict_of("cuda_marlin"), "does not implement quantizing inputs exactly as declared");
}

static void hopper_chooses_by_format(void **state)
{
    (void)state;
    const shape size = benchmarks[0];
    assert_string_equal(choose("sm_90", size, with_fp8_inputs("fp8-block"), 0), "cuda_fp8");
    assert_int_equal(moe_plan_part(plan, 0)->quantizes_inputs, 1);
    assert_string_equal(verdict_of("cuda_marlin"), "accepts");

    assert_string_equal(choose("sm_90", size, with_fp8_inputs("fp8-block"), MOE_LAYER_KEEP_INPUTS), "cuda_marlin");
    assert_contains(verdict_of("cuda_fp8"), "the host asked to keep them");
    assert_string_equal(choose("sm_90", size, named("int4-g128"), 0), "cuda_marlin");
    assert_contains(verdict_of("cuda_fp8"), "int4-g128; it takes FP8 weights that declare FP8 inputs");
    assert_string_equal(choose("sm_90", size, named("fp8-block"), 0), "cuda_marlin");
    assert_contains(verdict_of("cuda_fp8"), "it takes FP8 weights that declare FP8 inputs");
    assert_string_equal(choose("sm_90", size, with_fp8_inputs("mxfp8"), 0), "cuda_marlin");
    assert_contains(verdict_of("cuda_fp8"), "it has no block-scaled product");
}

static void an_amd_gpu_is_not_offered_to_them(void **state)
{
    (void)state;
    const moe_format formats[] = {named("int4-g128"), with_fp8_inputs("fp8-block")};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        assert_null(strstr(choose("gfx942", benchmarks[0], formats[i], 0), "cuda"));
        assert_string_equal(verdict_of("cuda_marlin"), "not asked");
        assert_string_equal(verdict_of("cuda_fp8"), "not asked");
    }
}

static void odd_shapes_are_accepted(void **state)
{
    (void)state;
    static const shape odd[] = {{1, 1, 1, 1},       {3, 3, 7, 9},        {5, 2, 136, 72},       {60, 4, 2048, 1408},
                                {160, 6, 5120, 96}, {384, 8, 7168, 683}, {1023, 64, 2881, 2879}};
    for (size_t i = 0; i < MOE_COUNT_OF(odd); i++) {
        for (size_t f = 0; f < MOE_COUNT_OF(int4_formats); f++) {
            assert_string_equal(choose("sm_80", odd[i], named(int4_formats[f]), 0), "cuda_marlin");
            assert_string_equal(choose("sm_90", odd[i], named(int4_formats[f]), 0), "cuda_marlin");
        }
        assert_string_equal(choose("sm_90", odd[i], with_fp8_inputs("fp8-block"), 0), "cuda_fp8");
    }
}

static void a_group_must_be_whole_steps(void **state)
{
    (void)state;
    moe_format format = named("int4-g32");
    format.block_cols = 48;
    assert_string_equal(choose("sm_80", benchmarks[0], format, 0), "cuda_marlin");
    format.block_cols = 24;
    assert_string_equal(choose("sm_80", benchmarks[0], format, 0), "none");
    assert_contains(verdict_of("cuda_marlin"), "groups of 24 columns; a group must be a multiple of 16");
}

static void packing_int4_adds_at_most_three_percent(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(benchmarks); i++) {
        for (size_t f = 0; f < MOE_COUNT_OF(int4_formats); f++) {
            assert_string_equal(choose("sm_90", benchmarks[i], named(int4_formats[f]), 0), "cuda_marlin");
            const moe_plan_info *info = moe_plan_get_info(plan);
            print_message("%u x %u, %s: %.4f of the stored size\n", benchmarks[i].hidden, benchmarks[i].intermediate,
                          int4_formats[f], (double)info->resident_bytes / (double)info->stored_bytes);
            assert_in_range(info->resident_bytes, info->stored_bytes, info->stored_bytes * 103 / 100);
        }
    }
}

#define BLOCK_NAME(name, text, ...) (text),

static void packing_blocks_and_narrow_integers_adds_at_most_a_tenth(void **state)
{
    (void)state;
    static const char *const names[] = {"int2-g32", "int3-g128", "int5-g128", "int6-g128",
                                        MOE_EACH_BLOCK_TYPE(BLOCK_NAME)};
    for (size_t i = 0; i < MOE_COUNT_OF(benchmarks); i++) {
        for (size_t f = 0; f < MOE_COUNT_OF(names); f++) {
            const moe_format format = named(names[f]);
            if (benchmarks[i].hidden % MOE_MAX(moe_dtype_block_cols(format.element), 1))
                continue; /* gpt-oss's rows are not whole blocks of 256 */
            assert_string_equal(choose(i % 2 ? "sm_80" : "sm_90", benchmarks[i], format, 0), "cuda_marlin");
            const moe_plan_info *info = moe_plan_get_info(plan);
            assert_in_range(info->resident_bytes, info->stored_bytes, info->stored_bytes * 110 / 100);
        }
    }
}

static void preparing_holds_little_more_than_the_layer(void **state)
{
    (void)state;
    const moe_format formats[] = {named("int4-g128"), named("int4-g32"), named("int4-channel"),
                                  with_fp8_inputs("fp8-block")};
    for (size_t i = 0; i < MOE_COUNT_OF(benchmarks); i++) {
        for (size_t f = 0; f < MOE_COUNT_OF(formats); f++) {
            assert_contains(choose("sm_90", benchmarks[i], formats[f], 0), "cuda_");
            const moe_plan_info *info = moe_plan_get_info(plan);
            assert_in_range(info->peak_bytes, info->stored_bytes, info->resident_bytes + 256 * MIB);
        }
    }
}

static void assert_workspace_levels_off(const moe_plugin *plugin, shape size, moe_format format)
{
    const moe_device_info hopper = MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CUDA, .index = -1,
                                            .compute_units = 132, .shared_memory_bytes = 227 << 10, .arch = "sm_90");
    const moe_experts_config experts =
        MOE_INIT(moe_experts_config, .hidden_size = size.hidden, .intermediate_size = size.intermediate,
                 .num_experts = size.experts, .top_k = size.top_k, .num_ids = size.experts, .activation.alpha = 1,
                 .format = {format, format, format});
    const moe_op_config config = MOE_INIT(moe_op_config, .kind = MOE_OP_EXPERTS, .dtype = MOE_BF16,
                                          .max_tokens = MOE_MAX_TOKENS, .device = &hopper, .experts = &experts);
    uint64_t last = 1;
    for (uint32_t tokens = 1; tokens <= MOE_MAX_TOKENS; tokens = tokens < 4096 ? tokens + 1 : 2 * tokens) {
        moe_op_sizes sizes = {.struct_size = sizeof sizes};
        plugin->measure(&config, tokens, &sizes);
        assert_in_range(sizes.workspace_bytes, last, 1024 * MIB * 11 / 10);
        last = sizes.workspace_bytes;
    }
}

/* Only a prepared layer tells a host its workspace, and preparing needs a GPU. So this asks the plugins as the core
 * would, with no runtime open. */
static void workspace_never_shrinks_and_stays_near_a_gibibyte(void **state)
{
    (void)state;
    static const moe_host no_services = {.struct_size = sizeof(moe_host)};
    const struct {
        const char *path;
        moe_format format;
    } cases[] = {{PLUGINS "cuda_marlin.so", named("int4-g128")},
                 {PLUGINS "cuda_marlin.so", named("bf16")},
                 {PLUGINS "cuda_fp8.so", with_fp8_inputs("fp8-block")}};
    for (size_t c = 0; c < MOE_COUNT_OF(cases); c++) {
        void *library = dlopen(cases[c].path, RTLD_NOW | RTLD_NODELETE);
        assert_non_null(library);
        const moe_plugin *(*entry)(const moe_host *) = dlsym(library, "moe_plugin_v1");
        assert_non_null(entry);
        for (size_t i = 0; i < MOE_COUNT_OF(benchmarks); i++)
            assert_workspace_levels_off(entry(&no_services), benchmarks[i], cases[c].format);
        dlclose(library);
    }
}

static int open_runtime(void **state)
{
    (void)state;
    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_ENVIRONMENT);
    return (int)moe_runtime_open(&options, &runtime, NULL);
}

static int close_runtime(void **state)
{
    (void)state;
    forget_plan();
    moe_runtime_close(runtime);
    return 0;
}

#define runtime_test(name) cmocka_unit_test_setup_teardown(name, open_runtime, close_runtime)

int main(void)
{
    const struct CMUnitTest tests[] = {
        runtime_test(turing_is_refused_with_reasons),
        runtime_test(ada_and_sm_120_have_fp8_products),
        runtime_test(sm_100_quantizes_to_fp8_only_if_asked),
        runtime_test(ampere_has_none),
        runtime_test(hopper_chooses_by_format),
        runtime_test(an_amd_gpu_is_not_offered_to_them),
        runtime_test(odd_shapes_are_accepted),
        runtime_test(a_group_must_be_whole_steps),
        runtime_test(packing_int4_adds_at_most_three_percent),
        runtime_test(packing_blocks_and_narrow_integers_adds_at_most_a_tenth),
        runtime_test(preparing_holds_little_more_than_the_layer),
        cmocka_unit_test(workspace_never_shrinks_and_stays_near_a_gibibyte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
