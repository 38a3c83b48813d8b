/* NVIDIA's Model Optimizer, from hf_quant_config.json or from config.json. */
#include "checkpoint/quantization.h"

#include "base/numeric.h"
#include "moe/config.h"

typedef enum input_kind {
    UNQUANTIZED,
    BY_TOKEN,        /* in the weights' element and groups */
    BY_TOKEN_STATIC, /* the same, under a stored global scale */
    FP8_STATIC
} input_kind;

typedef struct algorithm {
    const char *name;
    moe_dtype element;
    moe_dtype scale_type;
    uint32_t block_rows;
    uint32_t block_cols; /* the default for group_size */
    input_kind input;
} algorithm;

static const algorithm algorithms[] = {
    {"NVFP4", MOE_FP4_E2M1, MOE_FP8_E4M3, 1, 16, BY_TOKEN_STATIC},
    {"W4A16_NVFP4", MOE_FP4_E2M1, MOE_FP8_E4M3, 1, 16, UNQUANTIZED},
    {"W4A8_NVFP4_FP8", MOE_FP4_E2M1, MOE_FP8_E4M3, 1, 32, FP8_STATIC},
    {"MXFP4", MOE_FP4_E2M1, MOE_E8M0, 1, 32, BY_TOKEN},
    {"W4A16_MXFP4", MOE_FP4_E2M1, MOE_E8M0, 1, 32, UNQUANTIZED},
    {"W4A8_MXFP4_FP8", MOE_FP4_E2M1, MOE_E8M0, 1, 32, FP8_STATIC},
    {"FP8", MOE_FP8_E4M3, MOE_F32, MOE_WHOLE, MOE_WHOLE, FP8_STATIC},
    {"FP8_PER_CHANNEL_PER_TOKEN", MOE_FP8_E4M3, MOE_F32, 1, MOE_WHOLE, BY_TOKEN},
    {"FP8_PB_WO", MOE_FP8_E4M3, MOE_F32, 128, 128, UNQUANTIZED},
    {"MXFP8", MOE_FP8_E4M3, MOE_E8M0, 1, 32, BY_TOKEN},
    {"W8A16", MOE_INT8, MOE_F32, 1, MOE_WHOLE, UNQUANTIZED},
};

static void view(const moe_source *source, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    moe_view_scaled_weight(source, "weight_scale", matrix);
    moe_view_global_scale(source, "weight_scale_2", false, matrix);
    /* Weight-only recipes are exported under the same quant_algo, and only the tensors tell. */
    if ((matrix->format.flags & MOE_FORMAT_STATIC_INPUT) && !moe_source_find(source, "input_scale"))
        moe_keep_input(&matrix->format);
    moe_view_input_scale(source, "input_scale", false, matrix);
}

static const algorithm *find_algorithm(moe_json name)
{
    moe_error cause = {"this algorithm is not supported (supported:"};
    for (size_t i = 0; i < MOE_COUNT_OF(algorithms); i++)
        if (moe_json_is(name, algorithms[i].name))
            return &algorithms[i];
    for (size_t i = 0; i < MOE_COUNT_OF(algorithms); i++)
        moe_append(&cause, " %s%s", algorithms[i].name, i + 1 < MOE_COUNT_OF(algorithms) ? "," : ")");
    moe_json_refuse(name, cause.message);
    return NULL;
}

/* config.json keeps the group size in a description after the manner of compressed-tensors. */
static moe_json find_group_size(moe_json config)
{
    const moe_json own = moe_json_get(config, "group_size");
    const moe_json group = moe_json_get(moe_json_get(config, "config_groups"), "group_0");
    return own.value ? own : moe_json_get(moe_json_get(group, "weights"), "group_size");
}

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    (void)context;
    const moe_json name = moe_json_get(config, "quant_algo");
    /* There is no algorithm if only the KV cache is quantized, but then there are no groups either. */
    if (moe_json_is_set(moe_json_get(config, "config_groups")))
        moe_json_required(name);
    const algorithm *known = name.value ? find_algorithm(name) : NULL;
    if (!known)
        return;
    moe_json_forbid(moe_json_get(config, "pre_quant_scale"), "scales on the input's channels");
    moe_json_forbid(moe_json_get(config, "has_zero_point"), "zero points");

    moe_format *format = &scheme->format;
    *format = (moe_format){.element = known->element,
                           .scale_type = known->scale_type,
                           .block_rows = known->block_rows,
                           .block_cols = known->block_cols,
                           .flags = known->scale_type == MOE_FP8_E4M3 ? MOE_FORMAT_GLOBAL_SCALE : 0};
    if (known->block_cols != MOE_WHOLE) {
        format->block_cols = (uint32_t)moe_json_integer(find_group_size(config), 1, MOE_MAX_WIDTH, known->block_cols);
        format->block_rows = known->block_rows == 1 ? 1 : format->block_cols;
    }
    if (known->input == FP8_STATIC)
        moe_input_from(format, &moe_fp8_by_tensor, true);
    else if (known->input != UNQUANTIZED)
        moe_input_like_weights(format, format->scale_type);
    format->flags |= known->input == BY_TOKEN_STATIC ? MOE_FORMAT_STATIC_INPUT : 0;
    scheme->view = view;
}

void moe_read_modelopt(moe_quantization *quantization, moe_json config)
{
    moe_rules *rules = &quantization->rules;
    const moe_json nested = moe_json_get(config, "quantization");
    if (nested.value)
        config = nested;
    rules->match_components = true;
    rules->match_stacks = true;

    moe_rules_exclude(rules, moe_json_get(config, "exclude_modules|ignore"));
    if (!moe_json_is(moe_json_get(config, "quant_algo"), "MIXED_PRECISION")) {
        rules->otherwise = rules->usual = moe_rules_scheme(rules, config, read_scheme, NULL);
        return;
    }
    const moe_json layers = moe_json_required(moe_json_get(config, "quantized_layers"));
    for (moe_json_member member = {0}; moe_json_next(layers, &member);)
        moe_rules_add_any(rules, member.value, member.key, moe_rules_scheme(rules, member.value, read_scheme, NULL));
}
