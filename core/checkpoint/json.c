#include "checkpoint/json.h"

#include "checkpoint/bounds.h"
#include "checkpoint/files.h"
#include "common/numeric.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Parsing ---- */

/* The index of the quote that closes the string which opens at `start`, or else at least `bytes`. */
static size_t string_end(const char *text, size_t bytes, size_t start)
{
    size_t i = start + 1;
    while (i < bytes && text[i] != text[start])
        i += text[i] == '\\' ? 2 : 1;
    return i;
}

moe_json_size moe_json_measure(const char *text, size_t bytes)
{
    moe_json_size size = {0};
    size_t member_start = 0;
    int64_t depth = 0;
    for (size_t i = 0; i < bytes; i++) {
        switch (text[i]) {
        case '"':
        case '\'': /* json-c takes these around a key, even when it is strict */
            i = string_end(text, bytes, i);
            break;
        case '{':
        case '[':
            depth++;
            size.containers++;
            /* fall through */
        case ',':
            size.values++;
            size.largest_member = MOE_MAX(size.largest_member, size.values - member_start);
            break;
        case '}':
        case ']':
            depth--;
            break;
        case ':':
            if (depth == 1) {
                size.members++;
                member_start = size.values;
            }
            break;
        default:
            break;
        }
    }
    return size;
}

static size_t line_number(const char *text, size_t offset)
{
    size_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}

json_object *moe_json_parse(json_tokener *parser, const char *text, size_t bytes, size_t *offset, const char *file,
                            moe_fault *fault)
{
    if (fault->status)
        return NULL;
    json_tokener_reset(parser);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    json_object *value = json_tokener_parse_ex(parser, text + *offset, (int)(bytes - *offset));
    const enum json_tokener_error result = json_tokener_get_error(parser);
    *offset = MOE_MIN(bytes, *offset + json_tokener_get_parse_end(parser));
    if (result != json_tokener_success)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: invalid JSON at line %zu (byte %zu): %s", file,
                      line_number(text, *offset), *offset,
                      result == json_tokener_continue ? "the text is truncated" : json_tokener_error_desc(result));
    return value;
}

/* json-c 0.16 can crash, or drop a member, when an allocation fails. Asking for all of the memory first turns a tight
 * limit on the process into an error. */
static void reserve_memory(size_t bytes, const moe_json_size *size, moe_fault *fault)
{
    enum {
        VALUE_BYTES = 250,
        CONTAINER_BYTES = 800
    };
    void *volatile trial = malloc(2 * bytes + size->values * VALUE_BYTES + size->containers * CONTAINER_BYTES);
    free(moe_allocated(fault, trial));
}

static void check_text(const moe_mapping *text, const char *path, moe_fault *fault)
{
    if (text->bytes > MOE_MAX_JSON_BYTES) {
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: has %zu bytes; the limit for a JSON file is %d", path,
                      text->bytes, MOE_MAX_JSON_BYTES);
    } else if (!text->data) {
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the file is empty", path);
    } else if (memchr(text->data, '\0', MOE_MIN(text->bytes, 4))) {
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: is not UTF-8 text; if it is UTF-16, save it as UTF-8", path);
    } else {
        const moe_json_size size = moe_json_measure(text->data, text->bytes);
        if (size.values > MOE_MAX_JSON_VALUES || size.containers > MOE_MAX_JSON_CONTAINERS)
            moe_fault_set(fault, MOE_ERROR_UNSUPPORTED,
                          "%s: has %zu values, with %zu lists and objects; the limits are %d and %d", path, size.values,
                          size.containers, MOE_MAX_JSON_VALUES, MOE_MAX_JSON_CONTAINERS);
        else
            reserve_memory(text->bytes, &size, fault);
    }
}

moe_json moe_json_read(const char *path, moe_fault *fault)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    const size_t mark_bytes = sizeof byte_order_mark - 1;
    moe_json json = {.fault = fault, .file = path};
    moe_mapping text = moe_map_file(path, fault);
    if (!fault->status)
        check_text(&text, path, fault);
    json_tokener *parser = fault->status ? NULL : moe_allocated(fault, json_tokener_new());
    if (parser) {
        size_t offset = text.bytes >= mark_bytes && !memcmp(text.data, byte_order_mark, mark_bytes) ? mark_bytes : 0;
        json.value = moe_json_parse(parser, text.data, text.bytes, &offset, path, fault);
        if (offset != text.bytes || !moe_json_has_type(json, json_type_object))
            moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: must hold one JSON object and nothing else", path);
        json_tokener_free(parser);
    }
    moe_unmap_file(&text);
    return json;
}

/* ---- Complaints ---- */

static void complain(moe_json json, moe_status status, const char *cause)
{
    if (json.fault->status)
        return;
    const int style = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;
    const int shown = 200;
    const char *value = json.value ? json_object_to_json_string_ext(json.value, style) : "missing";
    if (moe_allocated(json.fault, (void *)value))
        moe_fault_set(json.fault, status, "%s: %s is %.*s%s: %s", json.file, json.field, shown, value,
                      strlen(value) > (size_t)shown ? "..." : "", cause);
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

static moe_json child(moe_json parent, const char *key, json_object *value)
{
    const size_t used = strlen(parent.field);
    (void)snprintf(parent.field + used, sizeof parent.field - used, "%s%s", used && *key != '[' ? "." : "", key);
    parent.value = value;
    return parent;
}

moe_json moe_json_get(moe_json object, const char *key)
{
    const bool present = is_present_as(object, json_type_object, "an object");
    char one[64];
    for (const char *rest = key; present && *rest;) {
        const size_t length = strcspn(rest, "|");
        (void)snprintf(one, sizeof one, "%.*s", (int)length, rest);
        json_object *value = json_object_object_get(object.value, one);
        if (value)
            return child(object, one, value);
        rest += length + (rest[length] == '|');
    }
    (void)snprintf(one, sizeof one, "%.*s", (int)strcspn(key, "|"), key);
    return child(object, one, NULL);
}

size_t moe_json_length(moe_json list)
{
    return is_present_as(list, json_type_array, "a list") && !list.fault->status ? json_object_array_length(list.value)
                                                                                 : 0;
}

moe_json moe_json_at(moe_json list, size_t index)
{
    char key[32];
    (void)snprintf(key, sizeof key, "[%zu]", index);
    return child(list, key, index < moe_json_length(list) ? json_object_array_get_idx(list.value, index) : NULL);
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

bool moe_json_next(moe_json object, moe_json_member *member)
{
    if (!is_present_as(object, json_type_object, "an object") || object.fault->status)
        return false;
    member->entry = member->entry ? member->entry->next : json_object_get_object(object.value)->head;
    if (!member->entry)
        return false;
    member->key = lh_entry_k(member->entry);
    member->value = child(object, member->key, lh_entry_v(member->entry));
    return true;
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

uint32_t moe_json_count(moe_json json, uint32_t most)
{
    return (uint32_t)moe_json_integer(moe_json_required(json), 1, most, 1);
}

bool moe_name_in(const char *name, const char *names)
{
    const size_t wanted = strlen(name);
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

bool moe_json_is_set(moe_json json)
{
    if (moe_json_has_type(json, json_type_object))
        return json_object_object_length(json.value) > 0;
    if (moe_json_has_type(json, json_type_array))
        return json_object_array_length(json.value) > 0;
    return json_object_get_boolean(json.value);
}
