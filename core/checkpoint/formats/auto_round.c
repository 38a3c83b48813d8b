/* AutoRound's own config, over tensors in GPTQ's or AWQ's layout. */
#include "checkpoint/formats/formats.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static void read_scheme(moe_json overrides, const void *context, moe_scheme *scheme)
{
    const moe_json model = ((const moe_declaration *)context)->config;
    const moe_json bits = moe_setting(overrides, model, "bits");
    if (moe_json_number(bits, 0) >= 16)
        return;
    /* Before packing_format, `backend` held the same names. */
    const moe_json packing = moe_setting(overrides, model, "packing_format|backend");
    const moe_json input_bits = moe_setting(overrides, model, "act_bits");
    moe_json_expect(moe_setting(overrides, model, "data_type"), "int|int_sym|int_asym");
    moe_json_expect(packing, "auto_round:auto_gptq|auto_round:gptq|auto|auto_round|auto_round:gptqmodel|"
                             "auto_round:auto_awq|auto_round:awq");
    moe_json_forbid(moe_setting(overrides, model, "rotation_config"), "rotations");
    moe_json_forbid(moe_setting(overrides, model, "spinquant_config"), "rotations");
    moe_json_forbid(moe_setting(overrides, model, "hadamard_config"), "rotations");
    moe_json_forbid(moe_setting(overrides, model, "super_bits"), "quantized scales");
    if (moe_json_number(input_bits, 16) < 16)
        moe_json_refuse(input_bits, "AutoRound's quantized activations are not supported");

    moe_format *format = &scheme->format;
    *format = (moe_format){.element = moe_read_integer_bits(bits), .scale_type = MOE_F16, .block_rows = 1};
    format->block_cols = moe_read_group_size(moe_setting(overrides, model, "group_size"));
    format->flags = moe_json_flag(moe_setting(overrides, model, "sym"), true) ? 0 : MOE_FORMAT_ZERO_POINTS;
    if (moe_json_is(packing, "auto_round:auto_awq|auto_round:awq")) {
        if (format->element != MOE_INT4)
            moe_json_refuse(bits, "AWQ's layout is supported with 4 bits only");
        scheme->view = moe_view_awq;
    } else {
        scheme->layout = moe_json_is(packing, "auto_round|auto_round:gptqmodel") ? 0 : MOE_GPTQ_V1;
        scheme->view = moe_view_gptq;
    }
}

static bool is_full_name(const char *key)
{
    return fnmatch("*layers.[0-9]*.*", key, 0) == 0 && !strpbrk(key, "*+?[(|\\^$") &&
           (fnmatch("*_proj", key, 0) == 0 || fnmatch("*.w[123]", key, 0) == 0 || fnmatch("*gate", key, 0) == 0);
}

/* A module's own entry wins over patterns, which are tried in file order. */
static void add_overrides(moe_rules *rules, const moe_declaration *declared, bool full_names)
{
    const moe_json overrides = moe_json_get(declared->config, "extra_config");
    for (moe_json_member member = {0}; moe_json_next(overrides, &member);)
        if (is_full_name(member.key) == full_names && moe_json_is_set(member.value))
            moe_rules_add(rules, member.value, full_names ? MOE_MATCH_NAME : MOE_MATCH_REGEX_SEARCH, member.key,
                          moe_rules_scheme(rules, member.value, read_scheme, declared));
}

/* Only modules under these names are quantized. `blocks` is a text with commas. */
static void add_blocks(moe_json blocks, void *context)
{
    moe_rules *rules = context;
    char *names = moe_allocated(blocks.fault, strdup(moe_json_text(blocks, "")));
    char *rest = names;
    for (const char *name; (name = strsep(&rest, ", ")) != NULL;) {
        if (name[0]) {
            moe_rules_add(rules, blocks, MOE_MATCH_NAME, name, rules->usual);
            rules->otherwise = NULL;
        }
    }
    free(names);
}

void moe_read_auto_round(moe_rules *rules, const moe_declaration *declared)
{
    const moe_json config = declared->config;
    moe_exclude_as_awq(rules, moe_json_get(config, "modules_to_not_convert"));
    add_overrides(rules, declared, true);
    add_overrides(rules, declared, false);
    moe_add_dynamic_rules(rules, declared, read_scheme);
    moe_add_listed_modules(rules, config);
    if (rules->otherwise)
        moe_json_each(moe_json_get(config, "block_name_to_quantize|to_quant_block_names"), add_blocks, rules);
}
