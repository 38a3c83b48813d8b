/* Usage: test_conformance BACKEND [--small] [GLOB]...
 *
 * Runs the cases of core/cli/harness/cases.c, or those that match, on one plugin. */
#include "harness/conformance.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    EXIT_SKIPPED = 77
};

static const moe_backend_info *backend;
static moe_device *device, *cpu;
static size_t passed;

static void run_case(void **state)
{
    case_result result;
    conformance_run(*state, backend->name, device, cpu, &result);
    if (result.outcome == OUTCOME_SKIPPED) {
        print_message("%s\n", result.reason.message);
        if (strcmp(backend->name, "reference") == 0)
            fail_msg("%s", "reference must take every case");
        skip();
    }
    if (result.outcome == OUTCOME_FAILED)
        fail_msg("%s", result.reason.message);
    passed++;
}

static int run_cases(int argc, char **argv)
{
    bool small = argc > 0 && strcmp(argv[0], "--small") == 0;
    case_list list = conformance_cases((const char *const *)argv + small, (size_t)argc - small, small);
    struct CMUnitTest *tests = allocate(list.count, sizeof *tests);
    for (size_t i = 0; i < list.count; i++)
        tests[i] =
            (struct CMUnitTest){.name = list.cases[i].name, .test_func = run_case, .initial_state = &list.cases[i]};
    int failed = _cmocka_run_group_tests(backend->name, tests, list.count, NULL, NULL);
    free(tests);
    free(list.cases);
    if (passed == 0)
        fprintf(stderr, "%s passed no case\n", backend->name);
    return failed == 0 && passed > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* A missing device is a skip. A plugin that was built and does not load is a failure. */
static int open_backend(moe_runtime **runtime, const char *name, moe_error *error)
{
    moe_runtime_options options = MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK);
    if (moe_runtime_open(&options, runtime, error) != MOE_OK ||
        moe_runtime_find_backend(*runtime, name, &backend, error) != MOE_OK ||
        moe_device_open(*runtime, MOE_PLATFORM_CPU, 0, &cpu, error) != MOE_OK)
        return EXIT_FAILURE;
    if (backend->refusal) {
        report(error, MOE_OK, "%s", backend->refusal);
        return EXIT_FAILURE;
    }
    if (moe_device_open(*runtime, (moe_platform)backend->platform, 0, &device, error) != MOE_OK)
        return EXIT_SKIPPED;
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs("Usage: test_conformance BACKEND [--small] [GLOB]...\n", stderr);
        return 2;
    }
    moe_runtime *runtime = NULL;
    moe_error error;
    int status = open_backend(&runtime, argv[1], &error);
    if (status == EXIT_SUCCESS)
        status = run_cases(argc - 2, argv + 2);
    else
        fprintf(stderr, "%s is %s: %s\n", argv[1], status == EXIT_SKIPPED ? "skipped" : "broken", error.message);
    moe_device_close(device);
    moe_device_close(cpu);
    moe_runtime_close(runtime);
    return status;
}
