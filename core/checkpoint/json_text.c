#include "checkpoint/json_text.h"

#include "base/numeric.h"
#include "checkpoint/bounds.h"
#include "checkpoint/files.h"
#include "checkpoint/json_c/allocator.h"

#include <stdlib.h>
#include <string.h>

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

typedef struct parse_call {
    const char *text;
    size_t bytes;
    json_object *value;
    size_t used;
    enum json_tokener_error result;
} parse_call;

static void parse(void *context)
{
    parse_call *call = context;
    json_tokener *parser = json_tokener_new_ex(MOE_MAX_JSON_DEPTH + 1);
    if (!parser)
        return;
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    call->value = json_tokener_parse_ex(parser, call->text, (int)call->bytes);
    call->result = json_tokener_get_error(parser);
    call->used = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
}

json_object *moe_json_parse(const char *text, size_t bytes, size_t *offset, const char *file, moe_fault *fault)
{
    parse_call call = {.text = text + *offset, .bytes = bytes - *offset, .result = json_tokener_error_size};
    moe_json_attempt(parse, &call, fault);
    if (fault->status)
        return NULL;
    *offset = MOE_MIN(bytes, *offset + call.used);
    if (call.result == json_tokener_error_depth)
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: at line %zu, the limit is %d levels of lists and objects",
                      file, line_number(text, *offset), MOE_MAX_JSON_DEPTH);
    else if (call.result != json_tokener_success)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: invalid JSON at line %zu (byte %zu): %s", file,
                      line_number(text, *offset), *offset,
                      call.result == json_tokener_continue ? "the text is truncated"
                                                           : json_tokener_error_desc(call.result));
    return call.value;
}

static void check_text(const char *text, size_t bytes, const char *name, moe_fault *fault)
{
    if (bytes == 0) {
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the file is empty", name);
    } else if (bytes > MOE_MAX_JSON_BYTES) {
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: the limit for a JSON text is %d bytes", name,
                      MOE_MAX_JSON_BYTES);
    } else if (memchr(text, '\0', MOE_MIN(bytes, 4))) {
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: is not UTF-8 text; if it is UTF-16, save it as UTF-8", name);
    } else {
        const moe_json_size size = moe_json_measure(text, bytes);
        if (size.values > MOE_MAX_JSON_VALUES || size.containers > MOE_MAX_JSON_CONTAINERS)
            moe_fault_set(fault, MOE_ERROR_UNSUPPORTED,
                          "%s: has %zu values, with %zu lists and objects; the limits are %d and %d", name, size.values,
                          size.containers, MOE_MAX_JSON_VALUES, MOE_MAX_JSON_CONTAINERS);
    }
}

moe_json moe_json_read_text(const char *text, size_t bytes, const char *name, moe_fault *fault)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    const size_t mark_bytes = sizeof byte_order_mark - 1;
    moe_json json = {.fault = fault, .file = name};
    if (!fault->status)
        check_text(text, bytes, name, fault);
    if (fault->status)
        return json;
    size_t offset = bytes >= mark_bytes && !memcmp(text, byte_order_mark, mark_bytes) ? mark_bytes : 0;
    json.value = moe_json_parse(text, bytes, &offset, name, fault);
    if (offset != bytes || !moe_json_has_type(json, json_type_object))
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: must hold one JSON object and nothing else", name);
    return json;
}

moe_json moe_json_read(const char *path, moe_fault *fault)
{
    size_t bytes = 0;
    char *text = moe_read_file(path, MOE_MAX_JSON_BYTES, &bytes, fault);
    const moe_json json = moe_json_read_text(text, bytes, path, fault);
    free(text);
    return json;
}

typedef struct print_call {
    json_object *value;
    char *text;
} print_call;

static void print(void *context)
{
    print_call *call = context;
    /* json-c hangs its buffer on the value that it prints. If memory runs out, that must not be the caller's. */
    json_object *copy = NULL;
    if (json_object_deep_copy(call->value, &copy, NULL) != 0)
        return;
    const char *text = json_object_to_json_string_ext(copy, JSON_C_TO_STRING_NOSLASHESCAPE);
    call->text = text ? strdup(text) : NULL;
    json_object_put(copy);
}

char *moe_json_print(moe_json json)
{
    print_call call = {json.value, NULL};
    moe_json_attempt(print, &call, json.fault);
    return moe_allocated(json.fault, call.text);
}
