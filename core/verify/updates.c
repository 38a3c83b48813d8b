#include "updates.h"

#include "call.h"
#include "compare.h"
#include "recipe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RUNS = 3,
    MAX_IDS = 16,
    MAX_BLOCKS = 256
};

/* One token count on one rank. It is recorded before the first update. */
typedef struct recorded {
    call call;
    moe_recording *graph;
    float *output; /* of the last replay */
} recorded;

typedef struct life {
    const planned_case *planned;
    pantry pantry;
    recipe held; /* what the layers should hold now, as they should this map */
    int32_t map[MAX_IDS];
    moe_layer *layers[CASE_MAX_RANKS];
    recorded runs[CASE_MAX_RANKS][MAX_RUNS];
    batch tokens;
    size_t values;
    float *expected, *expected_before, *sum, *other;
    struct {
        void *memory;
        uint64_t bytes;
    } blocks[MAX_BLOCKS]; /* the layers' device memory */
} life;

static void *allocate_block(void *context, uint64_t bytes)
{
    life *self = context;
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
    life *self = context;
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

static const moe_weights *supply_open(supply *self, const life *owner, const recipe *wanted, bool on_device)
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

typedef enum setter {
    PREPARE,
    SET_EXPERT,
    SET_ROUTER,
    SET_WEIGHTS
} setter;

static const char *const setter_names[] = {"moe_layer_prepare", "moe_layer_set_expert", "moe_layer_set_router",
                                           "moe_layer_set_weights"};

/* PREPARE fills in `layer`, and the others change it. Only SET_EXPERT reads `expert`. */
static moe_status give(life *self, setter how, uint32_t rank, moe_layer **layer, const recipe *wanted, uint32_t expert,
                       moe_error *error)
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

static moe_status give_map(const life *self, moe_layer *layer, const int32_t *map, uint32_t count, moe_error *error)
{
    return moe_layer_set_expert_map(layer, map, count, moe_device_stream(self->planned->device), error);
}

/* ---- What is expected ---- */

/* The ids that `reference` chooses, from a layer that has an expert for each and reads none. */
static moe_status route_on_reference(const life *self, const moe_weights *weights, batch *routed, moe_error *error)
{
    moe_layer_config config = self->planned->config;
    config.flags = MOE_LAYER_NO_ROUTED_EXPERTS;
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
static moe_status expect(life *self, const moe_weights *weights, moe_error *error)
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

static batch window_of(const life *self, uint32_t run)
{
    return batch_window(&self->tokens, 0, self->planned->entry->tokens[run]);
}

static moe_status replay(recorded *run, float *output, moe_error *error)
{
    MOE_TRY(call_poison(&run->call, POISON_NAN, error));
    MOE_TRY(moe_recording_replay(run->graph, NULL, error));
    return call_read(&run->call, 0, run->call.args.num_tokens, output, error);
}

static moe_status hold_to_reference(life *self, uint32_t run, moe_error *error)
{
    batch window = window_of(self, run);
    memset(self->sum, 0, self->values * sizeof *self->sum);
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        recorded *each = &self->runs[rank][run];
        MOE_TRY(replay(each, each->output, error));
        for (size_t i = 0; i < self->values; i++)
            self->sum[i] += each->output[i];
    }
    case_result *result = self->planned->result;
    if (judge_output(self->sum, self->expected, &window, result->tolerance, &result->error, error) != MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "%u tokens: %s", window.tokens, error->message);
    return MOE_OK;
}

static moe_status hold_to_fresh_layer(life *self, uint32_t rank, const moe_weights *weights, moe_error *error)
{
    const planned_case *planned = self->planned;
    moe_layer *fresh = NULL;
    moe_status status = moe_layer_prepare(planned->plans[rank], weights, NULL, &fresh, error);
    if (status == MOE_OK && planned->config.num_ids)
        status = give_map(self, fresh, self->map, planned->config.num_ids, error);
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

static moe_status check_outputs(life *self, const char *after, moe_error *error)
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

/* ---- Updates ---- */

static recorded *longest_run(life *self, uint32_t rank)
{
    return &self->runs[rank][self->planned->num_runs - 1];
}

/* Queues a run on each rank, and does not wait for it. */
static moe_status start_update(life *self, moe_error *error)
{
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(call_poison(&longest_run(self, rank)->call, POISON_NAN, error));
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(call_enqueue(&longest_run(self, rank)->call, error));
    return MOE_OK;
}

static moe_status finish_update(life *self, const char *what, moe_error *error)
{
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        recorded *queued = longest_run(self, rank);
        MOE_TRY(call_read(&queued->call, 0, self->tokens.tokens, self->other, error));
        if (judge_bits(queued->output, self->other, &self->tokens, "in a run that was queued", error) != MOE_OK)
            return report(error, MOE_ERROR_DEVICE, "%s before %s", error->message, what);
    }
    return check_outputs(self, what, error);
}

static bool owns(const life *self, uint32_t rank, uint32_t expert)
{
    const test_case *entry = self->planned->entry;
    return expert / (entry->experts / entry->ep) == rank / entry->tp;
}

/* The host offers other values for every matrix, so a setter that takes more than its share shows. */
static moe_status update(life *self, setter how, uint32_t expert, moe_error *error)
{
    recipe offered = self->held;
    recipe_replace_all(&offered);
    if (how == SET_EXPERT)
        self->held.experts[expert] = offered.experts[expert];
    else if (how == SET_ROUTER)
        self->held.router_draw = offered.router_draw;
    else
        self->held = offered;
    MOE_TRY(start_update(self, error));
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        moe_status status = give(self, how, rank, &self->layers[rank], &offered, expert, error);
        if (how == SET_EXPERT && !owns(self, rank, expert)) {
            if (status != MOE_ERROR_ARGUMENT)
                return report(error, MOE_ERROR_DEVICE, "setting another rank's expert gave status %d", (int)status);
        } else if (status != MOE_OK) {
            return report(error, status, "%s: %s", setter_names[how], error->message);
        }
    }
    return finish_update(self, setter_names[how], error);
}

static moe_status update_after_sleep(life *self, moe_error *error)
{
    for (size_t i = 0; i < MAX_BLOCKS; i++) {
        if (self->blocks[i].memory)
            MOE_TRY(
                fill_memory(self->planned->device, self->blocks[i].memory, POISON_NAN, self->blocks[i].bytes, error));
    }
    recipe_replace_all(&self->held);
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(give(self, SET_WEIGHTS, rank, &self->layers[rank], &self->held, 0, error));
    return check_outputs(self, "the layer's memory was overwritten and its weights were set", error);
}

static moe_status update_maps(life *self, moe_error *error)
{
    static const char *const names[] = {"a map of every id to one expert", "a map that skips every id",
                                        "a map that skips the odd ids", "a round-robin map"};
    uint32_t experts = self->planned->config.num_experts, num_ids = self->planned->config.num_ids;
    for (size_t kind = 0; kind < MOE_COUNT_OF(names); kind++) {
        for (uint32_t id = 0; id < num_ids; id++) {
            const int32_t choices[] = {(int32_t)experts - 1, -1, id % 2 ? -1 : (int32_t)((id / 2 + 1) % experts),
                                       (int32_t)((id % 2 * (experts / 2) + id / 2) % experts)};
            self->map[id] = choices[kind];
        }
        MOE_TRY(start_update(self, error));
        for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
            MOE_TRY(give_map(self, self->layers[rank], self->map, num_ids, error));
        MOE_TRY(finish_update(self, names[kind], error));
    }
    return MOE_OK;
}

static moe_status copy_slot(const life *self, uint32_t to_rank, uint32_t to_slot, uint32_t from_rank,
                            uint32_t from_slot, moe_error *error)
{
    for (uint32_t index = 0;; index++) {
        const moe_slot_array *to = moe_layer_slot_array(self->layers[to_rank], 0, index);
        const moe_slot_array *from = moe_layer_slot_array(self->layers[from_rank], 0, index);
        if (!to && !from)
            return index ? MOE_OK : report(error, MOE_ERROR_DEVICE, "a mutable layer has no slot arrays");
        if (!to || !from || to->slot_bytes != from->slot_bytes || to_slot >= to->num_slots ||
            from_slot >= from->num_slots)
            return report(error, MOE_ERROR_DEVICE, "slot array %u differs between ranks, or has too few slots", index);
        moe_device *device = self->planned->device;
        uint64_t bytes = to->slot_bytes;
        void *slot = allocate(bytes, 1);
        moe_status status = moe_device_download(device, slot, (char *)from->data + from_slot * bytes, bytes, error);
        if (status == MOE_OK)
            status = moe_device_upload(device, (char *)to->data + to_slot * bytes, slot, bytes, error);
        free(slot);
        MOE_TRY(status);
    }
}

/* Each of two ranks has its last expert copied over the other's first. */
static moe_status copy_slots(life *self, moe_error *error)
{
    uint32_t tp = self->planned->entry->tp, each = self->planned->config.num_experts / 2;
    MOE_TRY(start_update(self, error));
    for (uint32_t rank = 0; rank < 2 * tp; rank++)
        MOE_TRY(copy_slot(self, rank, 0, (rank + tp) % (2 * tp), each - 1, error));
    self->held.experts[0] = self->held.experts[2 * each - 1];
    self->held.experts[each] = self->held.experts[each - 1];
    return finish_update(self, "copying slots between ranks", error);
}

/* ---- Bad input, which goes to the last rank ---- */

/* `status` and `error` are what the call gave. */
static moe_status require_refusal(life *self, moe_status status, const char *function, const char *input,
                                  const char *word, moe_error *error)
{
    if (status == MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "%s accepted %s", function, input);
    if (status == MOE_ERROR_MEMORY || status == MOE_ERROR_DEVICE || !strstr(error->message, word))
        return report(error, MOE_ERROR_DEVICE, "%s refused %s with status %d, where the error must name \"%s\": %s",
                      function, input, (int)status, word, error->message);
    recorded *last = longest_run(self, self->planned->num_ranks - 1);
    MOE_TRY(replay(last, self->other, error));
    if (judge_bits(last->output, self->other, &self->tokens, "after", error) != MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "%s %s refused %s", error->message, function, input);
    return MOE_OK;
}

/* All the other matrices are new and sound, so writing any of them before the flaw is found shows. */
static moe_status offer_flaws(life *self, setter how, moe_role role, const moe_format *format, moe_error *error)
{
    uint32_t rank = self->planned->num_ranks - 1;
    recipe offered = self->held;
    recipe_replace_all(&offered);
    offered.flawed_role = role;
    for (offered.flaw = FLAW_SHAPE; offered.flaw < NUM_FLAWS; offered.flaw++) {
        const char *name = flaw_name(offered.flaw, format);
        if (!name)
            continue;
        moe_layer *layer = how == PREPARE ? NULL : self->layers[rank];
        moe_status status = give(self, how, rank, &layer, &offered, self->planned->config.num_experts - 1, error);
        if (how == PREPARE)
            moe_layer_free(layer);
        MOE_TRY(require_refusal(self, status, setter_names[how], name, FLAWED_NAME, error));
    }
    return MOE_OK;
}

/* The bad entry is the last, and the others would change the output. */
static moe_status offer_bad_maps(life *self, moe_error *error)
{
    static const char function[] = "moe_layer_set_expert_map";
    const moe_layer_config *config = &self->planned->config;
    moe_layer *layer = self->layers[self->planned->num_ranks - 1];
    uint32_t count = config->num_ids;
    int32_t map[MAX_IDS + 1] = {0};
    MOE_TRY(
        require_refusal(self, give_map(self, layer, map, count - 1, error), function, "a short map", "num_ids", error));
    MOE_TRY(
        require_refusal(self, give_map(self, layer, map, count + 1, error), function, "a long map", "num_ids", error));
    MOE_TRY(require_refusal(self, give_map(self, layer, NULL, count, error), function, "no map", "map", error));
    const int32_t outside[] = {(int32_t)config->num_experts, -2, INT32_MAX};
    for (size_t i = 0; i < MOE_COUNT_OF(outside); i++) {
        char number[16];
        snprintf(number, sizeof number, "%d", outside[i]);
        map[count - 1] = outside[i];
        MOE_TRY(require_refusal(self, give_map(self, layer, map, count, error), function, "a map out of range", number,
                                error));
    }
    return MOE_OK;
}

static moe_status offer_bad_input(life *self, moe_error *error)
{
    const moe_layer_config *config = &self->planned->config;
    if (self->planned->entry->flags & CASE_LINEAR)
        return offer_flaws(self, SET_WEIGHTS, MOE_ROLE_LINEAR, &config->formats->up, error);
    const moe_format *last = &config->formats[config->num_formats - 1].down;
    MOE_TRY(offer_flaws(self, PREPARE, MOE_ROLE_DOWN, last, error));
    MOE_TRY(offer_flaws(self, SET_EXPERT, MOE_ROLE_DOWN, last, error));
    MOE_TRY(offer_flaws(self, SET_WEIGHTS, MOE_ROLE_DOWN, last, error));
    if (config->shared)
        MOE_TRY(offer_flaws(self, SET_WEIGHTS, MOE_ROLE_SHARED_DOWN, &config->shared->format.down, error));
    if (config->router) {
        MOE_TRY(offer_flaws(self, SET_ROUTER, MOE_ROLE_ROUTER, &config->router->format, error));
        MOE_TRY(offer_flaws(self, SET_WEIGHTS, MOE_ROLE_ROUTER, &config->router->format, error));
    }
    uint32_t rank = self->planned->num_ranks - 1;
    moe_status status = give(self, SET_EXPERT, rank, &self->layers[rank], &self->held, INT32_MAX, error);
    MOE_TRY(require_refusal(self, status, setter_names[SET_EXPERT], "an expert out of range", "2147483647", error));
    return config->num_ids ? offer_bad_maps(self, error) : MOE_OK;
}

static moe_status offer_to_immutable(life *self, moe_error *error)
{
    static const char input[] = "an immutable layer", word[] = "MOE_LAYER_MUTABLE";
    recipe offered = self->held;
    recipe_replace_all(&offered);
    for (setter how = SET_EXPERT; how <= SET_WEIGHTS; how++) {
        moe_status status = give(self, how, 0, &self->layers[0], &offered, 0, error);
        MOE_TRY(require_refusal(self, status, setter_names[how], input, word, error));
    }
    moe_status status = give_map(self, self->layers[0], (int32_t[MAX_IDS]){0}, self->tokens.num_experts, error);
    MOE_TRY(require_refusal(self, status, "moe_layer_set_expert_map", input, word, error));
    if (moe_layer_slot_array(self->layers[0], 0, 0))
        return report(error, MOE_ERROR_DEVICE, "an immutable layer shows its slots");
    return MOE_OK;
}

/* ---- A case ---- */

static moe_status prepare_and_record(life *self, uint32_t rank, moe_error *error)
{
    const planned_case *planned = self->planned;
    MOE_TRY(give(self, PREPARE, rank, &self->layers[rank], &self->held, 0, error));
    for (uint32_t run = 0; run < planned->num_runs; run++) {
        recorded *each = &self->runs[rank][run];
        batch window = window_of(self, run);
        each->output = allocate(self->values, sizeof *each->output);
        MOE_TRY(call_open(&each->call, planned->device, self->layers[rank], &window, error));
        MOE_TRY(moe_device_record(planned->device, call_enqueue, &each->call, &each->graph, error));
    }
    return MOE_OK;
}

static moe_status live(life *self, moe_error *error)
{
    const test_case *entry = self->planned->entry;
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(prepare_and_record(self, rank, error));
    MOE_TRY(check_outputs(self, setter_names[PREPARE], error));
    if (entry->updates & UPDATE_MAP)
        MOE_TRY(update_maps(self, error));
    if (entry->updates & UPDATE_EXPERTS) {
        MOE_TRY(update(self, SET_EXPERT, entry->experts - 1, error));
        MOE_TRY(update(self, SET_EXPERT, 0, error));
    }
    if (entry->updates & UPDATE_ROUTER)
        MOE_TRY(update(self, SET_ROUTER, 0, error));
    if (entry->updates & UPDATE_SLOTS)
        MOE_TRY(copy_slots(self, error));
    if (entry->updates & UPDATE_BAD_INPUT)
        MOE_TRY(offer_bad_input(self, error));
    if (entry->updates & UPDATE_WEIGHTS)
        MOE_TRY(update(self, SET_WEIGHTS, 0, error));
    if (entry->updates & UPDATE_AFTER_SLEEP)
        MOE_TRY(update_after_sleep(self, error));
    return entry->updates & UPDATE_IMMUTABLE ? offer_to_immutable(self, error) : MOE_OK;
}

moe_status check_updates(const planned_case *planned, moe_error *error)
{
    const test_case *entry = planned->entry;
    if (planned->num_runs > MAX_RUNS || entry->experts > RECIPE_MAX_EXPERTS || entry->num_ids > MAX_IDS)
        return report(error, MOE_ERROR_ARGUMENT, "the case has too many runs, experts or ids for one with updates");
    life self = {.planned = planned, .tokens = planned_draw(planned, entry->tokens[planned->num_runs - 1])};
    self.held = pantry_open(&self.pantry, &planned->config, entry->weights);
    for (uint32_t id = 0; id < MAX_IDS; id++)
        self.map[id] = id < entry->experts ? (int32_t)id : -1;
    self.values = (size_t)self.tokens.tokens * batch_output_size(&self.tokens);
    float **outputs[] = {&self.expected, &self.expected_before, &self.sum, &self.other};
    float *memory = allocate(MOE_COUNT_OF(outputs) * self.values, sizeof *memory);
    for (size_t i = 0; i < MOE_COUNT_OF(outputs); i++)
        *outputs[i] = memory + i * self.values;

    moe_status status = live(&self, error);
    moe_device_wait(planned->device, NULL); /* a failure may have left a run queued */
    for (uint32_t rank = 0; rank < planned->num_ranks; rank++) {
        for (recorded *each = self.runs[rank]; each < self.runs[rank] + MAX_RUNS; each++) {
            moe_recording_free(each->graph);
            call_close(&each->call);
            free(each->output);
        }
        moe_layer_free(self.layers[rank]);
    }
    free(memory);
    batch_free(&self.tokens);
    pantry_close(&self.pantry);
    return status;
}
