#include "checkpoint/files.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static bool is_lfs_pointer(int file)
{
    static const char wanted[] = "version https://git-lfs";
    char start[sizeof wanted - 1];
    return pread(file, start, sizeof start, 0) == sizeof start && memcmp(start, wanted, sizeof start) == 0;
}

/* Without O_NONBLOCK, a pipe under a checkpoint's name would hang the host. */
static int open_to_read(const char *path)
{
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

bool moe_is_lfs_pointer(const char *path)
{
    const int file = open_to_read(path);
    if (file < 0)
        return false;
    const bool is_pointer = is_lfs_pointer(file);
    close(file);
    return is_pointer;
}

void moe_wait_for_next_tick(const struct stat *facts)
{
    static const struct timespec pause = {.tv_nsec = 1000000};
    struct timespec now;
    while (clock_gettime(CLOCK_REALTIME_COARSE, &now) == 0 && now.tv_sec == facts->st_ctim.tv_sec &&
           now.tv_nsec == facts->st_ctim.tv_nsec)
        nanosleep(&pause, NULL);
}

/* Negative with a fault. */
static int open_regular_file(const char *path, size_t most_bytes, struct stat *facts, moe_fault *fault)
{
    if (fault->status)
        return -1;
    const int file = open_to_read(path);
    if (file < 0 || fstat(file, facts) != 0)
        moe_fault_system(fault, path, "open");
    else if (!S_ISREG(facts->st_mode))
        moe_fault_set(fault, MOE_ERROR_IO, "%s: is not a regular file", path);
    else if ((size_t)facts->st_size > most_bytes)
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: has %zu bytes; the limit for such a file is %zu", path,
                      (size_t)facts->st_size, most_bytes);
    else if (is_lfs_pointer(file))
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: is a Git LFS pointer, not the file itself; run \"git lfs pull\"",
                      path);
    else
        return file;
    if (file >= 0)
        close(file);
    return -1;
}

void moe_map_file(const char *path, moe_mapping *mapping, moe_fault *fault)
{
    struct stat facts;
    const int file = open_regular_file(path, SIZE_MAX, &facts, fault);
    if (file < 0)
        return;
    moe_wait_for_next_tick(&facts);
    if (!moe_mapping_open(mapping, file, &facts, path))
        moe_fault_system(fault, path, "map");
    close(file);
}

void moe_confirm_file(const moe_mapping *mapping, moe_fault *fault)
{
    const moe_status status = moe_mapping_confirm(mapping, fault->error);
    if (status != MOE_OK)
        fault->status = status;
}

char *moe_read_file(const char *path, size_t most_bytes, size_t *bytes, moe_fault *fault)
{
    struct stat facts;
    *bytes = 0;
    const int file = open_regular_file(path, most_bytes, &facts, fault);
    if (file < 0)
        return NULL;
    char *text = moe_allocated(fault, malloc((size_t)facts.st_size + 1));
    for (ssize_t count = 1; text && count != 0 && !fault->status;) {
        count = read(file, text + *bytes, (size_t)facts.st_size - *bytes);
        if (count > 0)
            *bytes += (size_t)count;
        else if (count < 0 && errno != EINTR)
            moe_fault_system(fault, path, "read");
    }
    close(file);
    if (!text || fault->status) {
        free(text);
        return NULL;
    }
    text[*bytes] = '\0';
    return text;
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

bool moe_leaves_folder(const char *path)
{
    for (const char *dots = strstr(path, ".."); dots; dots = strstr(dots + 1, ".."))
        if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || dots[2] == '\0'))
            return true;
    return path[0] == '/';
}
