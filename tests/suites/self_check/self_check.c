/* Usage: test_self_check BACKEND [--small] [GLOB]...
 *
 * A self-check that refused a sound backend would quietly send its layers to a slower one. So this plans the layer of
 * each conformance case with the check on, and prints every one that it turns away. */
#include "support/subject.h"

#include <stdio.h>
#include <stdlib.h>

/* For a sanitizer or an emulator. */
static const char *const few_cases[] = {"activation/gpt-oss/*", "format/f32/mxfp4",      "format/f32/int4-g32",
                                        "graph/whole-block/*",  "routing/512-experts/*", "mutable/map-fewer-experts*"};

static bool is_refused_by_the_check(const case_result *result)
{
    return strstr(result->reason.message, "self-check") || strstr(result->reason.message, "cannot be checked");
}

static int plan_cases(const case_list *list, moe_device *device)
{
    int failed = 0, accepted = 0;
    for (const test_case *entry = list->cases; entry < list->cases + list->count; entry++) {
        case_result result = {.outcome = OUTCOME_FAILED};
        planned_case planned = {.entry = entry, .device = device, .cpu = subject.cpu, .result = &result};
        if (planned_open(&planned, subject.backend->name, &result.reason) == MOE_OK) {
            accepted++;
        } else if (result.outcome == OUTCOME_FAILED || is_refused_by_the_check(&result)) {
            printf("%s: %s\n", entry->name, result.reason.message);
            failed++;
        }
        planned_close(&planned);
    }
    printf("%s passed its self-check for %d layers, and failed it for %d\n", subject.backend->name, accepted, failed);
    return failed + (accepted == 0);
}

static int run_cases(int argc, char **argv)
{
    const bool few = subject.small && argc == 0;
    case_list list = conformance_cases(few ? few_cases : (const char *const *)argv,
                                       few ? MOE_COUNT_OF(few_cases) : (size_t)argc, true);
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    int failed = 1;
    if (moe_runtime_open(NULL, &runtime, &error) == MOE_OK &&
        moe_device_open(runtime, (moe_platform)subject.backend->platform, 0, &device, &error) == MOE_OK)
        failed = plan_cases(&list, device);
    else
        printf("%s\n", error.message);
    moe_device_close(device);
    moe_runtime_close(runtime);
    free(list.cases);
    return failed;
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[GLOB]...", run_cases);
}
