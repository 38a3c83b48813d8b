/* Finding plugins, ordering them, and saying what is wrong with the files that are none. */
#include "model.h"
#include "support/files.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static const moe_backend_info *backend_named(const char *name)
{
    const moe_backend_info *info = NULL;
    assert_ok(moe_runtime_find_backend(runtime, name, &info, &error));
    return info;
}

static const char *names_on(moe_platform platform)
{
    char *names = scratch(1000);
    for (uint32_t i = 0; moe_runtime_backend(runtime, i); i++) {
        const moe_backend_info *info = moe_runtime_backend(runtime, i);
        if (info->platform == (int32_t)platform)
            (void)snprintf(names + strlen(names), 1000 - strlen(names), "%s ", info->name);
    }
    return names;
}

TEST(the_priority_lists_include_what_is_not_installed)
{
    puppets[0].flags = MOE_PLUGIN_AFTER_LISTED;
    open_puppets(0);
    assert_string_equal(names_on(MOE_PLATFORM_CPU), "second cpu reference first ");
    assert_string_equal(names_on(MOE_PLATFORM_CUDA), "cutlass_fp4 cuda_fp8 cuda_marlin ");
    assert_string_equal(backend_named("marlin")->name, "cuda_marlin");
    for (uint32_t i = 0; moe_runtime_backend(runtime, i); i++) {
        const moe_backend_info *info = moe_runtime_backend(runtime, i);
        if (!info->path)
            assert_contains(info->refusal, "not installed");
    }
}

TEST(the_first_plugin_found_under_a_name_wins)
{
    puppets[0].name = puppets[1].name = "reference";
    setenv("MOE_PLUGIN_PATH", ":/nowhere::" UNIT_DIR "/puppets:" UNIT_DIR "/puppets", 1);
    open_runtime(NULL, 0);
    assert_string_equal(names_on(MOE_PLATFORM_CPU), "cpu reference reference ");
    assert_string_equal(backend_named("reference")->path, UNIT_DIR "/puppets/first.so");
    assert_contains(backend_named("second")->refusal, "second.so is shadowed by " UNIT_DIR "/puppets/first.so");
    open_runtime(NULL, MOE_RUNTIME_NO_ENVIRONMENT);
    assert_contains(backend_named("reference")->path, "/moe/reference.so");
}

TEST(the_working_directory_is_never_searched)
{
    assert_int_equal(chdir(UNIT_DIR "/puppets"), 0);
    setenv("MOE_PLUGIN_PATH", "::", 1);
    open_runtime("", 0);
    assert_string_equal(names_on(MOE_PLATFORM_CPU), "cpu reference ");
}

TEST(libraries_that_are_not_our_plugins)
{
    open_runtime(UNIT_DIR "/strangers", 0);
    assert_contains(backend_named("newer")->refusal, "newer.so is not a plugin: it does not export moe_plugin_v1");
    assert_contains(backend_named("unrelated")->refusal,
                    "unrelated.so is not a plugin: it does not export moe_plugin_v1");
    assert_int_equal(backend_named("newer")->platform, -1);
}

static int lies_on_a_file(const void *address)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_non_null(maps);
    int found = 0;
    for (char line[8192], *rest; fgets(line, sizeof line, maps);) {
        if (strtoul(line, &rest, 16) <= (uintptr_t)address && (uintptr_t)address < strtoul(rest + 1, NULL, 16))
            found = strchr(line, '/') != NULL;
    }
    assert_int_equal(fclose(maps), 0);
    return found;
}

TEST(no_page_is_exchanged_under_a_constructors_thread)
{
    open_runtime(UNIT_DIR "/threaded", 0);
    void *busy = dlopen(UNIT_DIR "/threaded/busy.so", RTLD_NOW | RTLD_NOLOAD);
    assert_non_null(busy);
    assert_true(lies_on_a_file(dlsym(busy, "written")));
    assert_contains(backend_named("helper")->refusal, "does not export moe_plugin_v1");
    assert_null(dlopen(UNIT_DIR "/threaded/helper.so", RTLD_NOW | RTLD_NOLOAD));
}

TEST(files_that_are_not_libraries)
{
    char *whole = file_read(REFERENCE_PLUGIN, NULL);
    (void)mkdir(UNIT_DIR "/broken", 0777);
    (void)mkdir(UNIT_DIR "/broken/folder.so", 0777);
    file_write(UNIT_DIR "/broken/cut.so", whole, 2048);
    free(whole);
    file_write(UNIT_DIR "/broken/reference.so", "text", 4);
    file_write(UNIT_DIR "/broken/notes.txt", "text", 4);

    open_runtime(UNIT_DIR "/broken", 0);
    assert_contains(backend_named("cut")->refusal, "cut.so is not a plugin: the file is truncated");
    assert_contains(backend_named("folder")->refusal, "not a regular file");
    /* A broken file is listed, and does not hide the plugin of its name. */
    assert_string_equal(names_on(MOE_PLATFORM_CPU), "cpu reference reference ");
    assert_null(backend_named("reference")->refusal);
    const moe_plan *plan = make_plan(&new_model(named("f32"), 1, 1)->config, NULL);
    assert_contains(moe_plan_verdict(plan, 0, 1)->refusal, "broken/reference.so does not load: ");
    assert_null(moe_plan_get_info(plan)->refusal);
}

static void require_refusal(const char *words)
{
    open_puppets(0);
    assert_contains(backend_named("first")->refusal, words);
    puppets[0] = puppets[1];
    puppets[0].name = "first";
}

TEST(tables_that_break_the_rules)
{
    puppets[0].struct_size = 0;
    require_refusal("moe_plugin_v1 returned NULL");
    puppets[0].struct_size = offsetof(moe_plugin, run);
    require_refusal("speaks another ABI: its moe_plugin.struct_size is 56");
    puppets[0].struct_size = sizeof(moe_plugin) + 8; /* into the next puppet, which is not zero */
    require_refusal("sets a field past");
    puppets[0].flags = 1 << 7;
    require_refusal("speaks another ABI: moe_plugin: flag 0x80 is unknown");
    puppets[0].reserved = 1;
    require_refusal("moe_plugin: a reserved field is not 0");
    puppets[0].devices = &MOE_INIT(moe_device_table, .reserved = 1);
    require_refusal("moe_device_table: a reserved field is not 0");
    puppets[0].measure = NULL;
    require_refusal("moe_plugin.measure is NULL");
    puppets[0].name = "No good";
    require_refusal("its name \"No good\" is not");
    puppets[0].platform = (moe_platform)9;
    require_refusal("platform 9");
    puppets[0].platform = MOE_PLATFORM_ROCM;
    puppets[0].devices = &MOE_INIT(moe_device_table, .reserved = 0);
    require_refusal("moe_device_table.open is NULL");
}

TEST(optional_entries_may_lie_past_a_tables_size)
{
    puppets[0].struct_size = offsetof(moe_plugin, release);
    puppets[0].devices = (const moe_device_table *)"never read";
    open_puppets(0);
    assert_null(backend_named("first")->refusal);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(the_priority_lists_include_what_is_not_installed),
        UNIT_TEST(the_first_plugin_found_under_a_name_wins),
        UNIT_TEST(the_working_directory_is_never_searched),
        UNIT_TEST(libraries_that_are_not_our_plugins),
        UNIT_TEST(no_page_is_exchanged_under_a_constructors_thread),
        UNIT_TEST(files_that_are_not_libraries),
        UNIT_TEST(tables_that_break_the_rules),
        UNIT_TEST(optional_entries_may_lie_past_a_tables_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
