/* Fused SiLU, multiply and quantize, step by step as moe/ops.h gives them. */
#include "base/silu_quantize.h"
#include "reference.h"

static float rounded(moe_dtype type, double value)
{
    return moe_half_decode(type, moe_half_encode(type, (float)value));
}

/* Returns the scale. */
static float quantize_group(const moe_silu_quantize_config *config, const moe_op_args *args, uint64_t token,
                            uint32_t group)
{
    const uint32_t first = group * config->group_size;
    const uint32_t count = MOE_MIN(config->group_size, config->width - first);
    float values[MOE_SILU_LARGEST_GROUP];
    float largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        const double gate = moe_load_float(config->dtype, args->input, 2 * token * config->width + first + i);
        const double up = moe_load_float(config->dtype, args->input, (2 * token + 1) * config->width + first + i);
        values[i] = rounded(config->dtype, rounded(config->dtype, gate / (1 + exp(-gate))) * up);
        largest = fmaxf(largest, fabsf(values[i]));
    }
    const float scale = moe_silu_scale(config, largest);
    uint8_t *codes = (uint8_t *)args->output + token * config->width + first;
    for (uint32_t i = 0; i < count; i++)
        codes[i] = moe_fp8_e4m3_encode(values[i] * (1 / scale));
    return scale;
}

static void run_silu_quantize(const reference_op *op, const moe_op_args *args)
{
    const moe_silu_quantize_config *config = op->config->silu_quantize;
    memset(args->output_scales, 0, moe_silu_scale_bytes(config, args->num_tokens));
    for (uint32_t token = 0; token < args->num_tokens; token++) {
        for (uint32_t group = 0; group < moe_silu_groups(config); group++)
            moe_silu_store_scale(config, args->output_scales,
                                 moe_silu_scale_index(config, args->num_tokens, token, group),
                                 quantize_group(config, args, token, group));
    }
}

const op_kind silu_quantize_kind = {.run = run_silu_quantize};
