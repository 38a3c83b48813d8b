/* Devices, real or only described. */
#ifndef MOE_RUNTIME_DEVICE_H
#define MOE_RUNTIME_DEVICE_H

#include "runtime/runtime.h"

#define MOE_MEMORY_ALIGNMENT 256

struct moe_device {
    moe_runtime *runtime;
    moe_device_info info;
    moe_device_table table; /* all NULL for a target */
    void *handle;           /* what the table's entries take */
};

static inline int moe_device_is_real(const moe_device *device)
{
    return device->info.index >= 0;
}

/* Fails, naming `action`, unless the device is real. */
moe_status moe_device_require(const moe_device *device, const char *action, moe_error *error);

/* This machine's processor. */
void moe_cpu_describe(const moe_runtime *runtime, moe_device_info *info);

/* The entries for host memory. They ignore their `device`; `open`, `close` and the optional ones are NULL. */
extern const moe_device_table moe_cpu_table;

/* A typical device of an architecture. */
moe_status moe_target_describe(const moe_runtime *runtime, const char *arch, moe_device_info *info, moe_error *error);

#endif
