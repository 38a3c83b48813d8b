/* Reading, mapping and listing files. */
#ifndef MOE_CHECKPOINT_FILES_H
#define MOE_CHECKPOINT_FILES_H

#include "base/mapping.h"
#include "checkpoint/fault.h"

#include <dirent.h>

typedef struct moe_bytes {
    const char *data;
    size_t bytes;
} moe_bytes;

/* Maps a regular file that is no Git LFS pointer. `mapping` arrives all zero, and `path` must outlive it. */
void moe_map_file(const char *path, moe_mapping *mapping, moe_fault *fault);

/* Records that a mapped file has changed. This replaces an earlier fault, of which it is then the likely cause. */
void moe_confirm_file(const moe_mapping *mapping, moe_fault *fault);

/* A file's times move in ticks of a few milliseconds, so a second write within the tick of the first would not show.
 * After this, it does. It waits only for a file that was written just now. */
void moe_wait_for_next_tick(const struct stat *facts);

/* The contents of such a file, with a 0 after them, for the caller to free. NULL with a fault. */
char *moe_read_file(const char *path, size_t most_bytes, size_t *bytes, moe_fault *fault);

bool moe_is_lfs_pointer(const char *path);

/* "folder/name", for the caller to free; NULL with a fault. */
char *moe_join_path(const char *folder, const char *name, moe_fault *fault);

/* True for a dangling link too, so that a half-downloaded cache entry is reported and not overlooked. */
bool moe_path_exists(const char *path);

/* Whether a name that should be relative to a folder is absolute, or has ".." in it. */
bool moe_leaves_folder(const char *path);

typedef struct moe_listing {
    struct dirent **entries; /* sorted by name */
    int count;
} moe_listing;

/* The entries of a folder that match a shell pattern. */
moe_listing moe_list_folder(const char *folder, const char *pattern, moe_fault *fault);
void moe_listing_free(moe_listing *listing);

#endif
