/* quant_method "mxfp4", as gpt-oss is published. */
#include "checkpoint/formats/formats.h"

static void view(const moe_module *stacked, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    /* Outputs come first here, although the same model's 16-bit stacks are transposed. */
    moe_module module = *stacked;
    module.transposed = false;
    const moe_file_tensor *blocks = moe_module_require(&module, "blocks");
    if (!blocks)
        return;
    /* The last axis holds the 16 bytes of a block. */
    moe_file_tensor rows = *blocks;
    if (rows.rank >= 2 && rows.shape[rows.rank - 1] == 16 && rows.shape[rows.rank - 2] * 32 == module.cols)
        rows.shape[--rows.rank - 1] *= 16;
    moe_view_codes(&module, &rows, MOE_FP4_E2M1, MOE_PACK_COLS_8, MOE_ROWS_FIRST, matrix);
    moe_view_scales(&module, moe_module_require(&module, "scales"), MOE_ROWS_FIRST, matrix);
}

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)config;
    (void)context;
    scheme->format = (moe_format){.element = MOE_FP4_E2M1, .scale_type = MOE_E8M0, .block_rows = 1, .block_cols = 32};
    scheme->view = view;
}

void moe_read_mxfp4(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    moe_exclude_as_transformers(rules, moe_json_get(config, "modules_to_not_convert"));
    /* The method converts routed experts and nothing else. */
    rules->usual = moe_rules_scheme(rules, config, read_scheme, NULL);
    moe_rules_add(rules, config, MOE_MATCH_NAME, "experts", rules->usual);
}
