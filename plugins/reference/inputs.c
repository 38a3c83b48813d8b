/* Inputs as a matrix's format declares them: rounded to codes, and multiplied by their scales again. */
#include "base/block_inputs.h"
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

static void round_to_fp8(const matrix *m, lanes *group, uint32_t cols, uint32_t lane)
{
    const float scale = scale_of(m, (const lanes *)group, cols, lane);
    const float inverse = 1 / scale;
    for (uint32_t col = 0; col < cols; col++)
        group[col][lane] = (double)moe_fp8_e4m3_decode(moe_fp8_e4m3_encode((float)group[col][lane] * inverse)) * scale;
}

static void round_to_fp4(const matrix *m, lanes *block, uint32_t cols, uint32_t lane)
{
    const moe_block_kind kind = moe_block_inputs(m->format);
    float values[MOE_LARGEST_BLOCK];
    uint8_t codes[MOE_LARGEST_BLOCK];
    for (uint32_t col = 0; col < cols; col++)
        values[col] = (float)block[col][lane];
    const double scale = moe_block_scale(kind, moe_block_encode(kind, m->input_scale, values, cols, codes));
    for (uint32_t col = 0; col < cols; col++)
        block[col][lane] = moe_block_code(kind, codes, col) * scale * m->input_scale;
}

void quantize_inputs(const moe_op_config *config, const matrix *m, lanes *inputs, uint32_t count)
{
    if (!(config->needs & MOE_NEEDS_QUANTIZED_INPUTS) || !m->format->input_element)
        return;
    const uint32_t group_cols = MOE_MIN(moe_input_group(m->format), m->cols);
    for (uint32_t first = 0; first < m->cols; first += group_cols) {
        const uint32_t cols = MOE_MIN(group_cols, m->cols - first);
        for (uint32_t lane = 0; lane < count; lane++)
            (m->format->input_element == MOE_FP4_E2M1 ? round_to_fp4 : round_to_fp8)(m, inputs + first, cols, lane);
    }
}

static void decode_fp8_groups(const moe_op_args *args, uint32_t cols, uint32_t token, lanes *inputs, uint32_t lane)
{
    const uint8_t *codes = (const uint8_t *)args->input_codes + (uint64_t)token * cols;
    for (uint32_t col = 0; col < cols; col++) {
        const double scale = moe_fp8_code_scale(args->input_scales, args->input_scale_layout, args->num_tokens, cols,
                                                token, col / MOE_FP8_CODE_GROUP);
        inputs[col][lane] = moe_fp8_e4m3_decode(codes[col]) * scale * args->input_global_scale;
    }
}

void decode_input(const moe_op_args *args, const matrix *m, uint32_t token, lanes *inputs, uint32_t lane)
{
    if (moe_takes_fp8_codes(m->format)) {
        decode_fp8_groups(args, m->cols, token, inputs, lane);
        return;
    }
    const moe_block_kind kind = moe_block_inputs(m->format);
    const uint8_t *codes = (const uint8_t *)args->input_codes + (uint64_t)token * moe_block_row_bytes(kind, m->cols);
    for (uint32_t col = 0; col < m->cols; col++) {
        const uint64_t index = moe_scale_index(args->input_scale_layout, args->num_tokens,
                                               moe_block_count(kind, m->cols), token, col / moe_block_cols(kind));
        const double scale = moe_block_scale(kind, ((const uint8_t *)args->input_scales)[index]);
        inputs[col][lane] = moe_block_code(kind, codes, col) * scale * args->input_global_scale;
    }
}

double round_sum(const moe_op_config *config, const matrix *m, double input_scale, double sum)
{
    const double global_scales = m->global_scale * input_scale;
    if (!(config->needs & MOE_NEEDS_QUANTIZED_INPUTS) || !moe_rounds_sums(m->format) || global_scales == 0)
        return sum;
    /* Sums of so few bits are often ties. The step through f32 undoes the error of dividing, which would break them. */
    return moe_bf16_decode(moe_bf16_encode((float)(sum / global_scales))) * global_scales;
}

const char *probe_inputs(const moe_op_config *config, const moe_format *format, moe_error *reason)
{
    if (!(config->needs & MOE_NEEDS_QUANTIZED_INPUTS) || !format->input_element || moe_declares_fp8_inputs(format) ||
        moe_block_inputs(format))
        return NULL;
    char text[128];
    return reference_host->refuse(
        reason, "it quantizes inputs only to NVFP4, MXFP4, or fp8_e4m3 with one level of scales, not as in %s",
        reference_host->format_describe(format, text, sizeof text));
}
