#include "compare.h"

#include "call.h"

#include <math.h>
#include <stdlib.h>

/* One row has fewer terms to average over than the whole, so its error scatters more. */
static const double row_allowance = 3;

/* The experts that a batch uses, renumbered from 0. */
typedef struct excerpt {
    const moe_weights *whole;
    uint32_t *original; /* by new number */
    moe_expert_format *formats;
    int32_t *ids;
} excerpt;

static moe_status get_from_excerpt(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    const excerpt *part = context;
    uint32_t original = role <= MOE_ROLE_DOWN ? part->original[expert] : expert;
    return part->whole->get(part->whole->context, role, original, matrix, error);
}

/* Changes the config and the batch to match. */
static void take_excerpt(excerpt *part, moe_layer_config *config, batch *tokens)
{
    size_t slots = (size_t)tokens->tokens * tokens->top_k;
    part->original = allocate(config->num_experts, sizeof *part->original);
    part->formats = allocate(config->num_experts, sizeof *part->formats);
    part->ids = allocate(slots, sizeof *part->ids);
    uint32_t used = 0;
    for (size_t slot = 0; slot < slots; slot++) {
        uint32_t id = (uint32_t)tokens->ids[slot];
        uint32_t number = 0;
        while (number < used && part->original[number] != id)
            number++;
        if (number == used && id < config->num_experts)
            part->original[used++] = id;
        part->ids[slot] = id < config->num_experts ? (int32_t)number : -1;
    }
    used = MOE_MAX(used, config->top_k); /* a config needs that many; the rest repeat expert 0 */
    for (uint32_t number = 0; number < used; number++)
        part->formats[number] = config->formats[part->original[number] % config->num_formats];
    config->num_experts = config->num_formats = tokens->num_experts = used;
    config->formats = part->formats;
    config->router = NULL;
    tokens->ids = part->ids;
}

moe_status reference_output(moe_device *cpu, const moe_layer_config *config, const moe_weights *weights,
                            const batch *tokens, const moe_prepare_options *options, float *output, moe_error *error)
{
    moe_layer_config exact = rank_config(config, 1, 1, 0);
    batch exact_tokens = *tokens;
    exact.dtype = exact_tokens.dtype = MOE_F32;
    exact.flags |= MOE_LAYER_KEEP_SHARED_APART; /* so that fusion is held to something other than itself */
    exact.max_tokens = 0;
    excerpt part = {.whole = weights};
    moe_weights source = *weights;
    if (tokens->ids) {
        take_excerpt(&part, &exact, &exact_tokens);
        source = MOE_INIT(moe_weights, .context = &part, .get = get_from_excerpt);
    }

    moe_layer *layer = NULL;
    moe_status status = prepare_on(cpu, &exact, "reference", &source, options, &layer, error);
    if (status == MOE_OK)
        status = call_once(cpu, layer, &exact_tokens, POISON_NAN, output, error);
    moe_layer_free(layer);
    free(part.original);
    free(part.formats);
    free(part.ids);
    return status;
}

static bool is_quantized(const moe_expert_format *format)
{
    return format->gate.scale_type || format->up.scale_type || format->down.scale_type;
}

/* Rounding to bf16 costs 0.0017 each time, and a layer may round its weights, its activation, each expert's output
 * and the sum. An int8 block costs 0.005, at the input of each product. f32 sums of 14336 terms stay under 1e-5.
 * Against quantized weights, f32 activations need only keep 16 bits, which costs a layer 5e-5. */
double tolerance_for(const moe_layer_config *config, const moe_device *device)
{
    /* A checkpoint that declares FP4 inputs has accepted their error. Only this device is given them. */
    if (config->formats[0].up.input_element == MOE_FP4_E2M1 && strcmp(moe_device_get_info(device)->arch, "gfx950") == 0)
        return 0.35;
    if (config->flags & MOE_LAYER_ALLOW_INT8_INPUTS)
        return 2e-2;
    if (config->dtype != MOE_F32)
        return 1e-2;
    bool quantized = config->shared && is_quantized(&config->shared->format);
    for (uint32_t i = 0; i < config->num_formats; i++)
        quantized |= is_quantized(&config->formats[i]);
    return quantized ? 1e-4 : 2e-5;
}

typedef struct distance {
    double error;
    double row_error; /* of the worst token */
    uint32_t row;
} distance;

static double relative(double squared_difference, double squared_size)
{
    return squared_difference == 0 ? 0 : sqrt(squared_difference / squared_size);
}

static distance measure_distance(const float *actual, const float *expected, uint32_t rows, uint32_t cols)
{
    double total_size = 0;
    for (size_t i = 0; i < (size_t)rows * cols; i++)
        total_size += (double)expected[i] * expected[i];

    distance result = {0};
    double total_difference = 0;
    for (uint32_t row = 0; row < rows; row++) {
        double difference = 0;
        double size = 0;
        for (size_t i = (size_t)row * cols; i < (size_t)(row + 1) * cols; i++) {
            double gap = (double)actual[i] - expected[i];
            difference += gap * gap;
            size += (double)expected[i] * expected[i];
        }
        total_difference += difference;
        /* A row whose terms cancel keeps their rounding errors, so it counts as a quarter of a typical row at least. */
        double row_error = relative(difference, fmax(size, total_size / rows / 16));
        if (!(row_error <= result.row_error) && !isnan(result.row_error)) {
            result.row_error = row_error;
            result.row = row;
        }
    }
    result.error = relative(total_difference, total_size);
    return result;
}

moe_status judge_output(const float *actual, const float *expected, const batch *tokens, double tolerance,
                        double *largest, moe_error *error)
{
    distance found = measure_distance(actual, expected, tokens->tokens, tokens->hidden_size);
    if (!(found.error <= *largest))
        *largest = found.error;
    if (found.error <= tolerance && found.row_error <= row_allowance * tolerance)
        return MOE_OK;
    return report(error, MOE_ERROR_DEVICE, "error %.3g (at most %g); worst row %u with %.3g (at most %g)", found.error,
                  tolerance, found.row, found.row_error, row_allowance * tolerance);
}
