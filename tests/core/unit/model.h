/* Random layers, and their results worked out from dense weights by code that shares nothing with the core. */
#ifndef UNIT_MODEL_H
#define UNIT_MODEL_H

#include "harness.h"

#define MODEL_EXPERTS 8
#define MODEL_TOKENS 21

/* A matrix with one byte or more to each code, and what it means. */
typedef struct dense {
    moe_matrix view;
    double *values; /* [rows][cols] */
    float *bias;
} dense;

dense random_matrix(moe_format format, uint32_t rows, uint32_t cols, int bias);

/* Set the config and the parts that it points to, then use it; the weights are made on first use. */
typedef struct model {
    moe_layer_config config;
    moe_expert_format formats[MODEL_EXPERTS];
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
    int stored_in_bf16; /* whatever the config's formats */
    moe_weights weights;
    dense matrices[MOE_ROLE_LATENT_OUT + 1][MODEL_EXPERTS];
    uint32_t fetched[MOE_ROLE_LATENT_OUT + 1]; /* a bit for each expert that the library asked for */
    float *input;
    int32_t *ids;
    float *routing_weights;
} model;

moe_format named(const char *name);
moe_format int4(uint32_t group, uint32_t flags);
moe_expert_format alike(moe_format format);

/* Four experts, top-2, in f32 so that results can be held to 1e-5. */
model *new_model(moe_format format, uint32_t hidden, uint32_t width);
void add_shared(model *m, moe_format format, uint32_t width, uint32_t flags);
void add_router(model *m);
void add_latent(model *m, moe_format format, uint32_t size);

dense *matrix_of(model *m, moe_role role, uint32_t expert);

/* The layer's output for the model's own input, ids and routing weights. */
double *expected_output(model *m);

/* The same from the reference backend, summed over all ranks. */
double *sum_of_ranks(model *m, uint32_t tp_size, uint32_t ep_size);

double relative_error(const model *m, const double *actual, const double *expected);

#define assert_right(m, tp_size, ep_size)                                                                              \
    assert_near(relative_error(m, sum_of_ranks(m, tp_size, ep_size), expected_output(m)), 0, 1e-5)

#endif
