/* Finds the plugins and puts them in order. */
#include "runtime/runtime.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "base/threads.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define SUFFIX ".so"
#define REFERENCE "reference"

/* The priority lists, best first. This is the only place where the core names a plugin. */
static const struct {
    moe_platform platform;
    const char *name;
    const char *alias;
} listed[] = {
    {MOE_PLATFORM_CUDA, "cutlass_fp4", NULL},     {MOE_PLATFORM_CUDA, "cuda_fp8", NULL},
    {MOE_PLATFORM_CUDA, "cuda_marlin", "marlin"}, {MOE_PLATFORM_ROCM, "hip_mxfp4", NULL},
    {MOE_PLATFORM_XPU, "xpu_wna16", NULL},        {MOE_PLATFORM_CPU, "cpu", NULL},
    {MOE_PLATFORM_CPU, REFERENCE, NULL},
};

void moe_log(const moe_runtime *runtime, moe_log_level level, const char *format, ...)
{
    if (!runtime->log)
        return;
    moe_error line;
    va_list arguments;
    va_start(arguments, format);
    moe_set_message_list(&line, format, arguments);
    va_end(arguments);
    runtime->log(runtime->log_context, level, line.message);
}

/* Its place in `listed`, or -1. */
static int listed_at(const char *name)
{
    for (size_t i = 0; i < MOE_COUNT_OF(listed); i++) {
        if (strcmp(name, listed[i].name) == 0)
            return (int)i;
    }
    return -1;
}

/* Of a file that failed and a plugin with the same name, it gives the plugin. */
static const moe_backend *find_named(const moe_runtime *runtime, const char *name)
{
    const moe_backend *found = NULL;
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *backend = &runtime->backends[i];
        if (strcasecmp(backend->info.name, name) == 0 && (!found || backend->library))
            found = backend;
    }
    return found;
}

static void free_backend(moe_backend *backend)
{
    free((void *)backend->info.name);
    free((void *)backend->info.path);
    free((void *)backend->info.refusal);
    if (backend->library)
        dlclose(backend->library);
}

static void place_backend(moe_backend *backend, const char *name)
{
    const int place = listed_at(name);
    const int listed_platform = place < 0 ? -1 : (int)listed[place].platform;
    backend->info.platform = backend->library ? (int32_t)backend->plugin.platform : listed_platform;
    if (place >= 0 && backend->info.platform == listed_platform)
        backend->rank = place;
    else
        backend->rank = backend->plugin.flags & MOE_PLUGIN_AFTER_LISTED ? (int)MOE_COUNT_OF(listed) : -1;
}

/* Takes over the backend's library. A name that is already taken keeps its first holder, unless that failed to load. */
static moe_status add_backend(moe_runtime *runtime, moe_backend backend, const char *name, const char *path,
                              const char *refusal, moe_error *error)
{
    const moe_backend *earlier = find_named(runtime, name);
    if (earlier && (earlier->library || !backend.library)) {
        free_backend(&backend);
        return MOE_OK;
    }
    backend.info = MOE_INIT(moe_backend_info, .name = strdup(name), .path = path ? strdup(path) : NULL,
                            .refusal = refusal ? strdup(refusal) : NULL);
    backend.found = runtime->num_backends;
    place_backend(&backend, name);

    moe_backend *grown = realloc(runtime->backends, (runtime->num_backends + 1) * sizeof *grown);
    if (grown)
        runtime->backends = grown;
    if (!grown || !backend.info.name || (path && !backend.info.path) || (refusal && !backend.info.refusal)) {
        free_backend(&backend);
        return moe_out_of_memory(error, "the list of backends");
    }
    runtime->backends[runtime->num_backends++] = backend;
    if (!refusal)
        moe_log(runtime, MOE_LOG_INFO, "loaded %s from %s", name, path);
    else if (path)
        moe_log(runtime, MOE_LOG_WARNING, "%s", refusal);
    return MOE_OK;
}

static moe_status add_file(moe_runtime *runtime, const char *folder, const char *file, moe_error *error)
{
    char *path = NULL;
    if (asprintf(&path, "%s/%s", folder, file) < 0)
        return moe_out_of_memory(error, "a plugin's path");

    moe_backend backend = {0};
    moe_error reason;
    moe_error stem; /* goes through a message in order to be escaped */
    moe_set_message(&stem, "%.*s", (int)(strlen(file) - strlen(SUFFIX)), file);
    const moe_status status = moe_backend_load(&backend, path, &reason)
                                  ? add_backend(runtime, backend, backend.plugin.name, path, NULL, error)
                                  : add_backend(runtime, backend, stem.message, path, reason.message, error);
    free(path);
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

/* As with PATH, a folder that is not there is passed over. */
static moe_status add_folder(moe_runtime *runtime, const char *folder, moe_error *error)
{
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, has_suffix, by_file_name);
    moe_status status = count < 0 && errno == ENOMEM ? moe_out_of_memory(error, "a plugin folder") : MOE_OK;
    for (int i = 0; i < count; i++) {
        if (status == MOE_OK)
            status = add_file(runtime, folder, entries[i]->d_name, error);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

/* Unlike in PATH, an empty entry does not mean the working directory. */
static moe_status add_folders(moe_runtime *runtime, const char *folders, moe_error *error)
{
    char *copy = strdup(folders ? folders : "");
    if (!copy)
        return moe_out_of_memory(error, "the plugin path");
    moe_status status = MOE_OK;
    char *rest = NULL;
    for (char *folder = strtok_r(copy, ":", &rest); folder && status == MOE_OK; folder = strtok_r(NULL, ":", &rest))
        status = add_folder(runtime, folder, error);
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
    if (dladdr1(listed, &library, (void **)&map, RTLD_DL_LINKMAP) &&
        realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", path))
        (void)snprintf(own_folder, sizeof own_folder, "%.*s/moe", (int)(strrchr(path, '/') - path), path);
}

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

static moe_status find_backends(moe_runtime *runtime, const char *plugin_path, moe_error *error)
{
    MOE_TRY(add_folders(runtime, plugin_path, error));
    if (!(runtime->flags & MOE_RUNTIME_NO_ENVIRONMENT)) {
        MOE_TRY(add_folders(runtime, secure_getenv("MOE_PLUGIN_PATH"), error));
        const char *forced = secure_getenv("MOE_BACKEND");
        if (forced && *forced) {
            runtime->forced = strdup(forced);
            if (!runtime->forced)
                return moe_out_of_memory(error, "MOE_BACKEND");
        }
    }
    MOE_TRY(add_folder(runtime, own_folder, error));

    for (size_t i = 0; i < MOE_COUNT_OF(listed); i++) {
        moe_error reason;
        moe_set_message(&reason, "not installed: there is no %s" SUFFIX " in %s or on the plugin path", listed[i].name,
                        own_folder);
        MOE_TRY(add_backend(runtime, (moe_backend){0}, listed[i].name, NULL, reason.message, error));
    }
    qsort(runtime->backends, runtime->num_backends, sizeof *runtime->backends, by_priority);
    return MOE_OK;
}

moe_status moe_runtime_open(const moe_runtime_options *options, moe_runtime **runtime, moe_error *error)
{
    if (!runtime)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_runtime_open: `runtime` is NULL");
    *runtime = NULL;
    moe_runtime_options settings = {0};
    if (options)
        MOE_TRY(MOE_STRUCT_READ(moe_runtime_options, &settings, options, error));
    MOE_TRY(moe_check_flags("moe_runtime_options", settings.flags,
                            MOE_RUNTIME_NO_SELF_CHECK | MOE_RUNTIME_NO_ENVIRONMENT, settings.reserved, error));
    if (settings.num_threads > MOE_MAX_THREADS)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "num_threads is %u; the most is %d", settings.num_threads,
                        MOE_MAX_THREADS);

    moe_runtime *opened = calloc(1, sizeof *opened);
    if (!opened)
        return moe_out_of_memory(error, "the runtime");
    opened->flags = settings.flags;
    opened->log = settings.log;
    opened->log_context = settings.log_context;
    opened->num_threads = settings.num_threads ? settings.num_threads : moe_available_threads();
    pthread_mutex_init(&opened->checks_lock, NULL);

    const moe_status status = find_backends(opened, settings.plugin_path, error);
    if (status == MOE_OK)
        *runtime = opened;
    else
        moe_runtime_close(opened);
    return status;
}

void moe_runtime_close(moe_runtime *runtime)
{
    if (!runtime)
        return;
    for (size_t i = 0; i < runtime->num_checks; i++)
        free(runtime->checks[i]);
    for (uint32_t i = 0; i < runtime->num_backends; i++)
        free_backend(&runtime->backends[i]);
    pthread_mutex_destroy(&runtime->checks_lock);
    free((void *)runtime->checks);
    free(runtime->backends);
    free(runtime->forced);
    free(runtime);
}

const moe_backend_info *moe_runtime_backend(const moe_runtime *runtime, uint32_t index)
{
    return runtime && index < runtime->num_backends ? &runtime->backends[index].info : NULL;
}

moe_status moe_backend_find(const moe_runtime *runtime, const char *name, const moe_backend **backend, moe_error *error)
{
    const char *sought = name ? name : runtime->forced;
    *backend = NULL;
    if (!sought)
        return MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(listed); i++) {
        if (listed[i].alias && strcasecmp(sought, listed[i].alias) == 0)
            sought = listed[i].name;
    }
    *backend = find_named(runtime, sought);
    if (*backend)
        return MOE_OK;

    moe_set_message(error, "%sunknown backend \"%.200s\"%s; the backends are ", name ? "" : "MOE_BACKEND: ", sought,
                    strchr(sought, '/') ? " (give a name, and put its folder in MOE_PLUGIN_PATH)" : "");
    const char *separator = "";
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *known = &runtime->backends[i];
        if (known->info.platform >= 0 && known == find_named(runtime, known->info.name)) {
            moe_append(error, "%s%s%s", separator, known->info.name, known->library ? "" : " (not available)");
            separator = ", ";
        }
    }
    return MOE_ERROR_ARGUMENT;
}

moe_status moe_runtime_find_backend(const moe_runtime *runtime, const char *name, const moe_backend_info **backend,
                                    moe_error *error)
{
    if (backend)
        *backend = NULL;
    if (!runtime || !backend)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_runtime_find_backend: `runtime` or `backend` is NULL");
    const moe_backend *found = NULL;
    MOE_TRY(moe_backend_find(runtime, name, &found, error));
    *backend = found ? &found->info : NULL;
    return MOE_OK;
}

const moe_backend *moe_backend_reference(const moe_runtime *runtime)
{
    const moe_backend *backend = find_named(runtime, REFERENCE);
    return backend && backend->library && backend->plugin.platform == MOE_PLATFORM_CPU ? backend : NULL;
}
