/* Inputs as a matrix's format declares them: rounded to FP8 codes, and multiplied by their scales again. */
#include "common/fp8_inputs.h"
#include "reference.h"

static float scale_of(const matrix *m, const lanes *group, uint32_t cols, uint32_t lane)
{
    if (m->format->flags & MOE_FORMAT_STATIC_INPUT)
        return m->input_scale;
    float largest = 0;
    for (uint32_t col = 0; col < cols; col++)
        largest = fmaxf(largest, fabsf((float)group[col][lane]));
    const float scale = moe_fp8_scale(largest);
    return m->format->input_scale_type == MOE_E8M0 ? moe_next_power_of_two(scale) : scale;
}

void quantize_inputs(const moe_op_config *config, const matrix *m, lanes *inputs, uint32_t count)
{
    if (!(config->needs & MOE_NEEDS_QUANTIZED_INPUTS) || !m->format->input_element)
        return;
    const uint32_t group_cols = MOE_MIN(moe_input_group(m->format), m->cols);
    for (uint32_t first = 0; first < m->cols; first += group_cols) {
        lanes *group = inputs + first;
        const uint32_t cols = MOE_MIN(group_cols, m->cols - first);
        for (uint32_t lane = 0; lane < count; lane++) {
            const float scale = scale_of(m, (const lanes *)group, cols, lane);
            const float inverse = 1 / scale;
            for (uint32_t col = 0; col < cols; col++)
                group[col][lane] =
                    (double)moe_fp8_e4m3_decode(moe_fp8_e4m3_encode((float)group[col][lane] * inverse)) * scale;
        }
    }
}

const char *probe_inputs(const moe_op_config *config, const moe_format *format, moe_error *reason)
{
    if (!(config->needs & MOE_NEEDS_QUANTIZED_INPUTS) || !format->input_element || moe_declares_fp8_inputs(format))
        return NULL;
    char text[128];
    return reference_host->refuse(reason, "it quantizes inputs only to fp8_e4m3 with one level of scales, not as in %s",
                                  reference_host->format_describe(format, text, sizeof text));
}
