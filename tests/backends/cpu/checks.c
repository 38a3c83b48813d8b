#include "checks.h"

#include "verify/call.h"
#include "verify/compare.h"
#include "verify/synthetic.h"
#include "verify/tolerance.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition, ...)                                                                                         \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return report(error, MOE_ERROR_DEVICE, __VA_ARGS__);                                                       \
    } while (0)

/* A layer, its tokens, and room for two outputs. It points into itself, so it stays where it is opened. */
typedef struct sample {
    moe_layer_config config;
    moe_expert_format formats;
    moe_weights random_weights;
    moe_weights weights;
    batch tokens;
    float *output;
    float *other;
} sample;

moe_status cpu_session_open(cpu_session *session, uint32_t threads, moe_error *error)
{
    const moe_runtime_options options =
        MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK, .num_threads = threads);
    *session = (cpu_session){0};
    MOE_TRY(moe_runtime_open(&options, &session->runtime, error));
    return moe_device_open(session->runtime, MOE_PLATFORM_CPU, 0, &session->device, error);
}

void cpu_session_close(cpu_session *session)
{
    moe_device_close(session->device);
    moe_runtime_close(session->runtime);
}

static size_t values_of(const sample *s)
{
    return (size_t)s->tokens.tokens * s->config.hidden_size;
}

static void sample_open(sample *s, const char *format, uint32_t tokens, moe_layer_config config)
{
    *s = (sample){.config = config};
    if (moe_format_from_name(format, &s->formats.up, NULL) != MOE_OK)
        abort();
    s->formats.gate = s->formats.down = s->formats.up;
    s->config.struct_size = sizeof config;
    s->config.dtype = config.dtype ? config.dtype : MOE_F32;
    s->config.num_formats = 1;
    s->config.formats = &s->formats;
    s->weights = s->random_weights = synthetic_open(&s->config, (synthetic_options){.seed = 1});
    s->tokens = batch_for(&s->config, tokens);
    batch_draw_input(&s->tokens, 2);
    batch_draw_routing(&s->tokens, config.router ? ROUTING_HIDDEN_STATES : ROUTING_SKEWED, 3);
    s->output = allocate(values_of(s), sizeof(float));
    s->other = allocate(values_of(s), sizeof(float));
}

static void sample_close(sample *s)
{
    synthetic_close(&s->random_weights);
    batch_free(&s->tokens);
    free(s->output);
    free(s->other);
}

static moe_status run_on_cpu(moe_device *device, const sample *s, const batch *tokens, float *output, moe_error *error)
{
    moe_layer *layer = NULL;
    MOE_TRY(prepare_on(device, &s->config, "cpu", &s->weights, NULL, &layer, error));
    const moe_status status = call_once(device, layer, tokens, POISON_NAN, output, error);
    moe_layer_free(layer);
    return status;
}

/* Fails past `tolerance`, and leaves the relative error in `distance`. */
static moe_status measure_error(moe_device *device, const sample *s, double tolerance, double *distance,
                                moe_error *error)
{
    *distance = 0;
    MOE_TRY(run_on_cpu(device, s, &s->tokens, s->output, error));
    MOE_TRY(reference_output(device, &s->config, 0, &s->weights, &s->tokens, NULL, s->other, error));
    return judge_output(s->output, s->other, &s->tokens, tolerance, distance, error);
}

static bool same_bits(const sample *s)
{
    return memcmp(s->output, s->other, values_of(s) * sizeof(float)) == 0;
}

static const moe_layer_config small_layer = {.hidden_size = 128, .intermediate_size = 64, .num_experts = 3, .top_k = 2};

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
    bool same = false;
    MOE_TRY(matches_portable(device, "f32", &same, error));
    EXPECT(same == (strcmp(isa, "portable") == 0), "only portable rounds the product before it adds");

    double distance = 0;
    MOE_TRY(error_of(device, "int8-channel", MOE_F32, MOE_LAYER_ALLOW_INT8_INPUTS, &distance, error));
    const bool has_byte_dot = strstr(isa, "vnni") || strstr(isa, "bf16") || strstr(isa, "neon");
    EXPECT((distance > 1e-3) == has_byte_dot, "int8 weights take int8 inputs just with a byte dot: error %g", distance);

    /* The output's own rounding gives 1.7e-3, and that of down's inputs as much again. */
    MOE_TRY(error_of(device, "bf16", MOE_BF16, 0, &distance, error));
    EXPECT((distance > 2e-3) == (strstr(isa, "bf16") != NULL), "only vdpbf16ps rounds to bf16: error %g", distance);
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

/* ---- Numbers at the ends of their range ---- */

/* Every code of every matrix is the one in `context`, and every scale is 1. */
typedef struct uniform_weights {
    const sample *layer;
    uint8_t code_byte;
} uniform_weights;

static moe_status get_uniform(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    static const float one = 1;
    const uniform_weights *weights = context;
    const moe_weights *random = &weights->layer->random_weights;
    MOE_TRY(random->get(random->context, role, expert, matrix, error));
    const moe_dtype element = matrix->format.element;
    matrix->codes = (moe_array){.data = &weights->code_byte,
                                .type = element,
                                .packing = moe_dtype_bits(element) == 4 ? MOE_PACK_COLS_8 : MOE_PACK_NONE};
    matrix->scales = (moe_array){.data = &one, .type = MOE_F32};
    return MOE_OK;
}

/* The largest codes times inputs whose bytes are the largest, all of one sign, fill the kernels' 16-bit sums. */
static moe_status sums_do_not_overflow(moe_device *device, moe_error *error)
{
    static const struct {
        const char *format;
        uint8_t code_byte;
    } extremes[] = {
        {"int4-g32", 0x77}, {"mxfp4", 0x77}, {"nvfp4", 0x77}, {"int8-channel", 0x7f}, {"int8-channel", 0x80}};
    static const float fills[] = {1, -1, (127 * 256 - 128) / (127 * 256 + 127.0F)};
    moe_status status = MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(extremes) * 2 && status == MOE_OK; i++) {
        moe_layer_config config = small_layer;
        config.flags = i % 2 ? MOE_LAYER_ALLOW_INT8_INPUTS : 0;
        config.activation.alpha = 1e-9F; /* keeps sums of either sign from vanishing in the activation */
        sample s;
        sample_open(&s, extremes[i / 2].format, MOE_COUNT_OF(fills), config);
        uniform_weights uniform = {&s, extremes[i / 2].code_byte};
        s.weights = MOE_INIT(moe_weights, .context = &uniform, .get = get_uniform);
        for (size_t k = 0; k < values_of(&s); k++)
            s.tokens.input[k] = k % 32 ? fills[k / config.hidden_size] : copysignf(1, fills[k / config.hidden_size]);
        double distance = 0;
        status = measure_error(device, &s, 1e-3, &distance, error);
        if (status != MOE_OK)
            report(error, status, "%s: %s", extremes[i / 2].format, error->message);
        sample_close(&s);
    }
    return status;
}

static size_t count_finite(const float *values, size_t count)
{
    size_t finite = 0;
    for (size_t i = 0; i < count; i++)
        finite += isfinite(values[i]) != 0;
    return finite;
}

/* Integer inputs and the FP8 decoder have no NaN of their own, and must not turn one into a plausible number. */
static moe_status nans_are_not_hidden(moe_device *device, moe_error *error)
{
    sample s;
    sample_open(&s, "int4-g32", 3, small_layer);
    const size_t row = small_layer.hidden_size;
    s.tokens.input[5] = NAN;
    s.tokens.input[row + 70] = INFINITY;
    moe_status status = run_on_cpu(device, &s, &s.tokens, s.output, error);
    const bool inputs_show = count_finite(s.output, 2 * row) == 0 && count_finite(s.output + 2 * row, row) == row;
    sample_close(&s);
    MOE_TRY(status);
    EXPECT(inputs_show, "an input that is not finite must spoil its own token, and no other");

    sample_open(&s, "fp8-block", 1, small_layer);
    uniform_weights uniform = {&s, 0xff};
    s.weights = MOE_INIT(moe_weights, .context = &uniform, .get = get_uniform);
    status = run_on_cpu(device, &s, &s.tokens, s.output, error);
    const size_t finite = count_finite(s.output, row);
    sample_close(&s);
    MOE_TRY(status);
    EXPECT(finite == 0, "FP8 weights that are NaN gave %zu finite outputs", finite);
    return MOE_OK;
}

enum {
    MOST_OUTLIERS = 40
};

/* Random weights in f32, to be quantized at load, and the columns that meet outliers. */
typedef struct masked_weights {
    const sample *layer;
    moe_role role;
    uint32_t count;
    uint32_t columns[MOST_OUTLIERS];
    float *values[MOE_ROLE_DOWN + 1];
} masked_weights;

/* Outliers meet weights 100 times smaller than the rest. For down they come from rows of gate and up, 100 times larger.
 */
static moe_status get_masked(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    (void)expert;
    (void)error;
    masked_weights *weights = context;
    const moe_layer_config *config = &weights->layer->config;
    const uint32_t rows = role == MOE_ROLE_DOWN ? config->hidden_size : config->intermediate_size;
    const uint32_t cols = role == MOE_ROLE_DOWN ? config->intermediate_size : config->hidden_size;
    if (!weights->values[role]) {
        float *values = weights->values[role] = allocate((size_t)rows * cols, sizeof(float));
        uint64_t state = role;
        for (size_t i = 0; i < (size_t)rows * cols; i++)
            values[i] = random_bell(&state) / sqrtf((float)cols);
        const bool meets_them = (role == MOE_ROLE_DOWN) == (weights->role == MOE_ROLE_DOWN);
        for (size_t k = 0; k < weights->count; k++) {
            for (size_t row = 0; meets_them && row < rows; row++)
                values[row * cols + weights->columns[k]] /= 100;
            for (size_t col = 0; !meets_them && role != MOE_ROLE_DOWN && col < cols; col++)
                values[(size_t)weights->columns[k] * cols + col] *= 100;
        }
    }
    *matrix = MOE_INIT(moe_matrix, .format.element = MOE_F32, .rows = rows, .cols = cols,
                       .codes = {.data = weights->values[role],
                                 .type = MOE_F32,
                                 .row_stride_bytes = (int64_t)(cols * sizeof(float)),
                                 .col_stride_bytes = sizeof(float)});
    return MOE_OK;
}

/* `count` channels, `step` apart, are 10,000 times the median: of the input, or of the activation. */
static moe_status try_outliers(moe_device *device, const char *format, moe_layer_config config, moe_role role,
                               uint32_t count, uint32_t step, moe_error *error)
{
    sample s;
    config.flags |= MOE_LAYER_QUANTIZE;
    config.num_experts = config.top_k = 1;
    config.hidden_size = role == MOE_ROLE_DOWN ? 128 : 2048;
    config.intermediate_size = role == MOE_ROLE_DOWN ? 2048 : 128;
    sample_open(&s, format, 4, config);
    masked_weights masked = {.layer = &s, .role = role, .count = count};
    for (uint32_t k = 0; k < count; k++) {
        masked.columns[k] = 5 + k * step;
        /* The last token is ordinary. */
        for (size_t t = 0; role != MOE_ROLE_DOWN && t < 3; t++)
            s.tokens.input[t * config.hidden_size + masked.columns[k]] =
                (k + t) % 2 ? 6744 : -6000.0F / (float)(1 + k % 7);
    }
    round_to(s.config.dtype, s.tokens.input, values_of(&s));
    s.weights = MOE_INIT(moe_weights, .context = &masked, .get = get_masked);
    const double tolerance = tolerance_for(&s.config, 0);
    double distance = 0;
    const moe_status status = measure_error(device, &s, tolerance, &distance, error);
    if (status != MOE_OK)
        report(error, status, "%s, %u outliers for role %d: %s", format, count, (int)role, error->message);
    for (size_t i = 0; i < MOE_COUNT_OF(masked.values); i++)
        free(masked.values[i]);
    sample_close(&s);
    return status;
}

static moe_status outliers_cost_no_precision(moe_device *device, moe_error *error)
{
    static const char *const formats[] = {"int4-g128", "mxfp4", "nvfp4", "int8-channel"};
    const moe_layer_config f32 = {.flags = MOE_LAYER_KEEP_INPUTS};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        MOE_TRY(try_outliers(device, formats[i], f32, MOE_ROLE_UP, 4, 501, error));
        MOE_TRY(try_outliers(device, formats[i], f32, MOE_ROLE_DOWN, 4, 501, error));
    }
    MOE_TRY(try_outliers(device, "int4-g128", f32, MOE_ROLE_UP, 20, 1, error));
    MOE_TRY(try_outliers(device, "int4-g32", f32, MOE_ROLE_UP, MOST_OUTLIERS, 49, error));
    MOE_TRY(try_outliers(device, "int4-g32", (moe_layer_config){.dtype = MOE_BF16}, MOE_ROLE_UP, 4, 501, error));
    return try_outliers(device, "mxfp4", (moe_layer_config){.flags = MOE_LAYER_ALLOW_INT8_INPUTS}, MOE_ROLE_UP, 4, 501,
                        error);
}

/* Here the outliers' own weights count, so each must meet the right code, scale and zero point. */
static moe_status outliers_meet_their_weights(moe_device *device, moe_error *error)
{
    static const char *const formats[] = {"int4-g32", "int8-channel", "mxfp4", "nvfp4"};
    moe_status status = MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(formats) && status == MOE_OK; i++) {
        sample s;
        sample_open(&s, formats[i], 9, small_layer);
        s.formats.up.flags |= moe_is_integer(s.formats.up.element) ? MOE_FORMAT_ZERO_POINTS : 0;
        s.formats.gate.flags |= i == 0 ? MOE_FORMAT_GROUP_MAP : 0;
        for (size_t k = 0; k < values_of(&s); k += 29)
            s.tokens.input[k] *= 300;
        double distance = 0;
        status = measure_error(device, &s, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS, &distance, error);
        sample_close(&s);
    }
    return status;
}

/* The activations are near 1e-33, and their products with the weights are not all normal numbers. */
static moe_status tiny_inputs_keep_their_precision(moe_device *device, moe_error *error)
{
    static const char *const formats[] = {"int4-g32", "mxfp4", "fp8-block", "f32"};
    moe_status status = MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(formats) && status == MOE_OK; i++) {
        sample s;
        sample_open(&s, formats[i], 3, small_layer);
        for (size_t k = 0; k < values_of(&s); k++)
            s.tokens.input[k] *= 5e-17F;
        double distance = 0;
        status = measure_error(device, &s, MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS, &distance, error);
        sample_close(&s);
    }
    return status;
}

/* Only some CPUs are slow over subnormal numbers, so this looks for the numbers rather than for the time. */
static moe_status no_subnormal_is_computed(moe_device *device, moe_error *error)
{
    sample s;
    sample_open(&s, "f32", 3, small_layer);
    for (size_t k = 0; k < values_of(&s); k++)
        s.tokens.input[k] *= 1e-20F;
    double distance = 0;
    const moe_status status = measure_error(device, &s, 1, &distance, error);
    size_t ours = 0, exact = 0;
    for (size_t k = 0; k < values_of(&s); k++) {
        ours += s.output[k] != 0;
        exact += fpclassify(s.other[k]) == FP_SUBNORMAL;
    }
    const size_t count = values_of(&s);
    sample_close(&s);
    MOE_TRY(status);
    EXPECT(exact > count / 2 && ours == 0, "%zu outputs are subnormal, and %zu are not flushed", exact, ours);
    return MOE_OK;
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

static moe_status weights_keep_their_size(moe_device *device, moe_error *error)
{
    static const char *const names[] = {"int4-g128", "int4-g32", "int4-channel", "int8-channel", "fp8-block", "mxfp8",
                                        "mxfp4",     "nvfp4",    "bf16",         "f16",          "f32"};
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++) {
        moe_format format;
        MOE_TRY(moe_format_from_name(names[i], &format, error));
        format.flags |= moe_is_integer(format.element) ? MOE_FORMAT_ZERO_POINTS : 0;
        const moe_expert_format formats = {format, format, format};
        const moe_layer_config config =
            MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = 2048, .intermediate_size = 768,
                     .num_experts = 128, .top_k = 8, .num_formats = 1, .formats = &formats);
        moe_plan *plan = NULL;
        MOE_TRY(plan_or_fail(device, &config, "cpu", &plan, error));
        const double ratio =
            (double)moe_plan_get_info(plan)->peak_bytes / (double)moe_plan_get_info(plan)->stored_bytes;
        moe_plan_free(plan);
        EXPECT(ratio >= 1 && ratio <= 1.04, "%s takes %.3f times its stored size", names[i], ratio);
    }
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
};
const size_t num_cpu_checks = MOE_COUNT_OF(cpu_checks);
