#include "runtime/search.h"

#include "base/error.h"
#include "base/numeric.h"
#include "runtime/loader.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define SUFFIX ".so"

typedef struct search {
    moe_runtime *runtime;
    const moe_host *host;
    struct stat *folders; /* those that were searched */
    size_t num_folders;
} search;

/* ---- The list of backends ---- */

/* Its place in the priority lists, or -1. */
static int listed_at(const char *name)
{
    for (int i = 0; moe_listed_backends[i].name; i++) {
        if (strcmp(name, moe_listed_backends[i].name) == 0)
            return i;
    }
    return -1;
}

static void place_backend(moe_backend *backend, const char *name)
{
    const int place = listed_at(name);
    const int listed_platform = place < 0 ? -1 : (int)moe_listed_backends[place].platform;
    backend->info.platform = backend->library ? (int32_t)backend->plugin.platform : listed_platform;
    if (place >= 0 && backend->info.platform == listed_platform)
        backend->rank = place;
    else
        backend->rank = backend->plugin.flags & MOE_PLUGIN_AFTER_LISTED ? INT16_MAX : -1;
}

/* It has a library or else a refusal. */
static moe_status add_backend(moe_runtime *runtime, moe_backend backend, const char *name, const char *path,
                              const char *refusal, moe_error *error)
{
    backend.info = MOE_INIT(moe_backend_info, .name = strdup(name), .path = path ? strdup(path) : NULL,
                            .refusal = refusal ? strdup(refusal) : NULL);
    backend.found = runtime->num_backends;
    place_backend(&backend, name);

    moe_backend *grown = realloc(runtime->backends, (runtime->num_backends + 1) * sizeof *grown);
    if (grown)
        runtime->backends = grown;
    if (!grown || !backend.info.name || (path && !backend.info.path) || (refusal && !backend.info.refusal)) {
        moe_backend_free(&backend);
        return moe_out_of_memory(error, "the list of backends");
    }
    runtime->backends[runtime->num_backends++] = backend;
    if (!refusal)
        moe_log(runtime, MOE_LOG_INFO, "loaded %s from %s", name, path);
    else if (path)
        moe_log(runtime, MOE_LOG_WARNING, "%s", refusal);
    return MOE_OK;
}

/* ---- Folders ---- */

/* A file of a folder, loaded and not yet listed. */
typedef struct candidate {
    char *path;
    moe_backend backend;
    moe_error stem; /* the file's name without the suffix, escaped */
    moe_error reason;
} candidate;

static int has_own_name(const candidate *file)
{
    return file->backend.library && strcmp(file->backend.plugin.name, file->stem.message) == 0;
}

/* The first plugin to be listed under a name keeps it. Any other file is listed under its stem. */
static moe_status add_file(moe_runtime *runtime, candidate *file, moe_error *error)
{
    if (file->backend.library) {
        const char *name = file->backend.plugin.name;
        const moe_backend *holder = moe_backend_named(runtime, name);
        if (!holder || !holder->library)
            return add_backend(runtime, file->backend, name, file->path, NULL, error);
        moe_set_message(&file->reason, "%s is shadowed by %s, which is also the plugin %s", file->path,
                        holder->info.path, name);
    }
    return add_backend(runtime, (moe_backend){0}, file->stem.message, file->path, file->reason.message, error);
}

/* A file with its plugin's name comes before the others, so that a backup such as cpu.old.so does not win. */
static moe_status add_files(const search *s, const char *folder, struct dirent *const *entries, size_t count,
                            moe_error *error)
{
    candidate *files = calloc(count + 1, sizeof *files);
    moe_status status = files ? MOE_OK : moe_out_of_memory(error, "a plugin folder");
    for (size_t i = 0; i < count && status == MOE_OK; i++) {
        const char *name = entries[i]->d_name;
        char *path = NULL;
        if (asprintf(&path, "%s/%s", folder, name) < 0) {
            status = moe_out_of_memory(error, "a plugin's path");
            break;
        }
        files[i].path = path;
        moe_set_message(&files[i].stem, "%.*s", (int)(strlen(name) - strlen(SUFFIX)), name);
        if (moe_backend_load(&files[i].backend, path, s->host, &files[i].reason) && has_own_name(&files[i]))
            status = add_file(s->runtime, &files[i], error);
    }
    for (size_t i = 0; files && i < count; i++) {
        if (status == MOE_OK && !has_own_name(&files[i]))
            status = add_file(s->runtime, &files[i], error);
        free(files[i].path);
    }
    free(files);
    return status;
}

static int has_suffix(const struct dirent *entry)
{
    const char *dot = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && dot && strcmp(dot, SUFFIX) == 0;
}

/* Unlike alphasort, it does not depend on the host's locale. */
static int by_file_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

/* A folder that is named twice would shadow itself. */
static moe_status note_folder(search *s, const char *folder, int *is_new, moe_error *error)
{
    struct stat found;
    *is_new = 1;
    if (stat(folder, &found) != 0 || !S_ISDIR(found.st_mode))
        return MOE_OK;
    for (size_t i = 0; i < s->num_folders; i++)
        *is_new &= s->folders[i].st_dev != found.st_dev || s->folders[i].st_ino != found.st_ino;
    struct stat *grown = realloc(s->folders, (s->num_folders + 1) * sizeof *grown);
    if (!grown)
        return moe_out_of_memory(error, "the plugin path");
    s->folders = grown;
    s->folders[s->num_folders++] = found;
    return MOE_OK;
}

/* `setting` is where the folder was named. If it cannot be read it is listed under that name, unless that is NULL. */
static moe_status add_folder(search *s, const char *folder, const char *setting, moe_error *error)
{
    int is_new = 0;
    MOE_TRY(note_folder(s, folder, &is_new, error));
    struct dirent **entries = NULL;
    const int count = is_new ? scandir(folder, &entries, has_suffix, by_file_name) : 0;
    if (count < 0) {
        const int cause = errno;
        char text[128];
        moe_error reason;
        if (cause == ENOMEM)
            return moe_out_of_memory(error, "a plugin folder");
        if (!setting)
            return MOE_OK;
        moe_set_message(&reason, "%s names %s, which is no folder that can be searched: %s%s", setting, folder,
                        strerror_r(cause, text, sizeof text),
                        cause == ENOTDIR ? "; name the folder that holds the plugin" : "");
        return add_backend(s->runtime, (moe_backend){0}, setting, folder, reason.message, error);
    }
    const moe_status status = add_files(s, folder, entries, (size_t)count, error);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free((void *)entries);
    return status;
}

/* Unlike in PATH, an empty entry does not mean the working directory. */
static moe_status add_folders(search *s, const char *folders, const char *setting, moe_error *error)
{
    char *copy = strdup(folders ? folders : "");
    if (!copy)
        return moe_out_of_memory(error, "the plugin path");
    moe_status status = MOE_OK;
    char *rest = NULL;
    for (char *folder = strtok_r(copy, ":", &rest); folder && status == MOE_OK; folder = strtok_r(NULL, ":", &rest))
        status = add_folder(s, folder, setting, error);
    free(copy);
    return status;
}

/* The folder "moe" beside the library; empty if that is unknown. */
static char own_folder[PATH_MAX + sizeof "/moe"];

/* The loader may know the library by a relative path, so it is resolved before the host can change directory. */
__attribute__((constructor)) static void find_own_folder(void)
{
    Dl_info library;
    struct link_map *map = NULL;
    char path[PATH_MAX];
    /* Linked statically, the core is part of the program, which the loader knows only by an argv[0] of any value. */
    if (dladdr1(own_folder, &library, (void **)&map, RTLD_DL_LINKMAP) &&
        realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", path))
        (void)snprintf(own_folder, sizeof own_folder, "%.*s/moe", (int)(strrchr(path, '/') - path), path);
}

/* ---- All of them ---- */

/* GPUs come before the CPU, and files of no platform last. */
static int platform_order(int32_t platform)
{
    if (platform < 0)
        return INT32_MAX;
    return platform == MOE_PLATFORM_CPU ? INT32_MAX - 1 : platform;
}

static int by_priority(const void *left, const void *right)
{
    const moe_backend *a = left;
    const moe_backend *b = right;
    if (a->info.platform != b->info.platform)
        return platform_order(a->info.platform) - platform_order(b->info.platform);
    return a->rank != b->rank ? a->rank - b->rank : (int)a->found - (int)b->found;
}

static moe_status add_all_folders(search *s, const char *plugin_path, moe_error *error)
{
    MOE_TRY(add_folders(s, plugin_path, "plugin_path", error));
    if (!(s->runtime->flags & MOE_RUNTIME_NO_ENVIRONMENT))
        MOE_TRY(add_folders(s, secure_getenv("MOE_PLUGIN_PATH"), "MOE_PLUGIN_PATH", error));
    return add_folder(s, own_folder, NULL, error);
}

moe_status moe_search_backends(moe_runtime *runtime, const char *plugin_path, const moe_host *host, moe_error *error)
{
    search s = {.runtime = runtime, .host = host};
    const moe_status status = add_all_folders(&s, plugin_path, error);
    free(s.folders);
    MOE_TRY(status);

    for (const moe_listed *each = moe_listed_backends; each->name; each++) {
        moe_error reason;
        moe_set_message(&reason, "not installed: there is no %s" SUFFIX " in %s or on the plugin path", each->name,
                        own_folder);
        if (!moe_backend_named(runtime, each->name))
            MOE_TRY(add_backend(runtime, (moe_backend){0}, each->name, NULL, reason.message, error));
    }
    qsort(runtime->backends, runtime->num_backends, sizeof *runtime->backends, by_priority);

    const char *forced = runtime->flags & MOE_RUNTIME_NO_ENVIRONMENT ? NULL : secure_getenv("MOE_BACKEND");
    if (!forced || !*forced)
        return MOE_OK;
    runtime->forced = strdup(forced);
    return runtime->forced ? MOE_OK : moe_out_of_memory(error, "MOE_BACKEND");
}
