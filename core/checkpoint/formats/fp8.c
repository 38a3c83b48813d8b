/* quant_method "fp8", by block as DeepSeek and Qwen publish it or by tensor, and "mxfp8". */
#include "checkpoint/quantization.h"

static void view(const moe_source *source, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    /* Despite its name, weight_scale_inv multiplies. */
    const bool by_tensor = matrix->format.block_cols == MOE_WHOLE;
    moe_view_scaled_weight(source, by_tensor ? "weight_scale|weight_scale_inv" : "weight_scale_inv|weight_scale",
                           matrix);
    moe_view_input_scale(source, "input_scale|activation_scale", false, matrix);
}

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)context;
    const moe_json block = moe_json_get(config, "weight_block_size");
    const moe_json scale_format = moe_json_get(config, "scale_fmt");
    const moe_json activations = moe_json_get(config, "activation_scheme");
    moe_json_expect(moe_json_get(config, "fmt"), "e4m3|e4m3fn|float8_e4m3fn");
    moe_json_expect(moe_json_get(config, "expert_dtype"), "fp8");
    moe_json_expect(scale_format, "float|float32|ue8m0");
    moe_json_expect(activations, "dynamic|static");

    moe_format *format = &scheme->format;
    const bool is_mx = moe_json_is(moe_json_get(config, "quant_method"), "mxfp8");
    *format = (moe_format){
        .element = MOE_FP8_E4M3,
        .scale_type = is_mx || moe_json_is(scale_format, "ue8m0") ? MOE_E8M0 : MOE_F32,
        .block_rows = is_mx ? 1 : MOE_WHOLE,
        .block_cols = is_mx ? 32 : MOE_WHOLE,
    };
    if (block.value)
        moe_read_block(block, &format->block_rows, &format->block_cols);
    if (moe_json_is(activations, "static"))
        moe_input_from(format, &moe_fp8_by_tensor, true);
    else
        moe_input_like_weights(format, format->scale_type);
    scheme->view = view;
}

void moe_read_fp8(moe_quantization *quantization, moe_json config)
{
    moe_rules *rules = &quantization->rules;
    moe_exclude_as_transformers(rules, moe_json_get(config, "ignored_layers"));
    moe_exclude_as_transformers(rules, moe_json_get(config, "modules_to_not_convert"));
    rules->otherwise = rules->usual = moe_rules_scheme(rules, config, read_scheme, NULL);
}
