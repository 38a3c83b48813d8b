#include "updates.h"

#include "compare.h"
#include "live.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Updates ---- */

static recorded *longest_run(live_layer *self, uint32_t rank)
{
    return &self->runs[rank][self->planned->num_runs - 1];
}

/* Queues a run on each rank, and does not wait for it. */
static moe_status start_update(live_layer *self, moe_error *error)
{
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(call_poison(&longest_run(self, rank)->call, POISON_NAN, error));
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(call_enqueue(&longest_run(self, rank)->call, error));
    return MOE_OK;
}

static moe_status finish_update(live_layer *self, const char *what, moe_error *error)
{
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        recorded *queued = longest_run(self, rank);
        MOE_TRY(call_read(&queued->call, 0, self->tokens.tokens, self->other, error));
        if (judge_bits(queued->output, self->other, &self->tokens, "in a run that was queued", error) != MOE_OK)
            return report(error, MOE_ERROR_DEVICE, "%s before %s", error->message, what);
    }
    return live_check(self, what, error);
}

static bool owns(const live_layer *self, uint32_t rank, uint32_t expert)
{
    const test_case *entry = self->planned->entry;
    return expert / (entry->experts / entry->ep) == rank / entry->tp;
}

/* The host offers other values for every matrix, so a setter that takes more than its share shows. */
static moe_status update(live_layer *self, setter how, uint32_t expert, moe_error *error)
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
        moe_status status = live_give(self, how, rank, &self->layers[rank], &offered, expert, error);
        if (how == SET_EXPERT && !owns(self, rank, expert)) {
            if (status != MOE_ERROR_ARGUMENT)
                return report(error, MOE_ERROR_DEVICE, "setting another rank's expert gave status %d", (int)status);
        } else if (status != MOE_OK) {
            return report(error, status, "%s: %s", setter_names[how], error->message);
        }
    }
    return finish_update(self, setter_names[how], error);
}

static moe_status update_after_sleep(live_layer *self, moe_error *error)
{
    for (size_t i = 0; i < MAX_BLOCKS; i++) {
        if (self->blocks[i].memory)
            MOE_TRY(
                fill_memory(self->planned->device, self->blocks[i].memory, POISON_NAN, self->blocks[i].bytes, error));
    }
    recipe_replace_all(&self->held);
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++)
        MOE_TRY(live_give(self, SET_WEIGHTS, rank, &self->layers[rank], &self->held, 0, error));
    return live_check(self, "the layer's memory was overwritten and its weights were set", error);
}

static moe_status update_maps(live_layer *self, moe_error *error)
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
            MOE_TRY(live_give_map(self, self->layers[rank], self->map, num_ids, error));
        MOE_TRY(finish_update(self, names[kind], error));
    }
    return MOE_OK;
}

static moe_status copy_slot(const live_layer *self, uint32_t to_rank, uint32_t to_slot, uint32_t from_rank,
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
static moe_status copy_slots(live_layer *self, moe_error *error)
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
static moe_status require_refusal(live_layer *self, moe_status status, const char *function, const char *input,
                                  const char *word, moe_error *error)
{
    if (status == MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "%s accepted %s", function, input);
    if (status == MOE_ERROR_MEMORY || status == MOE_ERROR_DEVICE || !strstr(error->message, word))
        return report(error, MOE_ERROR_DEVICE, "%s refused %s with status %d, where the error must name \"%s\": %s",
                      function, input, (int)status, word, error->message);
    recorded *last = longest_run(self, self->planned->num_ranks - 1);
    MOE_TRY(live_replay(last, self->other, error));
    if (judge_bits(last->output, self->other, &self->tokens, "after", error) != MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "%s %s refused %s", error->message, function, input);
    return MOE_OK;
}

/* All the other matrices are new and sound, so writing any of them before the flaw is found shows. */
static moe_status offer_flaws(live_layer *self, setter how, moe_role role, const moe_format *format, moe_error *error)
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
        moe_status status = live_give(self, how, rank, &layer, &offered, self->planned->config.num_experts - 1, error);
        if (how == PREPARE)
            moe_layer_free(layer);
        MOE_TRY(require_refusal(self, status, setter_names[how], name, FLAWED_NAME, error));
    }
    return MOE_OK;
}

/* The bad entry is the last, and the others would change the output. */
static moe_status offer_bad_maps(live_layer *self, moe_error *error)
{
    static const char function[] = "moe_layer_set_expert_map";
    const moe_layer_config *config = &self->planned->config;
    moe_layer *layer = self->layers[self->planned->num_ranks - 1];
    uint32_t count = config->num_ids;
    int32_t map[MAX_IDS + 1] = {0};
    MOE_TRY(require_refusal(self, live_give_map(self, layer, map, count - 1, error), function, "a short map", "num_ids",
                            error));
    MOE_TRY(require_refusal(self, live_give_map(self, layer, map, count + 1, error), function, "a long map", "num_ids",
                            error));
    MOE_TRY(require_refusal(self, live_give_map(self, layer, NULL, count, error), function, "no map", "map", error));
    const int32_t outside[] = {(int32_t)config->num_experts, -2, INT32_MAX};
    for (size_t i = 0; i < MOE_COUNT_OF(outside); i++) {
        char number[16];
        snprintf(number, sizeof number, "%d", outside[i]);
        map[count - 1] = outside[i];
        MOE_TRY(require_refusal(self, live_give_map(self, layer, map, count, error), function, "a map out of range",
                                number, error));
    }
    return MOE_OK;
}

static moe_status offer_bad_input(live_layer *self, moe_error *error)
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
    moe_status status = live_give(self, SET_EXPERT, rank, &self->layers[rank], &self->held, INT32_MAX, error);
    MOE_TRY(require_refusal(self, status, setter_names[SET_EXPERT], "an expert out of range", "2147483647", error));
    return config->num_ids ? offer_bad_maps(self, error) : MOE_OK;
}

static moe_status offer_to_immutable(live_layer *self, moe_error *error)
{
    static const char input[] = "an immutable layer", word[] = "MOE_LAYER_MUTABLE";
    recipe offered = self->held;
    recipe_replace_all(&offered);
    for (setter how = SET_EXPERT; how <= SET_WEIGHTS; how++) {
        moe_status status = live_give(self, how, 0, &self->layers[0], &offered, 0, error);
        MOE_TRY(require_refusal(self, status, setter_names[how], input, word, error));
    }
    moe_status status = live_give_map(self, self->layers[0], (int32_t[MAX_IDS]){0}, self->tokens.num_experts, error);
    MOE_TRY(require_refusal(self, status, "moe_layer_set_expert_map", input, word, error));
    if (moe_layer_slot_array(self->layers[0], 0, 0))
        return report(error, MOE_ERROR_DEVICE, "an immutable layer shows its slots");
    return MOE_OK;
}

/* ---- A case ---- */

static moe_status make_updates(live_layer *self, moe_error *error)
{
    const test_case *entry = self->planned->entry;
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
    live_layer self;
    moe_status status = live_open(&self, planned, error);
    if (status == MOE_OK)
        status = make_updates(&self, error);
    live_close(&self);
    return status;
}
