/* Random numbers, and weights made of them. The sequence is fixed, so an outcome can be repeated. */
#ifndef MOE_VERIFY_SAMPLE_H
#define MOE_VERIFY_SAMPLE_H

#include "runtime/memory.h"
#include "runtime/op.h"

/* Slot s of a bank holds the weights of slot s % 3, so the reference needs only the first three. No power of two is a
 * multiple of it, so an index that loses its high bits shows. */
#define MOE_DISTINCT_EXPERTS 3

typedef struct moe_sampler {
    const moe_op *op; /* whose weights are asked for; it may change to another with the same matrices */
    moe_arena *arena; /* holds the weights */
    uint64_t state;
    moe_matrix drawn[MOE_NUM_ROLES][MOE_DISTINCT_EXPERTS];
} moe_sampler;

uint32_t moe_sample_below(moe_sampler *sampler, uint32_t bound);

/* A multiple of 1/128 from -1 to 1, which every floating-point type holds exactly. */
float moe_sample_value(moe_sampler *sampler);

/* A moe_weights.get whose context is a sampler. A row's product with such values has a spread of about 1. */
moe_status moe_sample_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error);

#endif
