/* Checks of the cpu backend that the conformance suite cannot make, since they rest on how it works.
 * They do without CMocka, which the cross compiler lacks: isa_checks.c runs them, and sets.c runs that. */
#ifndef MOE_TESTS_CPU_CHECKS_H
#define MOE_TESTS_CPU_CHECKS_H

#include "verify/basics.h"

typedef struct cpu_session {
    moe_runtime *runtime;
    moe_device *device;
} cpu_session;

/* Without the self-check, which would turn a wrong answer into a refusal. Close it even if this fails. */
moe_status cpu_session_open(cpu_session *session, uint32_t threads, moe_error *error);
void cpu_session_close(cpu_session *session);

typedef struct cpu_check {
    const char *name;
    moe_status (*run)(moe_device *device, moe_error *error);
} cpu_check;

extern const cpu_check cpu_checks[];
extern const size_t num_cpu_checks;

#endif
