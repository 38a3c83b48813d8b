/* What the plugin says without a GPU to run on, and what the command does with the emulated one. */
#include "support/files.h"
#include "support/process.h"
#include "support/tensors.h"
#include "support/test.h"
#include "verify/compare.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECKPOINTS MOE_SOURCE_DIR "/tests/fixtures/checkpoints/"

static const char command[] = MOE_BINARY_DIR "/bin/moe";
static const char emulate[] = MOE_BINARY_DIR "/emulators/rocm/run";

static void expect(const char *const *argv, int status, const char *text)
{
    process ended = process_run(argv, 0);
    assert_contains(status == 0 || strstr(ended.out, text) ? ended.out : ended.err, text);
    assert_int_equal(ended.status, status);
    process_free(&ended);
}

static void the_probe_gates_on_architecture_and_format(void **state)
{
    (void)state;
    const char *const fp8 = CHECKPOINTS "ct-fp8-block";
    expect((const char *[]){command, "probe", fp8, "--target", "gfx942", "--dtype", "f32", NULL}, 1,
           "with f32 activations weights must be mxfp4, nvfp4 or bf16, but the up matrix is fp8");

    const char *const model = CHECKPOINTS "gpt-oss-mxfp4";
    setenv("MOE_EMULATE_ARCH", "gfx1030", 1);
    expect((const char *[]){emulate, command, "probe", model, "--platform", "rocm", NULL}, 1,
           "gfx120x), but the device is gfx1030");
}

static void a_runtime_without_a_gpu_gives_a_reason(void **state)
{
    (void)state;
    setenv("MOE_EMULATE_ARCH", "none", 1);
    expect((const char *[]){emulate, command, "backends", NULL}, 0, "the HIP runtime finds no AMD GPU");
}

/* The build machine has HIP's library, which comes with its headers. Files that are no libraries hide it. */
static void a_machine_without_rocm_gives_a_reason(void **state)
{
    (void)state;
    if (access("/opt/rocm/lib/libamdhip64.so", F_OK) == 0) {
        print_message("ROCm is installed in /opt/rocm, where it cannot be hidden\n");
        skip();
    }
    static const char *const names[] = {"libamdhip64.so", "libamdhip64.so.5", "libamdhip64.so.6", "libamdhip64.so.7"};
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++)
        file_write(names[i], "", 0);
    expect((const char *[]){"/usr/bin/env", "LD_LIBRARY_PATH=.", command, "backends", NULL}, 0,
           "cannot load the HIP runtime of ROCm 5, 6 or 7");
    const char *const model = CHECKPOINTS "gpt-oss-mxfp4";
    expect((const char *[]){"/usr/bin/env", "LD_LIBRARY_PATH=.", command, "probe", model, "--target", "gfx950", NULL},
           0, "hip_mxfp4");
}

/* The fixtures' inputs are f32, which holds the command to a tighter bound than 16 bits would. */
static void run_matches_transformers(const char *name, const char *layer, bool fused)
{
    char model[512], io[600];
    snprintf(model, sizeof model, CHECKPOINTS "%s", name);
    snprintf(io, sizeof io, "%s/io.safetensors", model);
    process ended = process_run((const char *[]){emulate, command, "run", model, "--layer", layer, "--input", io,
                                                 "--output", "out.safetensors", "--json", NULL},
                                0);
    assert_string_equal(ended.err, "");
    assert_contains(ended.out, "\"backend\": \"hip_mxfp4\"");
    assert_contains(ended.out, fused ? "\"shared_expert_fused\": true" : "\"shared_expert_fused\": false");
    process_free(&ended);

    batch shape;
    moe_error error = {""};
    double largest = 0;
    float *output = read_floats("out.safetensors", "hidden_states", &shape);
    float *expected = read_floats(io, "expected", &shape);
    judge_output(output, expected, &shape, MOE_TOLERANCE_F32, &largest, &error);
    assert_string_equal(error.message, "");
    print_message("%s on %s: %.1e\n", name, getenv("MOE_EMULATE_ARCH"), largest);
    free(output);
    free(expected);
}

static void the_command_picks_the_gpu_and_matches_transformers(void **state)
{
    (void)state;
    static const char *const archs[] = {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"};
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        setenv("MOE_EMULATE_ARCH", archs[i], 1);
        run_matches_transformers("gpt-oss-mxfp4", "0", false);
        run_matches_transformers("quark-mxfp4-bf16-shared", "0", false);
        run_matches_transformers("quark-mxfp4-fused-shared", "0", true);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_probe_gates_on_architecture_and_format),
        cmocka_unit_test(a_runtime_without_a_gpu_gives_a_reason),
        scratch_test(a_machine_without_rocm_gives_a_reason),
        scratch_test(the_command_picks_the_gpu_and_matches_transformers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
