/* moe run, against the outputs that transformers computed. */
#include "base/numeric.h"
#include "command.h"
#include "moe/checkpoint.h"
#include "verify/tolerance.h"

#include <stdio.h>
#include <unistd.h>

#define RUN "run model --platform cpu --input in --output out"

static moe_tensor open_tensor(const char *path, const char *name, moe_tensor_file **file)
{
    moe_error error;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    if (moe_tensor_file_open(path, file, &error) != MOE_OK ||
        moe_tensor_file_get(*file, name, &tensor, &error) != MOE_OK)
        fail_msg("%s", error.message);
    return tensor;
}

/* Asserts the type of "out", and that its relative L2 error lies between the bounds. */
static void assert_output(moe_dtype type, double least, double most)
{
    moe_tensor_file *files[2] = {0};
    moe_tensor actual = open_tensor("out", "hidden_states", &files[0]);
    moe_tensor expected = open_tensor("model/io.safetensors", "expected", &files[1]);
    assert_int_equal(actual.dtype, type);
    assert_true(actual.rows == expected.rows && actual.cols == expected.cols);
    double difference = 0;
    double size = 0;
    for (uint64_t i = 0; i < actual.rows * actual.cols; i++) {
        double value = moe_load_float(expected.dtype, expected.data, i);
        difference = hypot(difference, moe_load_float(type, actual.data, i) - value);
        size = hypot(size, value);
    }
    moe_tensor_file_close(files[0]);
    moe_tensor_file_close(files[1]);
    if (!(difference / size >= least && difference / size <= most))
        fail_msg("the error is %g, not from %g to %g", difference / size, least, most);
}

/* Replaces "in" with the fixture's input in another type, and perhaps with no tokens. */
static void convert_input(moe_dtype type, bool empty)
{
    moe_tensor_file *file = NULL;
    moe_tensor tensor = open_tensor("model/io.safetensors", "hidden_states", &file);
    void *data = test_calloc(tensor.rows * tensor.cols, sizeof(float));
    assert_int_equal(moe_convert(type, data, tensor.dtype, tensor.data, tensor.rows * tensor.cols, NULL), MOE_OK);
    tensor = MOE_INIT(moe_tensor, .dtype = type, .rows = empty ? 0 : tensor.rows, .cols = tensor.cols, .data = data);
    assert_int_equal(remove("in"), 0);
    assert_int_equal(moe_tensor_file_write("in", "hidden_states", &tensor, NULL), MOE_OK);
    test_free(data);
    moe_tensor_file_close(file);
}

static void the_output_has_the_inputs_type(void **state)
{
    (void)state;
    static const moe_dtype types[] = {MOE_F32, MOE_F16, MOE_BF16};
    for (size_t i = 0; i < MOE_COUNT_OF(types); i++) {
        convert_input(types[i], false);
        json_object *answer = moe_json(0, RUN " --layer 0 --threads 1");
        assert_false(flag_of(answer, "shared_expert_fused"));
        member(find_item(answer, "verdicts", "backend", text_of(answer, "backend")), "reason", json_type_null);
        assert_output(types[i], 0, types[i] == MOE_F32 ? MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS : MOE_TOLERANCE_16_BIT);
    }
}

static void the_first_moe_layer_is_the_default(void **state)
{
    (void)state;
    use_fixture("deepseek-v3");
    json_object *answer = moe_json(0, RUN " --backend reference");
    assert_string_equal(text_of(answer, "backend"), "reference");
    assert_int_equal(number_of(answer, "layer"), 1);
    assert_true(flag_of(answer, "shared_expert_fused"));
    assert_output(MOE_F32, 0, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);
}

static void ranks_add_up_to_the_whole(void **state)
{
    (void)state;
    static const char *const fixtures[] = {"ct-int4-actorder",  "ct-fp8-block", "gpt-oss",
                                           "nemotron-h-latent", "kimi-k3",      "longcat"};
    static const char *const splits[] = {"--tp 2", "--tp 3", "--ep 3", "--ep 11", "--tp 2 --ep 2"};
    for (size_t i = 0; i < MOE_COUNT_OF(fixtures); i++) {
        use_fixture(fixtures[i]);
        for (size_t split = 0; split < MOE_COUNT_OF(splits); split++) {
            moe(0, RUN " %s", splits[split]);
            assert_output(MOE_F32, 0, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);
        }
    }
    use_fixture("ct-int4-group");
    assert_contains(moe(0, RUN " --tp 2 --ep 4")->out, "(1 of width 64)");
}

static void weights_are_quantized_at_load(void **state)
{
    (void)state;
    use_fixture("qwen2-moe");
    assert_contains(moe(0, RUN " --quantize int8-channel")->out, "int8-channel");
    assert_output(MOE_F32, 1e-3, 3e-2);
    assert_true(flag_of(moe_json(0, RUN " --quantize int4-channel"), "shared_expert_fused"));
    assert_output(MOE_F32, 3e-2, 0.3);
}

static void a_shared_expert_is_quantized_to_fuse(void **state)
{
    (void)state;
    use_fixture("ct-int4-kimi-k2.5");
    assert_false(flag_of(moe_json(0, RUN), "shared_expert_fused"));
    assert_output(MOE_F32, 0, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);
    assert_true(flag_of(moe_json(0, RUN " --quantize-shared"), "shared_expert_fused"));
    assert_output(MOE_F32, 1e-2, 0.3);
    assert_true(flag_of(moe_json(0, RUN " --quantize int4-g32"), "shared_expert_fused"));
}

static void an_option_with_nothing_to_do_is_an_error(void **state)
{
    (void)state;
    assert_contains(moe(1, RUN " --quantize mxfp4")->err, "already quantized, as int4-g128");
    assert_contains(moe(1, RUN " --quantize-shared")->err, "has no shared expert");
    use_fixture("ct-mixed");
    assert_contains(moe(1, RUN " --quantize-shared")->err, "already quantized, as fp8");
}

static void int8_inputs_stay_close(void **state)
{
    (void)state;
    moe(0, RUN " --int8-inputs");
    assert_output(MOE_F32, 0, MOE_TOLERANCE_QUANTIZED_INPUTS);
}

static void no_tokens_give_no_tokens(void **state)
{
    (void)state;
    convert_input(MOE_BF16, true);
    moe(0, RUN);
    moe_tensor_file *file = NULL;
    moe_tensor output = open_tensor("out", "hidden_states", &file);
    assert_true(output.rows == 0 && output.cols == 256 && output.dtype == MOE_BF16);
    moe_tensor_file_close(file);
}

static void the_output_may_replace_the_input(void **state)
{
    (void)state;
    file_copy("in", "out");
    moe(0, RUN " --input out");
    assert_output(MOE_F32, 0, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);

    moe_tensor_file *files[2] = {0};
    const moe_tensor before = open_tensor("in", "expected", &files[0]);
    const moe_tensor after = open_tensor("out", "expected", &files[1]);
    assert_memory_equal(before.data, after.data, before.rows * before.cols * sizeof(float));
    moe_tensor_file_close(files[0]);
    moe_tensor_file_close(files[1]);
}

static void the_output_never_replaces_a_models_file(void **state)
{
    (void)state;
    static const char *const targets[] = {"model/model.safetensors", "model/config.json", "link", "other.safetensors"};
    copy_model();
    file_copy("model/model.safetensors", "other.safetensors");
    assert_int_equal(symlink("model/config.json", "link"), 0);
    for (size_t i = 0; i < MOE_COUNT_OF(targets); i++) {
        size_t bytes[2];
        char *before = file_read(targets[i], &bytes[0]);
        assert_contains(moe(1, RUN " --output %s", targets[i])->err, "name another file");
        char *after = file_read(targets[i], &bytes[1]);
        assert_true(bytes[0] == bytes[1] && memcmp(before, after, bytes[0]) == 0);
        free(before);
        free(after);
    }
    assert_int_equal(rename("model/model.safetensors", "model/weights.safetensors"), 0);
    assert_contains(moe(1, RUN " --output model/model.safetensors")->err, "belongs to the model");
    for (int again = 0; again < 2; again++)
        moe(0, RUN " --output model/result.safetensors");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(the_output_has_the_inputs_type),
        command_test(the_first_moe_layer_is_the_default),
        command_test(ranks_add_up_to_the_whole),
        command_test(weights_are_quantized_at_load),
        command_test(a_shared_expert_is_quantized_to_fuse),
        command_test(an_option_with_nothing_to_do_is_an_error),
        command_test(int8_inputs_stay_close),
        command_test(no_tokens_give_no_tokens),
        command_test(the_output_may_replace_the_input),
        command_test(the_output_never_replaces_a_models_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
