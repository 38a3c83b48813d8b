/* The Level Zero loader, opened on first use so that the plugin loads where there is none. */
#ifndef XPU_LOADER_H
#define XPU_LOADER_H

#include "host.h"

#include <level_zero/ze_api.h>

/* All of Level Zero 1.0, so any loader has them. */
#define XPU_ZE_FUNCTIONS(X)                                                                                            \
    X(Init)                                                                                                            \
    X(DriverGet)                                                                                                       \
    X(DeviceGet)                                                                                                       \
    X(DeviceGetProperties)                                                                                             \
    X(DeviceGetComputeProperties)                                                                                      \
    X(DeviceGetModuleProperties)                                                                                       \
    X(DeviceGetMemoryProperties)                                                                                       \
    X(DeviceGetCacheProperties)                                                                                        \
    X(DeviceGetCommandQueueGroupProperties)                                                                            \
    X(ContextCreate)                                                                                                   \
    X(ContextDestroy)                                                                                                  \
    X(MemAllocDevice)                                                                                                  \
    X(MemFree)                                                                                                         \
    X(CommandListCreateImmediate)                                                                                      \
    X(CommandListDestroy)                                                                                              \
    X(CommandListAppendBarrier)                                                                                        \
    X(CommandListAppendMemoryCopy)                                                                                     \
    X(CommandListAppendLaunchKernel)                                                                                   \
    X(EventPoolCreate)                                                                                                 \
    X(EventPoolDestroy)                                                                                                \
    X(EventCreate)                                                                                                     \
    X(EventDestroy)                                                                                                    \
    X(EventHostSynchronize)                                                                                            \
    X(EventHostReset)                                                                                                  \
    X(ModuleCreate)                                                                                                    \
    X(ModuleDestroy)                                                                                                   \
    X(KernelCreate)                                                                                                    \
    X(KernelDestroy)                                                                                                   \
    X(KernelSetGroupSize)                                                                                              \
    X(KernelSetArgumentValue)

typedef struct xpu_ze_functions {
#define XPU_ZE_FIELD(name) __typeof__(ze##name) *(name);
    XPU_ZE_FUNCTIONS(XPU_ZE_FIELD)
#undef XPU_ZE_FIELD
} xpu_ze_functions;

typedef struct xpu_driver_list {
    uint32_t count;
    ze_driver_handle_t handles[16];
} xpu_driver_list;

/* Valid once xpu_load_level_zero has succeeded. */
extern xpu_ze_functions xpu_ze;
extern xpu_driver_list xpu_drivers;

/* Opens the loader and initializes its GPU drivers, once. Thread-safe. */
moe_status xpu_load_level_zero(moe_error *error);

moe_status xpu_ze_check(ze_result_t result, const char *function, moe_error *error);

/* Calls zeNAME, and gives a moe_status. */
#define XPU_ZE(error, name, ...) xpu_ze_check(xpu_ze.name(__VA_ARGS__), "ze" #name, error)

#endif
