/* Devices, real or only described. */
#ifndef MOE_RUNTIME_DEVICE_H
#define MOE_RUNTIME_DEVICE_H

#include "runtime/runtime.h"

#include <pthread.h>

#define MOE_MEMORY_ALIGNMENT 256

struct moe_device {
    moe_runtime *runtime;
    moe_device_info info;
    moe_device_table table; /* all NULL for a target */
    void *handle;           /* what the table's entries take */
    /* Staging memory for replacing one expert. It is kept, since freeing device memory waits for every stream. */
    pthread_mutex_t staging_lock;
    void *staging;
    uint64_t staging_bytes;
};

static inline int moe_device_is_real(const moe_device *device)
{
    return device->info.index >= 0;
}

/* Fails, naming `action`, unless the device is real. */
moe_status moe_device_require(const moe_device *device, const char *action, moe_error *error);

/* The optional entries of the table, which fail if it lacks them. `error` is not NULL. */
moe_status moe_device_wait_for(moe_device *device, void *stream, moe_error *error);
moe_status moe_device_copy(moe_device *device, void *to, const void *from, uint64_t bytes, void *stream,
                           moe_error *error);

/* This machine's processor. */
void moe_cpu_describe(const moe_runtime *runtime, moe_device_info *info);

/* The entries for host memory. They ignore their `device`; `open`, `close`, `measure`, `gather` and those for graphs
 * are NULL. */
extern const moe_device_table moe_cpu_table;

/* A typical device of an architecture. */
moe_status moe_target_describe(const moe_runtime *runtime, const char *arch, moe_device_info *info, moe_error *error);

#endif
