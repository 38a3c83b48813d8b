/* Every fixture's JSON files, saved in other ways, give the very same layer. */
#include "model.h"

#include <ctype.h>
#include <glob.h>
#include <json.h>
#include <json_visit.h>
#include <unistd.h>

typedef enum spelling {
    AS_ON_WINDOWS, /* a byte-order mark and CRLF */
    REAL_NUMBERS,
    UPPER_CASE,
    WITHOUT_NULLS,
    NULLS_FOR_ABSENT_FIELDS,
    NUM_SPELLINGS
} spelling;

typedef struct rewriting {
    spelling how;
    json_object *known_keys; /* of every object in every fixture */
    int changes;
} rewriting;

/* A list's texts are the names of modules, which are case-sensitive, and so is the value of one key. */
static bool is_a_settings_value(json_object *value, const char *key)
{
    return key && json_object_is_type(value, json_type_string) && strcmp(key, "block_name_to_quantize") != 0;
}

static void respell_object(json_object *object, rewriting *job)
{
    json_object_object_foreach(job->known_keys, key, unused)
    {
        (void)unused;
        json_object *value = NULL;
        const bool is_there = json_object_object_get_ex(object, key, &value);
        if (job->how == WITHOUT_NULLS && is_there && !value) {
            json_object_object_del(object, key);
            job->changes++;
        } else if (job->how == NULLS_FOR_ABSENT_FIELDS && !is_there && key[0] != '-') {
            /* In GPTQ's overrides, a key that starts with "-:" is an exclusion whatever its value. */
            json_object_object_add(object, key, NULL);
            job->changes++;
        }
    }
}

static int respell(json_object *value, int flags, json_object *parent, const char *key, size_t *index, void *context)
{
    (void)parent, (void)index;
    rewriting *job = context;
    char text[256];
    if (json_object_is_type(value, json_type_object) && flags == JSON_C_VISIT_SECOND) {
        respell_object(value, job);
    } else if (job->how == REAL_NUMBERS && json_object_is_type(value, json_type_int)) {
        snprintf(text, sizeof text, "%s.0", json_object_get_string(value));
        json_object_set_serializer(value, json_object_userdata_to_json_string, strdup(text), json_object_free_userdata);
        job->changes++;
    } else if (job->how == UPPER_CASE && is_a_settings_value(value, key)) {
        snprintf(text, sizeof text, "%s", json_object_get_string(value));
        for (char *letter = text; *letter; letter++)
            *letter = (char)(isupper(*letter) ? tolower(*letter) : toupper(*letter));
        json_object_set_string(value, text);
        job->changes++;
    }
    return JSON_C_VISIT_RETURN_CONTINUE;
}

static void rewrite(const char *from, const char *to, rewriting *job)
{
    json_object *root = json_object_from_file(from);
    assert_non_null(root);
    json_c_visit(root, 0, respell, job);
    assert_int_equal(json_object_to_file_ext(to, root, JSON_C_TO_STRING_PRETTY), 0);
    json_object_put(root);
    if (job->how == AS_ON_WINDOWS) {
        file_replace(to, "\n", "\r\n");
        char *text = file_read(to, NULL);
        FILE *file = fopen(to, "wb");
        assert_true(file && fprintf(file, "\xef\xbb\xbf%s\r\n", text) > 0 && fclose(file) == 0);
        free(text);
        job->changes++;
    }
}

static int note_key(json_object *value, int flags, json_object *parent, const char *key, size_t *index, void *keys)
{
    (void)value, (void)flags, (void)parent, (void)index;
    if (key)
        json_object_object_add(keys, key, NULL);
    return JSON_C_VISIT_RETURN_CONTINUE;
}

static void check_fixture(const char *folder, rewriting *job)
{
    char pattern[4096];
    glob_t files;
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    assert_int_equal(glob(pattern, 0, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        const char *path = files.gl_pathv[i];
        const char *name = strrchr(path, '/') + 1;
        /* The values in an index are the names of files. */
        if (strstr(name, ".json") && !(job->how == UPPER_CASE && strstr(name, "index")))
            rewrite(path, name, job);
        else
            assert_int_equal(symlink(path, name), 0);
    }
    text_buffer clean = model_digest(model_open(folder));
    text_buffer saved = model_digest(model_open("."));
    if (!same_text(&clean, &saved))
        fail_msg("%s differs under spelling %d", folder, job->how);
    free(clean.text);
    free(saved.text);
    for (size_t i = 0; i < files.gl_pathc; i++)
        assert_int_equal(remove(strrchr(files.gl_pathv[i], '/') + 1), 0);
    globfree(&files);
}

static void every_fixture_in_every_spelling(void **state)
{
    (void)state;
    glob_t configs;
    json_object *keys = json_object_new_object();
    assert_int_equal(glob(MOE_SOURCE_DIR "/tests/fixtures/checkpoints/*/config.json", 0, NULL, &configs), 0);
    for (size_t i = 0; i < configs.gl_pathc; i++) {
        json_object *root = json_object_from_file(configs.gl_pathv[i]);
        json_c_visit(root, 0, note_key, keys);
        json_object_put(root);
        *strrchr(configs.gl_pathv[i], '/') = '\0';
    }
    for (spelling how = 0; how < NUM_SPELLINGS; how++) {
        rewriting job = {how, keys, 0};
        for (size_t i = 0; i < configs.gl_pathc; i++)
            check_fixture(configs.gl_pathv[i], &job);
        assert_true(job.changes >= 70);
    }
    json_object_put(keys);
    globfree(&configs);
}

int main(void)
{
    const struct CMUnitTest tests[] = {scratch_test(every_fixture_in_every_spelling)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
