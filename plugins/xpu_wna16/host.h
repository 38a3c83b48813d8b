/* The core's services, for every file of the plugin. */
#ifndef XPU_HOST_H
#define XPU_HOST_H

#include "base/numeric.h"
#include "base/try.h"
#include "moe/plugin.h"

extern const moe_host *xpu_host;

static inline moe_status xpu_out_of_memory(moe_error *error, uint64_t bytes)
{
    xpu_host->fail(error, MOE_ERROR_MEMORY, "xpu_wna16: could not allocate %llu bytes of host memory",
                   (unsigned long long)bytes);
    return MOE_ERROR_MEMORY;
}

#endif
