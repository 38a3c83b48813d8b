#include "conformance.h"

#include "call.h"
#include "compare.h"
#include "single.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RANKS = 8,
    REPLAYS = 3,
    NAN_ROW_STEP = 3 /* tokens 1, 4, 7 and so on */
};

typedef struct trial {
    const test_case *entry;
    moe_device *device;
    case_result *result;
    moe_layer_config config;
    moe_weights weights;
    uint32_t num_ranks;
    moe_plan *plans[MAX_RANKS];
    moe_layer *layers[MAX_RANKS];
    uint32_t quantizing; /* as compare.h has it, of all ranks */
    uint32_t num_runs;
    /* Tokens are independent, so every run takes a window of one batch and of one expected output. */
    batch tokens;
    float *outputs; /* holds the five below */
    float *expected, *actual, *first_try, *second_try, *earlier;
} trial;

moe_layer_config config_of(const test_case *entry, moe_expert_format *formats)
{
    for (uint32_t expert = 0; expert < entry->experts; expert++)
        formats[expert] = expert % 2 && entry->odd_format.up.element ? entry->odd_format : entry->format;
    return MOE_INIT(moe_layer_config, .flags = entry->layer_flags, .dtype = entry->dtype, .hidden_size = entry->hidden,
                    .intermediate_size = entry->intermediate, .num_experts = entry->experts, .top_k = entry->top_k,
                    .tp_size = entry->tp, .activation = entry->activation, .formats = formats,
                    .num_formats = entry->odd_format.up.element ? entry->experts : 1,
                    .router = entry->router.struct_size ? &entry->router : NULL,
                    .shared = entry->shared.struct_size ? &entry->shared : NULL,
                    .latent = entry->latent.struct_size ? &entry->latent : NULL);
}

/* ---- Who runs it ---- */

const char *refusal_of(const moe_plan *plan, uint32_t part, const char *backend)
{
    const moe_verdict *verdict = NULL;
    for (uint32_t i = 0; (verdict = moe_plan_verdict(plan, part, i)); i++) {
        if (strcmp(verdict->backend, backend) == 0)
            return verdict->refusal;
    }
    return NULL;
}

static void skip(trial *self, const char *reason)
{
    self->result->outcome = OUTCOME_SKIPPED;
    report(&self->result->reason, MOE_OK, "%s", reason);
}

/* A case counts only if the backend takes all of it, in the way that the case is about. */
static moe_status check_plan(trial *self, const moe_plan *plan, const char *backend, moe_error *error)
{
    const moe_part *part = NULL;
    for (uint32_t i = 0; (part = moe_plan_part(plan, i)); i++) {
        if (part->backend && strcmp(part->backend, backend) == 0)
            continue;
        const char *refusal = refusal_of(plan, i, backend);
        if (!refusal)
            return report(error, MOE_ERROR_DEVICE, "%s did not refuse part %u, yet was not given it", backend, i);
        skip(self, refusal);
        return MOE_OK;
    }
    bool fused = moe_plan_get_info(plan)->shared_expert_fused;
    bool should_fuse = self->entry->flags & CASE_FUSED;
    if (fused && !should_fuse)
        return report(error, MOE_ERROR_DEVICE, "the shared expert was fused, and must not be");
    if (should_fuse && !fused)
        skip(self, "the shared expert is not fused");
    return MOE_OK;
}

static moe_status plan_ranks(trial *self, const char *backend, moe_error *error)
{
    for (uint32_t rank = 0; rank < self->num_ranks; rank++) {
        moe_layer_config config = rank_config(&self->config, self->entry->tp, self->entry->ep, rank);
        MOE_TRY(is_single_op(self->entry) ? single_plan(self->entry, self->device, backend, &self->plans[rank], error)
                                          : moe_plan_create(self->device, &config, backend, &self->plans[rank], error));
        MOE_TRY(check_plan(self, self->plans[rank], backend, error));
        self->quantizing |= quantizing_parts(self->plans[rank]);
    }
    /* Every rounding of the fused op is specified. */
    self->result->tolerance =
        self->entry->fused.struct_size ? 0 : tolerance_for(&self->config, self->quantizing, self->device);
    return MOE_OK;
}

/* ---- Runs ---- */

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
    if (self->entry->flags & CASE_NAN_ROWS) { /* the spoiled rows may hold anything */
        for (uint32_t token = 1; token < count; token += NAN_ROW_STEP)
            memcpy(self->actual + values_in(self, token), expected + values_in(self, token),
                   values_in(self, 1) * sizeof *expected);
    }
    batch window = batch_window(&self->tokens, first, count);
    return judge_output(self->actual, expected, &window, self->result->tolerance, &self->result->error, error);
}

static moe_status check_same_bits(const trial *self, const float *one, const float *other, uint32_t count,
                                  const char *when, moe_error *error)
{
    for (uint32_t token = 0; token < count; token++) {
        size_t start = values_in(self, token);
        if (memcmp(one + start, other + start, values_in(self, 1) * sizeof *one) != 0)
            return report(error, MOE_ERROR_DEVICE, "row %u has other bits %s", token, when);
    }
    return MOE_OK;
}

/* Adds up the ranks, each from a workspace full of NaN. Then the last runs again from other rubbish. */
static moe_status run_directly(trial *self, uint32_t count, moe_error *error)
{
    batch window = batch_window(&self->tokens, 0, count);
    memset(self->actual, 0, values_in(self, count) * sizeof *self->actual);
    for (uint32_t rank = 0; rank < self->num_ranks; rank++) {
        MOE_TRY(call_once(self->device, self->layers[rank], &window, POISON_NAN, self->first_try, error));
        for (size_t i = 0; i < values_in(self, count); i++)
            self->actual[i] += self->first_try[i];
    }
    MOE_TRY(compare(self, 0, count, error));
    MOE_TRY(call_once(self->device, self->layers[self->num_ranks - 1], &window, POISON_HUGE, self->second_try, error));
    return check_same_bits(self, self->first_try, self->second_try, count, "when the call is repeated", error);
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
            MOE_TRY(call_once(self->device, recorded->layer, &self->tokens, POISON_NAN, self->first_try, error));
    }
    return MOE_OK;
}

static moe_status run_as_graph(trial *self, uint32_t count, moe_error *error)
{
    batch window = batch_window(&self->tokens, 0, count);
    call recorded;
    moe_recording *graph = NULL;
    moe_status status = call_open(&recorded, self->device, self->layers[0], &window, error);
    if (status == MOE_OK)
        status = moe_device_record(self->device, call_enqueue, &recorded, &graph, error);
    if (status == MOE_OK)
        status = replay_with_changes(self, &recorded, graph, error);
    moe_recording_free(graph);
    call_close(&recorded);
    return status;
}

static moe_status run_count(trial *self, uint32_t count, uint32_t earlier_count, moe_error *error)
{
    const moe_layer *layer = self->layers[0];
    if (moe_layer_workspace_bytes(layer, count) < moe_layer_workspace_bytes(layer, earlier_count))
        return report(error, MOE_ERROR_DEVICE, "the workspace is smaller than for %u tokens", earlier_count);
    MOE_TRY(self->entry->flags & CASE_REPLAY ? run_as_graph(self, count, error) : run_directly(self, count, error));
    if (self->config.flags & MOE_LAYER_BATCH_INVARIANT) {
        MOE_TRY(check_same_bits(self, self->actual, self->earlier, earlier_count, "in a smaller batch", error));
        memcpy(self->earlier, self->actual, values_in(self, count) * sizeof *self->actual);
    }
    return MOE_OK;
}

static moe_status draw_and_expect(trial *self, moe_device *cpu, moe_error *error)
{
    const test_case *entry = self->entry;
    if (is_single_op(entry)) {
        single_draw_input(entry, &self->tokens);
    } else {
        batch_draw_input(&self->tokens, entry->weights.seed);
        batch_draw_routing(&self->tokens, entry->routing, entry->weights.seed);
    }
    size_t count = values_in(self, self->tokens.tokens);
    float **outputs[] = {&self->expected, &self->actual, &self->first_try, &self->second_try, &self->earlier};
    self->outputs = allocate(MOE_COUNT_OF(outputs) * count, sizeof(float));
    for (size_t i = 0; i < MOE_COUNT_OF(outputs); i++)
        *outputs[i] = self->outputs + i * count;
    if (is_single_op(entry))
        return single_reference_output(entry, cpu, self->quantizing, &self->weights, &self->tokens, self->expected,
                                       error);
    return reference_output(cpu, &self->config, self->quantizing, &self->weights, &self->tokens, NULL, self->expected,
                            error);
}

static moe_status run_all(trial *self, moe_device *cpu, moe_error *error)
{
    const test_case *entry = self->entry;
    for (uint32_t rank = 0; rank < self->num_ranks; rank++)
        MOE_TRY(moe_layer_prepare(self->plans[rank], &self->weights, NULL, &self->layers[rank], error));
    MOE_TRY(draw_and_expect(self, cpu, error));
    if (entry->flags & CASE_NAN_ROWS)
        spoil_rows(&self->tokens);
    if (entry->flags & CASE_NO_TOKENS)
        MOE_TRY(moe_layer_run(self->layers[0], &MOE_INIT(moe_run_args, .num_tokens = 0), error));

    for (uint32_t run = 0; run < self->num_runs; run++) {
        moe_status status = run_count(self, entry->tokens[run], run ? entry->tokens[run - 1] : 0, error);
        if (status != MOE_OK)
            return report(error, status, "%u tokens: %s", entry->tokens[run], error->message);
    }
    return MOE_OK;
}

void conformance_run(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                     case_result *result)
{
    moe_expert_format *formats = allocate(entry->experts, sizeof *formats);
    trial self = {.entry = entry, .device = device, .result = result, .num_ranks = entry->tp * entry->ep};
    while (self.num_runs < CASE_MAX_RUNS && entry->tokens[self.num_runs])
        self.num_runs++;
    uint32_t most_tokens = entry->tokens[self.num_runs - 1] * (entry->flags & CASE_REPLAY ? REPLAYS : 1);
    self.config = config_of(entry, formats);
    self.weights = synthetic_open(&self.config, entry->weights);
    self.tokens = batch_for(&self.config, most_tokens);
    self.tokens.scale_layout = entry->scale_layout;
    *result = (case_result){.outcome = OUTCOME_PASSED};

    moe_error error;
    moe_status status = plan_ranks(&self, backend, &error);
    if (status == MOE_OK && result->outcome != OUTCOME_SKIPPED)
        status = run_all(&self, cpu, &error);
    if (status != MOE_OK) {
        result->outcome = OUTCOME_FAILED;
        result->reason = error;
    }

    for (uint32_t rank = 0; rank < self.num_ranks; rank++) {
        moe_layer_free(self.layers[rank]);
        moe_plan_free(self.plans[rank]);
    }
    free(self.outputs);
    batch_free(&self.tokens);
    synthetic_close(&self.weights);
    free(formats);
}
