/* Usage: test_conformance BACKEND [--small] [GLOB]...
 *
 * Runs the cases of core/verify/cases.c, or those that match, on one plugin. */
#include "support/subject.h"

#include <stdio.h>
#include <stdlib.h>

static size_t passed;

/* A backend that lacks what these test merely skips them, and each of ours must have it. */
static const char *const required_groups[] = {"mutable/", "on-device/", "in-place/"};
static bool group_passed[MOE_COUNT_OF(required_groups)];

static void run_case(void **state)
{
    const test_case *entry = *state;
    subject_conform(entry);
    for (size_t i = 0; i < MOE_COUNT_OF(required_groups); i++)
        group_passed[i] |= strncmp(entry->name, required_groups[i], strlen(required_groups[i])) == 0;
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
    for (size_t i = 0; argc == 0 && i < MOE_COUNT_OF(required_groups); i++) {
        if (!group_passed[i])
            fprintf(stderr, "%s passed no case of %s*\n", subject.backend->name, required_groups[i]);
        failed += !group_passed[i];
    }
    if (passed == 0)
        fprintf(stderr, "%s passed no case\n", subject.backend->name);
    return failed + (passed == 0);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[GLOB]...", run_cases);
}
