/* Files in a scratch folder. A function that cannot do its job fails the test. */
#ifndef MOE_TESTS_SUPPORT_FILES_H
#define MOE_TESTS_SUPPORT_FILES_H

#include <stddef.h>

/* CMocka's set-up and teardown: the test runs in a new, empty working directory. */
int scratch_enter(void **state);
int scratch_leave(void **state);

#define scratch_test(function) cmocka_unit_test_setup_teardown(function, scratch_enter, scratch_leave)

/* The contents with a 0 after them, for the caller to free. `bytes` may be NULL. */
char *file_read(const char *path, size_t *bytes);

void file_write(const char *path, const void *data, size_t bytes);
void file_copy(const char *from, const char *to);

/* Replaces every occurrence, of which there must be one at least. The file may be binary. */
void file_replace(const char *path, const char *old_text, const char *new_text);

/* For a folder that holds only files. */
void folder_copy(const char *from, const char *to);

size_t folder_count(const char *path);

#endif
