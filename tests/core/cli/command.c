#include "command.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

enum {
    MAX_WORDS = 32,
    LINE_BYTES = 2048
};

static process last;
static json_object *last_json;

int command_enter(void **state)
{
    unsetenv("MOE_BACKEND");
    unsetenv("MOE_PLUGIN_PATH");
    unsetenv("FAULT");
    int status = scratch_enter(state);
    if (status == 0)
        use_fixture("ct-int4-group");
    return status;
}

static void forget(void)
{
    process_free(&last);
    json_object_put(last_json);
    last_json = NULL;
}

int command_leave(void **state)
{
    forget();
    return scratch_leave(state);
}

void use_fixture(const char *name)
{
    char path[PATH_MAX];
    unlink("model");
    unlink("in");
    snprintf(path, sizeof path, FIXTURE("%s"), name);
    assert_int_equal(symlink(path, "model"), 0);
    assert_int_equal(symlink("model/io.safetensors", "in"), 0);
}

void copy_model(void)
{
    folder_copy("model", "copy");
    assert_true(unlink("model") == 0 && rename("copy", "model") == 0);
}

void use_fault(const char *fault)
{
    setenv("MOE_PLUGIN_PATH", PLUGIN_FOLDER("faulty"), 1);
    setenv("FAULT", fault, 1);
}

const process *moe_with(int process_flags, int status, const char *line)
{
    char words[LINE_BYTES];
    snprintf(words, sizeof words, "%s", line);
    const char *argv[MAX_WORDS + 1] = {MOE_BINARY_DIR "/bin/moe"};
    char *rest = NULL;
    for (size_t count = 1; count < MAX_WORDS && argv[count - 1]; count++)
        argv[count] = strtok_r(count == 1 ? words : NULL, " ", &rest);
    forget();
    last = process_run(argv, process_flags);
    if (last.status != status)
        fail_msg("moe %s: status %d, not %d\n%s%s", line, last.status, status, last.err, last.out);
    if (status != 0)
        assert_contains(last.err, "moe");
    else if (!(process_flags & PROCESS_TERMINAL))
        assert_string_equal(last.err, "");
    return &last;
}

__attribute__((format(printf, 3, 0))) static const process *run_line(int status, const char *ending, const char *format,
                                                                     va_list arguments)
{
    char line[LINE_BYTES];
    int length = vsnprintf(line, sizeof line, format, arguments);
    assert_true(length + strlen(ending) < sizeof line);
    snprintf(line + length, sizeof line - (size_t)length, "%s", ending);
    return moe_with(0, status, line);
}

const process *moe(int status, const char *line, ...)
{
    va_list arguments;
    va_start(arguments, line);
    run_line(status, "", line, arguments);
    va_end(arguments);
    return &last;
}

json_object *moe_json(int status, const char *line, ...)
{
    va_list arguments;
    va_start(arguments, line);
    run_line(status, " --json", line, arguments);
    va_end(arguments);
    json_tokener *parser = json_tokener_new();
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    last_json = json_tokener_parse_ex(parser, last.out, (int)strlen(last.out) + 1);
    json_tokener_free(parser);
    if (!json_object_is_type(last_json, json_type_object))
        fail_msg("not one JSON object:\n%s", last.out);
    return last_json;
}

json_object *member(json_object *object, const char *key, json_type type)
{
    json_object *value = NULL;
    bool present = json_object_object_get_ex(object, key, &value);
    bool whole_number = type == json_type_double && json_object_is_type(value, json_type_int);
    if (!present || !(json_object_is_type(value, type) || whole_number))
        fail_msg("no %s \"%s\" in %s", json_type_to_name(type), key, json_object_to_json_string(object));
    return value;
}

const char *text_of(json_object *object, const char *key)
{
    return json_object_get_string(member(object, key, json_type_string));
}

double number_of(json_object *object, const char *key)
{
    return json_object_get_double(member(object, key, json_type_double));
}

bool flag_of(json_object *object, const char *key)
{
    return json_object_get_boolean(member(object, key, json_type_boolean));
}

size_t length_of(json_object *object, const char *key)
{
    return json_object_array_length(member(object, key, json_type_array));
}

json_object *item_of(json_object *object, const char *key, size_t index)
{
    assert_true(index < length_of(object, key));
    return json_object_array_get_idx(member(object, key, json_type_array), index);
}

json_object *find_item(json_object *object, const char *key, const char *name_key, const char *name)
{
    for (size_t i = 0; i < length_of(object, key); i++) {
        if (strcmp(text_of(item_of(object, key, i), name_key), name) == 0)
            return item_of(object, key, i);
    }
    return NULL;
}
