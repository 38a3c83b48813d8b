/* Holds a backend to `reference` on one case. `moe verify` and the CMocka driver both run cases through this. */
#ifndef MOE_VERIFY_CONFORMANCE_H
#define MOE_VERIFY_CONFORMANCE_H

#include "cases.h"

typedef enum outcome {
    OUTCOME_PASSED,
    OUTCOME_SKIPPED,
    OUTCOME_FAILED
} outcome;

typedef struct case_result {
    outcome outcome;
    double error; /* the largest relative L2 error of its runs */
    double tolerance;
    moe_error reason; /* unless it passed */
} case_result;

/* The whole layer of a case. It points into the case and into `formats`, which has room for one for each expert. */
moe_layer_config config_of(const test_case *entry, moe_expert_format *formats);

/* Why a backend refused a part of a plan; NULL if it did not. */
const char *refusal_of(const moe_plan *plan, uint32_t part, const char *backend);

/* Open the runtime with MOE_RUNTIME_NO_SELF_CHECK: the self-check would turn a wrong answer into a refusal, and so
 * a failure into a skip. `backend` is a full name, and `device` is of its platform. */
void conformance_run(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                     case_result *result);

#endif
