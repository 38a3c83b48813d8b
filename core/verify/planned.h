/* A case of the conformance suite, planned on one backend. */
#ifndef MOE_VERIFY_PLANNED_H
#define MOE_VERIFY_PLANNED_H

#include "test_case.h"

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
    char variant[80]; /* such as "f32, bf16 weights", if it ran otherwise than its name says */
} case_result;

/* The whole layer of a case. It points into the case and into `formats`, which has room for one for each expert. */
moe_layer_config config_of(const test_case *entry, moe_expert_format *formats);

/* Why a backend refused a part of a plan; NULL if it did not. */
const char *refusal_of(const moe_plan *plan, uint32_t part, const char *backend);

typedef struct planned_case {
    const test_case *entry;
    moe_device *device;
    moe_device *cpu;
    case_result *result;
    /* planned_open fills in the rest. */
    moe_layer_config config; /* of the whole layer */
    moe_expert_format *formats;
    uint32_t num_runs;
    uint32_t num_ranks;
    moe_plan *plans[CASE_MAX_RANKS];
    uint32_t quantizing; /* as compare.h has it, of all ranks */
} planned_case;

/* Close it even if this fails, as it does if the case is skipped. */
moe_status planned_open(planned_case *self, const char *backend, moe_error *error);
void planned_close(planned_case *self);

/* Marks the case as skipped, and fails with the reason. */
moe_status planned_skip(const planned_case *self, const char *reason, moe_error *error);

/* The case's tokens and their routing, and what `reference` makes of them. */
batch planned_draw(const planned_case *self, uint32_t count);
moe_status planned_expect(const planned_case *self, const moe_weights *weights, const batch *tokens, float *output,
                          moe_error *error);

#endif
