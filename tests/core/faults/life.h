/* The life of a layer on the subject, from opening a runtime to closing it, in steps that can each be tried again. */
#ifndef MOE_TESTS_FAULTS_LIFE_H
#define MOE_TESTS_FAULTS_LIFE_H

#include "support/subject.h"

/* A small layer, some tokens and their right output. It points into itself. */
typedef struct model {
    moe_layer_config config;
    moe_expert_format formats[4];
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
    moe_matrix views[MOE_ROLE_LINEAR][4]; /* so that threads only read */
    moe_weights weights;
    moe_weights random_weights;
    batch tokens;
    float *expected;
    double tolerance;
} model;

typedef enum model_kind {
    MODEL_PLAIN,  /* routed experts alone */
    MODEL_WHOLE,  /* with a router, biases and a fused shared expert */
    MODEL_MIXED,  /* the same with activation order where the subject has it, two banks and a latent width */
    MODEL_AT_LOAD /* quantized as it is prepared */
} model_kind;

/* In the first format that the subject takes. It skips the test if there is none. */
model *model_new(model_kind kind);
void model_free(model *self);

typedef struct life {
    const model *model;
    moe_runtime_options runtime_options;
    const moe_prepare_options *prepare_options;
    /* A step whose result is set already is passed over. */
    moe_runtime *runtime;
    moe_device *device;
    moe_plan *plan;
    moe_layer *layer;
    moe_error error;
} life;

life life_begin(const model *layer, uint32_t runtime_flags, uint32_t num_threads);

/* Takes the steps that are left until there is a layer, and stops at one that fails. */
moe_status life_prepare(life *self);

/* Runs the layer, directly or as a recording, and fails unless the output is right. */
moe_status life_run(life *self, bool recorded);

void life_end(life *self);

#endif
