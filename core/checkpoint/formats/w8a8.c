/* Plain 8-bit weights under the names of SGLang's converters and of FBGEMM: by row, or int8 by block. */
#include "checkpoint/formats/formats.h"

static void view(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    moe_view_scaled_weight(module, MOE_SCALE_PARTS, matrix);
}

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)context;
    const moe_json method = moe_json_get(config, "quant_method|method");
    moe_format *format = &scheme->format;
    *format = (moe_format){.element = moe_json_is(method, "w8a8_int8|blockwise_int8") ? MOE_INT8 : MOE_FP8_E4M3,
                           .scale_type = MOE_F32,
                           .block_rows = 1,
                           .block_cols = MOE_WHOLE};
    if (moe_json_is(method, "blockwise_int8"))
        moe_read_block(moe_json_get(config, "weight_block_size"), &format->block_rows, &format->block_cols);
    /* FBGEMM also caps the input's scale, which a format cannot declare. Its input stays as it is. */
    if (!moe_json_is(method, "fbgemm_fp8"))
        moe_input_like_weights(format, MOE_F32);
    scheme->view = view;
}

void moe_read_w8a8(moe_rules *rules, const moe_declaration *declared)
{
    moe_exclude_as_transformers(rules, moe_json_get(declared->config, "modules_to_not_convert|ignored_layers|ignore"));
    rules->otherwise = rules->usual = moe_rules_scheme(rules, declared->config, read_scheme, NULL);
}
