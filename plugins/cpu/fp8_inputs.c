/* Rounding inputs to FP8 as a checkpoint declares, for hosts that insist on it. The values go back to f32 at once, so
 * this gives a GPU's numbers and saves no time. */
#include "base/fp8_inputs.h"
#include "batches.h"

static float group_scale(const moe_format *format, float stored_scale, const float *values, uint32_t count)
{
    if (format->flags & MOE_FORMAT_STATIC_INPUT)
        return stored_scale;
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    const float scale = moe_fp8_scale(largest);
    return format->input_scale_type == MOE_E8M0 ? moe_next_power_of_two(scale) : scale;
}

static void round_row(const cpu_projection *projection, float stored_scale, float *values)
{
    const moe_format *format = &projection->spec.format;
    for (uint32_t left = projection->layout.cols, count = 0; left > 0; left -= count, values += count) {
        count = MOE_MIN(left, moe_input_group(format));
        const float scale = group_scale(format, stored_scale, values, count);
        const float inverse = 1 / scale;
        for (size_t i = 0; i < count; i++)
            values[i] = moe_fp8_e4m3_decode(moe_fp8_e4m3_encode(values[i] * inverse)) * scale;
    }
}

/* Gate and up quantize their one input alike. */
static float stored_scale(const cpu_op *op, const cpu_projection *projection, uint32_t expert)
{
    if (projection == &op->down || !(op->gate.spec.format.flags & op->up.spec.format.flags & MOE_FORMAT_STATIC_INPUT))
        return cpu_matrix_of(projection, expert).input_scale;
    return fmaxf(cpu_matrix_of(&op->gate, expert).input_scale, cpu_matrix_of(&op->up, expert).input_scale);
}

cpu_inputs cpu_round_inputs(const cpu_op *op, const cpu_projection *projection, const cpu_batches *batches,
                            const cpu_inputs *inputs)
{
    const uint32_t cols = projection->layout.cols;
    const uint64_t stride = moe_round_up(cols, CPU_PANEL_ROWS);
#pragma omp for schedule(dynamic)
    for (uint32_t i = 0; i < batches->count; i++) {
        const cpu_batch *batch = &batches->list[i];
        for (uint32_t pair = batch->first_pair; pair < batch->first_pair + batch->tokens; pair++) {
            float *values = inputs->rounded + pair * stride;
            if (inputs->rows != inputs->rounded)
                cpu_load_values(op, inputs->type, inputs->rows, cpu_row_start(inputs, pair), cols, values);
            round_row(projection, stored_scale(op, projection, batch->expert), values);
        }
    }
    return (cpu_inputs){.rows = inputs->rounded, .type = MOE_F32, .stride = stride, .multipliers = inputs->multipliers};
}
