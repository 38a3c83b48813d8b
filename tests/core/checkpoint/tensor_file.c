/* Reading and writing activations. */
#include "model.h"

#include <errno.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static const float values[6] = {1, -2, 3, -4, 5, 0.5F};

static moe_status write_rows(const char *path, const char *name, uint64_t rows, moe_error *error)
{
    const moe_tensor tensor =
        MOE_INIT(moe_tensor, .dtype = MOE_F32, .rows = rows, .cols = 3, .data = rows ? values : NULL);
    return moe_tensor_file_write(path, name, &tensor, error);
}

static void assert_holds_rows(const char *path, const char *name, uint64_t rows)
{
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    assert_int_equal(moe_tensor_file_open(path, &file, NULL), MOE_OK);
    assert_int_equal(moe_tensor_file_get(file, name, &tensor, NULL), MOE_OK);
    assert_true(tensor.dtype == MOE_F32 && tensor.rows == rows && tensor.cols == 3);
    assert_int_equal((uintptr_t)tensor.data % 8, 0);
    assert_memory_equal(tensor.data, values, rows * 3 * sizeof(float));
    moe_tensor_file_close(file);
}

static void what_is_written_is_read_back(void **state)
{
    (void)state;
    static const char name[] = "a \"name\"\\\n";
    for (uint64_t rows = 0; rows <= 2; rows++) {
        assert_int_equal(write_rows("out", name, rows, NULL), MOE_OK);
        assert_holds_rows("out", name, rows);
    }
    assert_int_equal(folder_count("."), 1);
}

static void a_link_and_a_mode_survive(void **state)
{
    (void)state;
    assert_int_equal(write_rows("out", "x", 1, NULL), MOE_OK);
    assert_true(chmod("out", 0640) == 0 && symlink("out", "link") == 0);
    assert_int_equal(write_rows("link", "x", 2, NULL), MOE_OK);
    assert_holds_rows("out", "x", 2);
    struct stat facts;
    assert_true(stat("out", &facts) == 0 && (facts.st_mode & 0777) == 0640);
}

static void a_failed_write_leaves_the_old_file(void **state)
{
    (void)state;
    assert_int_equal(write_rows("out", "x", 1, NULL), MOE_OK);
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    const struct rlimit tight = {40, usual.rlim_max};
    assert_true(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &tight) == 0);
    moe_error error;
    const moe_status status = write_rows("out", "x", 2, &error);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);

    assert_int_equal(status, MOE_ERROR_IO);
    assert_contains(error.message, "out: cannot write");
    assert_holds_rows("out", "x", 1);
    assert_int_equal(folder_count("."), 1);

    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_int_equal(write_rows("pipe", "x", 1, &error), MOE_ERROR_IO);
    assert_contains(error.message, "not a regular file");
}

/* The library's calls of these two come here. The call that finds the countdown at 1 meets the trouble. */
static int countdown;
static bool trouble_is_a_kill;

static bool is_in_trouble(void)
{
    if (countdown == 0 || --countdown > 0)
        return false;
    if (trouble_is_a_kill)
        raise(SIGKILL);
    errno = ENOSPC;
    return true;
}

/* Short writes, as a disk that is nearly full makes them. */
__attribute__((visibility("default"))) ssize_t write(int file, const void *data, size_t bytes) /* NOLINT(*-name) */
{
    return is_in_trouble() ? -1 : syscall(SYS_write, file, data, countdown ? MOE_MIN(bytes, 8) : bytes);
}

/* A network file system may report a full disk only now. */
__attribute__((visibility("default"))) int fsync(int file) /* NOLINT(*-name) */
{
    return is_in_trouble() ? -1 : (int)syscall(SYS_fsync, file);
}

static void a_full_disk_at_any_moment_leaves_the_old_file(void **state)
{
    (void)state;
    assert_int_equal(write_rows("out", "x", 1, NULL), MOE_OK);
    trouble_is_a_kill = false;
    int moment = 1;
    for (;; moment++) {
        moe_error error;
        countdown = moment;
        const moe_status status = write_rows("out", "x", 2, &error);
        const bool had_trouble = countdown == 0;
        countdown = 0;
        assert_int_equal(status, had_trouble ? MOE_ERROR_IO : MOE_OK);
        assert_holds_rows("out", "x", had_trouble ? 1 : 2);
        assert_int_equal(folder_count("."), 1);
        if (!had_trouble)
            break;
        assert_contains(error.message, "out: cannot write: No space left");
    }
    assert_true(moment > 10);
}

static void a_kill_at_any_moment_leaves_the_old_file(void **state)
{
    (void)state;
    assert_int_equal(write_rows("out", "x", 1, NULL), MOE_OK);
    trouble_is_a_kill = true;
    int moment = 1;
    for (int status = 1; status != 0; moment++) {
        const pid_t child = fork();
        if (child == 0) {
            countdown = moment;
            _exit(write_rows("out", "x", 2, NULL) != MOE_OK);
        }
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_true(status == 0 || WTERMSIG(status) == SIGKILL);
        assert_holds_rows("out", "x", status == 0 ? 2 : 1);
    }
    assert_true(moment > 10);
}

static void a_read_only_file_is_not_replaced(void **state)
{
    (void)state;
    assert_true(write_rows("out", "x", 1, NULL) == MOE_OK && chmod("out", 0444) == 0);
    moe_error error;
    obey_file_modes(true);
    const moe_status status = write_rows("out", "x", 2, &error);
    obey_file_modes(false);
    assert_int_equal(status, MOE_ERROR_IO);
    assert_contains(error.message, "out: cannot write: Permission denied");
    assert_holds_rows("out", "x", 1);
}

static void names_that_the_format_forbids(void **state)
{
    (void)state;
    assert_int_equal(write_rows("out", "__metadata__", 1, NULL), MOE_ERROR_ARGUMENT);
    assert_int_equal(write_rows("out", "caf\xe9", 1, NULL), MOE_ERROR_ARGUMENT);
    assert_int_equal(folder_count("."), 0);
    assert_int_equal(write_rows("out", "caf\xc3\xa9", 1, NULL), MOE_OK);
}

static void tensors_that_are_no_activations(void **state)
{
    (void)state;
    static const char *const cases[][2] = {{"x", "tensor x is missing; the file holds cube, ids"},
                                           {"cube", "(F32, shape [1, 2, 3]) must have two dimensions"},
                                           {"ids", "(I32, shape [2, 3]) must"}};
    tensor_add("cube", "F32", "1,2,3", 0);
    tensor_add("ids", "I32", "2,3", 0);
    tensors_write("in");
    moe_tensor_file *file = NULL;
    assert_int_equal(moe_tensor_file_open("in", &file, NULL), MOE_OK);
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        moe_tensor tensor = {.struct_size = sizeof tensor};
        moe_error error;
        assert_int_equal(moe_tensor_file_get(file, cases[i][0], &tensor, &error), MOE_ERROR_FORMAT);
        assert_contains(error.message, cases[i][1]);
    }
    moe_tensor_file_close(file);
}

static void assert_holds(const moe_tensor_file *file, const char *name, uint64_t cols, uint8_t fill)
{
    moe_tensor tensor = {.struct_size = sizeof tensor};
    assert_int_equal(moe_tensor_file_get(file, name, &tensor, NULL), MOE_OK);
    assert_true(tensor.rows == 1 && tensor.cols == cols);
    for (size_t i = 0; i < cols * sizeof(float); i++)
        assert_int_equal(((const uint8_t *)tensor.data)[i], fill);
}

static void writing_keeps_the_other_tensors(void **state)
{
    (void)state;
    tensor_add("first", "F32", "1,2", 1);
    tensor_add("second", "F32", "1,3", 2);
    tensor_add("strange", "Q16_FUTURE", "2,1,1,1,1,1,1,1,1,3", 0);
    tensor_add("last", "F32", "1,4", 3);
    tensors_write("several");
    static const float zeros[5];
    for (uint64_t cols = 5; cols-- > 0;) {
        const moe_tensor tensor = MOE_INIT(moe_tensor, .dtype = MOE_F32, .rows = 1, .cols = cols, .data = zeros);
        assert_int_equal(moe_tensor_file_write("several", "second", &tensor, NULL), MOE_OK);
        assert_int_equal(moe_tensor_file_write("several", "new", &tensor, NULL), MOE_OK);
        moe_tensor_file *file = NULL;
        assert_int_equal(moe_tensor_file_open("several", &file, NULL), MOE_OK);
        assert_holds(file, "first", 2, 1);
        assert_holds(file, "second", cols, 0);
        assert_holds(file, "last", 4, 3);
        assert_holds(file, "new", cols, 0);
        moe_tensor_file_close(file);
    }
    char *text = file_read("several", NULL);
    assert_contains(text + sizeof(uint64_t), "{\"format\":\"pt\"}");
    assert_contains(text + sizeof(uint64_t), "\"Q16_FUTURE\",\"shape\":[2,1,1,1,1,1,1,1,1,3]");
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(writing_keeps_the_other_tensors),
        scratch_test(what_is_written_is_read_back),
        scratch_test(a_link_and_a_mode_survive),
        scratch_test(a_failed_write_leaves_the_old_file),
        scratch_test(a_full_disk_at_any_moment_leaves_the_old_file),
        scratch_test(a_kill_at_any_moment_leaves_the_old_file),
        scratch_test(a_read_only_file_is_not_replaced),
        scratch_test(names_that_the_format_forbids),
        scratch_test(tensors_that_are_no_activations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
