/* Usage: test_conformance BACKEND [--small] [GLOB]...
 *
 * Runs the cases of core/verify/cases.c, or those that match, on one plugin. */
#include "support/subject.h"

#include <stdio.h>
#include <stdlib.h>

static size_t passed;

static void run_case(void **state)
{
    subject_conform(*state);
    passed++;
}

static int run_cases(int argc, char **argv)
{
    case_list list = conformance_cases((const char *const *)argv, (size_t)argc, subject.small);
    struct CMUnitTest *tests = allocate(list.count, sizeof *tests);
    for (size_t i = 0; i < list.count; i++)
        tests[i] =
            (struct CMUnitTest){.name = list.cases[i].name, .test_func = run_case, .initial_state = &list.cases[i]};
    int failed = _cmocka_run_group_tests(subject.backend->name, tests, list.count, NULL, NULL);
    free(tests);
    free(list.cases);
    if (passed == 0)
        fprintf(stderr, "%s passed no case\n", subject.backend->name);
    return failed + (passed == 0);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[GLOB]...", run_cases);
}
