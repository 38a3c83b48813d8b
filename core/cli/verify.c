#include "verify.h"

#include "model.h"
#include "verify/call.h"
#include "verify/compare.h"
#include "verify/conformance.h"

#include <stdlib.h>

enum {
    REASONS_SHOWN = 12 /* for a backend's skips; --verbose shows all */
};

typedef struct tally {
    json_object *results;
    json_object *skipped;
    uint32_t counts[OUTCOME_FAILED + 1];
} tally;

void put_case(json_object *entry, const char *backend, const char *name, const case_result *result)
{
    put_text(entry, "backend", backend);
    put_text(entry, "case", name);
    if (result->outcome != OUTCOME_SKIPPED) {
        put_text(entry, "variant", *result->variant ? result->variant : NULL);
        put_real(entry, "error", result->error);
        put_real(entry, "tolerance", result->tolerance);
        put_flag(entry, "passed", result->outcome == OUTCOME_PASSED);
    }
    put_text(entry, "reason", result->outcome == OUTCOME_PASSED ? NULL : result->reason.message);
}

static void record(tally *total, const char *backend, const char *name, const case_result *result)
{
    put_case(append_object(result->outcome == OUTCOME_SKIPPED ? total->skipped : total->results), backend, name,
             result);
    total->counts[result->outcome]++;
}

static void say_result(const char *indent, const char *name, int width, const case_result *result)
{
    const char *with = *result->variant ? " with " : "";
    if (result->outcome == OUTCOME_PASSED)
        say("%s%-*s passed%s%s, with error %.2g (at most %g)", indent, width, name, with, result->variant,
            result->error, result->tolerance);
    else
        say("%s%-*s %s%s%s: %s", indent, width, name, result->outcome == OUTCOME_FAILED ? "FAILED" : "skipped", with,
            result->variant, result->reason.message);
}

/* The next backend to verify, from `*index` on, after recording those that cannot be used. `reference` is the
 * measure of the others, so it takes a turn itself only if it is named or none of them ran. */
static const moe_backend_info *next_backend(session *self, tally *total, uint32_t *index)
{
    const moe_backend_info *backend = NULL;
    while ((backend = moe_runtime_backend(self->runtime, *index))) {
        ++*index;
        if (!session_includes(self, backend) || strcmp(backend->name, "reference") == 0)
            continue;
        case_result result = {.outcome = OUTCOME_SKIPPED};
        const char *obstacle = session_obstacle(self, backend);
        if (!obstacle)
            return backend;
        report(&result.reason, MOE_OK, "%s", obstacle);
        record(total, backend->name, NULL, &result);
        if (backend->path) /* for people, one that is not installed goes without saying */
            say("%s skipped: %s", backend->name, obstacle);
    }
    bool any_ran = total->counts[OUTCOME_PASSED] + total->counts[OUTCOME_FAILED] > 0;
    if (*index == UINT32_MAX || any_ran ||
        moe_runtime_find_backend(self->runtime, "reference", &backend, NULL) != MOE_OK)
        return NULL;
    *index = UINT32_MAX;
    return session_includes(self, backend) ? backend : NULL;
}

/* ---- The conformance suite ---- */

static void say_skips(json_object *reasons)
{
    int shown = 0;
    json_object_object_foreach(reasons, reason, count)
    {
        if (shown++ == REASONS_SHOWN) {
            say("  and %d more reasons, which --verbose shows", json_object_object_length(reasons) - REASONS_SHOWN);
            return;
        }
        say("  %d skipped: %s", json_object_get_int(count), reason);
    }
}

static void run_cases(session *self, const case_list *list, const moe_backend_info *backend, tally *total)
{
    moe_device *device = session_device(self, (moe_platform)backend->platform);
    json_object *reasons = json_object_new_object(); /* how often each was given */
    uint32_t counts[OUTCOME_FAILED + 1] = {0};
    double worst_share = 0;
    say("%s, on %s", backend->name, moe_device_get_info(device)->name);
    for (size_t i = 0; i < list->count; i++) {
        const test_case *entry = &list->cases[i];
        case_result result;
        progress(backend->name, i, list->count);
        conformance_run(entry, backend->name, device, session_device(self, MOE_PLATFORM_CPU), &result);
        record(total, backend->name, entry->name, &result);
        counts[result.outcome]++;
        if (result.outcome == OUTCOME_PASSED)
            worst_share = fmax(worst_share, result.error / result.tolerance);
        if (result.outcome == OUTCOME_FAILED || given(self, WITH(VERBOSE))) {
            say_result("  ", entry->name, 48, &result);
        } else if (result.outcome == OUTCOME_SKIPPED) {
            const char *reason = result.reason.message;
            put_count(reasons, reason, json_object_get_uint64(json_object_object_get(reasons, reason)) + 1);
        }
    }
    say_skips(reasons);
    say("  %u passed (using at most %.0f%% of the tolerance), %u failed, %u skipped", counts[OUTCOME_PASSED],
        100 * worst_share, counts[OUTCOME_FAILED], counts[OUTCOME_SKIPPED]);
    json_object_put(reasons);
}

static void list_cases(session *self, const case_list *list)
{
    json_object *entries = put_list(self->json, "cases");
    for (size_t i = 0; i < list->count; i++) {
        bool large = list->cases[i].flags & CASE_LARGE;
        json_object *entry = append_object(entries);
        put_text(entry, "name", list->cases[i].name);
        put_flag(entry, "large", large);
        say("%s%s", list->cases[i].name, large ? " (large)" : "");
    }
}

static moe_status verify_suite(session *self, tally *total, moe_error *error)
{
    case_list list = conformance_cases(self->options->cases, self->options->num_cases, given(self, WITH(SMALL)));
    const moe_backend_info *backend = NULL;
    if (list.count > 0 && given(self, WITH(LIST))) {
        list_cases(self, &list);
    } else if (list.count > 0) {
        for (uint32_t index = 0; (backend = next_backend(self, total, &index));)
            run_cases(self, &list, backend, total);
    }
    free(list.cases);
    return list.count > 0 ? MOE_OK : report(error, MOE_ERROR_ARGUMENT, "no case matches --case; --list names them all");
}

/* ---- A real layer ---- */

typedef struct token_counts {
    const uint32_t *values;
    size_t count;
} token_counts;

static token_counts counts_to_verify(const session *self)
{
    static const uint32_t fallback[] = {1, 32};
    if (self->options->num_tokens == 0)
        return (token_counts){fallback, MOE_COUNT_OF(fallback)};
    return (token_counts){self->options->tokens, self->options->num_tokens};
}

static moe_status compare_counts(token_counts counts, moe_device *device, const moe_layer *layer, const batch *tokens,
                                 const float *expected, case_result *result)
{
    float *actual = allocate((size_t)tokens->tokens * tokens->hidden_size, sizeof *actual);
    moe_status status = MOE_OK;
    for (size_t i = 0; i < counts.count && status == MOE_OK; i++) {
        batch window = batch_window(tokens, 0, counts.values[i]);
        status = call_once(device, layer, &window, POISON_NAN, actual, &result->reason);
        if (status == MOE_OK)
            status = judge_output(actual, expected, &window, result->tolerance, &result->error, &result->reason);
        if (status != MOE_OK)
            report(&result->reason, status, "%u tokens: %s", window.tokens, result->reason.message);
    }
    free(actual);
    return status;
}

/* The reference's output is slow to make, so it serves until a backend quantizes other parts' inputs. */
typedef struct expectation {
    float *output;
    bool made;
    uint32_t quantizing;
} expectation;

static moe_status expect(session *self, const model_layer *layer, const batch *tokens, uint32_t quantizing,
                         expectation *expected, moe_error *error)
{
    if (expected->made && expected->quantizing == quantizing)
        return MOE_OK;
    moe_prepare_options loading = progress_options("reference");
    moe_status status = reference_output(session_device(self, MOE_PLATFORM_CPU), &layer->config, quantizing,
                                         &layer->weights, tokens, &loading, expected->output, error);
    expected->made = status == MOE_OK;
    expected->quantizing = quantizing;
    return status;
}

/* Fails only if the reference does: the backend's own faults go into the result. */
static moe_status verify_backend(session *self, const moe_backend_info *backend, const model_layer *layer,
                                 const batch *tokens, expectation *expected, case_result *result, moe_error *error)
{
    moe_device *device = session_device(self, (moe_platform)backend->platform);
    moe_prepare_options loading = progress_options(backend->name);
    moe_plan *plan = NULL;
    moe_layer *prepared = NULL;
    *result = (case_result){.outcome = OUTCOME_FAILED};
    moe_status status = plan_or_fail(device, &layer->config, backend->name, &plan, &result->reason);
    if (status == MOE_ERROR_UNSUPPORTED)
        result->outcome = OUTCOME_SKIPPED;
    uint32_t quantizing = quantizing_parts(plan);
    result->tolerance = tolerance_for(&layer->config, quantizing);
    moe_status reference_status = expect(self, layer, tokens, quantizing, expected, error);
    if (status == MOE_OK)
        status = reference_status;
    if (status == MOE_OK)
        status = moe_layer_prepare(plan, &layer->weights, &loading, &prepared, &result->reason);
    if (status == MOE_OK)
        status = compare_counts(counts_to_verify(self), device, prepared, tokens, expected->output, result);
    else
        result->error = NAN;
    if (status == MOE_OK)
        result->outcome = OUTCOME_PASSED;
    moe_layer_free(prepared);
    moe_plan_free(plan);
    return reference_status;
}

static moe_status verify_layer(session *self, model_layer *layer, tally *total, moe_error *error)
{
    moe_layer_config *config = &layer->config;
    token_counts counts = counts_to_verify(self);
    config->max_tokens = 1;
    for (size_t i = 0; i < counts.count; i++)
        config->max_tokens = MOE_MAX(config->max_tokens, counts.values[i]);
    batch tokens = batch_for(config, config->max_tokens);
    batch_draw_input(&tokens, 1);
    batch_draw_routing(&tokens, ROUTING_HIDDEN_STATES, 1);
    expectation expected = {.output = allocate((size_t)tokens.tokens * tokens.hidden_size, sizeof(float))};
    say("Layer %u (%s, %s activations) on random tokens, against reference:", layer->index,
        routed_format_text(config).text, moe_dtype_name(config->dtype));
    moe_status status = MOE_OK;
    const moe_backend_info *backend = NULL;
    for (uint32_t index = 0; (backend = next_backend(self, total, &index));) {
        case_result result;
        status = verify_backend(self, backend, layer, &tokens, &expected, &result, error);
        if (status != MOE_OK)
            break;
        record(total, backend->name, NULL, &result);
        say_result("", backend->name, 0, &result);
    }
    free(expected.output);
    batch_free(&tokens);
    return status;
}

static moe_status verify_model(session *self, tally *total, moe_error *error)
{
    model_layer layer;
    moe_status status = model_load(self, &layer, error);
    if (status == MOE_OK)
        status = verify_layer(self, &layer, total, error);
    model_layer_free(&layer);
    return status;
}

static moe_status conclude(const tally *total, moe_error *error)
{
    uint32_t failed = total->counts[OUTCOME_FAILED];
    uint32_t compared = failed + total->counts[OUTCOME_PASSED];
    if (failed > 0)
        return report(error, MOE_ERROR_DEVICE, "%u of %u comparison%s failed", failed, compared, plural(compared));
    if (compared > 0)
        return MOE_OK;
    size_t skips = json_object_array_length(total->skipped);
    json_object *last = skips ? json_object_array_get_idx(total->skipped, skips - 1) : NULL;
    return report(error, MOE_ERROR_UNSUPPORTED, "nothing was verified: %s",
                  last ? json_object_get_string(json_object_object_get(last, "reason")) : "there is no backend");
}

static moe_status verify(session *self, moe_error *error)
{
    tally total = {.results = json_object_new_array(), .skipped = json_object_new_array()};
    moe_status status = self->checkpoint ? verify_model(self, &total, error) : verify_suite(self, &total, error);
    if (status == MOE_OK && !given(self, WITH(LIST))) {
        json_object_object_add(self->json, "results", json_object_get(total.results));
        json_object_object_add(self->json, "skipped", json_object_get(total.skipped));
        status = conclude(&total, error);
    }
    json_object_put(total.results);
    json_object_put(total.skipped);
    return status;
}

const command verify_command = {
    .name = "verify",
    .summary = "compare the backends with reference, on a model or on the conformance suite",
    .description =
        "Compares every available backend with reference. With a MODEL it uses one of its layers, by default\n"
        "the first, on 1 and 32 random tokens. Without, it runs the conformance suite on random layers.\n"
        "The status is 1 if a comparison fails, or if none could be made.",
    .model = MODEL_OPTIONAL,
    .accepted = WITH(LAYER) | WITH(TOKENS) | WITH(DTYPE) | WITH(CASE) | WITH(SMALL) | WITH(LIST) | WITH(QUANTIZE) |
                WITH(QUANTIZE_SHARED) | WITH(INT8_INPUTS) | WITH(KEEP_INPUTS) | WITH(BACKEND) | WITH(PLATFORM) |
                WITH(DEVICE) | WITH(THREADS) | WITH(VERBOSE),
    .only_with_model = WITH(LAYER) | WITH(TOKENS) | WITH(DTYPE) | WITH(QUANTIZE) | WITH(QUANTIZE_SHARED) |
                       WITH(INT8_INPUTS) | WITH(KEEP_INPUTS),
    .only_without_model = WITH(CASE) | WITH(SMALL) | WITH(LIST) | WITH(VERBOSE),
    .runtime_flags = MOE_RUNTIME_NO_SELF_CHECK, /* it would hide a wrong backend behind a refusal */
    .run = verify,
};
