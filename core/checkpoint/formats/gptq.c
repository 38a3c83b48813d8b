/* GPTQ, as AutoGPTQ, optimum and GPTQModel write it. */
#include "checkpoint/formats/formats.h"

#include "base/blocks.h"

#include <string.h>

/* That of the codes, or of the zero points. */
static moe_packing packing_of(moe_dtype type, uint32_t layout, bool of_zeros)
{
    if (32 % moe_dtype_bits(type) == 0)
        return of_zeros ? MOE_PACK_ROWS_32 : MOE_PACK_COLS_32;
    if (layout & MOE_GPTQ_PLANES)
        return of_zeros ? MOE_PACK_ROWS_32_PLANES : MOE_PACK_COLS_32_PLANES;
    return of_zeros ? MOE_PACK_ROWS_32_DENSE : MOE_PACK_COLS_32_DENSE;
}

/* A symmetric zero is the midpoint, in whichever version it is stored and whichever the config names. Writers have
 * mixed those up. Other zero points mean nothing unless the version is certain. */
static void view_zeros(const moe_module *module, uint32_t layout, moe_dtype type, moe_matrix *matrix)
{
    const bool is_symmetric = !(matrix->format.flags & MOE_FORMAT_ZERO_POINTS);
    const bool less_one = layout & MOE_GPTQ_V1;
    const moe_file_tensor *zeros =
        is_symmetric ? moe_module_find(module, "qzeros") : moe_module_require(module, "qzeros");
    moe_matrix stored = *matrix;
    stored.flags |= less_one ? MOE_MATRIX_ZEROS_MINUS_ONE : 0;
    moe_view_zeros(module, zeros, type, packing_of(type, layout, true), MOE_COLS_FIRST, &stored);
    if (!stored.zeros.data)
        return;
    const double like_other_version =
        is_symmetric ? moe_share_of_midpoints(module, zeros, &stored.zeros, !less_one) : 0;
    if (like_other_version == 1)
        return;
    if (layout & MOE_GPTQ_DISPUTED)
        moe_tensor_fault(zeros, module->fault, MOE_ERROR_FORMAT,
                         "is not symmetric, and format and checkpoint_format name both gptq and gptq_v2, whose zero "
                         "points differ by one");
    else if (like_other_version > 0.5)
        moe_tensor_fault(zeros, module->fault, MOE_ERROR_FORMAT,
                         "is not symmetric as declared, and looks like %s although checkpoint_format does not say so",
                         less_one ? "gptq_v2" : "gptq");
    *matrix = stored;
}

void moe_view_gptq(const moe_module *module, uint32_t layout, moe_matrix *matrix)
{
    const moe_dtype type = moe_unsigned_type(matrix->format.element);
    moe_view_codes(module, moe_module_require(module, "qweight"), type, packing_of(type, layout, false), MOE_COLS_FIRST,
                   matrix);
    moe_view_scales(module, moe_module_require(module, "scales"), MOE_COLS_FIRST, matrix);
    view_zeros(module, layout, type, matrix);
    const bool reordered = matrix->format.flags & MOE_FORMAT_GROUP_MAP;
    moe_view_group_map(module, reordered ? moe_module_require(module, "g_idx") : moe_module_find(module, "g_idx"),
                       matrix);
}

/* Two keys name the version, and two files may hold them. The zero points of gptq_p are those of gptq_v2. */
static uint32_t read_version(moe_json overrides, const moe_declaration *declared, bool is_symmetric)
{
    moe_json other = declared->other;
    other.fault = overrides.fault;
    const moe_json own = overrides.value == other.value ? (moe_json){.fault = other.fault} : overrides;
    const moe_json names[] = {moe_setting(own, declared->config, "format"),
                              moe_setting(own, declared->config, "checkpoint_format"), moe_json_get(other, "format"),
                              moe_json_get(other, "checkpoint_format")};
    const moe_json *first = NULL;
    uint32_t disputed = 0, planes = 0;
    for (const moe_json *name = names; name < names + MOE_COUNT_OF(names); name++) {
        moe_json_expect(*name, "gptq|gptq_v2|gptq_p");
        if (!first && name->value)
            first = name;
        planes |= moe_json_is(*name, "gptq_p") ? MOE_GPTQ_PLANES : 0;
        if (!name->value || moe_json_is(*name, "gptq") == moe_json_is(*first, "gptq"))
            continue;
        disputed = MOE_GPTQ_DISPUTED;
        if (!is_symmetric)
            moe_json_invalid(*first, "%s in %s says \"%s\", and the tensors cannot tell which is meant", name->field,
                             name->file, moe_json_text(*name, ""));
    }
    return disputed | planes | (first && !moe_json_is(*first, "gptq") ? 0 : MOE_GPTQ_V1);
}

static void read_scheme(moe_json overrides, const void *context, moe_scheme *scheme)
{
    const moe_declaration *declared = context;
    const moe_json model = declared->config;
    /* If either file says so, the zero points are looked at, and decide. */
    const bool is_symmetric =
        moe_json_flag(moe_setting(overrides, model, "sym"), true) ||
        (overrides.value == model.value && moe_json_flag(moe_json_get(declared->other, "sym"), false));
    scheme->layout = read_version(overrides, declared, is_symmetric);
    moe_json_forbid(moe_setting(overrides, model, "is_marlin_format"), "weights in Marlin's layout");

    moe_format *format = &scheme->format;
    *format = (moe_format){.scale_type = MOE_F16, .block_rows = 1};
    format->element = moe_read_integer_bits(moe_setting(overrides, model, "bits|wbits"));
    /* Under any format, GPTQModel has planes for 5 and 6 bits. AutoRound has none, and leaves its version. */
    if ((format->element == MOE_INT5 || format->element == MOE_INT6) && !moe_json_get(model, "autoround_version").value)
        scheme->layout |= MOE_GPTQ_PLANES;
    format->block_cols = moe_read_group_size(moe_setting(overrides, model, "group_size"));
    if (!is_symmetric)
        format->flags |= MOE_FORMAT_ZERO_POINTS;
    /* With static groups, the columns are reordered only while they are quantized. */
    if (moe_json_flag(moe_setting(overrides, model, "desc_act"), false) && format->block_cols != MOE_WHOLE &&
        !moe_json_flag(moe_setting(overrides, model, "static_groups"), false))
        format->flags |= MOE_FORMAT_GROUP_MAP;
    scheme->view = moe_view_gptq;
}

typedef struct dynamic_context {
    const moe_declaration *declared;
    moe_scheme_reader *read;
} dynamic_context;

/* GPTQModel has these settings whichever method it quantizes with. */
static void read_checked(moe_json overrides, const void *context, moe_scheme *scheme)
{
    const dynamic_context *dynamic = context;
    moe_json_expect(moe_setting(overrides, dynamic->declared->config, "pack_dtype"), "int32|torch.int32");
    moe_json_forbid(moe_setting(overrides, dynamic->declared->config, "adapter"), "low-rank adapters");
    moe_json_forbid(moe_setting(overrides, dynamic->declared->config, "rotation"), "rotations");
    dynamic->read(overrides, dynamic->declared, scheme);
}

void moe_add_dynamic_rules(moe_rules *rules, const moe_declaration *declared, moe_scheme_reader *read)
{
    const moe_json config = declared->config;
    const dynamic_context context = {declared, read};
    rules->otherwise = rules->usual = moe_rules_scheme(rules, config, read_checked, &context);
    moe_add_rival(rules, declared->other, read_checked, &context);
    const moe_json dynamic = moe_json_get(config, "dynamic");
    for (moe_json_member member = {0}; moe_json_next_key(dynamic, &member);) {
        const bool skips = strncmp(member.key, "-:", 2) == 0;
        if (!skips && !member.value.value)
            continue;
        const char *pattern = member.key + (skips || strncmp(member.key, "+:", 2) == 0 ? 2 : 0);
        moe_rules_add(rules, member.value, MOE_MATCH_REGEX, pattern,
                      skips ? NULL : moe_rules_scheme(rules, member.value, read_checked, &context));
    }
}

static void add_listed(moe_json entry, void *context)
{
    moe_rules *rules = context;
    moe_rules_add(rules, entry, MOE_MATCH_NAME, moe_json_text(entry, ""), rules->usual);
    rules->otherwise = NULL;
}

void moe_add_listed_modules(moe_rules *rules, moe_json config)
{
    rules->match_components = true;
    moe_json_each(moe_json_get(config, "modules_in_block_to_quantize"), add_listed, rules);
}

void moe_read_gptq(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    moe_add_dynamic_rules(rules, declared, read_scheme);
    moe_add_listed_modules(rules, config);
}
