#include "runtime/plan.h"

#include "base/error.h"
#include "base/numeric.h"
#include "runtime/staging.h"

#include <stdlib.h>

static void fill_info(moe_plan *plan)
{
    moe_plan_info *info = &plan->info;
    *info = MOE_INIT(moe_plan_info, .shared_expert_fused = (uint32_t)plan->ops.fused,
                     .refusal = plan->refusal.message[0] ? plan->refusal.message : NULL);
    for (uint32_t i = 0; i < plan->ops.count; i++) {
        const moe_op *op = &plan->ops.list[i];
        info->stored_bytes += moe_op_stored_bytes(op);
        if (info->refusal)
            continue;
        const moe_op_sizes sizes = moe_op_measure(op, op->backend, 1);
        const uint64_t staging = sizes.flags & MOE_SIZES_PACKS_ON_DEVICE ? moe_staging_bytes(op, moe_op_slots(op)) : 0;
        info->resident_bytes += sizes.resident_bytes;
        if (sizes.slot_bytes)
            info->resident_bytes += moe_op_slots(op) * sizes.slot_bytes + moe_op_map_bytes(op);
        info->peak_bytes = MOE_MAX(info->peak_bytes, info->resident_bytes + sizes.temporary_bytes + staging);
    }
}

static moe_status fill_plan(moe_plan *plan, moe_describe *describe, const void *config, const char *backend,
                            moe_error *error)
{
    const moe_backend *forced = NULL;
    MOE_TRY(describe(plan, config, backend, error));
    MOE_TRY(moe_backend_find(plan->device->runtime, backend, &forced, error));
    MOE_TRY(moe_select(&plan->ops, plan->device, forced, &plan->refusal, error));
    if (plan->config.layer.flags & MOE_LAYER_MUTABLE && !plan->refusal.message[0] && moe_device_is_real(plan->device) &&
        !plan->device->table.wait_for)
        moe_set_message(&plan->refusal,
                        "the layer is mutable, but the plugin that opened this device cannot wait for a "
                        "host's stream; remove that plugin, or its device table");
    fill_info(plan);
    return MOE_OK;
}

moe_status moe_plan_make(moe_device *device, moe_describe *describe, const void *config, const char *backend,
                         moe_plan **plan, moe_error *error)
{
    if (plan)
        *plan = NULL;
    if (!device || !plan)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_plan_create: `device` or `plan` is NULL");
    moe_plan *made = calloc(1, sizeof *made);
    if (!made)
        return moe_out_of_memory(error, "a plan");
    atomic_init(&made->references, 1);
    made->device = device;

    const moe_status status = fill_plan(made, describe, config, backend, error);
    if (status == MOE_OK)
        *plan = made;
    else
        moe_plan_free(made);
    return status;
}

static moe_status describe_layer(moe_plan *plan, const void *config, const char *backend, moe_error *error)
{
    (void)backend;
    MOE_TRY(moe_settle(&plan->config, config, error));
    return moe_ops_create(&plan->ops, &plan->config.layer, &plan->device->info, error);
}

moe_status moe_plan_create(moe_device *device, const moe_layer_config *config, const char *backend, moe_plan **plan,
                           moe_error *error)
{
    return moe_plan_make(device, describe_layer, config, backend, plan, error);
}

moe_plan *moe_plan_retain(const moe_plan *plan)
{
    moe_plan *counted = (moe_plan *)plan;
    atomic_fetch_add(&counted->references, 1);
    return counted;
}

void moe_plan_free(moe_plan *plan)
{
    if (!plan || atomic_fetch_sub(&plan->references, 1) != 1)
        return;
    moe_ops_free(&plan->ops);
    moe_settled_free(&plan->config);
    free(plan);
}

const moe_plan_info *moe_plan_get_info(const moe_plan *plan)
{
    return plan ? &plan->info : NULL;
}

const moe_part *moe_plan_part(const moe_plan *plan, uint32_t part)
{
    return plan && part < plan->ops.count ? &plan->ops.list[part].part : NULL;
}

const moe_verdict *moe_plan_verdict(const moe_plan *plan, uint32_t part, uint32_t index)
{
    if (!moe_plan_part(plan, part) || index >= plan->ops.list[part].num_verdicts)
        return NULL;
    return &plan->ops.list[part].verdicts[index];
}
