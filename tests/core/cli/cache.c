/* --expert-cache, on the emulated GPU. */
#include "command.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#define BENCH "bench --backend emulated --shape 16x2x128x32 --format int4-g32"

static int enter(void **state)
{
    const int failed = command_enter(state);
    return failed || setenv("MOE_PLUGIN_PATH", EMULATED_GPU, 1);
}

static void write_trace(const char *text)
{
    FILE *file = fopen("trace", "we");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void probe_says_what_fits_and_how_fast_from_the_config_alone(void **state)
{
    (void)state;
    copy_model();
    assert_int_equal(unlink("model/model.safetensors"), 0);
    json_object *cache = member(moe_json(0, "probe model --expert-cache 0"), "expert_cache", json_type_object);
    assert_true(flag_of(cache, "memory_checked") && number_of(cache, "experts") > 0);
    assert_int_equal(number_of(cache, "resident_experts"), 0);
    assert_true(fabs(number_of(cache, "prefill_seconds") * 1e10 / number_of(cache, "host_bytes") - 1) < 1e-3);
    assert_true(number_of(cache, "worst_decode_seconds") > 0 && number_of(cache, "link_only_decode_seconds") > 0);

    cache = member(moe_json(0, "probe model --expert-cache auto"), "expert_cache", json_type_object);
    assert_int_equal(number_of(cache, "resident_experts"), number_of(cache, "experts"));
    assert_int_equal(number_of(cache, "host_bytes"), 0);
}

static void what_makes_no_sense_is_refused(void **state)
{
    (void)state;
    assert_contains(moe(1, "probe model --expert-cache 8")->err, "such as 8GiB");
    assert_contains(moe(1, "probe model --expert-cache 1GiB --platform cpu")->err, "is for a GPU");
    assert_contains(moe(2, "bench --trace trace")->err, "--trace needs --expert-cache");
    assert_contains(moe(1, BENCH " --expert-cache 0 --trace trace")->err, "trace: No such file");
    static const char *const traces[][2] = {{"1,2 3,4\n5,6\n", "trace, line 2: every line must have as many words"},
                                            {"1,2 3\n", "trace, line 1: every word must have as many ids"},
                                            {"1,2\n1,-2\n", "trace, line 2: a word must be ids"},
                                            {"1,2,\n", "trace, line 1: a word must be ids"},
                                            {"\n", "no token"},
                                            {"1,16\n", "picks 2 of at least 17 experts, but the layer picks 2 of 16"}};
    for (size_t i = 0; i < sizeof traces / sizeof *traces; i++) {
        write_trace(traces[i][0]);
        assert_contains(moe(1, BENCH " --expert-cache 0 --trace trace")->err, traces[i][1]);
    }
}

static void run_goes_through_the_cache(void **state)
{
    (void)state;
    json_object *answer = moe_json(0, "run model --input in --output out --expert-cache 0");
    assert_string_equal(text_of(answer, "backend"), "emulated");
    assert_true(number_of(member(answer, "expert_cache", json_type_object), "host_bytes") > 0);
    assert_int_equal(access("out", R_OK), 0);
}

static void bench_replays_a_trace(void **state)
{
    (void)state;
    write_trace("\xef\xbb\xbf"
                "1,2 3,4 5,6\r\n1,7 3,8 5,9\r\n\r\n");
    json_object *answer = moe_json(0, BENCH " --expert-cache 50%% --trace trace --tokens 1 --replays 20");
    json_object *row = item_of(answer, "results", 0);
    assert_string_equal(text_of(row, "routing"), "trace");
    assert_true(number_of(row, "depth") == 3 && number_of(row, "hit_rate") == 1);
    assert_true(number_of(row, "microseconds") > 0 && number_of(row, "resident_microseconds") > 0);

    answer = moe_json(0, BENCH " --expert-cache 50%% --depth 2 --tokens 300");
    row = item_of(answer, "results", 0);
    json_object *cache = member(answer, "expert_cache", json_type_object);
    assert_true(number_of(row, "hit_rate") <= number_of(cache, "resident_experts") / 32);
    assert_true(number_of(row, "fetched_bytes") > 0 && number_of(row, "computed_bytes") == 0);
}

static void bench_times_a_fixed_split_where_routing_is_uniform(void **state)
{
    (void)state;
    json_object *answer = moe_json(0, BENCH " --expert-cache 50%% --depth 2 --tokens 2 --replays 2");
    assert_true(number_of(item_of(answer, "results", 0), "fixed_split_microseconds") > 0);
    assert_contains(moe(0, BENCH " --expert-cache 50%% --depth 2 --tokens 1 --replays 2")->out, "with a fixed split");
    assert_lacks(moe(0, BENCH " --expert-cache 50%% --depth 2 --tokens 1 --replays 2 --routing skewed")->out,
                 "fixed split");
    assert_lacks(moe(0, BENCH " --expert-cache 100%% --depth 2 --tokens 1 --replays 2")->out, "fixed split");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(probe_says_what_fits_and_how_fast_from_the_config_alone, enter, command_leave),
        cmocka_unit_test_setup_teardown(what_makes_no_sense_is_refused, enter, command_leave),
        cmocka_unit_test_setup_teardown(run_goes_through_the_cache, enter, command_leave),
        cmocka_unit_test_setup_teardown(bench_replays_a_trace, enter, command_leave),
        cmocka_unit_test_setup_teardown(bench_times_a_fixed_split_where_routing_is_uniform, enter, command_leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
