#include "runtime/runtime.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define REFERENCE "reference"

/* This is the only place where the core names a plugin. */
const moe_listed moe_listed_backends[] = {
    {MOE_PLATFORM_CUDA, "cutlass_fp4", NULL},     {MOE_PLATFORM_CUDA, "cuda_fp8", NULL},
    {MOE_PLATFORM_CUDA, "cuda_marlin", "marlin"}, {MOE_PLATFORM_ROCM, "hip_mxfp4", NULL},
    {MOE_PLATFORM_XPU, "xpu_wna16", NULL},        {MOE_PLATFORM_CPU, "cpu", NULL},
    {MOE_PLATFORM_CPU, REFERENCE, NULL},          {0}};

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

const moe_backend *moe_backend_named(const moe_runtime *runtime, const char *name)
{
    const moe_backend *found = NULL;
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *backend = &runtime->backends[i];
        if (strcasecmp(backend->info.name, name) == 0 && (!found || backend->library))
            found = backend;
    }
    return found;
}

void moe_backend_free(moe_backend *backend)
{
    free((void *)backend->info.name);
    free((void *)backend->info.path);
    free((void *)backend->info.refusal);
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
    for (const moe_listed *each = moe_listed_backends; each->name; each++) {
        if (each->alias && strcasecmp(sought, each->alias) == 0)
            sought = each->name;
    }
    *backend = moe_backend_named(runtime, sought);
    if (*backend)
        return MOE_OK;

    moe_set_message(error, "%sunknown backend \"%.200s\"%s; the backends are ", name ? "" : "MOE_BACKEND: ", sought,
                    strchr(sought, '/') ? " (give a name, and put its folder in MOE_PLUGIN_PATH)" : "");
    const char *separator = "";
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *known = &runtime->backends[i];
        if (known->info.platform >= 0 && known == moe_backend_named(runtime, known->info.name)) {
            moe_append(error, "%s%s%s", separator, known->info.name, known->library ? "" : " (not available)");
            separator = ", ";
        }
    }
    /* The plugin may be in a file or a folder that could not be read. */
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        if (runtime->backends[i].info.platform < 0)
            moe_append(error, "; %s", runtime->backends[i].info.refusal);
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
    const moe_backend *backend = moe_backend_named(runtime, REFERENCE);
    return backend && backend->library && backend->plugin.platform == MOE_PLATFORM_CPU ? backend : NULL;
}
