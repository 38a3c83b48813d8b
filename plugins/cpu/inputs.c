#include "inputs.h"

#include "base/fp8_inputs.h"
#include "memory.h"

enum {
    FIRST_SCALES_BYTES = 256 /* of a panel: those of a slab or more */
};

/* About what encoding a value takes, when it comes from another core's cache. */
static const double ENCODE_NS = 1;

/* One pair's values, wherever they are. */
typedef struct row {
    const void *array;
    moe_dtype type;
    uint64_t start;
    const int32_t *order;
    float multiplier;
} row;

static size_t value_bytes(moe_dtype type)
{
    return type == MOE_F32 ? 4 : 2;
}

void cpu_load_values(const cpu_op *op, moe_dtype type, const void *array, uint64_t index, uint32_t count, float *to)
{
    const uint32_t whole = count - count % CPU_PANEL_ROWS;
    op->kernels->widen(type, (const uint8_t *)array + index * value_bytes(type), to, whole);
    for (uint32_t i = whole; i < moe_round_up(count, CPU_PANEL_ROWS); i++)
        to[i] = i < count ? moe_load_float(type, array, index + i) : 0;
}

void cpu_store_values(const cpu_op *op, moe_dtype type, void *array, uint64_t index, uint32_t count, const float *from)
{
    const uint32_t whole = count - count % CPU_PANEL_ROWS;
    op->kernels->narrow(type, from, (uint8_t *)array + index * value_bytes(type), whole);
    for (uint32_t i = whole; i < count; i++)
        moe_store_float(type, array, index + i, from[i]);
}

uint64_t cpu_pair_bytes(uint32_t cols)
{
    /* Integers take at most 2.75 bytes for a column, and their outliers 1. The line is for the rest, and keeps rows of
     * floats from all falling in a few sets of the cache. */
    return moe_round_up(cols, CPU_PANEL_ROWS) * sizeof(float) + CPU_LINE_BYTES;
}

/* ---- FP8. The values go back to f32 at once, so this gives a GPU's numbers and saves no time. ---- */

static void decode_fp8(const moe_op_args *args, uint32_t token, uint32_t cols, float *restrict values)
{
    const uint8_t *codes = (const uint8_t *)args->input_codes + (uint64_t)token * cols;
    for (uint32_t first = 0; first < cols; first += MOE_FP8_CODE_GROUP) {
        const float scale =
            args->input_global_scale * moe_fp8_code_scale(args->input_scales, args->input_scale_layout,
                                                          args->num_tokens, cols, token, first / MOE_FP8_CODE_GROUP);
        for (size_t col = first; col < MOE_MIN(first + MOE_FP8_CODE_GROUP, cols); col++)
            values[col] = moe_fp8_e4m3_decode(codes[col]) * scale;
    }
}

/* Gate and up quantize their one input alike. */
static float stored_scale(const cpu_op *op, const cpu_projection *projection, uint32_t expert)
{
    if (projection == &op->down || !(op->gate.spec.format.flags & op->up.spec.format.flags & MOE_FORMAT_STATIC_INPUT))
        return cpu_matrix_of(projection, expert).input_scale;
    return fmaxf(cpu_matrix_of(&op->gate, expert).input_scale, cpu_matrix_of(&op->up, expert).input_scale);
}

static float dynamic_scale(const moe_format *format, const float *values, uint32_t count)
{
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    const float scale = moe_fp8_scale(largest);
    return format->input_scale_type == MOE_E8M0 ? moe_next_power_of_two(scale) : scale;
}

static void round_to_fp8(const cpu_inputs *inputs, uint32_t expert, float *values)
{
    const moe_format *format = &inputs->projection->spec.format;
    for (uint32_t left = inputs->projection->layout.cols, count = 0; left > 0; left -= count, values += count) {
        count = MOE_MIN(left, moe_input_group(format));
        const float scale = format->flags & MOE_FORMAT_STATIC_INPUT
                                ? stored_scale(inputs->op, inputs->projection, expert)
                                : dynamic_scale(format, values, count);
        const float inverse = 1 / scale;
        for (size_t i = 0; i < count; i++)
            values[i] = moe_fp8_e4m3_decode(moe_fp8_e4m3_encode(values[i] * inverse)) * scale;
    }
}

/* ---- Encoding ---- */

static float *floats_of(const cpu_inputs *inputs, uint32_t pair)
{
    return inputs->floats + pair * cpu_pair_bytes(inputs->projection->layout.cols) / sizeof(float);
}

static row open_row(const cpu_inputs *inputs, uint32_t expert, uint32_t pair)
{
    const cpu_projection *projection = inputs->projection;
    const uint32_t token = inputs->tokens ? inputs->tokens[pair] : pair;
    const row given = {.array = inputs->rows,
                       .type = inputs->type,
                       .start = token * inputs->stride,
                       .order = cpu_matrix_of(projection, expert).order,
                       .multiplier = inputs->multipliers ? inputs->multipliers[pair] : 1};
    if (!inputs->codes && !cpu_rounds_inputs(inputs->op->config, &projection->spec.format))
        return given;
    float *values = floats_of(inputs, pair);
    if (inputs->codes) {
        decode_fp8(inputs->codes, token, projection->layout.cols, values);
    } else {
        if (inputs->rows != inputs->floats)
            cpu_load_values(inputs->op, given.type, given.array, given.start, projection->layout.cols, values);
        round_to_fp8(inputs, expert, values);
    }
    return (row){.array = values, .type = MOE_F32, .order = given.order, .multiplier = given.multiplier};
}

/* `padded` of the matrix's columns, from `col` on. */
static void load_columns(const cpu_inputs *inputs, const row *from, uint32_t col, uint32_t padded, float *values)
{
    const uint32_t count = MOE_MIN(inputs->projection->layout.cols - col, padded);
    if (from->order) {
        for (uint32_t i = 0; i < padded; i++)
            values[i] = i < count ? moe_load_float(from->type, from->array, from->start + from->order[col + i]) : 0;
    } else {
        cpu_load_values(inputs->op, from->type, from->array, from->start + col, count, values);
    }
    const float multiplier = from->multiplier;
    for (uint32_t i = 0; multiplier != 1 && i < padded; i++)
        values[i] *= multiplier;
}

static bool is_tiny(const cpu_inputs *inputs, const row *from)
{
    int is_larger = 0;
    for (uint32_t col = 0; col < inputs->projection->layout.cols && !is_larger; col += CPU_PANEL_ROWS) {
        float values[CPU_PANEL_ROWS];
        load_columns(inputs, from, col, CPU_PANEL_ROWS, values);
        for (size_t i = 0; i < CPU_PANEL_ROWS; i++)
            is_larger |= fabsf(values[i]) >= CPU_TINY;
    }
    return !is_larger;
}

static void encode_pair(const cpu_inputs *inputs, const cpu_batch *batch, uint32_t pair)
{
    const cpu_layout *layout = &inputs->projection->layout;
    const uint32_t token = pair - batch->first_pair;
    const row from = open_row(inputs, batch->expert, pair);
    const bool is_raised = is_tiny(inputs, &from);
    const cpu_records records = cpu_batch_records(inputs, batch);
    records.headers[token] = (cpu_row_header){.is_raised = is_raised};
    /* Activations need no copy: they are ours to change, and every activation keeps the zeros of their padding. */
    const bool is_in_place = inputs->rows == inputs->floats && !inputs->codes && !from.order;

    /* Spans are of even length, since a short one would say little about what is an outlier. */
    const uint64_t spans = 1 + (layout->padded_cols - 1) / CPU_SPAN_COLS;
    const uint32_t step = MOE_MAX(layout->input.block_cols, (uint32_t)CPU_PANEL_ROWS);
    const uint32_t span_cols = (uint32_t)moe_round_up(moe_ceil_div(layout->padded_cols, spans), step);
    for (uint32_t col = 0; col < layout->padded_cols; col += span_cols) {
        _Alignas(CPU_LINE_BYTES) float copy[CPU_SPAN_COLS];
        float *values = is_in_place ? floats_of(inputs, pair) + col : copy;
        const uint32_t count = MOE_MIN(layout->padded_cols - col, span_cols);
        if (!is_in_place)
            load_columns(inputs, &from, col, count, values);
        for (uint32_t i = 0; is_raised && i < count; i++)
            values[i] *= CPU_TINY_GAIN;
        inputs->op->kernels->encode(&layout->input, values, col, count, &records, token);
    }
}

void cpu_encode_batch(const cpu_inputs *inputs, const cpu_batch *batch)
{
    for (uint32_t token = 0; token < batch->tokens; token++)
        encode_pair(inputs, batch, batch->first_pair + token);
}

static void encode_pairs(const void *context, uint64_t first, uint64_t end)
{
    const cpu_inputs *inputs = context;
    const cpu_batch *batch = cpu_batch_of(inputs->batches, (uint32_t)first);
    for (uint32_t pair = (uint32_t)first; pair < end; pair++) {
        batch += pair == batch->first_pair + batch->tokens;
        encode_pair(inputs, batch, pair);
    }
}

void cpu_encode_inputs(const cpu_inputs *inputs)
{
    const uint32_t pairs = inputs->are_alike ? MOE_MIN(inputs->batches->pairs, 1) : inputs->batches->pairs;
    cpu_run_job(inputs->op, &(cpu_job){.task = encode_pairs,
                                       .context = inputs,
                                       .count = pairs,
                                       .nanoseconds = ENCODE_NS * pairs * inputs->projection->layout.cols,
                                       .flush_subnormals = true});
}

const uint8_t *cpu_panel_codes(const cpu_inputs *inputs, const cpu_batch *batch, uint32_t panel)
{
    return cpu_panel_of(inputs->projection, batch->expert, panel).codes;
}

const uint8_t *cpu_codes_after(const cpu_inputs *inputs, cpu_panels panels, uint32_t panel, cpu_panels next)
{
    if (panel + 1 < panels.end)
        return cpu_panel_codes(inputs, panels.batch, panel + 1);
    if (!next.batch)
        return NULL;
    /* Kernels prefetch scales only within a matrix. */
    const cpu_panel following = cpu_panel_of(inputs->projection, next.batch->expert, next.first);
    for (size_t offset = 0; next.batch != panels.batch && offset < FIRST_SCALES_BYTES; offset += CPU_LINE_BYTES) {
        if (following.scales)
            __builtin_prefetch(following.scales + offset);
        if (following.zeros)
            __builtin_prefetch(following.zeros + offset);
    }
    return following.codes;
}

void cpu_multiply(const cpu_inputs *inputs, const cpu_batch *batch, uint32_t panel, const uint8_t *following,
                  float *sums)
{
    const cpu_records records = cpu_batch_records(inputs, batch);
    cpu_panel weights = cpu_panel_of(inputs->projection, batch->expert, panel);
    weights.following = following;
    inputs->op->kernels->multiply(&inputs->projection->layout, &weights, &records, sums);
}
