/* moe verify: it passes a right backend, and catches each kind of wrong one. */
#include "base/numeric.h"
#include "command.h"
#include "verify/tolerance.h"

static void a_right_backend_passes(void **state)
{
    (void)state;
    use_fault("none");
    json_object *answer =
        moe_json(0, "verify --backend faulty --case graph/*/mxfp4,bias/plain/int4-g32,bias/plain/mxfp4");
    assert_int_equal(length_of(answer, "results"), 5);
    for (size_t i = 0; i < 5; i++) {
        json_object *result = item_of(answer, "results", i);
        assert_string_equal(text_of(result, "backend"), "faulty");
        assert_true(flag_of(result, "passed"));
        assert_true(number_of(result, "error") > 1e-4); /* the rounding to bf16: the outputs are not all zero */
        assert_true(number_of(result, "tolerance") == MOE_TOLERANCE_16_BIT);
    }
}

static void each_fault_is_caught(void **state)
{
    (void)state;
    static const char *const faults[][3] = {
        {"nan", "rows/1-to-9", "nan"},
        {"idle", "rows/1-to-9", "nan"},
        {"past-output", "rows/1-to-9", "wrote to byte 256 of the output, which has 256"},
        {"before-output", "rows/1-to-9", "wrote 1 bytes before the output"},
        {"past-workspace", "rows/1-to-9", "of the workspace"},
        {"reads-workspace", "rows/1-to-9", "row 0 has other bits when the call is repeated"},
        {"prepare", "rows/1-to-9", "it has changed its mind"},
        {"sees-batch", "invariance/batch", "9 tokens: row 0 has other bits in a smaller batch"},
        {"stale", "graph/given-ids", "replay 2: relative error"},
        {"keeps-first-map", "mutable/map-fewer-experts-than-top-k", "after a map of every id to one expert"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(faults); i++) {
        use_fault(faults[i][0]);
        json_object *result =
            item_of(moe_json(1, "verify --backend faulty --case %s/mxfp4", faults[i][1]), "results", 0);
        assert_false(flag_of(result, "passed"));
        assert_contains(text_of(result, "reason"), faults[i][2]);
    }
}

static void the_fused_op_is_held_to_its_bits(void **state)
{
    (void)state;
    static const char *const faults[][2] = {
        {"one-code", "(at most 0)"}, {"scale-padding", "padding is not 0"}, {"past-scales", "of the scales"}};
    for (size_t i = 0; i < MOE_COUNT_OF(faults); i++) {
        use_fault(faults[i][0]);
        assert_contains(moe(1, "verify --backend faulty --case silu-quantize/packed-g64/bf16")->out, faults[i][1]);
    }
}

static void the_reference_quantizes_the_inputs_that_the_backend_does(void **state)
{
    (void)state;
    use_fixture("fp8-block");
    use_fault("quantizes");
    const char *cases = "shared/*/w8a8-block,shard/*/w8a8-block,latent/*/w8a8-block";
    json_object *answer = moe_json(0, "verify --backend faulty --case %s", cases);
    assert_int_equal(length_of(answer, "skipped"), 0);
    assert_true(number_of(item_of(answer, "results", 0), "tolerance") == MOE_TOLERANCE_QUANTIZED_INPUTS);
    answer = moe_json(0, "verify model");
    assert_true(number_of(find_item(answer, "results", "backend", "faulty"), "tolerance") ==
                MOE_TOLERANCE_QUANTIZED_INPUTS);
    moe(0, "bench --backend faulty --shape 4x2x256x128 --format fp8-block --tokens 3 --replays 1");
    assert_contains(moe(1, "probe model --backend faulty --keep-inputs")->err, "the host asked to keep them");

    use_fault("only-says-it-quantizes");
    moe(1, "verify --backend faulty --case bias/plain/w8a8-block");
    moe(1, "verify model --backend faulty");
    moe(1, "bench --backend faulty --shape 4x2x256x128 --format fp8-block --tokens 3 --replays 1");
}

static void one_bad_row_cannot_hide(void **state)
{
    (void)state;
    use_fault("last-row");
    json_object *result = item_of(moe_json(1, "verify --backend faulty --case rows/191-to-289/mxfp4"), "results", 0);
    assert_true(number_of(result, "error") < number_of(result, "tolerance"));
    assert_contains(text_of(result, "reason"), "191 tokens");
    assert_contains(text_of(result, "reason"), "worst row 190 with 0.0");
}

static void it_goes_on_after_a_failure(void **state)
{
    (void)state;
    use_fault("nan");
    const process *ended = moe(1, "verify --backend faulty --case bias/plain/int4-g32,bias/plain/mxfp4");
    assert_contains(ended->out, "bias/plain/int4-g32");
    assert_contains(ended->out, "bias/plain/mxfp4");
    assert_contains(ended->err, "2 of 2 comparisons failed");
}

static void refusals_are_counted_skips(void **state)
{
    (void)state;
    use_fault("no-mxfp4");
    const char *text = moe(0, "verify --backend faulty --case bias/*/int4-g32,bias/*/mxfp4")->out;
    assert_contains(text, "4 skipped: it has no mxfp4");
    assert_contains(text, "4 passed");
    assert_contains(moe(1, "verify --backend faulty --case bias/*/mxfp4")->err,
                    "nothing was verified: it has no mxfp4");
    assert_contains(moe(1, "verify --platform cuda --device 9999")->err, "nothing was verified: ");
}

static void a_backend_gets_no_credit_for_anothers_part(void **state)
{
    (void)state;
    use_fault("no-router");
    json_object *answer = moe_json(0, "verify --backend faulty --case router/sigmoid-hidden/mxfp4,bias/plain/mxfp4");
    assert_int_equal(length_of(answer, "results"), 1);
    assert_string_equal(text_of(item_of(answer, "skipped", 0), "case"), "router/sigmoid-hidden/mxfp4");
}

static void a_backend_that_only_routes_is_verified(void **state)
{
    (void)state;
    use_fault("only-routes");
    json_object *answer =
        moe_json(0, "verify --backend faulty --case router/sigmoid-hidden/mxfp4,graph/whole-block/mxfp4");
    assert_int_equal(length_of(answer, "results"), 1);
    assert_string_equal(text_of(item_of(answer, "skipped", 0), "case"), "graph/whole-block/mxfp4");
    use_fault("only-routes-wrongly");
    assert_contains(moe(1, "verify --backend faulty --case router/sigmoid-hidden/mxfp4")->out, "FAILED");
}

static void cases_have_names_of_their_own(void **state)
{
    (void)state;
    json_object *answer = moe_json(0, "verify --list");
    size_t count = length_of(answer, "cases");
    for (size_t i = 0; i < count; i++) {
        json_object *entry = item_of(answer, "cases", i);
        assert_ptr_equal(find_item(answer, "cases", "name", text_of(entry, "name")), entry);
    }
    assert_true(flag_of(find_item(answer, "cases", "name", "width/4096x1024/int4-channel"), "large"));
    assert_null(find_item(moe_json(0, "verify --list --small"), "cases", "name", "width/4096x1024/int4-channel"));
    assert_contains(moe(1, "verify --case nothing")->err, "no case matches");
}

static void a_model_is_verified_on_every_backend(void **state)
{
    (void)state;
    use_fault("none");
    json_object *result = find_item(moe_json(0, "verify model"), "results", "backend", "faulty");
    assert_true(flag_of(result, "passed") && number_of(result, "error") > 1e-4);
    result = item_of(moe_json(0, "verify model --backend reference --dtype f32 --tokens 3"), "results", 0);
    assert_true(flag_of(result, "passed") && number_of(result, "tolerance") == MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);
    use_fault("last-row");
    assert_false(flag_of(find_item(moe_json(1, "verify model"), "results", "backend", "faulty"), "passed"));
    use_fault("refuses");
    assert_non_null(find_item(moe_json(0, "verify model"), "skipped", "backend", "faulty"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(a_right_backend_passes),
        command_test(each_fault_is_caught),
        command_test(one_bad_row_cannot_hide),
        command_test(it_goes_on_after_a_failure),
        command_test(refusals_are_counted_skips),
        command_test(a_backend_gets_no_credit_for_anothers_part),
        command_test(a_backend_that_only_routes_is_verified),
        command_test(cases_have_names_of_their_own),
        command_test(a_model_is_verified_on_every_backend),
        command_test(the_fused_op_is_held_to_its_bits),
        command_test(the_reference_quantizes_the_inputs_that_the_backend_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
