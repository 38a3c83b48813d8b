/* moe run on a machine with an Intel GPU, left to choose its platform, against the outputs of transformers. */
#include "support/files.h"
#include "support/process.h"
#include "support/tensors.h"
#include "support/test.h"
#include "verify/compare.h"

#include <stdio.h>
#include <stdlib.h>

/* Runs a fixture on its input in bf16, which XMX takes, and returns what the command wrote. */
static process run_and_judge(const char *fixture)
{
    char model[1024];
    char io[1100];
    snprintf(model, sizeof model, MOE_SOURCE_DIR "/tests/fixtures/checkpoints/%s", fixture);
    snprintf(io, sizeof io, "%s/io.safetensors", model);
    batch shape;
    float *input = read_floats(io, "hidden_states", &shape);
    uint16_t *narrow = allocate((size_t)shape.tokens * shape.hidden_size, sizeof *narrow);
    moe_convert(MOE_BF16, narrow, MOE_F32, input, (size_t)shape.tokens * shape.hidden_size, NULL);
    const moe_tensor tensor =
        MOE_INIT(moe_tensor, .dtype = MOE_BF16, .rows = shape.tokens, .cols = shape.hidden_size, .data = narrow);
    assert_int_equal(moe_tensor_file_write("in", "hidden_states", &tensor, NULL), MOE_OK);

    static const char moe[] = MOE_BINARY_DIR "/bin/moe";
    const process ended = process_run((const char *[]){moe, "run", model, "--input", "in", "--output", "out", NULL}, 0);
    if (ended.status != 0)
        fail_msg("%s", ended.err);
    float *actual = read_floats("out", "hidden_states", &shape);
    float *expected = read_floats(io, "expected", &shape);
    double largest = 0;
    moe_error error;
    if (judge_output(actual, expected, &shape, MOE_TOLERANCE_16_BIT, &largest, &error))
        fail_msg("%s: %s", fixture, error.message);
    print_message("%s: error %.2g\n", fixture, largest);
    free(expected);
    free(actual);
    free(narrow);
    free(input);
    return ended;
}

static void quantized_checkpoints_run_on_the_gpu(void **state)
{
    (void)state;
    static const char *const fixtures[] = {"ct-int4-group", "ct-fp8-block", "gpt-oss-mxfp4", "ct-nvfp4"};
    for (size_t i = 0; i < MOE_COUNT_OF(fixtures); i++) {
        process ended = run_and_judge(fixtures[i]);
        assert_contains(ended.out, "Emulated Intel GPU");
        assert_contains(ended.out, "xpu_wna16");
        process_free(&ended);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {scratch_test(quantized_checkpoints_run_on_the_gpu)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
