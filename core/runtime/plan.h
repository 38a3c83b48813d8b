/* Plans, and the choice of backends. */
#ifndef MOE_RUNTIME_PLAN_H
#define MOE_RUNTIME_PLAN_H

#include "runtime/device.h"
#include "runtime/op.h"

#include <stdatomic.h>

struct moe_plan {
    /* The host holds one reference and each layer another, since plugins keep pointers to the ops' configs. */
    atomic_uint references;
    moe_device *device;
    moe_settled config;
    moe_ops ops;
    moe_plan_info info;
    moe_error refusal;
};

/* Checks a host's config, and fills in the plan's own and its ops. `backend` is the name that the host passed. */
typedef moe_status moe_describe(moe_plan *plan, const void *config, const char *backend, moe_error *error);

/* As moe_plan_create, for any kind of config. */
moe_status moe_plan_make(moe_device *device, moe_describe *describe, const void *config, const char *backend,
                         moe_plan **plan, moe_error *error);

/* moe_plan_free undoes it. */
moe_plan *moe_plan_retain(const moe_plan *plan);

/* Gives each op its verdicts and its backend. If one is left without, `refusal` says why and what would work; else it
 * is empty. Only a lack of memory is a failure. */
moe_status moe_select(moe_ops *ops, moe_device *device, const moe_backend *forced, moe_error *refusal,
                      moe_error *error);

#endif
