/* Holds a backend to `reference` on one case. `moe verify` and the CMocka driver both run cases through this. */
#ifndef MOE_VERIFY_CONFORMANCE_H
#define MOE_VERIFY_CONFORMANCE_H

#include "cases.h"
#include "planned.h"

/* Open the runtime with MOE_RUNTIME_NO_SELF_CHECK: the self-check would turn a wrong answer into a refusal, and so
 * a failure into a skip. `backend` is a full name, and `device` is of its platform. */
void conformance_run(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                     case_result *result);

#endif
