/* Prepares a plan's ops, and frees them. */
#include "runtime/layer.h"

#include "base/error.h"
#include "base/sized.h"

#include <stdlib.h>

/* Without a latent width, the norm of the sum comes last. */
static int turn_of(const moe_layer *layer, const moe_step *s)
{
    static const int turns[] = {
        [MOE_PART_ROUTER] = 0,     [MOE_PART_LATENT_IN] = 1, [MOE_PART_EXPERTS] = 2,         [MOE_PART_SUM_NORM] = 3,
        [MOE_PART_LATENT_OUT] = 4, [MOE_PART_SHARED] = 5,    [MOE_PART_IDENTITY_EXPERTS] = 6};
    const moe_part_kind kind = s->op->part.kind;
    return kind == MOE_PART_SUM_NORM && !layer->plan->config.layer.latent ? INT32_MAX : turns[kind];
}

/* Banks keep their order, since only the first overwrites the output. */
static void add_step(moe_layer *layer, moe_step added)
{
    uint32_t place = layer->num_steps++;
    for (; place && turn_of(layer, &layer->steps[place - 1]) > turn_of(layer, &added); place--)
        layer->steps[place] = layer->steps[place - 1];
    layer->steps[place] = added;
}

static moe_status load_step(moe_layer *layer, moe_step *step, moe_source *source, moe_error *error)
{
    MOE_TRY(moe_source_check(source, layer->plan->device, layer->arena.options.stream, error));
    if (step->delegate)
        return step->delegate->load(step->delegate, source, error);
    return moe_source_prepare(source, step->op->backend, &step->op->config, &layer->arena, &step->prepared, error);
}

static moe_status prepare_op(moe_layer *layer, const moe_op *op, const moe_weights *weights, moe_adopter adopter,
                             moe_progress *progress, moe_error *error)
{
    moe_source source = {0};
    moe_step step = {.op = op};
    progress->limit += moe_op_stored_bytes(op);
    moe_status status = adopter.adopt ? adopter.adopt(adopter.context, layer, &step, error) : MOE_OK;
    if (status == MOE_OK)
        status = moe_source_fetch(&source, step.delegate ? step.delegate->op : op, weights, MOE_ALL_SLOTS,
                                  layer->plan->device->runtime->num_threads, error);
    source.progress = progress;
    source.slots = &step.slots;
    if (status == MOE_OK)
        status = load_step(layer, &step, &source, error);
    if (status == MOE_OK || step.delegate)
        add_step(layer, step);
    status = moe_source_finish(&source, status, error);
    moe_source_close(&source);
    if (status == MOE_OK)
        moe_progress_add(progress, UINT64_MAX);
    return status;
}

static moe_status prepare_ops(moe_layer *layer, const moe_weights *weights, moe_adopter adopter, moe_error *error)
{
    const moe_plan *plan = layer->plan;
    moe_progress progress = {
        .options = &layer->arena.options, .lock = PTHREAD_MUTEX_INITIALIZER, .total = plan->info.stored_bytes};
    moe_error cause; /* never NULL, for the host's callback and the plugins */
    /* A caching allocator hands out memory that queued work may still be using. */
    const int waits = layer->arena.options.allocate && plan->device->table.wait_for;
    moe_status status = waits ? moe_device_wait_for(plan->device, layer->arena.options.stream, &cause) : MOE_OK;
    for (uint32_t i = 0; i < plan->ops.count && status == MOE_OK; i++)
        status = prepare_op(layer, &plan->ops.list[i], weights, adopter, &progress, &cause);
    pthread_mutex_destroy(&progress.lock);
    return status == MOE_OK ? MOE_OK : moe_fail(error, status, "%.*s", (int)sizeof cause.message, cause.message);
}

moe_status moe_weights_read(moe_weights *weights, const moe_weights *their_weights, moe_error *error)
{
    MOE_TRY(MOE_STRUCT_READ(moe_weights, weights, their_weights, error));
    MOE_TRY(moe_check_flags("moe_weights", 0, 0, weights->reserved, error));
    return weights->get ? MOE_OK : moe_fail(error, MOE_ERROR_ARGUMENT, "moe_weights.get is NULL");
}

static moe_status read_options(moe_prepare_options *options, const moe_prepare_options *their_options, moe_error *error)
{
    if (their_options)
        MOE_TRY(MOE_STRUCT_READ(moe_prepare_options, options, their_options, error));
    if (!options->allocate != !options->free)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_prepare_options needs both allocate and free, or neither");
    return moe_check_flags("moe_prepare_options", 0, 0, options->reserved, error);
}

/* Whether in a run in place some op might read the input after the output has been written. With an input
 * norm, only the first op reads it. */
static int copies_input(const moe_plan *plan)
{
    const moe_layer_config *config = &plan->config.layer;
    uint32_t readers = 0;
    int careless = 0;
    for (const moe_op *op = plan->ops.list; op < plan->ops.list + plan->ops.count; op++) {
        if (op->part.kind == MOE_PART_SHARED || (op->part.kind == MOE_PART_EXPERTS && !config->latent)) {
            readers++;
            careless |= config->latent || !(moe_op_measure(op, op->backend, 1).flags & MOE_SIZES_IN_PLACE);
        }
        readers += op->part.kind == MOE_PART_IDENTITY_EXPERTS;
    }
    return !(config->flags & MOE_LAYER_NORMALIZE_INPUT) && (readers > 1 || careless);
}

moe_layer *moe_layer_start(const moe_plan *plan, const moe_prepare_options *options)
{
    moe_layer *layer = calloc(1, sizeof *layer + plan->ops.count * sizeof(moe_step));
    if (!layer)
        return NULL;
    layer->plan = moe_plan_retain(plan);
    layer->copies_input = copies_input(plan);
    moe_arena_open(&layer->arena, plan->device, options);
    return layer;
}

moe_status moe_layer_make(const moe_plan *plan, const moe_weights *weights, const moe_prepare_options *options,
                          moe_adopter adopter, moe_layer **layer, moe_error *error)
{
    if (layer)
        *layer = NULL;
    if (!plan || !layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_layer_prepare: `plan` or `layer` is NULL");
    if (plan->info.refusal)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s", plan->info.refusal);
    MOE_TRY(moe_device_require(plan->device, "prepare a layer", error));
    moe_weights our_weights = {0};
    moe_prepare_options our_options = {0};
    if (!plan->ops.list->config.silu_quantize)
        MOE_TRY(moe_weights_read(&our_weights, weights, error));
    MOE_TRY(read_options(&our_options, options, error));

    moe_layer *made = moe_layer_start(plan, &our_options);
    if (!made)
        return moe_out_of_memory(error, "a layer");
    const moe_status status = prepare_ops(made, &our_weights, adopter, error);
    if (status == MOE_OK)
        *layer = made;
    else
        moe_layer_free(made);
    return status;
}

moe_status moe_layer_prepare(const moe_plan *plan, const moe_weights *weights, const moe_prepare_options *options,
                             moe_layer **layer, moe_error *error)
{
    return moe_layer_make(plan, weights, options, (moe_adopter){0}, layer, error);
}

void moe_layer_free(moe_layer *layer)
{
    if (!layer)
        return;
    for (uint32_t i = 0; i < layer->num_steps; i++) {
        const moe_step *step = &layer->steps[i];
        if (step->delegate)
            step->delegate->release(step->delegate);
        else if (step->op->backend->plugin.release)
            step->op->backend->plugin.release(step->prepared);
    }
    moe_arena_close(&layer->arena);
    moe_plan_free(layer->plan);
    free(layer);
}
