/* One self-check: the same small op, weights and tokens on a backend and on the reference. */
#ifndef MOE_VERIFY_TRIAL_H
#define MOE_VERIFY_TRIAL_H

#include "runtime/device.h"
#include "runtime/op.h"

/* The most tokens that a trial runs: just past the last count at which a backend changes kernels. */
#define MOE_TRIAL_TOKENS 264

/* It fails, with the cause, unless the two agree. */
moe_status moe_trial(const moe_op *op, moe_device *device, const moe_backend *backend, const moe_backend *reference,
                     moe_error *error);

#endif
