/* Reading and writing activations. */
#include "model.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(what_is_written_is_read_back),
        scratch_test(a_link_and_a_mode_survive),
        scratch_test(a_failed_write_leaves_the_old_file),
        scratch_test(tensors_that_are_no_activations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
