/* Mapped files that survive being changed by another process.
 *
 * Weights are mapped, since a copy would double the time and the memory that loading takes. But a mapping shows
 * whatever is later written to its file, and reading past a new end raises SIGBUS. So while any file is mapped, a
 * handler turns such a read into zeros, and whoever has read from a mapping confirms afterwards that its file is as it
 * was. Every other SIGBUS goes to the handler that the host had. */
#ifndef MOE_BASE_MAPPING_H
#define MOE_BASE_MAPPING_H

#include "moe/matrix.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>

/* It stays where it is while it is open. */
typedef struct moe_mapping {
    const char *data; /* NULL for an empty file */
    size_t bytes;
    const char *path; /* borrowed */
    struct stat facts;
    atomic_bool is_lost; /* a read failed, and all of it is now zeros */
    struct moe_mapping *next;
} moe_mapping;

/* Maps all of an open file, of which fstat gave `facts`. False, with errno, if that fails. */
bool moe_mapping_open(moe_mapping *mapping, int file, const struct stat *facts, const char *path);

/* Accepts a mapping that is all zero. */
void moe_mapping_close(moe_mapping *mapping);

/* Call it before reading from a mapping that was opened in an earlier call, as the host may since have replaced our
 * handler. */
void moe_guard_mappings(void);

/* Whether two results of stat describe one file with the same contents. */
bool moe_same_contents(const struct stat *before, const struct stat *after);

/* MOE_ERROR_IO if what was read from the mapping so far may not be what the file held when it was mapped. */
moe_status moe_mapping_confirm(const moe_mapping *mapping, moe_error *error);

/* The error for a file that has changed. */
moe_status moe_file_changed(const char *path, moe_error *error);

/* The mappings that were last confirmed, so that a thousand matrices in one file cost one system call. */
typedef struct moe_finished_files {
    const moe_mapping *recent[8];
    size_t count;
} moe_finished_files;

/* For each matrix of a host's, once all have been read: confirms the files that it lies in, and takes their pages out
 * of the process's resident memory. It does nothing for other memory. `files` starts as all zero. */
moe_status moe_finish_reading(const moe_matrix *matrix, moe_finished_files *files, moe_error *error);

#endif
