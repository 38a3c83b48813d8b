#include "checkpoint/quantization.h"

#include "base/numeric.h"
#include "checkpoint/json_text.h"
#include "moe/config.h"

#include <stdlib.h>
#include <string.h>

typedef struct method {
    const char *name;
    const char *spellings;
    const char *side_file; /* where its producer also writes the config; may be NULL */
    void (*read)(moe_quantization *quantization, moe_json config);
} method;

/* With no quantization_config, the first side file that exists counts. */
static const method methods[] = {
    {"compressed-tensors", "compressed-tensors|compressed_tensors", NULL, moe_read_compressed_tensors},
    {"modelopt", "modelopt|modelopt_fp4|modelopt_fp8|modelopt_mxfp8|modelopt_mixed", "hf_quant_config.json",
     moe_read_modelopt},
    {"gptq", "gptq", "quantize_config.json", moe_read_gptq},
    {"awq", "awq", "quant_config.json", moe_read_awq},
    {"auto-round", "auto-round|auto_round|intel/auto-round", "quantization_config.json", moe_read_auto_round},
    {"fp8", "fp8", NULL, moe_read_fp8},
    {"mxfp8", "mxfp8", NULL, moe_read_fp8},
    {"mxfp4", "mxfp4", NULL, moe_read_mxfp4},
    {"quark", "quark", NULL, moe_read_quark},
};

/* The method that a config names, or else `implied`. */
static const method *find_method(moe_json config, const method *implied)
{
    const moe_json name = moe_json_get(config, "quant_method|method");
    if (!name.value && moe_json_get(config, "quant_algo").value)
        return &methods[1];
    if (!name.value && implied)
        return implied;
    moe_error cause = {"this method is not supported (supported:"};
    for (size_t i = 0; i < MOE_COUNT_OF(methods); i++) {
        if (moe_json_is(name, methods[i].spellings))
            return &methods[i];
        moe_append(&cause, " %s%s", methods[i].name, i + 1 < MOE_COUNT_OF(methods) ? "," : ")");
    }
    moe_json_refuse(moe_json_required(name), cause.message);
    return NULL;
}

/* The side file of `known`, or if that is NULL of any method. The caller frees the path. */
static const method *find_side_file(const method *known, const char *folder, char **path, moe_fault *fault)
{
    for (size_t i = 0; i < MOE_COUNT_OF(methods); i++) {
        if (!methods[i].side_file || (known && known != &methods[i]))
            continue;
        *path = moe_join_path(folder, methods[i].side_file, fault);
        if (moe_path_exists(*path))
            return &methods[i];
        free(*path);
        *path = NULL;
    }
    return NULL;
}

/* Older GPTQ tools wrote keys such as checkpoint_format only to their own file. */
static void fill_in(moe_json config, moe_json side)
{
    static const char format_keys[] = "format|checkpoint_format";
    const moe_json ours = moe_json_get(config, format_keys);
    const char *theirs = moe_json_text(moe_json_get(side, format_keys), NULL);
    if (ours.value && theirs && !moe_json_is(ours, theirs))
        moe_json_invalid(ours, "%s says \"%s\"", side.file, theirs);

    for (moe_json_member member = {0}; moe_json_next(side, &member);)
        if (!json_object_object_get(config.value, member.key))
            moe_json_add(config, &member);
}

void moe_quantization_read(moe_quantization *quantization, moe_json declared, const char *folder, moe_dtype dtype)
{
    moe_fault *fault = declared.fault;
    const bool is_declared = moe_json_is_set(declared);
    const bool is_named = is_declared && moe_json_get(declared, "quant_method|method|quant_algo").value;
    const method *chosen = is_named ? find_method(declared, NULL) : NULL;
    char *side_path = NULL;
    const method *implied = fault->status ? NULL : find_side_file(chosen, folder, &side_path, fault);
    const moe_json side = implied ? moe_json_read(side_path, fault) : (moe_json){.fault = fault};
    if (!chosen && (implied || is_declared))
        chosen = find_method(implied ? side : declared, implied);

    if (chosen && !fault->status) {
        const bool side_alone = implied && (!is_declared || chosen->read == moe_read_modelopt);
        if (implied && !side_alone)
            fill_in(declared, side);
        const moe_json config = side_alone ? side : declared;
        quantization->method = chosen->name;
        quantization->file = moe_allocated(fault, strdup(config.file));
        quantization->dtype = dtype;
        chosen->read(quantization, config);
    }
    if (!fault->status)
        moe_rules_seal(&quantization->rules, fault);
    json_object_put(side.value);
    free(side_path);
}

void moe_quantization_free(moe_quantization *quantization)
{
    moe_rules_free(&quantization->rules);
    free(quantization->file);
}

/* ---- What formats have in common ---- */

const moe_format moe_fp8_by_tensor = {
    .element = MOE_FP8_E4M3, .scale_type = MOE_F32, .block_rows = MOE_WHOLE, .block_cols = MOE_WHOLE};

moe_json moe_setting(moe_json overrides, moe_json model, const char *key)
{
    const moe_json own = moe_json_get(overrides, key);
    model.fault = overrides.fault;
    return own.value ? own : moe_json_get(model, key);
}

moe_dtype moe_read_integer_bits(moe_json bits)
{
    const float width = moe_json_number(moe_json_required(bits), 4);
    if (width != 4 && width != 8)
        moe_json_refuse(bits, "only integers of 4 and 8 bits are supported");
    return width == 8 ? MOE_INT8 : MOE_INT4;
}

uint32_t moe_read_group_size(moe_json size)
{
    const int64_t columns = moe_json_integer(moe_json_required(size), -1, MOE_MAX_WIDTH, -1);
    if (columns == 0)
        moe_json_invalid(size, "it must be positive, or -1 for one scale in each row");
    return columns > 0 ? (uint32_t)columns : MOE_WHOLE;
}

void moe_read_block(moe_json block, uint32_t *rows, uint32_t *cols)
{
    unsigned long sides[2] = {0, 0};
    if (moe_json_has_type(block, json_type_string)) {
        char *rest = NULL;
        sides[0] = strtoul(moe_json_text(block, ""), &rest, 10);
        if (*rest == 'x' || *rest == 'X')
            sides[1] = strtoul(rest + 1, &rest, 10);
        sides[1] = *rest ? 0 : sides[1];
    } else if (moe_json_length(block) == 2) {
        sides[0] = moe_json_count(moe_json_at(block, 0), MOE_MAX_WIDTH);
        sides[1] = moe_json_count(moe_json_at(block, 1), MOE_MAX_WIDTH);
    }
    if (MOE_MIN(sides[0], sides[1]) == 0 || MOE_MAX(sides[0], sides[1]) > MOE_MAX_WIDTH)
        moe_json_invalid(block, "it must give the rows and columns of a block, such as [128, 128]");
    *rows = (uint32_t)sides[0];
    *cols = (uint32_t)sides[1];
}

void moe_input_like_weights(moe_format *format, moe_dtype scale_type)
{
    const moe_format input = {
        .element = format->element, .scale_type = scale_type, .block_rows = 1, .block_cols = format->block_cols};
    moe_input_from(format, &input, false);
}

void moe_input_from(moe_format *format, const moe_format *input, bool is_static)
{
    const bool one_stored_scale = input->block_rows == MOE_WHOLE || (input->flags & MOE_FORMAT_GLOBAL_SCALE);
    if ((input->flags & MOE_FORMAT_ZERO_POINTS) || (is_static && !one_stored_scale))
        return;
    format->input_element = input->element;
    format->input_scale_type = input->scale_type;
    format->input_block_rows = input->block_rows;
    format->input_block_cols = input->block_cols;
    format->flags |= is_static ? MOE_FORMAT_STATIC_INPUT : 0;
}

void moe_exclude_as_transformers(moe_rules *rules, moe_json list)
{
    /* transformers takes each entry as a start-anchored regular expression or as a suffix. Plain entries match whole
     * components here, so that "mlp.gate" does not catch "mlp.gate_proj". */
    rules->match_components = true;
    rules->match_stacks = true;
    for (size_t i = 0; i < moe_json_length(list); i++) {
        const moe_json entry = moe_json_at(list, i);
        const char *text = moe_json_text(entry, "");
        if (text[0] != '*' && strncmp(text, "re:", 3) != 0 && strpbrk(text, "*+?[(|\\^$"))
            moe_rules_add(rules, entry, MOE_MATCH_REGEX, text, NULL);
        else
            moe_rules_add_any(rules, entry, text, NULL);
    }
}
