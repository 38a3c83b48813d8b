/* A library of 1.0 has a shorter table of services, so each of today's plugins must decline to load into it. */
#include "moe/plugin.h"
#include "support/test.h"

#include <dlfcn.h>
#include <glob.h>

static void every_plugin_declines_a_table_without_slots(void **state)
{
    (void)state;
    const moe_host older = {.struct_size = offsetof(moe_host, load_slots)}, today = {.struct_size = sizeof today};
    glob_t files;
    assert_int_equal(glob(MOE_BINARY_DIR "/lib/moe/*.so", 0, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        void *library = dlopen(files.gl_pathv[i], RTLD_NOW);
        assert_non_null(library);
        const moe_plugin *(*entry)(const moe_host *) =
            (const moe_plugin *(*)(const moe_host *))dlsym(library, "moe_plugin_v1");
        print_message("%s\n", files.gl_pathv[i]);
        assert_null(entry(&older));
        assert_non_null(entry(&today));
    }
    globfree(&files);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_plugin_declines_a_table_without_slots)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
