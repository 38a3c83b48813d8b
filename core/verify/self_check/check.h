/* The self-check. A kernel can launch on a new GPU and compute nonsense, which only numbers reveal. So before a
 * backend is trusted with an op, it runs a small random one of the same kind beside the reference. */
#ifndef MOE_VERIFY_CHECK_H
#define MOE_VERIFY_CHECK_H

#include "runtime/memory.h"
#include "runtime/op.h"

/* For a backend whose probe accepts the op. `reason` is left empty if it passes, or if no check is due. Only a lack of
 * memory is a failure. The runtime remembers the outcome. */
moe_status moe_self_check(const moe_op *op, moe_device *device, const moe_backend *backend, moe_error *reason,
                          moe_error *error);

/* Runs a small op on a backend and on the reference. It fails, with the cause, unless they agree. */
moe_status moe_trial(const moe_op *op, moe_device *device, const moe_backend *backend, const moe_backend *reference,
                     moe_error *error);

/* The most tokens that a trial runs: just past the last count at which a backend changes kernels. */
#define MOE_TRIAL_TOKENS 264

/* Random numbers, and weights made of them. The sequence is fixed, so an outcome can be repeated. */
typedef struct moe_sampler {
    const moe_op *op;
    moe_arena *arena; /* holds the weights */
    uint64_t state;
} moe_sampler;

uint32_t moe_sample_bits(moe_sampler *sampler);

/* A multiple of 1/128 from -1 to 1, which every floating-point type holds exactly. */
float moe_sample_value(moe_sampler *sampler);

/* A moe_weights.get whose context is a sampler. A row's product with such values has a spread of about 1. */
moe_status moe_sample_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error);

#endif
