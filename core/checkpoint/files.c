#include "checkpoint/files.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_lfs_pointer(const moe_mapping *mapping)
{
    static const char start[] = "version https://git-lfs";
    return mapping->bytes >= sizeof start && memcmp(mapping->data, start, sizeof start - 1) == 0;
}

moe_mapping moe_map_file(const char *path, size_t most_bytes, moe_fault *fault)
{
    moe_mapping mapping = {0};
    if (fault->status)
        return mapping;
    /* Without O_NONBLOCK, a pipe under a checkpoint's name would hang the host. */
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat facts;
    if (file < 0 || fstat(file, &facts) != 0) {
        moe_fault_system(fault, path, "open");
    } else if (!S_ISREG(facts.st_mode)) {
        moe_fault_set(fault, MOE_ERROR_IO, "%s: is not a regular file", path);
    } else if ((size_t)facts.st_size > most_bytes) {
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: has %zu bytes; the limit for such a file is %zu", path,
                      (size_t)facts.st_size, most_bytes);
    } else if (facts.st_size > 0) {
        const void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, file, 0);
        if (data == MAP_FAILED)
            moe_fault_system(fault, path, "map");
        else
            mapping = (moe_mapping){data, (size_t)facts.st_size};
    }
    if (file >= 0)
        close(file);

    if (is_lfs_pointer(&mapping)) {
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: is a Git LFS pointer, not the file itself; run \"git lfs pull\"",
                      path);
        moe_unmap_file(&mapping);
    }
    return mapping;
}

void moe_unmap_file(moe_mapping *mapping)
{
    if (mapping->data)
        munmap((void *)mapping->data, mapping->bytes);
    *mapping = (moe_mapping){0};
}

char *moe_join_path(const char *folder, const char *name, moe_fault *fault)
{
    char *path = NULL;
    return moe_allocated(fault, asprintf(&path, "%s/%s", folder, name) < 0 ? NULL : path);
}

bool moe_path_exists(const char *path)
{
    struct stat facts;
    return path && lstat(path, &facts) == 0;
}

moe_listing moe_list_folder(const char *folder, const char *pattern, moe_fault *fault)
{
    moe_listing listing = {0};
    const int found = scandir(folder, &listing.entries, NULL, versionsort);
    if (found < 0)
        moe_fault_system(fault, folder, "list");
    for (int i = 0; i < found; i++) {
        struct dirent *entry = listing.entries[i];
        listing.entries[i] = NULL;
        if (fnmatch(pattern, entry->d_name, FNM_PERIOD) == 0)
            listing.entries[listing.count++] = entry;
        else
            free(entry);
    }
    return listing;
}

void moe_listing_free(moe_listing *listing)
{
    for (int i = 0; i < listing->count; i++)
        free(listing->entries[i]);
    free(listing->entries);
}

/* The snapshot that the file `reference` names. */
static char *named_snapshot(const char *snapshots, const char *reference, moe_fault *fault)
{
    char revision[128] = "";
    moe_mapping mapping = moe_map_file(reference, sizeof revision - 1, fault);
    if (mapping.data)
        memcpy(revision, mapping.data, mapping.bytes);
    moe_unmap_file(&mapping);
    revision[strcspn(revision, " \r\n")] = '\0';
    if (!revision[0] || strpbrk(revision, "./"))
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: does not hold a revision", reference);
    return fault->status ? NULL : moe_join_path(snapshots, revision, fault);
}

static char *only_snapshot(const char *snapshots, moe_fault *fault)
{
    char *snapshot = NULL;
    moe_listing listing = moe_list_folder(snapshots, "*", fault);
    if (listing.count == 1)
        snapshot = moe_join_path(snapshots, listing.entries[0]->d_name, fault);
    else
        moe_fault_set(fault, MOE_ERROR_IO, "%s: holds %d snapshots and there is no refs/main; name one of them",
                      snapshots, listing.count);
    moe_listing_free(&listing);
    return snapshot;
}

/* The folder itself or, for a cache entry, its current snapshot. */
static char *model_folder(const char *path, moe_fault *fault)
{
    char *config = moe_join_path(path, "config.json", fault);
    char *snapshots = moe_join_path(path, "snapshots", fault);
    char *reference = moe_join_path(path, "refs/main", fault);
    char *folder = NULL;
    if (moe_path_exists(config) || !moe_path_exists(snapshots))
        folder = moe_allocated(fault, strdup(path));
    else if (moe_path_exists(reference))
        folder = named_snapshot(snapshots, reference, fault);
    else
        folder = only_snapshot(snapshots, fault);
    free(config);
    free(snapshots);
    free(reference);
    return folder;
}

void moe_locate_model(const char *path, char **folder, char **config_path, moe_fault *fault)
{
    struct stat facts;
    if (stat(path, &facts) != 0) {
        moe_fault_system(fault, path, "open the model's folder");
        return;
    }
    const bool is_folder = S_ISDIR(facts.st_mode);
    if (!is_folder && fnmatch("*.json", path, FNM_CASEFOLD) != 0) {
        moe_fault_set(fault, MOE_ERROR_IO, "%s: is not a model's folder or its config.json", path);
        return;
    }
    /* In a cache, config.json is a link out of its snapshot, so only the folder part may be resolved. */
    char *start = is_folder ? model_folder(path, fault) : moe_allocated(fault, strdup(path));
    if (!start)
        return;
    const char *unresolved = is_folder ? start : dirname(start);
    const char *slash = strrchr(path, '/');
    *folder = realpath(unresolved, NULL);
    if (*folder)
        *config_path = moe_join_path(*folder, is_folder ? "config.json" : slash ? slash + 1 : path, fault);
    else
        moe_fault_system(fault, unresolved, "open the model's folder");
    free(start);
}

bool moe_leaves_folder(const char *path)
{
    for (const char *dots = strstr(path, ".."); dots; dots = strstr(dots + 1, ".."))
        if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || dots[2] == '\0'))
            return true;
    return path[0] == '/';
}
