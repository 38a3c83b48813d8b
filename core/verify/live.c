#include "live.h"

#include "compare.h"

#include <stdlib.h>
#include <string.h>

static void *allocate_block(void *context, uint64_t bytes)
{
    live_layer *self = context;
    size_t i = 0;
    while (i < MAX_BLOCKS && self->blocks[i].memory)
        i++;
    if (i == MAX_BLOCKS || moe_device_allocate(self->planned->device, bytes, &self->blocks[i].memory, NULL) != MOE_OK)
        return NULL;
    self->blocks[i].bytes = bytes;
    return self->blocks[i].memory;
}

static void free_block(void *context, void *memory)
{
    live_layer *self = context;
    for (size_t i = 0; i < MAX_BLOCKS; i++) {
        if (self->blocks[i].memory == memory)
            self->blocks[i].memory = NULL;
    }
    moe_device_free(self->planned->device, memory);
}

/* ---- Weights as the case stores them ---- */

typedef struct supply {
    moe_weights plain;
    moe_weights weights;
    bool stored;
} supply;

static const moe_weights *supply_open(supply *self, const live_layer *owner, const recipe *wanted, bool on_device)
{
    const storage *layout = owner->planned->entry->storage;
    self->weights = self->plain = recipe_weights(wanted);
    self->stored = layout != NULL;
    if (layout)
        self->weights = storage_open(&self->plain, layout, on_device ? owner->planned->device : NULL);
    return &self->weights;
}

static void supply_close(supply *self)
{
    if (self->stored)
        storage_close(&self->weights);
}

const char *const setter_names[] = {"moe_layer_prepare", "moe_layer_set_expert", "moe_layer_set_router",
                                    "moe_layer_set_weights"};

moe_status live_give(live_layer *self, setter how, uint32_t rank, moe_layer **layer, const recipe *wanted,
                     uint32_t expert, moe_error *error)
{
    supply source;
    const moe_weights *weights = supply_open(&source, self, wanted, true);
    void *stream = moe_device_stream(self->planned->device);
    moe_status status = MOE_OK;
    if (how == PREPARE)
        status = moe_layer_prepare(self->planned->plans[rank], weights,
                                   &MOE_INIT(moe_prepare_options, .context = self, .allocate = allocate_block,
                                             .free = free_block, .stream = stream),
                                   layer, error);
    else if (how == SET_EXPERT)
        status = moe_layer_set_expert(*layer, expert, weights, stream, error);
    else
        status = (how == SET_ROUTER ? moe_layer_set_router : moe_layer_set_weights)(*layer, weights, stream, error);
    supply_close(&source);
    return status;
}

moe_status live_give_map(const live_layer *self, moe_layer *layer, const int32_t *map, uint32_t count, moe_error *error)
{
    return moe_layer_set_expert_map(layer, map, count, moe_device_stream(self->planned->device), error);
}

/* ---- What is expected ---- */

/* The ids that `reference` chooses, from a layer that has an expert for each and reads none. */
static moe_status route_on_reference(const live_layer *self, const moe_weights *weights, batch *routed,
                                     moe_error *error)
{
    moe_layer_config config = self->planned->config;
    config.flags = MOE_LAYER_NO_ROUTED_EXPERTS | (config.flags & MOE_LAYER_NORMALIZE_INPUT);
    config.num_experts = config.num_ids;
    config.num_ids = config.tp_size = 0;
    config.num_formats = 1;
    config.shared = NULL;
    moe_layer *layer = NULL;
    MOE_TRY(prepare_on(self->planned->cpu, &config, "reference", weights, NULL, &layer, error));
    call run;
    moe_status status = call_open(&run, self->planned->cpu, layer, &self->tokens, error);
    run.args.output = NULL;
    if (status == MOE_OK)
        status = moe_layer_route(layer, &run.args, routed->ids, routed->weights, error);
    call_close(&run);
    moe_layer_free(layer);
    return status;
}

/* The map is applied here, so that the reference's own is no part of what is expected. */
static moe_status expect(live_layer *self, const moe_weights *weights, moe_error *error)
{
    uint32_t num_ids = self->planned->config.num_ids;
    if (!num_ids)
        return planned_expect(self->planned, weights, &self->tokens, self->expected, error);
    batch mapped = self->tokens;
    size_t pairs = (size_t)mapped.tokens * mapped.top_k;
    mapped.logits = NULL;
    mapped.ids = allocate(pairs, sizeof *mapped.ids);
    mapped.weights = allocate(pairs, sizeof *mapped.weights);
    moe_status status = MOE_OK;
    if (self->tokens.ids) {
        memcpy(mapped.ids, self->tokens.ids, pairs * sizeof *mapped.ids);
        memcpy(mapped.weights, self->tokens.weights, pairs * sizeof *mapped.weights);
    } else {
        status = route_on_reference(self, weights, &mapped, error);
    }
    for (size_t pair = 0; pair < pairs; pair++)
        mapped.ids[pair] = (uint32_t)mapped.ids[pair] < num_ids ? self->map[mapped.ids[pair]] : -1;
    if (status == MOE_OK)
        status = planned_expect(self->planned, weights, &mapped, self->expected, error);
    free(mapped.ids);
    free(mapped.weights);
    return status;
}

/* ---- Replays ---- */

static batch window_of(const live_layer *self, uint32_t run)
{
    return batch_window(&self->tokens, 0, self->planned->entry->tokens[run]);
}

moe_status live_replay(recorded *run, float *output, moe_error *error)
{
    MOE_TRY(call_poison(&run->call, POISON_NAN, error));
    MOE_TRY(moe_recording_replay(run->graph, NULL, error));
    return call_read(&run->call, 0, run->call.args.num_tokens, output, error);
}

static moe_status hold_to_reference(live_layer *self, uint32_t run, moe_error *error)
{
    batch window = window_of(self, run);
    memset(self->sum, 0, self->values * sizeof *self->sum);
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        recorded *each = &self->runs[rank][run];
        MOE_TRY(live_replay(each, each->output, error));
        for (size_t i = 0; i < self->values; i++)
            self->sum[i] += each->output[i];
    }
    case_result *result = self->planned->result;
    if (judge_output(self->sum, self->expected, &window, result->tolerance, &result->error, error) != MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "%u tokens: %s", window.tokens, error->message);
    return MOE_OK;
}

static moe_status hold_to_fresh_layer(live_layer *self, uint32_t rank, const moe_weights *weights, moe_error *error)
{
    const planned_case *planned = self->planned;
    moe_layer *fresh = NULL;
    moe_status status = moe_layer_prepare(planned->plans[rank], weights, NULL, &fresh, error);
    if (status == MOE_OK && planned->config.num_ids)
        status = live_give_map(self, fresh, self->map, planned->config.num_ids, error);
    for (uint32_t run = 0; run < planned->num_runs && status == MOE_OK; run++) {
        batch window = window_of(self, run);
        status = call_once(planned->device, fresh, &window, POISON_HUGE, self->other, error);
        if (status == MOE_OK)
            status = judge_bits(self->runs[rank][run].output, self->other, &window,
                                "than in a layer that is freshly prepared from host memory", error);
    }
    moe_layer_free(fresh);
    return status;
}

moe_status live_check(live_layer *self, const char *after, moe_error *error)
{
    supply source;
    const moe_weights *weights = supply_open(&source, self, &self->held, false);
    memcpy(self->expected_before, self->expected, self->values * sizeof *self->expected);
    moe_status status = expect(self, weights, error);
    if (status == MOE_OK && judge_output(self->expected_before, self->expected, &self->tokens,
                                         2 * self->planned->result->tolerance, &(double){0}, error) == MOE_OK)
        status = report(error, MOE_ERROR_ARGUMENT, "the case is at fault, since the same output is expected as before");
    else if (status == MOE_OK)
        error->message[0] = '\0';
    for (uint32_t run = 0; run < self->planned->num_runs && status == MOE_OK; run++)
        status = hold_to_reference(self, run, error);
    for (uint32_t rank = 0; rank < self->planned->num_ranks && status == MOE_OK; rank++)
        status = hold_to_fresh_layer(self, rank, weights, error);
    supply_close(&source);
    return status == MOE_OK ? MOE_OK : report(error, status, "after %s: %s", after, error->message);
}

/* ---- Opening and closing ---- */

static moe_status prepare_and_record(live_layer *self, uint32_t rank, moe_error *error)
{
    const planned_case *planned = self->planned;
    MOE_TRY(live_give(self, PREPARE, rank, &self->layers[rank], &self->held, 0, error));
    for (uint32_t run = 0; run < planned->num_runs; run++) {
        recorded *each = &self->runs[rank][run];
        batch window = window_of(self, run);
        each->output = allocate(self->values, sizeof *each->output);
        MOE_TRY(call_open(&each->call, planned->device, self->layers[rank], &window, error));
        MOE_TRY(moe_device_record(planned->device, call_enqueue, &each->call, &each->graph, error));
    }
    return MOE_OK;
}

moe_status live_open(live_layer *self, const planned_case *planned, moe_error *error)
{
    const test_case *entry = planned->entry;
    *self = (live_layer){.planned = planned, .tokens = planned_draw(planned, entry->tokens[planned->num_runs - 1])};
    self->held = pantry_open(&self->pantry, &planned->config, entry->weights);
    for (uint32_t id = 0; id < MAX_IDS; id++)
        self->map[id] = id < entry->experts ? (int32_t)id : -1;
    self->values = (size_t)self->tokens.tokens * batch_output_size(&self->tokens);
    float **outputs[] = {&self->expected, &self->expected_before, &self->sum, &self->other};
    for (size_t i = 0; i < MOE_COUNT_OF(outputs); i++)
        *outputs[i] = allocate(self->values, sizeof(float));
    if (planned->num_runs > MAX_RUNS || entry->experts > RECIPE_MAX_EXPERTS || entry->num_ids > MAX_IDS)
        return report(error, MOE_ERROR_ARGUMENT, "the case has too many runs, experts or ids for one with updates");
    for (uint32_t rank = 0; rank < planned->num_ranks; rank++)
        MOE_TRY(prepare_and_record(self, rank, error));
    return live_check(self, setter_names[PREPARE], error);
}

void live_close(live_layer *self)
{
    moe_device_wait(self->planned->device, NULL); /* a failure may have left a run queued */
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        for (recorded *each = self->runs[rank]; each < self->runs[rank] + MAX_RUNS; each++) {
            moe_recording_free(each->graph);
            call_close(&each->call);
            free(each->output);
        }
        moe_layer_free(self->layers[rank]);
    }
    free(self->expected);
    free(self->expected_before);
    free(self->sum);
    free(self->other);
    batch_free(&self->tokens);
    pantry_close(&self->pantry);
}
