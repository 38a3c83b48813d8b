#include "conformance.h"

#include "runs.h"
#include "updates.h"

static void run_as_given(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                         case_result *result)
{
    *result = (case_result){.outcome = OUTCOME_FAILED};
    planned_case planned = {.entry = entry, .device = device, .cpu = cpu, .result = result};
    moe_status status = planned_open(&planned, backend, &result->reason);
    if (status == MOE_OK && (entry->updates || entry->storage))
        status = check_updates(&planned, &result->reason);
    else if (status == MOE_OK)
        status = check_runs(&planned, &result->reason);
    if (status == MOE_OK)
        result->outcome = OUTCOME_PASSED;
    planned_close(&planned);
}

void conformance_run(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                     case_result *result)
{
    run_as_given(entry, backend, device, cpu, result);
}
