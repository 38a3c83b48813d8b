/* A hazard is a test that runs once for each of its formats, as NAME/FORMAT. It is skipped, with the backend's reason,
 * where that refuses the layer. */
#ifndef MOE_TESTS_HAZARDS_H
#define MOE_TESTS_HAZARDS_H

#include "support/subject.h"
#include "verify/compare.h"

#include <stdlib.h>

typedef struct hazard {
    const char *name;
    void (*test)(void);
    const char *formats; /* separated by spaces */
    bool large;          /* left out with --small */
} hazard;

/* clang-format off */
#define HAZARD(test, formats) {#test, test, formats, false}
#define LARGE_HAZARD(test, formats) {#test, test, formats, true}
/* clang-format on */

/* Every backend takes one of SOME_FORMATS, and MANY_FORMATS has every way to decode a weight. The EXACT ones leave out
 * FP4 inputs, whose scales would round a value that was worked out by hand. */
#define SOME_EXACT_FORMATS "int4-g32 mxfp4 w8a8-block"
#define MANY_EXACT_FORMATS SOME_EXACT_FORMATS " int8-channel nvfp4 fp8-block bf16"
#define SOME_FORMATS SOME_EXACT_FORMATS " w4a4-nv"
#define MANY_FORMATS MANY_EXACT_FORMATS " w4a4-nv"

/* Each list ends with an entry of zeros. */
extern const hazard batch_hazards[], choice_hazards[], scale_hazards[], shape_hazards[], value_hazards[];

/* That of the running test. */
extern moe_expert_format format;

/* ---- Layers, which last until the test ends ---- */

typedef struct specimen {
    moe_layer_config config;
    moe_weights weights; /* random, unless the test replaces them */
    moe_plan *plan;
    moe_layer *layer;
    moe_weights random_weights;
} specimen;

/* In bf16 and the test's format. */
specimen *specimen_new(uint32_t hidden, uint32_t intermediate, uint32_t experts, uint32_t top_k);

/* These skip the test if the subject refuses any part. The second includes the first. */
void specimen_plan(specimen *self);
void specimen_prepare(specimen *self);

batch *draw_batch(const specimen *self, uint32_t count, routing kind);
float *run_batch(const specimen *self, const batch *tokens);

/* Holds an output to the reference's. */
void assert_right(const specimen *self, const batch *tokens, const float *output);

/* Zeroed. */
void *test_memory(size_t count, size_t size);

int free_specimens(void **state);

#endif
