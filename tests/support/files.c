#include "support/files.h"

#include "support/test.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static char scratch[PATH_MAX];

int scratch_enter(void **state)
{
    (void)state;
    const char *parent = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/moe-test-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int scratch_leave(void **state)
{
    (void)state;
    return chdir("/") || nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

char *file_read(const char *path, size_t *bytes)
{
    struct stat status = {0};
    if (stat(path, &status) != 0)
        fail_msg("%s is missing", path);
    size_t size = (size_t)status.st_size;
    char *data = calloc(size + 1, 1);
    FILE *file = fopen(path, "rb");
    assert_true(data && file && fread(data, 1, size, file) == size && fclose(file) == 0);
    if (bytes)
        *bytes = size;
    return data;
}

void file_write(const char *path, const void *data, size_t bytes)
{
    FILE *file = fopen(path, "wb");
    assert_true(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

void file_copy(const char *from, const char *to)
{
    size_t bytes = 0;
    char *data = file_read(from, &bytes);
    file_write(to, data, bytes);
    free(data);
}

void file_replace(const char *path, const char *old_text, const char *new_text)
{
    size_t bytes = 0;
    char *data = file_read(path, &bytes);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    const char *rest = data;
    for (const char *found = NULL; (found = memmem(rest, data + bytes - rest, old_text, strlen(old_text)));) {
        fwrite(rest, 1, found - rest, file);
        fputs(new_text, file);
        rest = found + strlen(old_text);
    }
    fwrite(rest, 1, data + bytes - rest, file);
    assert_int_equal(fclose(file), 0);
    if (rest == data)
        fail_msg("%s does not hold %s", path, old_text);
    free(data);
}

/* Copies each file too, unless `to` is NULL. */
static size_t visit_folder(const char *from, const char *to)
{
    struct dirent **entries = NULL;
    int count = scandir(from, &entries, NULL, NULL);
    assert_true(count >= 2);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (to && name[0] != '.') {
            char source[PATH_MAX];
            char target[PATH_MAX];
            snprintf(source, sizeof source, "%s/%s", from, name);
            snprintf(target, sizeof target, "%s/%s", to, name);
            file_copy(source, target);
        }
        free(entries[i]);
    }
    free(entries);
    return (size_t)count - 2;
}

void folder_copy(const char *from, const char *to)
{
    assert_int_equal(mkdir(to, 0700), 0);
    visit_folder(from, to);
}

size_t folder_count(const char *path)
{
    return visit_folder(path, NULL);
}
