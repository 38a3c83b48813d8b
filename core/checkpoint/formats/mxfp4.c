/* quant_method "mxfp4", as gpt-oss is published. */
#include "checkpoint/quantization.h"

static void view(const moe_source *stacked, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    /* Outputs come first here, although the same model's 16-bit stacks are transposed. */
    moe_source source = *stacked;
    source.transposed = false;
    const moe_stored *blocks = moe_source_require(&source, "blocks");
    if (!blocks)
        return;
    /* The last axis holds the 16 bytes of a block. */
    moe_stored rows = *blocks;
    if (rows.rank >= 2 && rows.shape[rows.rank - 1] == 16 && rows.shape[rows.rank - 2] * 32 == source.cols)
        rows.shape[--rows.rank - 1] *= 16;
    moe_view_codes(&source, &rows, MOE_FP4_E2M1, MOE_PACK_COLS_8, MOE_ROWS_FIRST, matrix);
    moe_view_scales(&source, moe_source_require(&source, "scales"), MOE_ROWS_FIRST, matrix);
}

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)config;
    (void)context;
    scheme->format = (moe_format){.element = MOE_FP4_E2M1, .scale_type = MOE_E8M0, .block_rows = 1, .block_cols = 32};
    scheme->view = view;
}

void moe_read_mxfp4(moe_quantization *quantization, moe_json config)
{
    moe_rules *rules = &quantization->rules;
    moe_exclude_as_transformers(rules, moe_json_get(config, "modules_to_not_convert"));
    /* The method converts routed experts and nothing else. */
    rules->usual = moe_rules_scheme(rules, config, read_scheme, NULL);
    moe_rules_add(rules, config, MOE_MATCH_NAME, "experts", rules->usual);
}
