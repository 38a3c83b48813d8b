#include "checks.h"

#include "base/blocks.h"
#include "ranges.h"
#include "sample.h"

#include <glob.h>

static bool same_bits(const sample *s)
{
    return memcmp(s->output, s->other, values_of(s) * sizeof(float)) == 0;
}

/* ---- Which kernels ran ---- */

static const char *isa_of(moe_device *device)
{
    return strrchr(moe_device_get_info(device)->name, ' ') + 1;
}

static moe_status error_of(moe_device *device, const char *format, moe_dtype dtype, uint32_t flags, double *distance,
                           moe_error *error)
{
    sample s;
    sample_open(&s, format, 9, small_layer);
    s.config.dtype = s.tokens.dtype = dtype;
    s.config.flags = flags;
    round_to(dtype, s.tokens.input, values_of(&s));
    const moe_status status = measure_error(device, &s, MOE_TOLERANCE_QUANTIZED_INPUTS, distance, error);
    sample_close(&s);
    return status;
}

static moe_status matches_portable(moe_device *device, const char *format, bool *same, moe_error *error)
{
    sample s;
    sample_open(&s, format, 9, small_layer);
    moe_status status = run_on_cpu(device, &s, &s.tokens, s.output, error);
    setenv("MOE_CPU_ISA", "portable", 1);
    if (status == MOE_OK)
        status = run_on_cpu(device, &s, &s.tokens, s.other, error);
    setenv("MOE_CPU_ISA", isa_of(device), 1);
    *same = same_bits(&s);
    sample_close(&s);
    return status;
}

/* The device's name says which set was chosen. Rounding shows that its kernels, and no lesser ones, did the work. */
static moe_status rounding_is_that_of_the_set(moe_device *device, moe_error *error)
{
    const char *isa = isa_of(device);
    const bool is_amx = strcmp(isa, "amx") == 0;
    bool same = false;
    MOE_TRY(matches_portable(device, "f32", &same, error));
    EXPECT(same == (strcmp(isa, "portable") == 0), "only portable rounds the product before it adds");

    double distance = 0;
    MOE_TRY(error_of(device, "q8_0", MOE_F32, MOE_LAYER_ALLOW_INT8_INPUTS, &distance, error));
    const bool has_byte_dot = strstr(isa, "vnni") || strstr(isa, "bf16") || strstr(isa, "neon") || is_amx;
    EXPECT((distance > 1e-3) == has_byte_dot, "int8 weights take int8 inputs just with a byte dot: error %g", distance);

    /* The output's own rounding gives 1.7e-3, and that of down's inputs as much again. */
    MOE_TRY(error_of(device, "bf16", MOE_BF16, 0, &distance, error));
    EXPECT((distance > 2e-3) == (strstr(isa, "bf16") || is_amx), "only a bf16 dot rounds to bf16: error %g", distance);

    /* f32 inputs give 2e-7, and two planes of bf16 ten times that. */
    MOE_TRY(error_of(device, "fp8-block", MOE_F32, MOE_LAYER_KEEP_INPUTS, &distance, error));
    EXPECT((distance > 1e-6) == is_amx, "only tiles split inputs into two bf16: error %g", distance);
    return MOE_OK;
}

static moe_status inputs_are_int8_only_on_request(moe_device *device, moe_error *error)
{
    static const char *const formats[] = {"int4-g32", "mxfp4", "nvfp4"};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        double distance = 0;
        MOE_TRY(error_of(device, formats[i], MOE_F32, 0, &distance, error));
        EXPECT(distance < MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS, "%s has error %g by default", formats[i], distance);
        MOE_TRY(error_of(device, formats[i], MOE_F32, MOE_LAYER_ALLOW_INT8_INPUTS, &distance, error));
        EXPECT(distance > 1e-3, "%s has error %g with int8 inputs, so it did not use them", formats[i], distance);
    }
    return MOE_OK;
}

/* ---- Threads ---- */

static size_t threads_alive(void)
{
    glob_t tasks = {0};
    const size_t count = glob("/proc/self/task/*", 0, NULL, &tasks) == 0 ? tasks.gl_pathc : 0;
    globfree(&tasks);
    return count;
}

static moe_status compare_thread_counts(const sample *s, moe_error *error)
{
    static const uint32_t counts[] = {1, 2, 7};
    for (size_t i = 0; i < MOE_COUNT_OF(counts); i++) {
        cpu_session session;
        moe_status status = cpu_session_open(&session, counts[i], error);
        if (status == MOE_OK)
            status = run_on_cpu(session.device, s, &s->tokens, i ? s->other : s->output, error);
        cpu_session_close(&session);
        MOE_TRY(status);
        EXPECT(threads_alive() >= counts[i], "no team of %u threads was started", counts[i]);
        EXPECT(i == 0 || same_bits(s), "%u threads give other bits than one", counts[i]);
    }
    return MOE_OK;
}

static moe_status bits_do_not_depend_on_threads(moe_device *device, moe_error *error)
{
    (void)device;
    static const char *const formats[] = {"int4-g32", "fp8-block"};
    const moe_router router = MOE_INIT(moe_router, .format.element = MOE_BF16);
    const moe_layer_config config = {
        .hidden_size = 288, .intermediate_size = 64, .num_experts = 64, .top_k = 3, .router = &router};
    moe_status status = MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(formats) * 2 && status == MOE_OK; i++) {
        sample s;
        sample_open(&s, formats[i / 2], i % 2 ? 33 : 1, config);
        status = compare_thread_counts(&s, error);
        sample_close(&s);
    }
    return status;
}

/* ---- Memory ---- */

/* Most pairs are skipped, which takes the room of a long run without the time. */
static moe_status compare_passes(moe_device *device, sample *s, moe_error *error)
{
    const uint32_t top_k = s->config.top_k;
    for (size_t i = 0; i < (size_t)s->tokens.tokens * top_k; i++)
        s->tokens.ids[i] = i % 331 == 0 ? s->tokens.ids[i] : -1;
    moe_layer *layer = NULL;
    MOE_TRY(prepare_on(device, &s->config, "cpu", &s->weights, NULL, &layer, error));
    const bool is_bounded =
        moe_layer_workspace_bytes(layer, s->tokens.tokens - 1) == moe_layer_workspace_bytes(layer, MOE_MAX_TOKENS);
    moe_layer_free(layer);
    EXPECT(is_bounded, "%u tokens are not more than one pass", s->tokens.tokens);
    double distance = 0;
    return measure_error(device, s, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS, &distance, error);
}

static moe_status long_runs_take_passes(moe_device *device, moe_error *error)
{
    sample s;
    const moe_layer_config config = {.hidden_size = 8192, .intermediate_size = 8, .num_experts = 64, .top_k = 64};
    sample_open(&s, "int4-g32", 131, config);
    const moe_status status = compare_passes(device, &s, error);
    sample_close(&s);
    return status;
}

static moe_status keeps_its_size(moe_device *device, const char *name, double most, moe_error *error)
{
    moe_format format;
    MOE_TRY(moe_format_from_name(name, &format, error));
    format.flags |= moe_integer_bits(format.element) ? MOE_FORMAT_ZERO_POINTS : 0;
    const moe_expert_format formats = {format, format, format};
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = 2048, .intermediate_size = 768, .num_experts = 128,
                 .top_k = 8, .num_formats = 1, .formats = &formats);
    moe_plan *plan = NULL;
    MOE_TRY(plan_or_fail(device, &config, "cpu", &plan, error));
    const double ratio = (double)moe_plan_get_info(plan)->peak_bytes / (double)moe_plan_get_info(plan)->stored_bytes;
    moe_plan_free(plan);
    EXPECT(ratio >= 1 && ratio <= most, "%s takes %.3f times its stored size", name, ratio);
    return MOE_OK;
}

static moe_status weights_keep_their_size(moe_device *device, moe_error *error)
{
    static const char *const names[] = {"int4-g128", "int4-g32", "int4-channel", "int8-channel", "fp8-block", "mxfp8",
                                        "mxfp4",     "nvfp4",    "bf16",         "f16",          "f32"};
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++)
        MOE_TRY(keeps_its_size(device, names[i], 1.04, error));
    return MOE_OK;
}

static moe_status blocks_keep_their_size(moe_device *device, moe_error *error)
{
#define NAME(type, name, ...) name,
    static const char *const names[] = {"int2-g32", "int3-g128", "int5-g128", "int6-g128", MOE_EACH_BLOCK_TYPE(NAME)};
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++)
        MOE_TRY(keeps_its_size(device, names[i], 1.085, error));
    return MOE_OK;
}

const cpu_check cpu_checks[] = {
    {"rounding is that of the set", rounding_is_that_of_the_set},
    {"inputs are int8 only on request", inputs_are_int8_only_on_request},
    {"bits do not depend on threads", bits_do_not_depend_on_threads},
    {"sums do not overflow", sums_do_not_overflow},
    {"NaNs are not hidden", nans_are_not_hidden},
    {"outliers cost no precision", outliers_cost_no_precision},
    {"outliers meet their weights", outliers_meet_their_weights},
    {"tiny inputs keep their precision", tiny_inputs_keep_their_precision},
    {"no subnormal is computed", no_subnormal_is_computed},
    {"long runs take passes", long_runs_take_passes},
    {"weights keep their size", weights_keep_their_size},
    {"blocks keep their size", blocks_keep_their_size},
};
const size_t num_cpu_checks = MOE_COUNT_OF(cpu_checks);
