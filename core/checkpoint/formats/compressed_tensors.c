/* compressed-tensors, as llm-compressor writes it. */
#include "checkpoint/formats/formats.h"

#include "base/blocks.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* ---- Tensors ---- */

static void check_declared_shape(const moe_module *module)
{
    /* Packing rounds the columns up, so only this tensor shows a width that is slightly off. */
    const moe_file_tensor *tensor = moe_module_find(module, "weight_shape");
    int64_t shape[2];
    if (!tensor || tensor->bytes != sizeof shape || strcmp(tensor->type->name, "I64") != 0 || module->stack)
        return;
    memcpy(shape, tensor->data, sizeof shape);
    if (shape[0] != module->rows || shape[1] != module->cols)
        moe_tensor_fault(tensor, module->fault, MOE_ERROR_FORMAT,
                         "gives the shape [%lld, %lld], which disagrees with config.json's [%u, %u]",
                         (long long)shape[0], (long long)shape[1], module->rows, module->cols);
}

static const moe_file_tensor *find_part(const moe_module *module, const char *part, bool required)
{
    return required ? moe_module_require(module, part) : moe_module_find(module, part);
}

/* Until version 0.18, fields of 3, 5 or 6 bits left the rest of each word empty. The shape tells. */
static moe_packing packing_of(const moe_module *module, const moe_file_tensor *codes, moe_dtype type)
{
    const uint32_t bits = moe_dtype_bits(type);
    if (!codes || 32 % bits == 0)
        return MOE_PACK_COLS_32;
    if (!moe_module_has_words(module, codes, type, MOE_PACK_COLS_32))
        return MOE_PACK_COLS_32_DENSE;
    if (moe_module_has_words(module, codes, type, MOE_PACK_COLS_32_DENSE))
        moe_tensor_fault(codes, module->fault, MOE_ERROR_UNSUPPORTED,
                         "has only %u columns, so its shape does not tell in which of two ways they are packed",
                         module->cols);
    return MOE_PACK_COLS_32;
}

static void view_integer_extras(const moe_module *module, moe_dtype packed_type, moe_matrix *matrix)
{
    const uint32_t flags = matrix->format.flags;
    /* Zero points by tensor or by block stay one to a byte, even beside packed weights. */
    const moe_file_tensor *zeros = find_part(module, "weight_zero_point", flags & MOE_FORMAT_ZERO_POINTS);
    if (zeros && zeros->type->dtype == MOE_INT8)
        moe_view_zeros(module, zeros, MOE_INT8, MOE_PACK_NONE, MOE_ROWS_FIRST, matrix);
    else
        moe_view_zeros(module, zeros, packed_type,
                       matrix->codes.packing == MOE_PACK_COLS_32_DENSE ? MOE_PACK_ROWS_32_DENSE : MOE_PACK_ROWS_32,
                       MOE_ROWS_FIRST, matrix);
    moe_view_group_map(module, find_part(module, "weight_g_idx", flags & MOE_FORMAT_GROUP_MAP), matrix);
}

enum {
    PACKED = 1 << 0
};

static void view(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    const moe_format declared = matrix->format;
    const bool is_integer = moe_integer_bits(declared.element);
    const moe_dtype offset_type = moe_unsigned_type(declared.element);
    if (layout & PACKED) {
        const moe_file_tensor *codes = moe_module_require(module, "weight_packed");
        moe_view_codes(module, codes, offset_type,
                       is_integer ? packing_of(module, codes, offset_type) : MOE_PACK_COLS_8, MOE_ROWS_FIRST, matrix);
        moe_view_scales(module, moe_module_require(module, "weight_scale"), MOE_ROWS_FIRST, matrix);
        check_declared_shape(module);
    } else {
        moe_view_scaled_weight(module, MOE_SCALE_PARTS, matrix);
    }
    if (is_integer)
        view_integer_extras(module, offset_type, matrix);
    /* The producer applies a stored global scale to FP4 under any strategy. */
    if (declared.element == MOE_FP4_E2M1 && moe_module_find(module, "weight_global_scale"))
        matrix->format.flags |= MOE_FORMAT_GLOBAL_SCALE;
    moe_view_global_scale(module, "weight_global_scale", matrix);
    const bool input_has_blocks = declared.input_block_cols != MOE_WHOLE;
    moe_view_input_scale(module, input_has_blocks ? "input_global_scale" : "input_scale", matrix);
}

/* ---- Schemes ---- */

static moe_dtype read_element(moe_json args)
{
    const moe_json type = moe_json_get(args, "type");
    const moe_json bits = moe_json_get(args, "num_bits");
    moe_json_expect(type, "int|float");
    if (!moe_json_is(type, "float"))
        return bits.value ? moe_read_integer_bits(bits) : MOE_INT8;
    const float width = moe_json_number(bits, 8);
    if (width != 4 && width != 8)
        moe_json_refuse(bits, "only floats of 4 and 8 bits are supported");
    return width == 4 ? MOE_FP4_E2M1 : MOE_FP8_E4M3;
}

/* The one place where a null, absent or -1 group size gets its meaning. */
static void read_strategy(moe_json args, moe_format *format)
{
    const moe_json strategy = moe_json_get(args, "strategy");
    const moe_json group_size = moe_json_get(args, "group_size");
    moe_json_expect(strategy, "tensor|channel|group|tensor_group|block|token");
    format->block_rows = 1;
    format->block_cols = MOE_WHOLE;
    if (moe_json_is(strategy, "tensor") || (!strategy.value && !group_size.value))
        format->block_rows = MOE_WHOLE;
    else if (moe_json_is(strategy, "block"))
        moe_read_block(moe_json_get(args, "block_structure"), &format->block_rows, &format->block_cols);
    else if (!moe_json_is(strategy, "channel|token"))
        format->block_cols = moe_read_group_size(group_size);
    if (moe_json_is(strategy, "tensor_group"))
        format->flags |= MOE_FORMAT_GLOBAL_SCALE;
}

static moe_format read_args(moe_json args, moe_dtype scale_type, bool exponents)
{
    moe_format format = {.element = read_element(args), .scale_type = scale_type};
    read_strategy(args, &format);
    const moe_json scale_dtype = moe_json_get(args, "scale_dtype");
    const bool has_global = format.flags & MOE_FORMAT_GLOBAL_SCALE;
    exponents = exponents || moe_json_is(scale_dtype, "torch.uint8|uint8");
    /* The producer tells MXFP4 from NVFP4 by the group size, not by the strategy. */
    if (format.element == MOE_FP4_E2M1)
        format.scale_type = !has_global && (exponents || format.block_cols == 32) ? MOE_E8M0 : MOE_FP8_E4M3;
    else if (format.element == MOE_FP8_E4M3 && !has_global && exponents && format.block_cols == 32)
        format.scale_type = MOE_E8M0;
    if (!moe_json_flag(moe_json_get(args, "symmetric"), true))
        format.flags |= MOE_FORMAT_ZERO_POINTS;
    return format;
}

static void read_input(moe_json args, moe_format *format)
{
    if (!args.value || moe_json_number(moe_json_get(args, "num_bits"), 8) >= 16)
        return;
    const moe_format input = read_args(args, MOE_F32, format->scale_type == MOE_E8M0);
    if (moe_is_low_bit(input.element)) /* which no format can declare, so it stays as it is */
        return;
    const moe_json dynamic = moe_json_get(args, "dynamic");
    /* "local" computes the scales of blocks as it goes, under a stored global scale. */
    const bool is_static =
        moe_json_is(dynamic, "local") ? input.flags & MOE_FORMAT_GLOBAL_SCALE : !moe_json_flag(dynamic, false);
    moe_input_from(format, &input, is_static);
}

static void read_activation_order(moe_json order, moe_format *format)
{
    if (moe_json_has_type(order, json_type_string))
        moe_json_expect(order, "group|dynamic|weight|static");
    const bool has_map =
        moe_json_has_type(order, json_type_string) ? moe_json_is(order, "group|dynamic") : moe_json_flag(order, false);
    if (has_map && format->block_rows == 1 && format->block_cols != MOE_WHOLE)
        format->flags |= MOE_FORMAT_GROUP_MAP;
}

typedef struct model_settings {
    moe_json config;
    moe_dtype dtype;
} model_settings;

static void read_scheme(moe_json group, const void *context, moe_scheme *scheme)
{
    const model_settings *model = context;
    const moe_json weights = moe_json_get(group, "weights");
    moe_json_forbid(moe_json_get(group, "output_activations"), "quantized outputs");
    if (!weights.value)
        return;
    const moe_json storage = moe_setting(group, model->config, "format");
    moe_json_expect(storage, "pack-quantized|int-quantized|float-quantized|naive-quantized|nvfp4-pack-quantized|"
                             "mxfp4-pack-quantized|mxfp8-quantized|mixed-precision");
    moe_json_forbid(moe_json_get(weights, "dynamic"), "dynamically quantized weights");

    moe_format *format = &scheme->format;
    *format = read_args(weights, model->dtype, moe_json_is(storage, "mxfp8-quantized|mxfp4-pack-quantized"));
    if (moe_integer_bits(format->element))
        read_activation_order(moe_json_get(weights, "actorder"), format);
    else if (format->flags & MOE_FORMAT_ZERO_POINTS)
        moe_json_refuse(moe_json_get(weights, "symmetric"), "floats with zero points are not supported");
    const moe_json input = moe_json_get(group, "input_activations");
    read_input(input, format);

    /* A group that names no format has the one that its producer infers: integers are packed if the input is not
     * quantized. */
    const bool inferred = !storage.value || moe_json_is(storage, "mixed-precision");
    const bool packed = moe_integer_bits(format->element)
                            ? (inferred ? !input.value : moe_json_is(storage, "pack-quantized"))
                            : format->element == MOE_FP4_E2M1;
    scheme->layout = packed ? PACKED : 0;
    scheme->view = view;
}

/* ---- Targets ---- */

/* In the order in which they are tried. */
typedef enum target_kind {
    EXACT_NAME,
    PATTERN,
    EXPERTS_CLASS,
    LINEAR_CLASS
} target_kind;

typedef struct target {
    const char *text;
    const moe_scheme *scheme;
    size_t position;
} target;

static target_kind kind_of(const char *text)
{
    if (strncmp(text, "re:", 3) == 0)
        return PATTERN;
    if (moe_name_in(text, "Linear"))
        return LINEAR_CLASS;
    return fnmatch("*Experts", text, 0) == 0 ? EXPERTS_CLASS : EXACT_NAME;
}

static void add_target(moe_rules *rules, moe_json origin, const char *text, const moe_scheme *scheme)
{
    switch (kind_of(text)) {
    case EXACT_NAME:
        moe_rules_add(rules, origin, MOE_MATCH_NAME, text, scheme);
        break;
    case PATTERN:
        moe_rules_add_any(rules, origin, text, scheme);
        break;
    case EXPERTS_CLASS:
        moe_rules_add(rules, origin, MOE_MATCH_SUBSTRING, ".experts.", scheme);
        break;
    case LINEAR_CLASS:
        moe_rules_add(rules, origin, MOE_MATCH_SUBSTRING, "", scheme);
        break;
    }
}

/* Targets go by kind and then by text, not by file order. Of two that are the same, the later one counts. */
static int compare_targets(const void *left, const void *right)
{
    const target *a = left;
    const target *b = right;
    int order = (int)kind_of(a->text) - (int)kind_of(b->text);
    if (order == 0)
        order = strcmp(a->text, b->text);
    return order ? order : (a->position < b->position) - (a->position > b->position);
}

static size_t count_targets(moe_json groups)
{
    size_t count = 0;
    for (moe_json_member group = {0}; moe_json_next(groups, &group);)
        count += moe_json_length(moe_json_required(moe_json_get(group.value, "targets")));
    return count;
}

static void add_groups(moe_rules *rules, moe_json groups, const model_settings *model)
{
    target *targets = moe_allocated(groups.fault, calloc(count_targets(groups) + 1, sizeof *targets));
    if (!targets)
        return;
    size_t count = 0;
    size_t num_groups = 0;
    const moe_scheme *scheme = NULL;
    for (moe_json_member group = {0}; moe_json_next(groups, &group); num_groups++) {
        scheme = moe_rules_scheme(rules, group.value, read_scheme, model);
        const moe_json list = moe_json_get(group.value, "targets");
        for (size_t i = 0; i < moe_json_length(list); i++, count++) {
            targets[count] = (target){moe_json_text(moe_json_required(moe_json_at(list, i)), "?"), scheme, count};
            if (kind_of(targets[count].text) == LINEAR_CLASS)
                rules->usual = scheme;
        }
    }
    if (num_groups == 1)
        rules->usual = scheme;
    qsort(targets, count, sizeof *targets, compare_targets);
    for (size_t i = 0; i < count; i++)
        add_target(rules, groups, targets[i].text, targets[i].scheme);
    free(targets);
}

void moe_read_compressed_tensors(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    const moe_json transforms = moe_json_get(config, "transform_config");
    for (moe_json_member member = {0}; moe_json_next(transforms, &member);)
        if (moe_json_is_set(member.value))
            moe_json_forbid(transforms, "transforms and rotations");
    /* A "dense" sparsity format only notes that some weights are zero; they are stored like any others. */
    const moe_json sparsity = moe_json_get(config, "sparsity_config");
    if (!moe_json_is(moe_json_get(sparsity, "format"), "dense"))
        moe_json_forbid(sparsity, "sparse formats");
    moe_json_forbid(moe_json_get(config, "moe_sparsity_config"), "experts pruned by layer");

    /* llm-compressor 0.12 and 0.13 come with these versions. */
    const moe_json version = moe_json_get(config, "version");
    rules->splits_in_halves =
        moe_json_has_type(version, json_type_string) && fnmatch("0.1[78].*", moe_json_text(version, ""), 0) == 0;

    const moe_json ignore = moe_json_get(config, "ignore");
    for (size_t i = 0; i < moe_json_length(ignore); i++) {
        const moe_json entry = moe_json_at(ignore, i);
        add_target(rules, entry, moe_json_text(entry, "?"), NULL);
    }
    const model_settings model = {config, declared->dtype};
    add_groups(rules, moe_json_get(config, "config_groups"), &model);
}
