#include "loader.h"

#include <dlfcn.h>
#include <pthread.h>

#define LOADER "libze_loader.so.1"

xpu_ze_functions xpu_ze;

static moe_status load_status;
static moe_error load_error;

static moe_status find(void *library, const char *name, void *function, moe_error *error)
{
    void *symbol = dlsym(library, name);
    if (!symbol)
        return xpu_host->fail(error, MOE_ERROR_DEVICE, LOADER " has no %s", name);
    memcpy(function, &symbol, sizeof symbol);
    return MOE_OK;
}

/* The library is never closed: its drivers keep threads and exit handlers. */
static moe_status load(moe_error *error)
{
    void *library = dlopen(LOADER, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "Level Zero is not installed (%s)", dlerror());
#define FIND(name) MOE_TRY(find(library, "ze" #name, &xpu_ze.name, error));
    XPU_ZE_FUNCTIONS(FIND)
#undef FIND
    const ze_result_t result = xpu_ze.Init(ZE_INIT_FLAG_GPU_ONLY);
    if (result == ZE_RESULT_ERROR_UNINITIALIZED)
        return xpu_host->fail(error, MOE_ERROR_DEVICE,
                              "Level Zero found no GPU; it needs Intel's driver and access to /dev/dri/renderD*");
    return xpu_ze_check(result, "zeInit", error);
}

static void load_once(void)
{
    load_status = load(&load_error);
}

moe_status xpu_load_level_zero(moe_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (load_status != MOE_OK)
        *error = load_error;
    return load_status;
}

moe_status xpu_ze_check(ze_result_t result, const char *function, moe_error *error)
{
    switch (result) {
    case ZE_RESULT_SUCCESS:
        return MOE_OK;
    case ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY:
        return xpu_host->fail(error, MOE_ERROR_MEMORY, "%s ran out of host memory", function);
    case ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY:
    case ZE_RESULT_ERROR_UNSUPPORTED_SIZE:
        return xpu_host->fail(error, MOE_ERROR_MEMORY, "%s ran out of device memory", function);
    case ZE_RESULT_ERROR_DEVICE_LOST:
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "%s: the GPU hung, was reset or was removed", function);
    default:
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "%s failed with ze_result_t 0x%x", function, (unsigned)result);
    }
}
