#include "checkpoint/wrappers.h"

#include <string.h>

#define TEXT_MODEL_KEYS "thinker_config|text_config|language_config|llm_config"

moe_json moe_outermost(const moe_text_model *model, const char *key)
{
    for (uint32_t i = 0; i < model->depth; i++)
        if (moe_json_get(model->path[i], key).value)
            return moe_json_get(model->path[i], key);
    return moe_json_get(model->path[0], key);
}

moe_json moe_innermost(const moe_text_model *model, const char *key)
{
    for (uint32_t i = model->depth; i-- > 0;)
        if (moe_json_get(model->path[i], key).value)
            return moe_json_get(model->path[i], key);
    return moe_json_get(model->path[0], key);
}

/* LongCat is published without a model_type. */
static const char *type_of(moe_json config)
{
    const moe_json type = moe_json_get(config, "model_type"), classes = moe_json_get(config, "architectures");
    if (!type.value && moe_json_has_type(classes, json_type_array) &&
        moe_json_has_type(moe_json_at(classes, 0), json_type_string) &&
        moe_json_is(moe_json_at(classes, 0), "LongcatFlashForCausalLM|LongcatFlashNgramForCausalLM"))
        return "longcat_flash";
    return moe_json_has_type(type, json_type_string) ? moe_json_text(type, "") : "";
}

static bool is_known(moe_json config)
{
    moe_family family;
    return moe_family_find(type_of(config), &family) || moe_refused_family_find(type_of(config));
}

/* The one member that is a known model, or holds one within so many levels. Absent if there is none. */
static moe_json member_with_model(moe_json config, uint32_t levels)
{
    moe_json found = {.fault = config.fault};
    for (moe_json_member member = {0}; levels > 0 && moe_json_next(config, &member);) {
        if (!moe_json_has_type(member.value, json_type_object) || strstr(member.key, "quantization") ||
            (!is_known(member.value) && !member_with_model(member.value, levels - 1).value))
            continue;
        if (found.value)
            moe_fault_set(config.fault, MOE_ERROR_UNSUPPORTED,
                          "%s: both %s and %s are MoE models, and nothing says which is the text model", config.file,
                          found.field, member.value.field);
        found = member.value;
    }
    return found;
}

static void descend(moe_json root, moe_text_model *model)
{
    bool has_family = false;
    for (moe_json config = root; model->depth < MOE_MAX_NESTING && !root.fault->status;) {
        model->path[model->depth++] = config;
        has_family = has_family || is_known(config);
        const moe_json usual = moe_json_get(config, TEXT_MODEL_KEYS);
        config =
            moe_json_is_set(usual) || has_family ? usual : member_with_model(config, MOE_MAX_NESTING - model->depth);
        if (!moe_json_is_set(config))
            return;
    }
}

static bool names_experts(moe_json config)
{
    for (moe_json_member member = {0}; moe_json_next(config, &member);)
        if (strstr(member.key, "expert") && moe_json_is_set(member.value))
            return true;
    return false;
}

static void refuse_family(moe_json config, moe_json text, const moe_refused_family *refused)
{
    const bool is_dense = refused->switch_key && !moe_json_flag(moe_json_get(text, refused->switch_key), false);
    moe_error cause = {"this is a dense model, with no MoE layer"};
    if (!is_dense)
        moe_set_message(&cause, "this family of MoE models is not supported: %s", refused->cause);
    moe_json_refuse(moe_json_get(config, "model_type"), cause.message);
}

void moe_find_text_model(moe_json root, moe_text_model *model)
{
    *model = (moe_text_model){.path = {root}};
    descend(root, model);
    if (root.fault->status)
        return;
    if (!type_of(root)[0])
        moe_json_text(moe_json_required(moe_outermost(model, "model_type")), "");
    const moe_json text = model->path[model->depth - 1];
    const moe_family *family = NULL;
    for (uint32_t i = 0; i < model->depth && (!family || (family->flags & MOE_FAMILY_ANY_TEXT_MODEL)); i++) {
        const char *type = type_of(model->path[i]);
        const moe_refused_family *refused = moe_refused_family_find(type);
        moe_family found;
        if (family && family->own_text && moe_name_in(type, family->own_text))
            continue;
        if (refused) {
            refuse_family(model->path[i], text, refused);
        } else if (moe_family_find(type, &found)) {
            if (family)
                memcpy(found.prefixes, family->prefixes, sizeof found.prefixes);
            else
                model->has_unknown_wrapper = i > 0;
            model->family = found;
            family = &model->family;
        } else if (type[0]) {
            family = NULL;
        }
    }
    if (!family)
        moe_json_refuse(moe_innermost(model, "model_type"),
                        names_experts(text)
                            ? "this family of MoE models is not known; docs/formats.md lists those that are"
                            : "this is a dense model, or one of an unknown family: the config names no experts");
}
