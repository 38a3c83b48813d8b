/* Finding a model's folder, and mapping the files in it. */
#ifndef MOE_CHECKPOINT_FILES_H
#define MOE_CHECKPOINT_FILES_H

#include "checkpoint/fault.h"

#include <dirent.h>

typedef struct moe_mapping {
    const char *data; /* NULL for an empty file */
    size_t bytes;
} moe_mapping;

/* Maps a regular file for reading. A Git LFS pointer is a fault, and so is a file of more than `most_bytes`. */
moe_mapping moe_map_file(const char *path, size_t most_bytes, moe_fault *fault);
void moe_unmap_file(moe_mapping *mapping);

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

/* Resolves a model's folder, its JSON config or a Hugging Face cache entry. The caller frees both results. */
void moe_locate_model(const char *path, char **folder, char **config_path, moe_fault *fault);

#endif
