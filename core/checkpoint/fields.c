#include "checkpoint/fields.h"

#include "base/numeric.h"

#include <string.h>

typedef struct one_key {
    char text[64];
} one_key;

/* Takes the first key from a list of them. */
static one_key next_key(const char **keys, const char *separator)
{
    one_key key = {""};
    const size_t length = strcspn(*keys, separator);
    memcpy(key.text, *keys, MOE_MIN(length, sizeof key.text - 1));
    *keys += length + ((*keys)[length] != '\0');
    return key;
}

static moe_json follow(moe_json json, const char *path, bool *is_there)
{
    while (*path) {
        const one_key step = next_key(&path, ".");
        *is_there = moe_json_has_type(json, json_type_object) && json_object_object_get_ex(json.value, step.text, NULL);
        json = moe_json_get(json, step.text);
    }
    return json;
}

static const struct lh_entry *find_listed(const moe_fields *fields, const char *keys, bool publishers)
{
    for (const struct lh_entry *entry = json_object_get_object(fields->listed)->head; entry; entry = entry->next) {
        const char *spellings = lh_entry_k(entry);
        if ((spellings[0] == '?') != publishers)
            continue;
        spellings += publishers;
        if (moe_name_in(next_key(&spellings, "|").text, keys))
            return entry;
    }
    return NULL;
}

/* `is_there` says whether the config has any of the spellings, even as null. */
static moe_json stated(const moe_fields *fields, const char *spellings, bool must_agree, bool *is_there)
{
    moe_json chosen = follow(fields->config, next_key(&spellings, "|").text, is_there);
    while (*spellings) {
        bool has_alias = false;
        const moe_json alias = follow(fields->config, next_key(&spellings, "|").text, &has_alias);
        *is_there = *is_there || has_alias;
        if (must_agree)
            moe_json_agree(chosen, alias);
        if (alias.value && (!chosen.value || fields->reading == MOE_AS_TRANSFORMERS))
            chosen = alias;
    }
    return chosen;
}

static moe_json find_field(const moe_fields *fields, const char *keys, bool must_agree)
{
    bool is_there = false;
    const struct lh_entry *entry = fields->reading == MOE_AS_WRITTEN ? find_listed(fields, keys, true) : NULL;
    if (entry) {
        const moe_json own = stated(fields, (const char *)lh_entry_k(entry) + 1, must_agree, &is_there);
        if (own.value)
            return own;
    }
    entry = find_listed(fields, keys, false);
    moe_json field = stated(fields, entry ? lh_entry_k(entry) : next_key(&keys, "|").text, must_agree, &is_there);
    if (!entry || !is_there)
        field.value = entry ? lh_entry_v(entry) : NULL;
    return field;
}

moe_json moe_field(const moe_fields *fields, const char *keys)
{
    return find_field(fields, keys, true);
}

moe_json moe_size_field(const moe_fields *fields, const char *keys)
{
    return find_field(fields, keys, false);
}

bool moe_has_field(const moe_fields *fields, const char *keys)
{
    return find_listed(fields, keys, false) != NULL;
}

bool moe_field_is_default(const moe_fields *fields, const char *keys)
{
    const struct lh_entry *entry = find_listed(fields, keys, false);
    bool is_there = false;
    return !entry || !stated(fields, lh_entry_k(entry), false, &is_there).value;
}

void moe_forbid_overrides(const moe_fields *fields)
{
    const moe_json layers = moe_json_get(fields->config, "per_layer_config");
    for (moe_json_member layer = {0}; moe_json_next(layers, &layer);) {
        for (const struct lh_entry *entry = json_object_get_object(fields->listed)->head; entry; entry = entry->next) {
            const moe_json own = moe_json_get(layer.value, lh_entry_k(entry));
            if (own.value)
                moe_json_refuse(own, "a layer's own value for this field is not supported");
        }
    }
}
