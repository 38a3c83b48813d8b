#include "runs.h"

#include "call.h"
#include "compare.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    REPLAYS = 3,
    NAN_ROW_STEP = 3 /* tokens 1, 4, 7 and so on */
};

typedef struct trial {
    const planned_case *planned;
    moe_weights weights;
    moe_layer *layers[CASE_MAX_RANKS];
    /* Tokens are independent, so every run takes a window of one batch and of one expected output. */
    batch tokens;
    float *outputs; /* holds the five below */
    float *expected, *actual, *first_try, *second_try, *earlier;
} trial;

static size_t values_in(const trial *self, uint32_t tokens)
{
    return (size_t)tokens * batch_output_size(&self->tokens);
}

static void spoil_rows(batch *tokens)
{
    float *rows = tokens->logits ? tokens->logits : tokens->input;
    size_t width = tokens->logits ? tokens->num_experts : tokens->hidden_size;
    for (size_t token = 1; token < tokens->tokens; token += NAN_ROW_STEP) {
        for (size_t i = 0; i < width; i += token % 2 ? 1 : 5) /* whole rows and parts of rows */
            rows[token * width + i] = NAN;
    }
}

/* Compares `actual` with what is expected of the tokens from `first` on. */
static moe_status compare(trial *self, uint32_t first, uint32_t count, moe_error *error)
{
    const float *expected = self->expected + values_in(self, first);
    if (self->planned->entry->flags & CASE_NAN_ROWS) { /* the spoiled rows may hold anything */
        for (uint32_t token = 1; token < count; token += NAN_ROW_STEP)
            memcpy(self->actual + values_in(self, token), expected + values_in(self, token),
                   values_in(self, 1) * sizeof *expected);
    }
    batch window = batch_window(&self->tokens, first, count);
    return judge_output(self->actual, expected, &window, self->planned->result->tolerance,
                        &self->planned->result->error, error);
}

/* Adds up the ranks, each from a workspace full of NaN. Then the last runs again from other rubbish,
 * and never in place. */
static moe_status run_ranks(trial *self, batch window, moe_error *error)
{
    const uint32_t count = window.tokens;
    for (uint32_t rank = 0; window.sums && rank < self->planned->num_ranks; rank++)
        MOE_TRY(call_add_sums(self->planned->device, self->layers[rank], &window, error));
    memset(self->actual, 0, values_in(self, count) * sizeof *self->actual);
    for (uint32_t rank = 0; rank < self->planned->num_ranks; rank++) {
        MOE_TRY(call_once(self->planned->device, self->layers[rank], &window, POISON_NAN, self->first_try, error));
        for (size_t i = 0; i < values_in(self, count); i++)
            self->actual[i] += self->first_try[i];
    }
    MOE_TRY(compare(self, 0, count, error));
    window.in_place = false;
    MOE_TRY(call_once(self->planned->device, self->layers[self->planned->num_ranks - 1], &window, POISON_HUGE,
                      self->second_try, error));
    return judge_bits(self->first_try, self->second_try, &window,
                      self->tokens.in_place ? "in place than apart" : "when the call is repeated", error);
}

static moe_status run_directly(trial *self, uint32_t count, moe_error *error)
{
    batch window = batch_window(&self->tokens, 0, count);
    if (needs_sums(&self->planned->config, self->planned->num_ranks))
        window.sums = allocate((size_t)count * window.sum_size, sizeof *window.sums);
    const moe_status status = run_ranks(self, window, error);
    free(window.sums);
    return status;
}

/* The workspace is left as the last replay left it, and a larger batch runs in between. */
static moe_status replay_with_changes(trial *self, call *recorded, moe_recording *graph, moe_error *error)
{
    uint32_t count = recorded->args.num_tokens;
    MOE_TRY(call_poison(recorded, POISON_NAN, error));
    for (uint32_t replay = 0; replay < REPLAYS; replay++) {
        batch window = batch_window(&self->tokens, replay * count, count);
        MOE_TRY(call_load(recorded, 0, &window, error));
        MOE_TRY(moe_recording_replay(graph, NULL, error));
        MOE_TRY(call_read(recorded, 0, count, self->actual, error));
        if (compare(self, replay * count, count, error) != MOE_OK)
            return report(error, MOE_ERROR_DEVICE, "replay %u: %s", replay + 1, error->message);
        if (replay == 0)
            MOE_TRY(
                call_once(self->planned->device, recorded->layer, &self->tokens, POISON_NAN, self->first_try, error));
    }
    return MOE_OK;
}

static moe_status run_as_graph(trial *self, uint32_t count, moe_error *error)
{
    batch window = batch_window(&self->tokens, 0, count);
    call recorded;
    moe_recording *graph = NULL;
    moe_status status = call_open(&recorded, self->planned->device, self->layers[0], &window, error);
    if (status == MOE_OK)
        status = moe_device_record(self->planned->device, call_enqueue, &recorded, &graph, error);
    if (status == MOE_OK)
        status = replay_with_changes(self, &recorded, graph, error);
    moe_recording_free(graph);
    call_close(&recorded);
    return status;
}

/* ---- Workspaces that a kernel could take for its own ---- */

/* Runs from a workspace that repeats a pattern. `first_try` has the output from a workspace full of NaN. */
static moe_status run_from_pattern(trial *self, const batch *window, const void *pattern, size_t pattern_bytes,
                                   const char *when, moe_error *error)
{
    call run;
    moe_status status = call_open(&run, self->planned->device, self->layers[0], window, error);
    size_t bytes = run.args.workspace_bytes;
    char *contents = allocate(bytes, 1);
    for (size_t done = 0; pattern_bytes && done < bytes; done += pattern_bytes)
        memcpy(contents + done, pattern, MOE_MIN(pattern_bytes, bytes - done));
    if (status == MOE_OK)
        status = call_poison(&run, POISON_NAN, error);
    if (status == MOE_OK)
        status = moe_device_upload(run.device, run.workspace, contents, bytes, error);
    if (status == MOE_OK)
        status = call_enqueue(&run, error);
    if (status == MOE_OK)
        status = call_read(&run, 0, window->tokens, self->second_try, error);
    call_close(&run);
    free(contents);
    return status == MOE_OK ? judge_bits(self->first_try, self->second_try, window, when, error) : status;
}

static moe_status run_from_leavings(trial *self, const batch *window, const batch *others, moe_error *error)
{
    call run;
    moe_status status = call_open(&run, self->planned->device, self->layers[0], others, error);
    size_t bytes = run.args.workspace_bytes;
    char *saved = allocate(bytes, 1);
    if (status == MOE_OK)
        status = call_poison(&run, 0, error);
    if (status == MOE_OK)
        status = call_enqueue(&run, error);
    if (status == MOE_OK)
        status = moe_device_download(run.device, saved, run.workspace, bytes, error);
    call_close(&run);
    if (status == MOE_OK)
        status = run_from_pattern(self, window, saved, bytes, "from the workspace that another run left", error);
    free(saved);
    return status;
}

static moe_status run_from_workspaces(trial *self, uint32_t count, moe_error *error)
{
    /* Counters at their start and one step on, and the tag with which the CUDA router once marked a finished word. */
    static const uint64_t words[] = {0, UINT64_C(0x0000000100000001), UINT64_C(0x7fe5ff97ffd37fa9)};
    batch window = batch_window(&self->tokens, 0, count);
    for (size_t i = 0; i < MOE_COUNT_OF(words); i++) {
        char when[64];
        snprintf(when, sizeof when, "from a workspace full of 0x%016" PRIx64, words[i]);
        MOE_TRY(run_from_pattern(self, &window, &words[i], sizeof words[i], when, error));
    }
    batch as_many = batch_window(&self->tokens, count, count), one_more = batch_window(&self->tokens, count, count + 1);
    MOE_TRY(run_from_leavings(self, &window, &as_many, error));
    return run_from_leavings(self, &window, &one_more, error);
}

/* ---- A case ---- */

static moe_status run_count(trial *self, uint32_t count, uint32_t earlier_count, moe_error *error)
{
    const test_case *entry = self->planned->entry;
    const moe_layer *layer = self->layers[0];
    if (moe_layer_workspace_bytes(layer, count) < moe_layer_workspace_bytes(layer, earlier_count))
        return report(error, MOE_ERROR_DEVICE, "the workspace is smaller than for %u tokens", earlier_count);
    MOE_TRY(entry->flags & CASE_REPLAY ? run_as_graph(self, count, error) : run_directly(self, count, error));
    if (entry->flags & CASE_WORKSPACES)
        MOE_TRY(run_from_workspaces(self, count, error));
    if (entry->layer_flags & MOE_LAYER_BATCH_INVARIANT) {
        batch earlier = batch_window(&self->tokens, 0, earlier_count);
        MOE_TRY(judge_bits(self->actual, self->earlier, &earlier, "in a smaller batch", error));
        memcpy(self->earlier, self->actual, values_in(self, count) * sizeof *self->actual);
    }
    return MOE_OK;
}

static moe_status run_all(trial *self, moe_error *error)
{
    const planned_case *planned = self->planned;
    const test_case *entry = planned->entry;
    for (uint32_t rank = 0; rank < planned->num_ranks; rank++)
        MOE_TRY(moe_layer_prepare(planned->plans[rank], &self->weights, NULL, &self->layers[rank], error));
    MOE_TRY(planned_expect(planned, &self->weights, &self->tokens, self->expected, error));
    if (entry->flags & CASE_NAN_ROWS)
        spoil_rows(&self->tokens);
    if (entry->flags & CASE_NO_TOKENS)
        MOE_TRY(moe_layer_run(self->layers[0], &MOE_INIT(moe_run_args, .num_tokens = 0), error));

    for (uint32_t run = 0; run < planned->num_runs; run++) {
        moe_status status = run_count(self, entry->tokens[run], run ? entry->tokens[run - 1] : 0, error);
        if (status != MOE_OK)
            return report(error, status, "%u tokens: %s", entry->tokens[run], error->message);
    }
    return MOE_OK;
}

moe_status check_runs(const planned_case *planned, moe_error *error)
{
    const test_case *entry = planned->entry;
    uint32_t batches = entry->flags & (CASE_REPLAY | CASE_WORKSPACES) ? REPLAYS : 1;
    trial self = {.planned = planned,
                  .weights = synthetic_open(&planned->config, entry->weights),
                  .tokens = planned_draw(planned, entry->tokens[planned->num_runs - 1] * batches)};
    size_t count = values_in(&self, self.tokens.tokens);
    float **outputs[] = {&self.expected, &self.actual, &self.first_try, &self.second_try, &self.earlier};
    self.outputs = allocate(MOE_COUNT_OF(outputs) * count, sizeof(float));
    for (size_t i = 0; i < MOE_COUNT_OF(outputs); i++)
        *outputs[i] = self.outputs + i * count;

    moe_status status = run_all(&self, error);
    for (uint32_t rank = 0; rank < planned->num_ranks; rank++)
        moe_layer_free(self.layers[rank]);
    free(self.outputs);
    batch_free(&self.tokens);
    synthetic_close(&self.weights);
    return status;
}
