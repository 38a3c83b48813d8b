/* AMD Quark's own format. What it exports as "awq" or "fp8" is read as those. */
#include "checkpoint/formats/formats.h"

#include "base/numeric.h"

#include <stdlib.h>

enum {
    UNSIGNED_CODES = 1 << 0,
    AWQ_ORDER = 1 << 1
};

/* Integers by group are stored with their inputs first, and 4-bit ones are packed along the last axis as stored. */
static void view_integers(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    const moe_format *format = &matrix->format;
    const bool by_group = format->block_cols != MOE_WHOLE;
    const moe_order order = by_group ? MOE_COLS_FIRST : MOE_ROWS_FIRST;
    moe_dtype type = layout & UNSIGNED_CODES ? MOE_UINT8 : MOE_INT8;
    moe_packing along_rows = MOE_PACK_NONE;
    moe_packing along_cols = MOE_PACK_NONE;
    if (format->element == MOE_INT4) {
        type = layout & UNSIGNED_CODES ? MOE_UINT4 : MOE_INT4;
        along_rows = layout & AWQ_ORDER ? MOE_PACK_ROWS_32_AWQ : MOE_PACK_ROWS_32;
        along_cols = layout & AWQ_ORDER ? MOE_PACK_COLS_32_AWQ : MOE_PACK_COLS_32;
    }
    moe_view_codes(module, moe_module_require(module, "weight"), type, by_group ? along_rows : along_cols, order,
                   matrix);
    moe_view_scales(module, moe_module_require(module, "weight_scale"), order, matrix);
    const moe_file_tensor *zeros = format->flags & MOE_FORMAT_ZERO_POINTS
                                       ? moe_module_require(module, "weight_zero_point")
                                       : moe_module_find(module, "weight_zero_point");
    moe_view_zeros(module, zeros, type, along_rows, order, matrix);
}

static void view(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    if (moe_is_integer(matrix->format.element))
        view_integers(module, layout, matrix);
    else
        moe_view_scaled_weight(module, MOE_SCALE_PARTS, matrix);
    moe_view_global_scale(module, "weight_scale_2", matrix);
    const bool input_has_blocks = matrix->format.input_block_cols != MOE_WHOLE;
    moe_view_input_scale(module, input_has_blocks ? "input_scale_2" : "input_scale", matrix);
}

static void read_blocks(moe_json spec, bool is_input, moe_format *format)
{
    const moe_json kind = moe_json_required(moe_json_get(spec, "qscheme"));
    const moe_json axis = moe_json_get(spec, "ch_axis");
    moe_json_expect(kind, "per_tensor|per_channel|per_group|per_block");
    format->block_rows = moe_json_is(kind, "per_tensor") ? MOE_WHOLE : 1;
    format->block_cols = MOE_WHOLE;
    if (moe_json_is(kind, "per_block")) {
        moe_read_block(moe_json_get(spec, "block_size"), &format->block_rows, &format->block_cols);
    } else if (moe_json_is(kind, "per_group")) {
        format->block_cols = moe_read_group_size(moe_json_get(spec, "group_size"));
        if (!is_input && llabs(moe_json_integer(axis, -8, 8, -1)) != 1)
            moe_json_refuse(axis, "groups must run along the inputs");
    } else if (moe_json_is(kind, "per_channel") && !is_input && moe_json_integer(axis, -8, 8, 0) % 2 != 0) {
        moe_json_refuse(axis, "a scale for each input channel is not supported");
    }
}

/* Two stages are NVFP4 if the second quantizes the first one's scales. Gives the first stage. */
static moe_json first_stage(moe_json spec, bool *has_second)
{
    *has_second = false;
    if (!moe_json_has_type(spec, json_type_array))
        return spec;
    const moe_json second = moe_json_at(spec, 1);
    *has_second = second.value != NULL;
    const bool is_nvfp4 = moe_json_length(spec) == 2 &&
                          moe_json_is(moe_json_get(moe_json_at(spec, 0), "dtype"), "fp4") &&
                          moe_json_is(moe_json_get(second, "dtype"), "fp8_e4m3") &&
                          moe_json_is(moe_json_get(second, "qscheme"), "per_tensor") &&
                          moe_json_flag(moe_json_get(second, "is_scale_quant"), false);
    if (*has_second && !is_nvfp4)
        moe_json_refuse(spec, "quantization in two stages is supported only as NVFP4");
    return moe_json_at(spec, 0);
}

/* The element is MOE_DTYPE_NONE if the spec quantizes nothing. */
static moe_format read_spec(moe_json stages, bool is_input, moe_dtype scale_type)
{
    bool has_second = false;
    const moe_json spec = first_stage(stages, &has_second);
    const moe_json dtype = moe_json_get(spec, "dtype");
    if (!spec.value || moe_json_is(dtype, "bfloat16|float16|float32"))
        return (moe_format){0};
    const moe_json scale_format = moe_json_get(spec, "scale_format");
    moe_json_expect(moe_json_required(dtype), "fp4|fp8_e4m3|int4|uint4|int8|uint8");
    moe_json_expect(scale_format, "e8m0|e4m3|float32");
    moe_json_expect(moe_json_get(spec, "zero_point_type"), "int32");

    moe_format format = {.element = moe_json_is(dtype, "fp4") ? MOE_FP4_E2M1 : MOE_FP8_E4M3, .scale_type = scale_type};
    if (moe_json_is(dtype, "int4|uint4|int8|uint8")) {
        format.element = moe_json_is(dtype, "int4|uint4") ? MOE_INT4 : MOE_INT8;
        if (moe_json_is(dtype, "uint4|uint8") || !moe_json_flag(moe_json_get(spec, "symmetric"), true))
            format.flags |= MOE_FORMAT_ZERO_POINTS;
    }
    if (moe_json_is(scale_format, "e8m0"))
        format.scale_type = MOE_E8M0;
    if (has_second) {
        format.scale_type = MOE_FP8_E4M3;
        format.flags |= MOE_FORMAT_GLOBAL_SCALE;
    }
    read_blocks(spec, is_input, &format);
    return format;
}

static void read_input(moe_json stages, moe_format *format)
{
    const moe_format input = read_spec(stages, true, MOE_F32);
    if (input.element == MOE_DTYPE_NONE)
        return;
    const moe_json last =
        moe_json_has_type(stages, json_type_array) ? moe_json_at(stages, moe_json_length(stages) - 1) : stages;
    moe_input_from(format, &input, !moe_json_flag(moe_json_get(last, "is_dynamic"), false));
}

typedef struct model_settings {
    moe_dtype dtype;
    bool awq_order;
} model_settings;

static void read_scheme(moe_json config, const void *context, moe_scheme *scheme)
{
    const model_settings *model = context;
    const moe_json weight = moe_json_get(config, "weight");
    moe_json_forbid(moe_json_get(config, "output_tensors"), "quantized outputs");
    moe_json_forbid(moe_json_get(config, "bias"), "quantized biases");
    scheme->format = read_spec(weight, false, model->dtype);
    if (scheme->format.element == MOE_DTYPE_NONE)
        return;
    read_input(moe_json_get(config, "input_tensors"), &scheme->format);

    bool has_second = false;
    const moe_json spec = first_stage(weight, &has_second);
    moe_json_forbid(moe_json_get(spec, "is_dynamic"), "dynamically quantized weights");
    scheme->layout = (moe_json_is(moe_json_get(spec, "dtype"), "uint4|uint8") ? UNSIGNED_CODES : 0) |
                     (model->awq_order ? AWQ_ORDER : 0);
    scheme->view = view;
}

/* Most algorithms only choose better codes. These two also change what runs afterwards. */
static void check_algorithm(moe_json algorithm, void *context)
{
    (void)context;
    const moe_json name = moe_json_get(algorithm, "name");
    if (moe_json_is(name, "rotation|quarot"))
        moe_json_refuse(name, "rotations are not supported");
    if (moe_json_is(name, "svdquant"))
        moe_json_refuse(name, "low-rank corrections are not supported");
}

void moe_read_quark(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    moe_json_each(moe_json_get(config, "algo_config"), check_algorithm, NULL);
    moe_json_each(moe_json_get(config, "pre_quant_opt_config"), check_algorithm, NULL);
    const moe_json export = moe_json_get(config, "export");
    const moe_json pack_method = moe_json_get(export, "pack_method");
    moe_json_expect(moe_json_get(export, "weight_format"), "real_quantized");
    moe_json_expect(pack_method, "reorder|order");
    const model_settings model = {declared->dtype, !moe_json_is(pack_method, "order")};

    rules->match_stacks = true;
    moe_rules_exclude(rules, moe_json_get(config, "exclude"));
    const moe_json layers = moe_json_get(config, "layer_quant_config");
    for (moe_json_member member = {0}; moe_json_next(layers, &member);)
        moe_rules_add_any(rules, member.value, member.key, moe_rules_scheme(rules, member.value, read_scheme, &model));

    const moe_json linear = moe_json_get(moe_json_get(config, "layer_type_quant_config"), "Linear");
    const moe_json global = linear.value ? linear : moe_json_required(moe_json_get(config, "global_quant_config"));
    rules->otherwise = rules->usual = moe_rules_scheme(rules, global, read_scheme, &model);
}
