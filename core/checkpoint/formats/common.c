#include "checkpoint/formats/common.h"

#include "base/blocks.h"
#include "moe/config.h"

#include <stdlib.h>
#include <string.h>

void moe_add_rival(moe_rules *rules, moe_json json, moe_scheme_reader *read, const void *context)
{
    moe_fault *fault = json.fault;
    if (!json.value || fault->status)
        return;
    json.fault = &(moe_fault){0};
    const moe_scheme *rival = moe_rules_scheme(rules, json, read, context);
    if (json.fault->status == MOE_ERROR_MEMORY)
        moe_allocated(fault, NULL);
    /* Nearly always the two agree, and then each matrix need not be tried twice. */
    const moe_scheme *usual = rules->usual;
    if (!json.fault->status && rival && !rival->refusal &&
        (!usual || usual->layout != rival->layout || memcmp(&usual->format, &rival->format, sizeof rival->format) != 0))
        rules->rival = rival;
}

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
    static const moe_dtype integers[] = {MOE_INT2, MOE_INT3, MOE_INT4, MOE_INT5, MOE_INT6, MOE_INT8};
    for (size_t i = 0; i < MOE_COUNT_OF(integers); i++)
        if (width == (float)moe_integer_bits(integers[i]))
            return integers[i];
    moe_json_refuse(bits, "only integers of 2 to 6 bits and of 8 bits are supported");
    return MOE_INT4;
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
