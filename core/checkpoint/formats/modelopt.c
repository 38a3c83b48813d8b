/* NVIDIA's Model Optimizer, from hf_quant_config.json or from config.json. */
#include "checkpoint/formats/formats.h"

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
    {"FP8_BLOCK_SCALES", MOE_FP8_E4M3, MOE_F32, 128, 128, UNQUANTIZED},
    {"W8A16_FP8", MOE_FP8_E4M3, MOE_F32, MOE_WHOLE, MOE_WHOLE, UNQUANTIZED},
    {"MXFP8", MOE_FP8_E4M3, MOE_E8M0, 1, 32, BY_TOKEN},
    {"W8A16", MOE_INT8, MOE_F32, 1, MOE_WHOLE, UNQUANTIZED},
    {"INT8_PB_WO", MOE_INT8, MOE_F32, 1, 128, UNQUANTIZED},
};

static void view(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    (void)layout;
    /* The last of each list is Inkling's. It stores the input's largest magnitude, which FP4 in FP8 blocks scales to
     * this. */
    static const char input_parts[] = "input_scale|input_global_scale|weight.input_amax";
    static const float nvfp4_range = 6.0F * 448;
    moe_view_scaled_weight(module, MOE_SCALE_PARTS "|weight.scale", matrix);
    moe_view_global_scale(module, "weight_scale_2|weight_global_scale|weight.scale2", matrix);
    /* Weight-only recipes are exported under the same quant_algo, and only the tensors tell. */
    if ((matrix->format.flags & MOE_FORMAT_STATIC_INPUT) && !moe_module_find(module, input_parts))
        moe_keep_input(&matrix->format);
    moe_view_input_scale(module, input_parts, matrix);
    if (module->stack && moe_module_find(module, "weight.input_amax"))
        matrix->input_scale /= nvfp4_range;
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

/* `context` is the key that names the algorithm. */
static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    const moe_json name = moe_json_get(config, context);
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

/* hf_quant_config.json has one more level than config.json. */
static moe_json settings_of(moe_json file)
{
    const moe_json nested = moe_json_get(file, "quantization");
    return nested.value ? nested : file;
}

static bool is_mixed(moe_json config)
{
    return moe_json_is(moe_json_get(config, "quant_algo"), "MIXED_PRECISION");
}

/* `excluded` is the scheme of the modules that ModelOpt left alone. */
static void add_rules(moe_rules *rules, moe_json config, const moe_scheme *excluded)
{
    const moe_json exclusions = moe_json_get(config, "exclude_modules|ignore");
    if (!excluded)
        moe_rules_exclude(rules, exclusions);
    for (size_t i = 0; excluded && i < moe_json_length(exclusions); i++)
        moe_rules_add_any(rules, exclusions, moe_json_text(moe_json_at(exclusions, i), ""), excluded);
    if (!is_mixed(config)) {
        const moe_scheme *scheme = moe_rules_scheme(rules, config, read_scheme, "quant_algo");
        rules->otherwise = scheme ? scheme : excluded;
        return;
    }
    const moe_json layers = moe_json_required(moe_json_get(config, "quantized_layers"));
    for (moe_json_member member = {0}; moe_json_next(layers, &member);)
        moe_rules_add_any(rules, member.value, member.key,
                          moe_rules_scheme(rules, member.value, read_scheme, "quant_algo"));
}

void moe_read_modelopt(moe_rules *rules, const moe_declaration *declared)
{
    rules->match_components = true;
    rules->match_stacks = true;
    add_rules(rules, settings_of(declared->config), NULL);
    rules->usual = rules->otherwise;
    moe_add_rival(rules, settings_of(declared->other), read_scheme, "quant_algo");
}

void moe_add_modelopt_overlay(moe_rules *rules, const moe_declaration *declared, const moe_scheme *rest)
{
    const moe_json side = settings_of(declared->other);
    const moe_json config = moe_json_get(side, "quant_algo").value ? side : declared->config;
    const moe_json name = moe_json_get(config, "quant_algo");
    /* Beside the label "fp8", an FP8 algorithm only says the same again. */
    if (name.value && !moe_json_is(name, "FP8|FP8_PB_WO|FP8_BLOCK_SCALES|MXFP8"))
        add_rules(rules, config, rest);
    else if (moe_json_get(declared->config, "moe_quant_algo").value)
        moe_rules_add(rules, declared->config, MOE_MATCH_NAME, "experts",
                      moe_rules_scheme(rules, declared->config, read_scheme, "moe_quant_algo"));
}
