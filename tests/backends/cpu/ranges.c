#include "ranges.h"

#include "base/blocks.h"
#include "sample.h"
#include "verify/random_blocks.h"

/* Every code of every matrix is the one in `context`, and every scale is 1. */
typedef struct uniform_weights {
    const sample *layer;
    uint8_t code_byte;
    uint8_t blocks[MOE_MAX_BLOCK_COLS]; /* room for a row of a block type */
} uniform_weights;

static moe_status get_uniform(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    static const float one = 1;
    const uniform_weights *weights = context;
    const moe_weights *random = &weights->layer->random_weights;
    MOE_TRY(random->get(random->context, role, expert, matrix, error));
    const moe_dtype element = matrix->format.element;
    const moe_block_info info = moe_block_describe(element);
    if (info.cols) {
        matrix->codes = (moe_array){.data = weights->blocks, .col_stride_bytes = info.bytes, .type = element};
        return MOE_OK;
    }
    matrix->codes = (moe_array){.data = &weights->code_byte,
                                .type = moe_is_low_bit(element) ? MOE_INT8 : element,
                                .packing = moe_dtype_bits(element) == 4 ? MOE_PACK_COLS_8 : MOE_PACK_NONE};
    matrix->scales = (moe_array){.data = &one, .type = MOE_F32};
    return MOE_OK;
}

/* The largest codes times inputs whose bytes are the largest, all of one sign, fill the kernels' 16-bit sums. */
moe_status sums_do_not_overflow(moe_device *device, moe_error *error)
{
    static const struct {
        const char *format;
        uint8_t code_byte;
    } extremes[] = {{"int4-g32", 0x77},     {"mxfp4", 0x77},   {"nvfp4", 0x77},   {"int8-channel", 0x7f},
                    {"int8-channel", 0x80}, {"int5-g128", 15}, {"int6-g128", 31}, {"q6_k", 0xff},
                    {"iq2_xxs", 0x00},      {"iq3_xxs", 0x00}, {"iq4_xs", 0xff}};
    static const float fills[] = {1, -1, (127 * 256 - 128) / (127 * 256 + 127.0F)};
    moe_status status = MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(extremes) * 2 && status == MOE_OK; i++) {
        moe_layer_config config = small_layer;
        config.flags = i % 2 ? MOE_LAYER_ALLOW_INT8_INPUTS : 0;
        config.activation.alpha = 1e-9F; /* keeps sums of either sign from vanishing in the activation */
        config.hidden_size = config.intermediate_size = MOE_MAX_BLOCK_COLS;
        config.num_experts = config.top_k = 1;
        sample s;
        sample_open(&s, extremes[i / 2].format, MOE_COUNT_OF(fills), config);
        uniform_weights uniform = {.layer = &s, .code_byte = extremes[i / 2].code_byte};
        memset(uniform.blocks, uniform.code_byte, sizeof uniform.blocks);
        if (moe_is_block_type(s.formats.up.element))
            moe_set_block_units(s.formats.up.element, uniform.blocks, 0x1p-8F, 0);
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
moe_status nans_are_not_hidden(moe_device *device, moe_error *error)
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
    uniform_weights uniform = {.layer = &s, .code_byte = 0xff};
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

moe_status outliers_cost_no_precision(moe_device *device, moe_error *error)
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
    MOE_TRY(try_outliers(device, "int8-channel", (moe_layer_config){.dtype = MOE_F16}, MOE_ROLE_UP, 4, 501, error));
    return try_outliers(device, "mxfp4", (moe_layer_config){.flags = MOE_LAYER_ALLOW_INT8_INPUTS}, MOE_ROLE_UP, 4, 501,
                        error);
}

/* Here the outliers' own weights count, so each must meet the right code, scale and zero point. */
moe_status outliers_meet_their_weights(moe_device *device, moe_error *error)
{
    static const char *const formats[] = {"int4-g32", "int8-channel", "mxfp4",  "nvfp4",  "int3-g128", "q4_k", "q2_k",
                                          "q5_1",     "q8_0",         "iq4_xs", "iq2_xs", "iq3_s",     "tq1_0"};
    moe_layer_config config = small_layer;
    moe_status status = MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(formats) && status == MOE_OK; i++) {
        sample s;
        config.hidden_size = i < 5 ? small_layer.hidden_size : 2 * MOE_MAX_BLOCK_COLS;
        config.intermediate_size = i < 5 ? small_layer.intermediate_size : MOE_MAX_BLOCK_COLS;
        config.num_experts = config.top_k = i < 5 ? small_layer.top_k : 1;
        sample_open(&s, formats[i], i < 5 ? 9 : 1 + i % 2 * 3, config);
        s.formats.up.flags |= moe_integer_bits(s.formats.up.element) ? MOE_FORMAT_ZERO_POINTS : 0;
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
moe_status tiny_inputs_keep_their_precision(moe_device *device, moe_error *error)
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
moe_status no_subnormal_is_computed(moe_device *device, moe_error *error)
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
