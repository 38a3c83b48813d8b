/* Machines without Level Zero, or without a GPU: the plugin loads, says why it cannot run, and still answers probes. */
#include "support/files.h"
#include "support/process.h"
#include "support/test.h"

#include <stdlib.h>

#define CHECKPOINTS MOE_SOURCE_DIR "/tests/fixtures/checkpoints/"

static const char moe[] = MOE_BINARY_DIR "/bin/moe";

static void expect(const char *const *argv, int status, const char *text)
{
    process ended = process_run(argv, 0);
    assert_contains(status == 0 || strstr(ended.out, text) ? ended.out : ended.err, text);
    assert_int_equal(ended.status, status);
    process_free(&ended);
}

/* The dynamic linker stops at a file that is no library, so this hides a loader that is installed. */
static void hide_the_loader(void)
{
    file_write("libze_loader.so.1", "", 0);
    setenv("LD_LIBRARY_PATH", ".", 1);
}

static void no_loader_is_a_reason(void **state)
{
    (void)state;
    hide_the_loader();
    expect((const char *[]){moe, "backends", NULL}, 0, "Level Zero is not installed");
    expect((const char *[]){moe, "verify", "--backend", "xpu_wna16", NULL}, 1, "Level Zero is not installed");
}

static void targets_are_probed_without_the_loader(void **state)
{
    (void)state;
    hide_the_loader();
    static const char *const accepted[] = {CHECKPOINTS "ct-int4-channel", CHECKPOINTS "ct-fp8-block",
                                           CHECKPOINTS "gpt-oss-mxfp4", CHECKPOINTS "ct-nvfp4"};
    for (size_t i = 0; i < sizeof accepted / sizeof *accepted; i++)
        expect((const char *[]){moe, "probe", accepted[i], "--target", "pvc", NULL}, 0, "xpu_wna16");
}

static void no_driver_is_a_reason(void **state)
{
    (void)state;
    unsetenv("LD_LIBRARY_PATH");
    setenv("ZE_ENABLE_ALT_DRIVERS", "./no-such-driver.so", 1);
    expect((const char *[]){moe, "backends", NULL}, 0, "Level Zero found no GPU");
}

/* tests/backends/xpu/new_loader.c has one driver without devices, and fails the calls that Level Zero 1.10 replaced. */
static void a_current_loader_is_not_given_the_old_calls(void **state)
{
    (void)state;
    setenv("LD_LIBRARY_PATH", MOE_BINARY_DIR "/tests/backends/xpu/new_loader", 1);
    expect((const char *[]){moe, "backends", NULL}, 0, "there is no Intel GPU 0: Level Zero lists 0");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(no_loader_is_a_reason), scratch_test(targets_are_probed_without_the_loader),
        scratch_test(no_driver_is_a_reason), scratch_test(a_current_loader_is_not_given_the_old_calls)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
