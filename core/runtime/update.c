/* Changes a mutable layer. Weights are read twice: a dry run finds what is wrong with them before a slot is written. */
#include "base/error.h"
#include "base/numeric.h"
#include "runtime/layer.h"
#include "runtime/split.h"

#include <stdlib.h>

static moe_status require_mutable(const moe_layer *layer, const char *function, moe_error *error)
{
    if (!layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the layer is NULL", function);
    if (!(layer->plan->config.layer.flags & MOE_LAYER_MUTABLE))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the layer is immutable, as its config lacks MOE_LAYER_MUTABLE",
                        function);
    return MOE_OK;
}

static moe_status refill(const moe_step *steps, moe_source *sources, uint32_t count, int dry_run, moe_error *error)
{
    for (uint32_t i = 0; i < count; i++) {
        sources[i].dry_run = dry_run;
        MOE_TRY(moe_slots_refill(&steps[i].slots, &sources[i], error));
        if (count > 1)
            moe_source_drop_staging(&sources[i]);
    }
    return MOE_OK;
}

/* Replaces one slot, or MOE_ALL_SLOTS, of a run of steps. */
static moe_status replace(moe_layer *layer, const moe_step *steps, uint32_t count, uint32_t slot,
                          const moe_weights *their_weights, void *stream, moe_error *error)
{
    moe_device *device = layer->plan->device;
    moe_weights weights;
    MOE_TRY(moe_weights_read(&weights, their_weights, error));
    moe_source *sources = calloc(count, sizeof *sources);
    if (!sources)
        return moe_out_of_memory(error, "the views of a layer's weights");

    moe_error cause = {""}; /* never NULL, for the host's callback and the plugins */
    moe_status status = moe_device_wait_for(device, stream, &cause);
    for (uint32_t i = 0; i < count && status == MOE_OK; i++) {
        moe_delegate *delegate = steps[i].delegate;
        status = moe_source_fetch(&sources[i], delegate ? delegate->op : steps[i].op, &weights, slot,
                                  device->runtime->num_threads, &cause);
        sources[i].arena = delegate ? &delegate->arena : &layer->arena;
        if (status == MOE_OK && delegate)
            status = delegate->evict(delegate, sources[i].routed, &cause);
        if (status == MOE_OK)
            status = moe_source_check(&sources[i], device, stream, &cause);
    }
    for (int dry_run = 1; dry_run >= 0; dry_run--) {
        if (status == MOE_OK)
            status = refill(steps, sources, count, dry_run, &cause);
        for (uint32_t i = 0; i < count; i++)
            status = moe_source_finish(&sources[i], status, &cause);
    }
    for (uint32_t i = 0; i < count; i++)
        moe_source_close(&sources[i]);
    free(sources);
    return status == MOE_OK ? MOE_OK : moe_fail(error, status, "%.*s", (int)sizeof cause.message, cause.message);
}

moe_status moe_layer_set_expert(moe_layer *layer, uint32_t expert, const moe_weights *weights, void *stream,
                                moe_error *error)
{
    MOE_TRY(require_mutable(layer, __func__, error));
    const moe_layer_config *config = &layer->plan->config.layer;
    if (expert >= config->num_experts)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: there is no expert %u; the layer has %u", __func__, expert,
                        config->num_experts);
    for (const moe_step *step = layer->steps; step < layer->steps + layer->num_steps; step++) {
        const int32_t slot = moe_op_slot_of(step->op, expert);
        if (slot >= 0)
            return replace(layer, step, 1, (uint32_t)slot, weights, stream, error);
    }
    const moe_slice own = moe_split_evenly(config->num_experts, config->ep_rank, config->ep_size);
    if (expert - own.first < own.count && !(config->flags & MOE_LAYER_NO_ROUTED_EXPERTS))
        return MOE_OK; /* the experts are too narrow for this tp_rank to have a share of them */
    return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: expert %u is not on this rank (ep_rank %u of %u)", __func__, expert,
                    config->ep_rank, config->ep_size);
}

moe_status moe_layer_set_router(moe_layer *layer, const moe_weights *weights, void *stream, moe_error *error)
{
    MOE_TRY(require_mutable(layer, __func__, error));
    if (layer->steps[0].op->part.kind != MOE_PART_ROUTER)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the layer has no router", __func__);
    return replace(layer, layer->steps, 1, MOE_ALL_SLOTS, weights, stream, error);
}

static moe_status upload_maps(const moe_layer *layer, moe_error *error)
{
    for (const moe_step *step = layer->steps; step < layer->steps + layer->num_steps; step++) {
        if (step->slots.map)
            MOE_TRY(moe_device_upload(layer->plan->device, step->slots.map, step->slots.host_map,
                                      moe_op_map_bytes(step->op), error));
    }
    return MOE_OK;
}

moe_status moe_layer_set_weights(moe_layer *layer, const moe_weights *weights, void *stream, moe_error *error)
{
    MOE_TRY(require_mutable(layer, __func__, error));
    MOE_TRY(replace(layer, layer->steps, layer->num_steps, MOE_ALL_SLOTS, weights, stream, error));
    return upload_maps(layer, error);
}

static moe_status check_map(const moe_layer_config *config, const int32_t *map, uint32_t count, moe_error *error)
{
    if (!config->num_ids)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the layer has no expert map, as its config's num_ids is 0");
    if (!map || count != config->num_ids)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the expert map has %u entries, but the layer's num_ids is %u",
                        map ? count : 0, config->num_ids);
    for (uint32_t id = 0; id < count; id++) {
        if (map[id] < -1 || map[id] >= (int32_t)config->num_experts)
            return moe_fail(error, MOE_ERROR_ARGUMENT,
                            "the expert map gives id %u the expert %d; it must be -1, or from 0 to %u", id, map[id],
                            config->num_experts - 1);
    }
    return MOE_OK;
}

moe_status moe_layer_set_expert_map(moe_layer *layer, const int32_t *map, uint32_t count, void *stream,
                                    moe_error *error)
{
    MOE_TRY(require_mutable(layer, __func__, error));
    MOE_TRY(check_map(&layer->plan->config.layer, map, count, error));
    moe_error spare;
    MOE_TRY(moe_device_wait_for(layer->plan->device, stream, error ? error : &spare));
    for (const moe_step *step = layer->steps; step < layer->steps + layer->num_steps; step++) {
        for (uint32_t id = 0; step->slots.map && id < count; id++)
            step->slots.host_map[id] = map[id] < 0 ? -1 : moe_op_slot_of(step->op, (uint32_t)map[id]);
    }
    return upload_maps(layer, error);
}

const moe_slot_array *moe_layer_slot_array(const moe_layer *layer, uint32_t part, uint32_t index)
{
    if (require_mutable(layer, __func__, NULL) != MOE_OK || part >= layer->num_steps)
        return NULL;
    const moe_step *step = layer->steps;
    while (step->op != &layer->plan->ops.list[part])
        step++;
    for (const moe_packed *packed = step->delegate ? NULL : step->slots.packed; packed; packed = packed->next) {
        for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
            if (packed->arrays[i].data && index-- == 0)
                return &packed->arrays[i];
        }
    }
    return NULL;
}
