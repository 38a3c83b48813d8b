/* moe backends, moe probe, and how the command chooses a backend. */
#include "command.h"

#include <sys/stat.h>

#include <stdio.h>
#include <unistd.h>

static json_object *verdict_of(json_object *answer, const char *backend)
{
    json_object *verdict = find_item(answer, "verdicts", "backend", backend);
    assert_non_null(verdict);
    return verdict;
}

static void backends_gives_a_reason_for_each_that_is_unavailable(void **state)
{
    (void)state;
    json_object *answer = moe_json(0, "backends");
    json_object *reference = find_item(answer, "backends", "name", "reference");
    assert_string_equal(text_of(reference, "platform"), "cpu");
    assert_true(flag_of(reference, "available"));
    assert_string_equal(text_of(find_item(answer, "backends", "name", "cuda_marlin"), "platform"), "cuda");
    for (size_t i = 0; i < length_of(answer, "backends"); i++) {
        json_object *backend = item_of(answer, "backends", i);
        member(backend, "reason", flag_of(backend, "available") ? json_type_null : json_type_string);
    }
    assert_null(find_item(moe_json(0, "backends --platform cpu"), "backends", "name", "cuda_marlin"));
    assert_contains(moe(0, "backends")->out, "available, on");
}

static void backends_lists_all_whatever_the_variable_forces(void **state)
{
    (void)state;
    size_t count = length_of(moe_json(0, "backends"), "backends");
    setenv("MOE_BACKEND", "reference", 1);
    assert_int_equal(length_of(moe_json(0, "backends"), "backends"), count);
}

static void an_outside_plugin_is_listed_and_chosen(void **state)
{
    (void)state;
    use_fault("none");
    assert_true(flag_of(find_item(moe_json(0, "backends"), "backends", "name", "faulty"), "available"));
    json_object *answer = moe_json(0, "probe model --platform cpu");
    assert_string_equal(text_of(answer, "selected"), "faulty");
    member(verdict_of(answer, "faulty"), "reason", json_type_null);
    member(verdict_of(answer, "reference"), "reason", json_type_null);
}

static void a_refusal_passes_the_layer_on(void **state)
{
    (void)state;
    use_fault("refuses");
    json_object *answer = moe_json(0, "probe model --platform cpu");
    assert_string_not_equal(text_of(answer, "selected"), "faulty");
    assert_contains(text_of(verdict_of(answer, "faulty"), "reason"), "it is out of sorts");
    assert_contains(moe(0, "run model --input in --output out --platform cpu")->out, "no: it is out of sorts");
}

/* An installation in which the first choice, cpu, is damaged. Plugins are sought beside the library. */
static void a_backend_that_does_not_load_passes_the_layer_on(void **state)
{
    (void)state;
    assert_int_equal(mkdir("moe", 0700), 0);
    file_copy(MOE_BINARY_DIR "/lib/libmoe.so.1", "libmoe.so.1");
    file_copy(MOE_BINARY_DIR "/lib/moe/reference.so", "moe/reference.so");
    file_write("moe/cpu.so", "damaged", 7);
    setenv("LD_LIBRARY_PATH", ".", 1);
    json_object *answer = moe_json(0, "run model --input in --output out --platform cpu");
    unsetenv("LD_LIBRARY_PATH");
    assert_string_equal(text_of(answer, "backend"), "reference");
    assert_contains(text_of(verdict_of(answer, "cpu"), "reason"), "cpu.so does not load");
}

static void a_wrong_backend_is_not_trusted(void **state)
{
    (void)state;
    use_fault("nan");
    json_object *answer = moe_json(0, "run model --input in --output out --platform cpu");
    assert_string_not_equal(text_of(answer, "backend"), "faulty");
    member(verdict_of(answer, "faulty"), "reason", json_type_string);
}

static void a_forced_backend_is_binding(void **state)
{
    (void)state;
    use_fault("refuses");
    json_object *answer = moe_json(1, "probe model --backend faulty");
    member(answer, "selected", json_type_null);
    assert_contains(text_of(verdict_of(answer, "faulty"), "reason"), "it is out of sorts");

    setenv("MOE_BACKEND", "faulty", 1);
    const char *message = moe(1, "run model --input in --output out")->err;
    assert_contains(message, "it is out of sorts");
    assert_contains(message, "reference");
    assert_int_not_equal(access("out", F_OK), 0);
    assert_string_equal(text_of(moe_json(0, "probe model --backend reference"), "selected"), "reference");
    moe(0, "inspect model");
}

static void a_forced_backend_implies_its_platform(void **state)
{
    (void)state;
    setenv("MOE_BACKEND", "marlin", 1);
    assert_contains(moe(1, "probe model --platform cpu")->err, "MOE_BACKEND names cuda_marlin, a backend for cuda");
    const char *message = moe(1, "run model --input in --output out --device 9999")->err;
    assert_contains(message, "backend cuda_marlin cannot be used: ");
    assert_contains(message, "these would work: ");
    assert_contains(message, "reference");
}

static void a_platform_without_a_device_is_passed_over(void **state)
{
    (void)state;
    json_object *answer = moe_json(0, "probe model --device 9999");
    assert_string_equal(text_of(item_of(answer, "verdicts", length_of(answer, "verdicts") - 1), "backend"),
                        "reference");
    member(verdict_of(answer, "cuda_marlin"), "reason", json_type_string);
    member(verdict_of(answer, "hip_mxfp4"), "reason", json_type_string);
    member(verdict_of(answer, text_of(answer, "selected")), "reason", json_type_null);
    assert_contains(moe(1, "probe model --platform cuda --device 9999")->err, "platform cuda cannot be used");
}

static void probe_answers_for_a_target_from_json_alone(void **state)
{
    (void)state;
    copy_model();
    assert_int_equal(unlink("model/model.safetensors"), 0);
    json_object *answer = moe_json(0, "probe model --target cpu --tp 2");
    member(verdict_of(answer, "reference"), "reason", json_type_null);
    assert_null(find_item(answer, "verdicts", "backend", "cuda_marlin"));

    bool built = access(MOE_BINARY_DIR "/lib/moe/cuda_marlin.so", F_OK) == 0;
    answer = moe_json(built ? 0 : 1, "probe model --target sm_90");
    member(verdict_of(answer, "cuda_marlin"), "reason", built ? json_type_null : json_type_string);
    assert_null(find_item(answer, "verdicts", "backend", "reference"));
    member(moe_json(1, "probe model --target sm_70"), "selected", json_type_null);

    assert_contains(moe(1, "probe model --target abacus")->err, "abacus");
    assert_contains(moe(1, "probe model --target sm_90 --backend reference")->err, "sm_90");
    assert_contains(moe(1, "probe model --target sm_90 --platform cpu")->err, "--platform is cpu");
}

static void probe_asks_about_every_layer(void **state)
{
    (void)state;
    use_fixture("ct-mxfp4");
    copy_model();
    file_replace("model/config.json", "\"num_hidden_layers\": 1", "\"num_hidden_layers\": 2");
    file_replace("model/config.json", "\"lm_head\"", "\"re:model.layers.0\", \"re:.*gate$\"");
    use_fault("no-mxfp4");
    assert_string_equal(text_of(moe_json(0, "probe model --backend faulty --layer 0"), "selected"), "faulty");
    json_object *answer = moe_json(1, "probe model --backend faulty");
    member(answer, "selected", json_type_null);
    assert_contains(text_of(verdict_of(answer, "faulty"), "reason"), "it has no mxfp4");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(backends_gives_a_reason_for_each_that_is_unavailable),
        command_test(backends_lists_all_whatever_the_variable_forces),
        command_test(an_outside_plugin_is_listed_and_chosen),
        command_test(a_refusal_passes_the_layer_on),
        command_test(a_backend_that_does_not_load_passes_the_layer_on),
        command_test(a_wrong_backend_is_not_trusted),
        command_test(a_forced_backend_is_binding),
        command_test(a_forced_backend_implies_its_platform),
        command_test(a_platform_without_a_device_is_passed_over),
        command_test(probe_answers_for_a_target_from_json_alone),
        command_test(probe_asks_about_every_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
