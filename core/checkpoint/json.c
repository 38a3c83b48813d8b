#include "checkpoint/json.h"

#include "base/numeric.h"
#include "checkpoint/bounds.h"
#include "checkpoint/json_c/allocator.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Complaints ---- */

enum {
    SHOWN_BYTES = 200
};

static bool is_full(const moe_error *shown)
{
    return strlen(shown->message) > SHOWN_BYTES;
}

/* The start of a value. json-c would print all of it, which for a hostile file may be 100 MB for each complaint. */
static void show(json_object *value, moe_error *shown)
{
    const double number = json_object_is_type(value, json_type_double) ? json_object_get_double(value) : 0;
    switch (json_object_get_type(value)) {
    case json_type_null:
        moe_append(shown, "null");
        break;
    case json_type_boolean:
        moe_append(shown, "%s", json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
        moe_append(shown, "%lld", (long long)json_object_get_int64(value));
        break;
    case json_type_double:
        if (isfinite(number))
            moe_append(shown, "%.15g", number);
        else
            moe_append(shown, "%s", isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
        break;
    case json_type_string:
        moe_append(shown, "\"%.*s\"", SHOWN_BYTES, json_object_get_string(value));
        break;
    case json_type_array:
        moe_append(shown, "[");
        for (size_t i = 0; i < json_object_array_length(value) && !is_full(shown); i++) {
            moe_append(shown, "%s", i ? "," : "");
            show(json_object_array_get_idx(value, i), shown);
        }
        moe_append(shown, "]");
        break;
    case json_type_object:
        moe_append(shown, "{");
        for (struct lh_entry *entry = json_object_get_object(value)->head; entry && !is_full(shown);
             entry = entry->next) {
            moe_append(shown, "%s\"%.*s\":", entry->prev ? "," : "", SHOWN_BYTES, (const char *)lh_entry_k(entry));
            show(lh_entry_v(entry), shown);
        }
        moe_append(shown, "}");
        break;
    }
}

static void complain(moe_json json, moe_status status, const char *cause)
{
    if (json.fault->status)
        return;
    moe_error shown = {""};
    show(json.value, &shown);
    moe_fault_set(json.fault, status, "%s: %s is %.*s%s: %s", json.file, json.field, SHOWN_BYTES,
                  json.value ? shown.message : "missing", is_full(&shown) ? "..." : "", cause);
}

void moe_json_invalid(moe_json json, const char *format, ...)
{
    moe_error cause;
    va_list arguments;
    va_start(arguments, format);
    moe_set_message_list(&cause, format, arguments);
    va_end(arguments);
    complain(json, MOE_ERROR_FORMAT, cause.message);
}

void moe_json_refuse(moe_json json, const char *cause)
{
    complain(json, MOE_ERROR_UNSUPPORTED, cause);
}

void moe_json_expect(moe_json json, const char *names)
{
    if (!json.value || moe_json_is(json, names))
        return;
    moe_error cause;
    moe_set_message(&cause, "it is not supported (supported: %s)", names);
    moe_json_refuse(json, cause.message);
}

void moe_json_forbid(moe_json json, const char *what)
{
    if (!moe_json_is_set(json))
        return;
    moe_error cause;
    moe_set_message(&cause, "%s are not supported", what);
    moe_json_refuse(json, cause.message);
}

/* ---- Containers ---- */

static bool is_present_as(moe_json json, json_type type, const char *noun)
{
    if (json.value && !moe_json_has_type(json, type))
        moe_json_invalid(json, "it must be %s", noun);
    return moe_json_has_type(json, type);
}

/* Copies as much as fits. This runs a dozen times for each tensor of a header, where snprintf doubled the time. */
static void extend_field(moe_json *json, const char *text)
{
    const size_t used = strlen(json->field);
    const size_t length = strnlen(text, sizeof json->field - 1 - used);
    *(char *)mempcpy(json->field + used, text, length) = '\0';
}

static moe_json child(moe_json parent, const char *key, json_object *value)
{
    if (parent.field[0] && *key != '[')
        extend_field(&parent, ".");
    extend_field(&parent, key);
    parent.value = value;
    return parent;
}

typedef struct short_key {
    char text[64];
} short_key;

static short_key first_key(const char *keys)
{
    short_key first = {""};
    memcpy(first.text, keys, MOE_MIN(strcspn(keys, "|"), sizeof first.text - 1));
    return first;
}

moe_json moe_json_get(moe_json object, const char *key)
{
    const bool present = is_present_as(object, json_type_object, "an object");
    for (const char *rest = key; present && *rest;) {
        const short_key one = first_key(rest);
        json_object *value = json_object_object_get(object.value, one.text);
        if (value)
            return child(object, one.text, value);
        rest += strcspn(rest, "|");
        rest += *rest == '|';
    }
    return child(object, first_key(key).text, NULL);
}

/* Refuses a list or object that is too long before any time is spent on its entries. */
static bool can_go_through(moe_json json, size_t entries)
{
    if (entries > MOE_MAX_RULES)
        moe_fault_set(json.fault, MOE_ERROR_UNSUPPORTED, "%s: %s has %zu entries; the limit is %d", json.file,
                      json.field, entries, MOE_MAX_RULES);
    return !json.fault->status;
}

size_t moe_json_length(moe_json list)
{
    const size_t length = is_present_as(list, json_type_array, "a list") ? json_object_array_length(list.value) : 0;
    return can_go_through(list, length) ? length : 0;
}

moe_json moe_json_at(moe_json list, size_t index)
{
    char key[32];
    (void)snprintf(key, sizeof key, "[%zu]", index);
    return child(list, key, index < moe_json_length(list) ? json_object_array_get_idx(list.value, index) : NULL);
}

moe_json moe_json_for_layer(moe_json json, uint32_t layer)
{
    return moe_json_has_type(json, json_type_array) ? moe_json_at(json, layer) : json;
}

void moe_json_each(moe_json json, void (*visit)(moe_json value, void *context), void *context)
{
    if (moe_json_has_type(json, json_type_array)) {
        /* The parser limits the depth. */
        for (size_t i = 0; i < moe_json_length(json); i++)
            moe_json_each(moe_json_at(json, i), visit, context);
    } else if (json.value) {
        visit(json, context);
    }
}

bool moe_json_next_key(moe_json object, moe_json_member *member)
{
    if (!is_present_as(object, json_type_object, "an object") ||
        !can_go_through(object, (size_t)json_object_object_length(object.value)))
        return false;
    member->entry = member->entry ? member->entry->next : json_object_get_object(object.value)->head;
    if (!member->entry)
        return false;
    member->key = lh_entry_k(member->entry);
    member->value = child(object, member->key, lh_entry_v(member->entry));
    return true;
}

bool moe_json_next(moe_json object, moe_json_member *member)
{
    while (moe_json_next_key(object, member))
        if (member->value.value)
            return true;
    return false;
}

typedef struct add_call {
    json_object *object;
    const moe_json_member *member;
    bool added;
} add_call;

static void add(void *context)
{
    add_call *call = context;
    call->added = json_object_object_add(call->object, call->member->key, call->member->value.value) == 0;
}

void moe_json_add(moe_json object, const moe_json_member *member)
{
    add_call call = {object.value, member, false};
    moe_json_attempt(add, &call, object.fault);
    moe_allocated(object.fault, call.added ? json_object_get(member->value.value) : NULL);
}

/* ---- Scalars ---- */

/* NaN for what is no number. */
static double numeric_value(moe_json json)
{
    const bool numeric = moe_json_has_type(json, json_type_int) || moe_json_has_type(json, json_type_double);
    return numeric ? json_object_get_double(json.value) : NAN;
}

int64_t moe_json_integer(moe_json json, int64_t least, int64_t most, int64_t fallback)
{
    const double value = numeric_value(json);
    if (value >= (double)least && value <= (double)most && value == floor(value))
        return (int64_t)value;
    if (json.value)
        moe_json_invalid(json, "it must be a whole number from %lld to %lld", (long long)least, (long long)most);
    return fallback;
}

float moe_json_number(moe_json json, float fallback)
{
    const double value = numeric_value(json);
    if (value >= 0 && value <= FLT_MAX)
        return (float)value;
    if (json.value)
        moe_json_invalid(json, "it must be a finite number, and not negative");
    return fallback;
}

bool moe_json_flag(moe_json json, bool fallback)
{
    const double value = numeric_value(json);
    if (value == 0 || value == 1)
        return value == 1;
    return is_present_as(json, json_type_boolean, "true or false") ? json_object_get_boolean(json.value) : fallback;
}

const char *moe_json_text(moe_json json, const char *fallback)
{
    return is_present_as(json, json_type_string, "a string") ? json_object_get_string(json.value) : fallback;
}

moe_json moe_json_required(moe_json json)
{
    if (!json.value)
        moe_json_invalid(json, "it is required");
    return json;
}

float moe_json_positive(moe_json json)
{
    const float value = moe_json_number(moe_json_required(json), 1);
    if (value == 0)
        moe_json_invalid(json, "it must be positive");
    return value;
}

void moe_json_agree(moe_json one, moe_json other)
{
    if (!one.value || !other.value || numeric_value(one) == numeric_value(other) ||
        json_object_equal(one.value, other.value))
        return;
    moe_error shown = {""};
    show(other.value, &shown);
    moe_json_invalid(one, "%s is %.*s, and no tensor can tell which is meant", other.field, SHOWN_BYTES, shown.message);
}

uint32_t moe_json_count(moe_json json, uint32_t most)
{
    return (uint32_t)moe_json_integer(moe_json_required(json), 1, most, 1);
}

bool moe_name_in(const char *name, const char *names)
{
    const size_t wanted = strnlen(name, strlen(names) + 1);
    while (*names) {
        const size_t length = strcspn(names, "|");
        if (length == wanted && strncasecmp(name, names, length) == 0)
            return true;
        names += length + (names[length] == '|');
    }
    return false;
}

bool moe_json_is(moe_json json, const char *names)
{
    return moe_json_has_type(json, json_type_string) && moe_name_in(json_object_get_string(json.value), names);
}

bool moe_json_is_infinite(moe_json json)
{
    /* transformers 5 writes it as {"__float__": "Infinity"}. */
    return numeric_value(json) == INFINITY ||
           (moe_json_has_type(json, json_type_object) && moe_json_is(moe_json_get(json, "__float__"), "Infinity"));
}

/* A setting may be asked about once for each override, so a hostile run of nulls is not followed to its end. */
static bool has_member(json_object *object)
{
    struct lh_entry *entry = json_object_get_object(object)->head;
    for (int seen = 0; entry && !lh_entry_v(entry) && seen < 1024; seen++)
        entry = entry->next;
    return entry != NULL;
}

bool moe_json_is_set(moe_json json)
{
    if (moe_json_has_type(json, json_type_object))
        return has_member(json.value);
    if (moe_json_has_type(json, json_type_array))
        return json_object_array_length(json.value) > 0;
    return json_object_get_boolean(json.value);
}
