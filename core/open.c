/* Opens a runtime. This file stands above all the folders, and hands the runtime the two things that are built on it:
 * the table of services for plugins, and the self-check. */
#include "base/error.h"
#include "base/sized.h"
#include "base/threads.h"
#include "runtime/host.h"
#include "runtime/search.h"
#include "verify/self_check/check.h"

#include <stdlib.h>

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
    opened->check = moe_self_check;
    opened->log = settings.log;
    opened->log_context = settings.log_context;
    opened->num_threads = settings.num_threads ? settings.num_threads : moe_available_threads();

    const moe_status status = moe_search_backends(opened, settings.plugin_path, &moe_host_table, error);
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
        moe_backend_free(&runtime->backends[i]);
    free((void *)runtime->checks);
    free(runtime->backends);
    free(runtime->forced);
    free(runtime);
}
