#include "conformance.h"

#include "case_list.h"
#include "runs.h"
#include "updates.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The hidden and intermediate size for a backend that takes only whole tiles. */
#define ROUND_SIZE 256

static void run_as_given(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                         case_result *result)
{
    *result = (case_result){.outcome = OUTCOME_FAILED};
    planned_case planned = {.entry = entry, .device = device, .cpu = cpu, .result = result};
    moe_status status = planned_open(&planned, backend, &result->reason);
    if (status == MOE_OK && (entry->updates || entry->storage))
        status = check_updates(&planned, &result->reason);
    else if (status == MOE_OK)
        status = check_runs(&planned, &result->reason);
    if (status == MOE_OK)
        result->outcome = OUTCOME_PASSED;
    /* These need entries of the device table that are optional, which no probe can tell. */
    if (status == MOE_ERROR_UNSUPPORTED && (entry->storage || entry->flags & CASE_IN_PLACE) &&
        moe_device_get_info(device)->platform != MOE_PLATFORM_CPU)
        result->outcome = OUTCOME_SKIPPED;
    planned_close(&planned);
}

/* ---- Variants, so that a backend for one dtype, one format or round sizes still meets most cases ---- */

static const moe_dtype dtypes[] = {MOE_BF16, MOE_F16, MOE_F32};

/* The first dtype in which the backend takes a plain layer of these formats; MOE_DTYPE_NONE if it takes none. */
static moe_dtype dtype_taken(const moe_expert_format *formats, const char *backend, moe_device *device)
{
    for (size_t i = 0; i < MOE_COUNT_OF(dtypes); i++) {
        const moe_layer_config config =
            MOE_INIT(moe_layer_config, .dtype = dtypes[i], .hidden_size = ROUND_SIZE, .intermediate_size = ROUND_SIZE,
                     .num_experts = 4, .top_k = 2, .num_formats = 1, .formats = formats);
        moe_plan *plan = NULL;
        bool takes =
            moe_plan_create(device, &config, backend, &plan, NULL) == MOE_OK && !moe_plan_get_info(plan)->refusal;
        moe_plan_free(plan);
        if (takes)
            return dtypes[i];
    }
    return MOE_DTYPE_NONE;
}

static bool takes_format(const char *format, const char *backend, moe_device *device)
{
    const moe_expert_format formats = same_formats(format);
    return dtype_taken(&formats, backend, device) != MOE_DTYPE_NONE;
}

/* The first format that the backend takes. NULL if it takes one that every feature is tried with anyway. */
static const case_format *stand_in_format(const char *backend, moe_device *device)
{
    static const char *const tried[] = {"int4-g32", "mxfp4", "w8a8-block", "w4a4-nv"};
    for (size_t i = 0; i < MOE_COUNT_OF(tried); i++) {
        if (takes_format(tried[i], backend, device))
            return NULL;
    }
    for (size_t i = 0; i < num_case_formats; i++) {
        if (takes_format(case_formats[i].name, backend, device))
            return &case_formats[i];
    }
    return NULL;
}

static void replace_format(test_case *entry, const moe_format *replacement)
{
    const moe_format original = entry->format.up;
    moe_format *formats[] = {&entry->format.gate,        &entry->format.up,        &entry->format.down,
                             &entry->shared.format.gate, &entry->shared.format.up, &entry->shared.format.down,
                             &entry->latent.in,          &entry->latent.out};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        if (memcmp(formats[i], &original, sizeof original) == 0)
            *formats[i] = *replacement;
    }
}

void conformance_run(const test_case *entry, const char *backend, moe_device *device, moe_device *cpu,
                     case_result *result)
{
    run_as_given(entry, backend, device, cpu, result);
    if (result->outcome != OUTCOME_SKIPPED)
        return;
    test_case variant = *entry;
    const case_format *format = entry->flags & CASE_ANY_FORMAT ? stand_in_format(backend, device) : NULL;
    /* Quantizing at load cannot give a static input scale. */
    if (format && format->format.flags & MOE_FORMAT_STATIC_INPUT && entry->layer_flags & MOE_LAYER_QUANTIZE)
        return;
    if (format)
        replace_format(&variant, &format->format);

    moe_dtype taken = dtype_taken(&variant.format, backend, device);
    size_t num_dtypes = entry->flags & CASE_ANY_DTYPE ? MOE_COUNT_OF(dtypes) : 1;
    size_t num_variants = num_dtypes * (entry->flags & CASE_ANY_SIZE ? 2 : 1);
    for (size_t i = format ? 0 : 1; i < num_variants; i++) {
        bool resized = i >= num_dtypes;
        if (entry->flags & CASE_ANY_DTYPE)
            variant.dtype = dtypes[i % num_dtypes];
        if (resized)
            variant.hidden = variant.intermediate = ROUND_SIZE;
        case_result attempt;
        run_as_given(&variant, backend, device, cpu, &attempt);
        if (attempt.outcome == OUTCOME_SKIPPED) {
            if (variant.dtype == taken) /* this reason is the one that no variant gets round */
                result->reason = attempt.reason;
            continue;
        }
        *result = attempt;
        snprintf(result->variant, sizeof result->variant, "%s activations%s%s%s%s", moe_dtype_name(variant.dtype),
                 format ? ", " : "", format ? format->name : "", format ? " weights" : "",
                 resized ? ", round sizes" : "");
        return;
    }
}
