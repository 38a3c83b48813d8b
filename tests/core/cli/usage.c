/* Help, wrong usage, and what reaches the terminal. */
#include "base/numeric.h"
#include "command.h"
#include "moe/base.h"

#include <stdio.h>
#include <sys/stat.h>

static const char *const commands[] = {"backends", "inspect", "probe", "run", "verify", "bench", "report"};

static void help_and_version(void **state)
{
    (void)state;
    assert_contains(moe(0, "--version")->out, moe_version());
    for (size_t i = 0; i < MOE_COUNT_OF(commands); i++) {
        assert_contains(moe(0, "--help")->out, commands[i]);
        assert_contains(moe(0, "%s --help", commands[i])->out, "--json");
    }
    assert_contains(moe(0, "run -h")->out, "Usage: moe run MODEL --input FILE --output FILE");
    assert_lacks(moe(0, "inspect --help")->out, "--input");
}

static void the_manual_has_every_option(void **state)
{
    (void)state;
    char *manual = file_read(MOE_SOURCE_DIR "/docs/command.md", NULL);
    for (size_t i = 0; i < MOE_COUNT_OF(commands); i++) {
        const char *help = moe(0, "%s --help", commands[i])->out;
        size_t count = 0;
        for (; (help = strstr(help, "\n  --")); help++, count++) {
            char option[32];
            assert_int_equal(sscanf(help, " %31s", option), 1);
            assert_contains(manual, option);
        }
        assert_true(count >= 5);
    }
    free(manual);
}

static void wrong_usage_is_status_2(void **state)
{
    (void)state;
    static const char *const lines[][2] = {
        {"", "Usage: moe COMMAND"},
        {"frobnicate", "unknown command \"frobnicate\""},
        {"inspect", "MODEL"},
        {"inspect model extra", "unexpected argument \"extra\""},
        {"backends model", "unexpected argument \"model\""},
        {"inspect model --tokens 3", "unknown option --tokens"},
        {"inspect model -x", "unknown option -x"},
        {"inspect model --tp", "--tp needs a value"},
        {"inspect model --tp 0", "--tp: \"0\" is not a number from 1"},
        {"inspect model --tp 2x", "\"2x\" is not a number"},
        {"inspect model --ep 99999999999999999999", "is not a number"},
        {"inspect model --tp 4096 --ep 2", "more than 4096"},
        {"probe model --layer -1", "\"-1\" is not a number"},
        {"probe model --platform metal", "is not one of cpu, cuda, rocm, xpu"},
        {"probe model --backend=", "the value is empty"},
        {"run model --input in", "--output is missing"},
        {"run model --input in --output out --quantize int3", "int4-g128"},
        {"verify --layer 0", "--layer needs a MODEL"},
        {"verify model --case x", "--case does not go with a MODEL"},
        {"bench model --shape mixtral", "--shape does not go with a MODEL"},
        {"bench --shape llama", "qwen3-30b"},
        {"bench --shape 8x2x64", "EXPERTSxTOPKxHIDDENxINTERMEDIATE"},
        {"bench --shape 2x3x64x64", "\"3\" is not a number from 1 to 2"},
        {"bench --tokens 1,,2", "\"\" is not a number"},
        {"bench --tokens 0", "\"0\" is not a number"},
        {"bench --router --routing skewed", "--routing does not go with --router"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(lines); i++) {
        const process *ended = moe(2, "%s", lines[i][0]);
        assert_contains(ended->err, lines[i][1]);
        assert_string_equal(ended->out, "");
    }
}

static void options_may_come_anywhere(void **state)
{
    (void)state;
    assert_contains(moe(0, "inspect --tp=2 model")->out, "tp 2");
    assert_int_equal(rename("model", "--odd"), 0);
    assert_contains(moe(0, "inspect --tp 2 -- --odd")->out, "tp 2");
}

static void lost_output_is_a_failure(void **state)
{
    (void)state;
    assert_contains(moe_with(PROCESS_OUTPUT_FULL, 1, "inspect model")->err, "standard output");
    assert_contains(moe_with(PROCESS_OUTPUT_FULL, 1, "inspect model --json")->err, "standard output");
}

static void names_stay_text(void **state)
{
    (void)state;
    copy_model();
    assert_int_equal(rename("model", "mod\xc3\xa8le\033[2J\xff"), 0);
    assert_contains(moe(0, "inspect mod\xc3\xa8le\033[2J\xff")->out, "mod\xc3\xa8le\\x1b[2J\\xff: qwen3_moe");

    assert_int_equal(rename("mod\xc3\xa8le\033[2J\xff", "model"), 0);
    file_replace("model/config.json", "\"qwen3_moe\"", "\"red\\u001b[31m\\u009b\"");
    const char *message = moe(1, "inspect model")->err;
    assert_contains(message, "[31m");
    assert_lacks(message, "\033");
    assert_lacks(message, "\xc2\x9b");
}

static void names_stay_text_in_json(void **state)
{
    (void)state;
    char folder[4096];
    assert_int_equal(mkdir("plugins", 0700), 0);
    file_write("plugins/a\"\033\x7f\xc2\x9b\xe2\x80\xae\xff\xc3\xa9.so", "", 0); /* NOLINT(*-bidirectional) */
    setenv("MOE_PLUGIN_PATH", realpath("plugins", folder), 1);
    const char *json = moe(0, "backends --json")->out;
    assert_contains(json, "plugins/a\\\"\\u001b\\\\x7f\\\\xc2\\\\x9b\\\\xe2\\\\x80\\\\xae\\\\xff\xc3\xa9.so");
    assert_null(strpbrk(json, "\033\x7f\x9b\xae\xff"));
    assert_null(strpbrk(moe(0, "backends")->out, "\033\x7f\x9b\xae\xff"));
}

static void names_in_options_may_have_any_case(void **state)
{
    (void)state;
    use_fixture("qwen3-moe");
    json_object *answer = moe_json(0, "probe model --platform CPU --backend Reference --quantize INT8-Channel");
    assert_string_equal(text_of(answer, "selected"), "reference");
}

static void progress_is_only_for_terminals(void **state)
{
    (void)state;
    static const char line[] = "bench --shape 2x1x32x32 --tokens 1 --replays 12 --backend faulty";
    use_fault("slow");
    const char *shown = moe_with(PROCESS_TERMINAL, 0, line)->err;
    assert_contains(shown, "\rTiming: ");
    assert_string_equal(strrchr(shown, '\r'), "\r\033[K");
    assert_string_equal(moe_with(0, 0, line)->err, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(help_and_version),
        command_test(the_manual_has_every_option),
        command_test(wrong_usage_is_status_2),
        command_test(options_may_come_anywhere),
        command_test(lost_output_is_a_failure),
        command_test(names_stay_text),
        command_test(names_stay_text_in_json),
        command_test(names_in_options_may_have_any_case),
        command_test(progress_is_only_for_terminals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
