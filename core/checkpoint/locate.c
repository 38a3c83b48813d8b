#include "checkpoint/locate.h"

#include "base/numeric.h"
#include "checkpoint/files.h"

#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_REVISION_BYTES = 127
};

/* The snapshot that the file `reference` names. */
static char *named_snapshot(const char *snapshots, const char *reference, moe_fault *fault)
{
    size_t bytes = 0;
    char *revision = moe_read_file(reference, MAX_REVISION_BYTES, &bytes, fault);
    if (!revision)
        return NULL;
    revision[strcspn(revision, " \r\n")] = '\0';
    if (!revision[0] || strpbrk(revision, "./"))
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: does not hold a revision", reference);
    char *snapshot = fault->status ? NULL : moe_join_path(snapshots, revision, fault);
    free(revision);
    return snapshot;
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

void moe_locate_file(const char *path, char **folder, char **file_path, moe_fault *fault)
{
    /* In a cache, a file is a link out of its snapshot, so only the folder part may be resolved. */
    char *copy = moe_allocated(fault, strdup(path));
    if (!copy)
        return;
    const char *unresolved = dirname(copy), *slash = strrchr(path, '/');
    *folder = realpath(unresolved, NULL);
    if (*folder)
        *file_path = moe_join_path(*folder, slash ? slash + 1 : path, fault);
    else
        moe_fault_system(fault, unresolved, "open the model's folder");
    free(copy);
}

static void locate_path(const char *path, char **folder, char **config_path, moe_fault *fault)
{
    struct stat facts;
    if (stat(path, &facts) != 0) {
        moe_fault_system(fault, path, "open the model's folder");
        return;
    }
    const bool is_folder = S_ISDIR(facts.st_mode);
    if (!is_folder && fnmatch("*.json", path, FNM_CASEFOLD) != 0) {
        moe_fault_set(fault, MOE_ERROR_IO, "%s: is not a model's folder or its config.json, nor a GGUF file", path);
        return;
    }
    char *start = is_folder ? model_folder(path, fault) : NULL;
    char *config = start ? moe_join_path(start, "config.json", fault) : NULL;
    if (!is_folder || config)
        moe_locate_file(is_folder ? config : path, folder, config_path, fault);
    free(config);
    free(start);
}

/* ---- Names on the Hub ---- */

static bool is_hub_name(const char *name)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    const size_t owner = strspn(name, letters);
    const char *model = name + owner + 1;
    return owner > 0 && name[0] != '.' && name[owner] == '/' && model[0] && !model[strspn(model, letters)];
}

/* Where huggingface_hub would keep a model. False if the environment does not say. */
static bool find_cache_entry(const char *name, char entry[PATH_MAX])
{
    static const struct {
        const char *variable;
        const char *below;
    } caches[] = {{"HF_HUB_CACHE", ""},
                  {"HUGGINGFACE_HUB_CACHE", ""},
                  {"HF_HOME", "/hub"},
                  {"XDG_CACHE_HOME", "/huggingface/hub"},
                  {"HOME", "/.cache/huggingface/hub"}};
    const char *slash = strchr(name, '/');
    for (size_t i = 0; i < MOE_COUNT_OF(caches); i++) {
        const char *top = secure_getenv(caches[i].variable);
        if (!top || !top[0])
            continue;
        const char *home = top[0] == '~' && top[1] == '/' ? secure_getenv("HOME") : NULL;
        return snprintf(entry, PATH_MAX, "%s%s%s/models--%.*s--%s", home ? home : "", home ? top + 1 : top,
                        caches[i].below, (int)(slash - name), name, slash + 1) < PATH_MAX;
    }
    return false;
}

void moe_locate_model(const char *path, char **folder, char **config_path, moe_fault *fault)
{
    char entry[PATH_MAX];
    if (moe_path_exists(path) || errno != ENOENT || !is_hub_name(path) || !find_cache_entry(path, entry))
        locate_path(path, folder, config_path, fault);
    else if (moe_path_exists(entry))
        locate_path(entry, folder, config_path, fault);
    else
        moe_fault_set(fault, MOE_ERROR_IO,
                      "%s: No such file or directory, nor has a model of that name been downloaded to %s", path, entry);
}
