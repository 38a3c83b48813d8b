/* A plugin is installed by dropping in a file. These are the ways in which that goes wrong. */
#include "command.h"
#include "verify/call.h"
#include "verify/case_list.h"
#include "verify/compare.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define REFERENCE MOE_BINARY_DIR "/lib/moe/reference.so"
#define VERSION(number) PLUGIN_FOLDER("versions/" #number ".so")

static moe_error error;

/* As cp does it: the file is truncated, and keeps its inode. */
static void copy_over(const char *from, const char *to)
{
    size_t bytes = 0;
    char *contents = file_read(from, &bytes);
    FILE *file = fopen(to, "wb");
    assert_int_equal(fwrite(contents, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
    free(contents);
}

static json_object *listed_from(json_object *answer, const char *path)
{
    for (size_t i = 0; i < length_of(answer, "backends"); i++) {
        json_object *entry = item_of(answer, "backends", i);
        const char *own = json_object_get_string(json_object_object_get(entry, "path"));
        if (own && strcmp(own, path) == 0)
            return entry;
    }
    fail_msg("%s is not listed", path);
    return NULL;
}

static void the_file_with_the_plugins_name_wins(void **state)
{
    (void)state;
    assert_int_equal(mkdir("plugins", 0700), 0);
    file_copy(REFERENCE, "plugins/reference.old.so");
    file_copy(REFERENCE, "plugins/reference.so");
    setenv("MOE_PLUGIN_PATH", "plugins:./plugins", 1);
    json_object *answer = moe_json(0, "backends");
    assert_true(flag_of(listed_from(answer, "plugins/reference.so"), "available"));
    json_object *backup = listed_from(answer, "plugins/reference.old.so");
    assert_string_equal(text_of(backup, "name"), "reference.old");
    assert_contains(text_of(backup, "reason"), "is shadowed by plugins/reference.so");
    const char *text = moe(0, "backends")->out;
    assert_contains(text, "/moe/reference.so is shadowed by plugins/reference.so");
    assert_lacks(text, "./plugins");
    assert_string_equal(text_of(moe_json(0, "probe model --backend reference"), "selected"), "reference");
}

static void a_copy_that_ends_in_zeros_is_listed(void **state)
{
    (void)state;
    enum {
        COPIES = 97
    };
    size_t bytes = 0;
    char *contents = file_read(REFERENCE, &bytes);
    assert_int_equal(mkdir("plugins", 0700), 0);
    char path[64];
    for (size_t i = COPIES; i > 0; i--) {
        const size_t kept = bytes * i / (COPIES + 1);
        memset(contents + kept, 0, bytes - kept);
        snprintf(path, sizeof path, "plugins/half%zu.so", i);
        file_write(path, contents, bytes);
    }
    free(contents);
    setenv("MOE_PLUGIN_PATH", "plugins", 1);
    json_object *answer = moe_json(0, "backends");
    for (size_t i = COPIES; i > 0; i--) {
        snprintf(path, sizeof path, "plugins/half%zu.so", i);
        assert_contains(text_of(listed_from(answer, path), "reason"), "ends in zeros, as an unfinished copy does");
    }
}

static void an_entry_that_is_no_folder_is_listed(void **state)
{
    (void)state;
    file_copy(REFERENCE, "mine.so");
    setenv("MOE_PLUGIN_PATH", "nowhere:mine.so", 1);
    json_object *answer = moe_json(0, "backends");
    assert_contains(text_of(listed_from(answer, "nowhere"), "reason"),
                    "MOE_PLUGIN_PATH names nowhere, which is no folder");
    assert_contains(text_of(listed_from(answer, "mine.so"), "reason"), "name the folder that holds the plugin");
    assert_contains(moe(0, "probe model")->out, "MOE_PLUGIN_PATH names nowhere");
    assert_contains(moe(1, "probe model --backend mine")->err, "MOE_PLUGIN_PATH names mine.so");
}

/* ---- Under a host that is running ---- */

typedef struct host {
    moe_runtime *runtime;
    moe_device *device;
} host;

static host open_host(void)
{
    char *folder = realpath(".", NULL);
    host self;
    assert_int_equal(moe_runtime_open(&MOE_INIT(moe_runtime_options, .plugin_path = folder), &self.runtime, NULL),
                     MOE_OK);
    assert_int_equal(moe_device_open(self.runtime, MOE_PLATFORM_CPU, 0, &self.device, NULL), MOE_OK);
    free(folder);
    return self;
}

static void close_host(host self)
{
    moe_device_close(self.device);
    moe_runtime_close(self.runtime);
}

static moe_layer_config small_layer(void)
{
    static moe_expert_format format;
    format = same_formats("int4-g32");
    return MOE_INIT(moe_layer_config, .dtype = MOE_F32, .hidden_size = 64, .intermediate_size = 32, .num_experts = 2,
                    .top_k = 2, .num_formats = 1, .formats = &format);
}

static void a_layer_outlives_its_plugins_file(void **state)
{
    (void)state;
    file_copy(REFERENCE, "reference.so");
    const host running = open_host();
    const moe_backend_info *backend = NULL;
    assert_int_equal(moe_runtime_find_backend(running.runtime, "reference", &backend, NULL), MOE_OK);
    assert_lacks(backend->path, REFERENCE);

    const moe_layer_config config = small_layer();
    moe_weights weights = synthetic_open(&config, (synthetic_options){.seed = 1});
    moe_layer *layer = NULL;
    assert_int_equal(prepare_on(running.device, &config, "reference", &weights, NULL, &layer, &error), MOE_OK);
    batch tokens = batch_for(&config, 1);
    batch_draw_input(&tokens, 1);
    batch_draw_routing(&tokens, ROUTING_UNIFORM, 1);
    float before[64], after[64];
    assert_int_equal(call_once(running.device, layer, &tokens, POISON_NAN, before, &error), MOE_OK);
    assert_true(isnormal(before[0]));
    const char *const replacements[] = {REFERENCE, PLUGIN_FOLDER("stranger/stranger.so"), "model/config.json"};
    for (size_t i = 0; i < MOE_COUNT_OF(replacements); i++) {
        copy_over(replacements[i], "reference.so");
        assert_int_equal(call_once(running.device, layer, &tokens, POISON_NAN, after, &error), MOE_OK);
        assert_memory_equal(before, after, sizeof before);
    }
    batch_free(&tokens);
    moe_layer_free(layer);
    synthetic_close(&weights);
    close_host(running);
}

static const char *words_of(host self)
{
    const moe_layer_config config = small_layer();
    moe_plan *plan = NULL;
    assert_int_equal(plan_or_fail(self.device, &config, "versioned", &plan, &error), MOE_ERROR_UNSUPPORTED);
    return error.message;
}

static size_t files_open_after_another_host(void)
{
    close_host(open_host());
    return folder_count("/proc/self/fd");
}

static void a_later_runtime_gets_the_new_version(void **state)
{
    (void)state;
    file_copy(PLUGIN_FOLDER("versions/libneighbour.so.1"), "libneighbour.so.1");
    file_copy(VERSION(1), "versioned.so");
    const host first = open_host();
    assert_contains(words_of(first), "version 1 with its neighbour");
    assert_contains(words_of(first), "/versioned.so"); /* by which debuggers and profilers find its symbols */

    copy_over(VERSION(2), "versioned.so");
    const host second = open_host();
    assert_contains(words_of(second), "version 2 with its neighbour");
    assert_contains(words_of(first), "version 1 with its neighbour");
    const size_t open_files = folder_count("/proc/self/fd");
    assert_int_equal(files_open_after_another_host(), open_files);

    file_copy(VERSION(1), "next");
    assert_int_equal(rename("next", "versioned.so"), 0);
    const host third = open_host();
    assert_contains(words_of(third), "version 1 with its neighbour");
    assert_contains(words_of(second), "version 2 with its neighbour");
    close_host(first);
    close_host(second);
    close_host(third);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(the_file_with_the_plugins_name_wins),  command_test(a_copy_that_ends_in_zeros_is_listed),
        command_test(an_entry_that_is_no_folder_is_listed), command_test(a_layer_outlives_its_plugins_file),
        command_test(a_later_runtime_gets_the_new_version),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
