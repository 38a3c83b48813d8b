/* AWQ in its GEMM layout, as AutoAWQ, GPTQModel and Quark write it. */
#include "checkpoint/formats/formats.h"

#include <fnmatch.h>

enum {
    SIGNED_CODES = 1 << 0, /* Quark's, when it has no zero points */
    PLAIN_ORDER = 1 << 1   /* Quark's, with pack_method "order" */
};

void moe_view_awq(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    const moe_dtype type = layout & SIGNED_CODES ? MOE_INT4 : MOE_UINT4;
    const moe_packing packing = layout & PLAIN_ORDER ? MOE_PACK_ROWS_32 : MOE_PACK_ROWS_32_AWQ;
    moe_view_codes(module, moe_module_require(module, "qweight"), type, packing, MOE_COLS_FIRST, matrix);
    moe_view_scales(module, moe_module_require(module, "scales"), MOE_COLS_FIRST, matrix);
    /* Unsigned codes mean nothing without their zeros, whatever the config says of symmetry. */
    const moe_file_tensor *zeros =
        layout & SIGNED_CODES ? moe_module_find(module, "qzeros") : moe_module_require(module, "qzeros");
    moe_view_zeros(module, zeros, type, packing, MOE_COLS_FIRST, matrix);
}

static void read_scheme(moe_json overrides, const void *context, moe_scheme *scheme)
{
    const moe_json model = ((const moe_declaration *)context)->config;
    const moe_json bits = moe_setting(overrides, model, "bits|w_bit");
    const moe_json pack_method = moe_setting(overrides, model, "pack_method");
    moe_json_expect(moe_setting(overrides, model, "version"), "gemm");
    moe_json_expect(moe_setting(overrides, model, "format"), "gemm");
    moe_json_expect(moe_setting(overrides, model, "checkpoint_format"), "gemm");
    moe_json_expect(pack_method, "reorder|order");
    const moe_json backend = moe_setting(overrides, model, "backend");
    if (moe_json_is(backend, "llm-awq|llm_awq"))
        moe_json_refuse(backend, "only AutoAWQ's GEMM layout is supported");
    if (moe_read_integer_bits(bits) != MOE_INT4)
        moe_json_refuse(bits, "AWQ is supported with 4 bits only");

    const bool has_zeros = moe_json_flag(moe_setting(overrides, model, "zero_point"),
                                         !moe_json_flag(moe_setting(overrides, model, "sym"), false));
    scheme->format = (moe_format){
        .element = MOE_INT4,
        .scale_type = MOE_F16,
        .block_rows = 1,
        .block_cols = moe_read_group_size(moe_setting(overrides, model, "group_size|q_group_size")),
        .flags = has_zeros ? MOE_FORMAT_ZERO_POINTS : 0,
    };
    scheme->layout =
        (pack_method.value && !has_zeros ? SIGNED_CODES : 0) | (moe_json_is(pack_method, "order") ? PLAIN_ORDER : 0);
    scheme->view = moe_view_awq;
}

void moe_exclude_as_awq(moe_rules *rules, moe_json list)
{
    rules->match_components = true;
    for (size_t i = 0; i < moe_json_length(list); i++) {
        const moe_json entry = moe_json_at(list, i);
        const char *text = moe_json_text(entry, "");
        /* Entries are substrings. But one that ends in "gate" is meant for the router and not for gate_proj, and one
         * that ends in "proj" can be looked up, which keeps long lists of full names cheap. */
        const bool whole = !text[0] || fnmatch("*gate", text, 0) == 0 || fnmatch("*layers.*_proj", text, 0) == 0;
        moe_rules_add(rules, entry, whole ? MOE_MATCH_NAME : MOE_MATCH_SUBSTRING, text, NULL);
    }
}

void moe_read_awq(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    moe_exclude_as_awq(rules, moe_json_get(config, "modules_to_not_convert"));
    moe_add_dynamic_rules(rules, declared, read_scheme);
}
