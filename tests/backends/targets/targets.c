/* Every safetensors fixture on each target. It needs the plugins, but no GPU and no emulator. Starting moe probe for
 * each would take half a minute, so the plans that it makes are made here, and it runs where inputs are FP4. */
#include "base/block_inputs.h"
#include "moe/checkpoint.h"
#include "moe/moe.h"
#include "support/process.h"
#include "support/test.h"

#include <glob.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

typedef struct target {
    const char *arch;
    const char *backend; /* for any fixture that no other is wanted for */
    bool blackwell;
    bool fp8_mma; /* mma.sync multiplies FP8 */
} target;

static const target targets[] = {
    {"sm_89", "cuda_marlin", false, true},  {"sm_100", "cuda_marlin", true, false},
    {"sm_103", "cuda_marlin", true, false}, {"sm_120", "cuda_marlin", true, true},
    {"sm_121", "cuda_marlin", true, true},  {"gfx942", "hip_mxfp4", false, false},
    {"gfx950", "hip_mxfp4", false, false},  {"gfx1100", "hip_mxfp4", false, false},
    {"gfx1151", "hip_mxfp4", false, false}, {"gfx1201", "hip_mxfp4", false, false},
    {"pvc", "xpu_wna16", false, false},
};

static glob_t configs;
static moe_runtime *runtime;
static moe_error error;

#define assert_ok(status) assert_string_equal((status) == MOE_OK ? "" : error.message, "")

static void require_plugin(const char *name)
{
    char path[512];
    snprintf(path, sizeof path, MOE_BINARY_DIR "/lib/moe/%s.so", name);
    if (access(path, F_OK) != 0) {
        print_message("%s is not built\n", name);
        skip();
    }
}

static bool is_cuda(const target *gpu)
{
    return strncmp(gpu->arch, "sm_", 3) == 0;
}

/* A backend that only works is not enough where a GPU has instructions for the declared inputs. */
static const char *wanted_backend(const target *gpu, const moe_format *format)
{
    if (gpu->blackwell && format->element == MOE_FP4_E2M1 && format->input_element)
        return "cutlass_fp4";
    const bool fp8 = format->element == MOE_FP8_E4M3 && moe_declares_fp8_inputs(format) && !moe_block_inputs(format);
    return gpu->fp8_mma && fp8 ? "cuda_fp8" : gpu->backend;
}

static bool selects(const char *model, const char *arch, const char *backend)
{
    static const char command[] = MOE_BINARY_DIR "/bin/moe";
    char wanted[64];
    snprintf(wanted, sizeof wanted, "\n  \"selected\": \"%s\"", backend);
    process ended =
        process_run((const char *[]){command, "probe", model, "--dtype", "bf16", "--target", arch, "--json", NULL}, 0);
    const bool selected = ended.status == 0 && strstr(ended.out, wanted);
    if (!selected)
        print_error("%s on %s: %.200s %s\n", model, arch, ended.out, ended.err);
    process_free(&ended);
    return selected;
}

/* Returns the inputs that the first layer's routed experts declare. */
static moe_dtype check_fixture(const target *gpu, moe_device *device, const char *model)
{
    moe_checkpoint *checkpoint = NULL;
    assert_ok(moe_checkpoint_open(model, &checkpoint, &error));
    const moe_checkpoint_info *info = moe_checkpoint_get_info(checkpoint);
    moe_dtype declared = MOE_DTYPE_NONE;
    for (uint32_t i = 0; i < info->num_moe_layers; i++) {
        moe_layer_config config = {.struct_size = sizeof config};
        moe_plan *plan = NULL;
        assert_ok(moe_checkpoint_config(checkpoint, info->moe_layers[i], &config, &error));
        config.dtype = MOE_BF16;
        assert_ok(moe_plan_create(device, &config, NULL, &plan, &error));
        const char *refusal = moe_plan_get_info(plan)->refusal, *wanted = wanted_backend(gpu, &config.formats->up);
        if (refusal || strcmp(moe_plan_part(plan, 0)->backend, wanted) != 0)
            fail_msg("%s is not on %s: %s", model, wanted, refusal ? refusal : moe_plan_part(plan, 0)->backend);
        declared = i ? declared : config.formats->up.input_element;
        if (i == 0 && declared == MOE_FP4_E2M1)
            assert_true(selects(model, gpu->arch, wanted));
        moe_plan_free(plan);
    }
    moe_checkpoint_close(checkpoint);
    return declared;
}

static void every_fixture_has_a_backend(void **state)
{
    const target *gpu = *state;
    require_plugin(gpu->backend);
    if (is_cuda(gpu))
        require_plugin("cuda_fp8");
    if (gpu->blackwell)
        require_plugin("cutlass_fp4");
    moe_device *device = NULL;
    assert_ok(moe_device_open_target(runtime, gpu->arch, &device, &error));
    size_t with_fp4_inputs = 0, with_fp8_inputs = 0;
    for (size_t i = 0; i < configs.gl_pathc; i++) {
        const moe_dtype declared = check_fixture(gpu, device, configs.gl_pathv[i]);
        with_fp4_inputs += declared == MOE_FP4_E2M1;
        with_fp8_inputs += declared == MOE_FP8_E4M3;
    }
    moe_device_close(device);
    assert_true(configs.gl_pathc > 100 && with_fp4_inputs > 0 && with_fp8_inputs > 0);
}

int main(void)
{
    struct CMUnitTest tests[MOE_COUNT_OF(targets)];
    for (size_t i = 0; i < MOE_COUNT_OF(targets); i++)
        tests[i] = (struct CMUnitTest){targets[i].arch, every_fixture_has_a_backend, NULL, NULL, (void *)&targets[i]};
    if (glob(MOE_SOURCE_DIR "/tests/fixtures/checkpoints/*/config.json", 0, NULL, &configs) != 0 ||
        moe_runtime_open(NULL, &runtime, &error) != MOE_OK)
        return 1;
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    moe_runtime_close(runtime);
    globfree(&configs);
    return failed;
}
