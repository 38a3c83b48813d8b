/* moe report: the file has the device, the suite and the benchmark, whatever a backend does. */
#include "command.h"

#include <unistd.h>

#define SHORT "--shape 4x2x64x64 --tokens 1,3"
#define THREE_CASES "--case bias/plain/int4-g32,bias/plain/mxfp4,bias/ungated/w8a8-block "

static json_object *read_report(const char *path)
{
    static json_object *last;
    json_object_put(last);
    last = json_object_from_file(path);
    assert_non_null(last);
    return last;
}

static void a_right_backend_gives_a_whole_report(void **state)
{
    (void)state;
    use_fault("no-mxfp4");
    assert_contains(moe(0, "report --backend faulty " THREE_CASES SHORT)->out, "Wrote moe-report.json");
    json_object *report = read_report("moe-report.json");
    assert_true(flag_of(report, "complete"));
    assert_string_equal(text_of(member(report, "device", json_type_object), "platform"), "cpu");
    json_object *suite = item_of(report, "suites", 0);
    assert_string_equal(text_of(suite, "backend"), "faulty");
    assert_true(number_of(suite, "passed") == 2 && number_of(suite, "failed") == 0);
    assert_true(number_of(item_of(suite, "results", 0), "error") > 1e-4);
    assert_true(number_of(member(suite, "skips", json_type_object), "it has no mxfp4") == 1);

    assert_int_equal(length_of(report, "benchmarks"), 4);
    assert_contains(text_of(find_item(report, "benchmarks", "format", "mxfp4"), "reason"), "it has no mxfp4");
    json_object *last = item_of(find_item(report, "benchmarks", "format", "fp8-block"), "results", 1);
    assert_true(number_of(last, "tokens") == 3 && number_of(last, "microseconds") > 0);
    assert_lacks(json_object_to_json_string_ext(report, JSON_C_TO_STRING_NOSLASHESCAPE), MOE_BINARY_DIR);
}

static void a_crash_or_a_hang_costs_only_its_own_case(void **state)
{
    (void)state;
    static const char *const faults[][2] = {{"mxfp4-crashes", "ended with signal 9"},
                                            {"mxfp4-hangs", "stopped after 300 seconds"}};
    for (size_t i = 0; i < 2; i++) {
        use_fault(faults[i][0]);
        assert_contains(moe(1, "report --backend faulty --output r.json --format mxfp4,bf16 " THREE_CASES SHORT)->err,
                        "2 failures, which r.json describes");
        json_object *report = read_report("r.json");
        assert_true(flag_of(report, "complete"));
        json_object *suite = item_of(report, "suites", 0);
        assert_true(number_of(suite, "passed") == 2 && number_of(suite, "failed") == 1);
        assert_contains(text_of(find_item(suite, "results", "case", "bias/plain/mxfp4"), "reason"), faults[i][1]);
        assert_contains(text_of(item_of(report, "benchmarks", 0), "reason"), faults[i][1]);
        assert_int_equal(length_of(item_of(report, "benchmarks", 1), "results"), 2);
    }
}

static void a_backend_that_is_always_wrong_is_given_up(void **state)
{
    (void)state;
    use_fault("prepare");
    json_object *report = moe_json(1, "report --backend faulty --small --case width/* --format bf16 " SHORT);
    json_object *suite = item_of(report, "suites", 0);
    assert_true(number_of(suite, "failed") == 50 && number_of(suite, "not_run") > 0);
    assert_contains(text_of(item_of(suite, "results", 49), "reason"), "it has changed its mind");
}

static void bad_arguments_are_refused_at_once(void **state)
{
    (void)state;
    assert_contains(moe(1, "report --output absent/r.json")->err, "cannot write absent/r.json: No such file");
    assert_contains(moe(1, "report --case nothing")->err, "no case matches");
    assert_int_not_equal(access("moe-report.json", F_OK), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(a_right_backend_gives_a_whole_report),
        command_test(a_crash_or_a_hang_costs_only_its_own_case),
        command_test(a_backend_that_is_always_wrong_is_given_up),
        command_test(bad_arguments_are_refused_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
