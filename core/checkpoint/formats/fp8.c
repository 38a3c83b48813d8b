/* quant_method "fp8", by block as DeepSeek and Qwen publish it or by tensor, and "mxfp8". The routed experts
 * of such a model may be in FP4. */
#include "checkpoint/formats/formats.h"

#define EXPERT_TYPE_KEYS "store_dtype|expert_dtype"

static void view(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    const bool by_tensor = matrix->format.block_cols == MOE_WHOLE;
    moe_view_scaled_weight(module, by_tensor ? MOE_SCALE_PARTS : "weight_scale_inv|" MOE_SCALE_PARTS, matrix);
    moe_view_input_scale(module, "input_scale|activation_scale|qscale_act", matrix);
}

static void read_mxfp4_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)config;
    (void)context;
    scheme->format = (moe_format){.element = MOE_FP4_E2M1, .scale_type = MOE_E8M0, .block_rows = 1, .block_cols = 32};
    scheme->view = view;
}

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)context;
    const moe_json block = moe_json_get(config, "weight_block_size");
    const moe_json scale_format = moe_json_get(config, "scale_fmt");
    const moe_json activations = moe_json_get(config, "activation_scheme");
    moe_json_expect(moe_json_get(config, "fmt"), "e4m3|e4m3fn|float8_e4m3fn");
    moe_json_expect(moe_json_get(config, EXPERT_TYPE_KEYS), "fp8|fp4|mxfp4");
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

void moe_read_fp8(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    moe_exclude_as_transformers(rules, moe_json_get(config, "ignored_layers"));
    moe_exclude_as_transformers(rules, moe_json_get(config, "modules_to_not_convert"));
    const size_t exclusions = rules->count;
    rules->otherwise = rules->usual = moe_rules_scheme(rules, config, read_scheme, NULL);
    moe_add_modelopt_overlay(rules, declared, rules->usual);
    const moe_json expert_type = moe_json_get(config, EXPERT_TYPE_KEYS);
    if (expert_type.value ? moe_json_is(expert_type, "fp4|mxfp4") : declared->expert_type == MOE_FP4_E2M1)
        moe_rules_add(rules, config, MOE_MATCH_NAME, "experts",
                      moe_rules_scheme(rules, config, read_mxfp4_scheme, NULL));
    /* What a label says of the experts may be left over from another export. */
    rules->rival = rules->count > exclusions || rules->otherwise != rules->usual ? rules->usual : NULL;
}
