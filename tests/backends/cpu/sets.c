/* Usage: test_cpu_sets SET native|model|emulated COMMAND...
 *
 * The command runs isa_checks, which must pass on the instruction set SET. On this machine's own CPU the set is
 * forced, and skipped if the kernel says that the CPU lacks it. On an emulated CPU the backend must choose it. So it
 * must with the model of AMX, which runs on AVX-512. */
#include "cpu_flags.h"
#include "support/process.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>

static void checks_pass_on_the_set(void **state)
{
    char **arguments = *state;
    process ended = process_run((const char *const *)arguments + 3, 0);
    char name[64];
    snprintf(name, sizeof name, ", %s\n", arguments[1]);
    printf("%s%s", ended.out, ended.err);
    assert_contains(ended.out, name);
    assert_contains(ended.out, " passed and 0 failed\n");
    assert_int_equal(ended.status, 0);
    process_free(&ended);
}

int main(int argc, char **argv)
{
    if (argc < 4)
        return 2;
    unsetenv("MOE_CPU_ISA");
    const char *needed = strcmp(argv[2], "model") == 0 ? "avx512_bf16" : argv[1];
    if (strcmp(argv[2], "emulated") != 0 && !cpu_runs(needed)) {
        printf("Skipped: /proc/cpuinfo says that this CPU cannot run %s\n", needed);
        return 77;
    }
    if (strcmp(argv[2], "native") == 0)
        setenv("MOE_CPU_ISA", argv[1], 1);
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(checks_pass_on_the_set, argv)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
