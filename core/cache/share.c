/* A layer on the CPU whose slots are a cached layer's host copy. */
#include "base/error.h"
#include "cache/parts.h"

#include <string.h>

static bool same_weights(const moe_op *one, const moe_op *other)
{
    const moe_experts_config *a = &one->experts, *b = &other->experts;
    return one->part.kind == MOE_PART_EXPERTS && !a->num_shared && a->num_experts == b->num_experts &&
           a->hidden_size == b->hidden_size && one->routed.first == other->routed.first &&
           one->routed.count == other->routed.count && moe_is_gated(&a->activation) == moe_is_gated(&b->activation) &&
           !((one->config.needs ^ other->config.needs) & MOE_NEEDS_BIAS) &&
           memcmp(&a->format, &b->format, sizeof a->format) == 0;
}

static moe_status borrow_banks(const moe_layer *cached, moe_layer *layer, moe_error *error)
{
    const moe_ops *ops = &layer->plan->ops;
    for (const moe_step *lender = cached->steps; lender < cached->steps + cached->num_steps; lender++) {
        if (!lender->delegate)
            continue;
        const moe_op *op = &ops->list[layer->num_steps], *copy = lender->delegate->op;
        if (layer->num_steps == ops->count || !same_weights(op, copy))
            return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_cache_share: the plan has other experts than the layer");
        if (op->backend != copy->backend)
            return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                            "moe_cache_share: %s cannot read the cache's copy of these experts", op->part.backend);
        moe_step *step = &layer->steps[layer->num_steps];
        moe_source source = {.op = op, .num_threads = 1, .slots = &step->slots, .lent = lender->slots.packed};
        step->op = op;
        MOE_TRY(moe_source_prepare(&source, op->backend, &op->config, &layer->arena, &step->prepared, error));
        layer->num_steps++;
    }
    if (!layer->num_steps)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "moe_cache_share: the layer has no experts in host memory");
    if (layer->num_steps < ops->count)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_cache_share: the plan has more than the layer's routed experts");
    return MOE_OK;
}

moe_status moe_cache_share(const moe_layer *cached, const moe_plan *plan, moe_layer **layer, moe_error *error)
{
    if (layer)
        *layer = NULL;
    if (!cached || !plan || !layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_cache_share: `cached`, `plan` or `layer` is NULL");
    if (plan->info.refusal)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s", plan->info.refusal);
    MOE_TRY(moe_device_require(plan->device, "prepare a layer", error));
    if (plan->config.layer.flags & MOE_LAYER_MUTABLE)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_cache_share: the plan is mutable; change the cached layer instead");
    moe_layer *made = moe_layer_start(plan, NULL);
    if (!made)
        return moe_out_of_memory(error, "a layer");
    moe_error cause = {""};
    const moe_status status = borrow_banks(cached, made, &cause);
    if (status == MOE_OK) {
        *layer = made;
        return MOE_OK;
    }
    moe_layer_free(made);
    return moe_fail(error, status, "%.*s", (int)sizeof cause.message, cause.message);
}
