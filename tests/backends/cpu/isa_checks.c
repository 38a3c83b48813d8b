/* Usage: isa_checks [GLOB]...
 *
 * Runs the conformance cases that match, or all, on the instruction set that the backend chooses. The backend's own
 * cases and checks go by the name "own". It prints the device's name, each failure, and a count. A skipped case is a
 * failure, but for those that the backend is known to refuse. */
#include "base/block_inputs.h"
#include "base/blocks.h"
#include "checks.h"
#include "verify/conformance.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct tally {
    unsigned passed;
    unsigned failed;
    unsigned refused;
} tally;

static void count(tally *total, bool passed, const char *name, const moe_error *reason)
{
    if (!passed)
        printf("%s: %s\n", name, reason->message);
    total->passed += passed;
    total->failed += !passed;
}

/* A host asks for these only to match or to feed FP4 tensor cores, so the backend leaves them to `reference`. */
static bool may_be_refused(const test_case *entry)
{
    return entry->layer_flags & MOE_LAYER_INPUT_CODES ||
           (entry->layer_flags & MOE_LAYER_QUANTIZE_INPUTS &&
            (moe_rounds_sums(&entry->format.up) || moe_rounds_sums(&entry->odd_format.up)));
}

static void run_case(tally *total, const test_case *entry, moe_device *device)
{
    case_result result;
    conformance_run(entry, "cpu", device, device, &result);
    if (result.outcome == OUTCOME_SKIPPED && may_be_refused(entry))
        total->refused++;
    else
        count(total, result.outcome == OUTCOME_PASSED, entry->name, &result.reason);
}

static test_case own_case(moe_format format)
{
    return (test_case){.dtype = MOE_BF16,
                       .experts = 2,
                       .top_k = 2,
                       .hidden = 136,
                       .intermediate = 72,
                       .tokens = {1, 2, 3, 4, 5, 19},
                       .format = {format, format, format},
                       .layer_flags = MOE_LAYER_BATCH_INVARIANT,
                       .tp = 1,
                       .ep = 1};
}

/* Every instance of the integer kernel, and groups that cut a block, which are kept decoded. */
static void run_group_cases(tally *total, moe_device *device)
{
    static const moe_dtype elements[] = {MOE_INT4, MOE_INT6, MOE_INT8, MOE_FP4_E2M1, MOE_FP8_E4M3};
    static const uint32_t groups[] = {8, 16, 24, 48, 64};
    for (size_t i = 0; i < MOE_COUNT_OF(elements) * MOE_COUNT_OF(groups) * 2; i++) {
        const moe_dtype element = elements[i / 2 / MOE_COUNT_OF(groups)];
        const uint32_t group = groups[i / 2 % MOE_COUNT_OF(groups)];
        const uint32_t flags = moe_integer_bits(element) ? MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GROUP_MAP : 0;
        test_case entry = own_case((moe_format){
            .element = element, .scale_type = MOE_F32, .block_rows = 1, .block_cols = group, .flags = flags});
        entry.layer_flags |= i % 2 ? MOE_LAYER_ALLOW_INT8_INPUTS : 0;
        snprintf(entry.name, sizeof entry.name, "%s-g%u%s", moe_dtype_name(element), group,
                 i % 2 ? "-int8-inputs" : "");
        run_case(total, &entry, device);
    }
}

/* Each way of decoding with each type of input: in registers for one token and for a few, and by way of a slab. */
static void run_code_cases(tally *total, moe_device *device)
{
#define NAME(type, name, ...) name,
    static const char *const names[] = {"int2-g32", "int3-g128", "int5-g128", "int6-g128", MOE_EACH_BLOCK_TYPE(NAME)};
    for (size_t i = 0; i < MOE_COUNT_OF(names) * 2; i++) {
        moe_format format = {0};
        (void)moe_format_from_name(names[i / 2], &format, NULL);
        test_case entry = own_case(format);
        memcpy(entry.tokens, (uint32_t[]){1, 3, 26, 0, 0, 0}, sizeof(uint32_t[6]));
        entry.flags = CASE_LINEAR;
        entry.dtype = MOE_F32;
        entry.hidden = 2 * MOE_MAX_BLOCK_COLS;
        entry.intermediate = 32;
        entry.layer_flags |= i % 2 ? MOE_LAYER_ALLOW_INT8_INPUTS : 0;
        snprintf(entry.name, sizeof entry.name, "%s%s", names[i / 2], i % 2 ? "-int8-inputs" : "");
        run_case(total, &entry, device);
    }
}

/* More tokens than the route and linear ops take in one pass. */
static void run_long_case(tally *total, moe_device *device)
{
    const moe_format f16 = {.element = MOE_F16};
    test_case entry = own_case(f16);
    snprintf(entry.name, sizeof entry.name, "router-and-latent-passes");
    entry.experts = 5;
    entry.hidden = 40;
    entry.intermediate = 8;
    entry.tokens[6] = 1601;
    entry.routing = ROUTING_HIDDEN_STATES;
    entry.router = MOE_INIT(moe_router, .format = f16);
    entry.latent = MOE_INIT(moe_latent, .size = 24, .in = f16, .out = f16);
    entry.shared =
        MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED, .intermediate_size = 8, .format = entry.format);
    run_case(total, &entry, device);
}

/* FP8 inputs in the linear op, against integer weights, and in groups that span pieces of a row. */
static void run_fp8_case(tally *total, moe_device *device)
{
    const moe_format format = {.element = MOE_INT4,
                               .scale_type = MOE_F32,
                               .block_rows = 1,
                               .block_cols = 32,
                               .input_element = MOE_FP8_E4M3,
                               .input_scale_type = MOE_F32,
                               .input_block_rows = 1,
                               .input_block_cols = MOE_WHOLE};
    test_case entry = own_case(format);
    snprintf(entry.name, sizeof entry.name, "latent-fp8-inputs");
    entry.hidden = 300;
    entry.layer_flags |= MOE_LAYER_QUANTIZE_INPUTS;
    entry.latent = MOE_INIT(moe_latent, .size = 64, .in = format, .out = format);
    entry.dtype = MOE_F32;
    run_case(total, &entry, device);
}

static void run_own(tally *total, moe_device *device)
{
    moe_error error;
    run_group_cases(total, device);
    run_code_cases(total, device);
    run_long_case(total, device);
    run_fp8_case(total, device);
    for (size_t i = 0; i < num_cpu_checks; i++)
        count(total, cpu_checks[i].run(device, &error) == MOE_OK, cpu_checks[i].name, &error);
}

int main(int argc, char **argv)
{
    cpu_session session;
    moe_error error;
    tally total = {0};
    setlinebuf(stdout); /* so that a run that is killed still tells what it found */
    /* Three threads share most sizes unevenly. */
    if (cpu_session_open(&session, 3, &error) != MOE_OK) {
        printf("%s\n", error.message);
        cpu_session_close(&session);
        return EXIT_FAILURE;
    }
    printf("device: %s\n", moe_device_get_info(session.device)->name);

    const case_list list = conformance_cases((const char *const *)argv + 1, (size_t)argc - 1, false);
    for (size_t i = 0; i < list.count; i++)
        run_case(&total, &list.cases[i], session.device);
    free(list.cases);
    bool wants_own = argc == 1;
    for (int i = 1; i < argc; i++)
        wants_own |= strcmp(argv[i], "own") == 0;
    if (wants_own)
        run_own(&total, session.device);

    cpu_session_close(&session);
    printf("%zu conformance cases, of which %u refused; in all, %u passed and %u failed\n", list.count, total.refused,
           total.passed, total.failed);
    return total.failed == 0 && total.passed + total.refused > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
