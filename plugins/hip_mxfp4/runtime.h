/* The HIP runtime, which is opened on first use so that the plugin loads on a machine without ROCm. */
#ifndef MOE_HIP_RUNTIME_H
#define MOE_HIP_RUNTIME_H

#include "base/try.h"
#include "moe/plugin.h"

#include <hip/hip_runtime_api.h>

/* Only functions whose signatures and constants are the same in ROCm 5, 6 and 7. */
#define ROCM_FUNCTIONS(X)                                                                                              \
    X(hipGetErrorName)                                                                                                 \
    X(hipGetLastError)                                                                                                 \
    X(hipGetDeviceCount)                                                                                               \
    X(hipGetDevice)                                                                                                    \
    X(hipSetDevice)                                                                                                    \
    X(hipDeviceGetAttribute)                                                                                           \
    X(hipDeviceGetName)                                                                                                \
    X(hipDeviceTotalMem)                                                                                               \
    X(hipMalloc)                                                                                                       \
    X(hipFree)                                                                                                         \
    X(hipMemcpyAsync)                                                                                                  \
    X(hipStreamCreateWithFlags)                                                                                        \
    X(hipStreamDestroy)                                                                                                \
    X(hipStreamSynchronize)                                                                                            \
    X(hipStreamBeginCapture)                                                                                           \
    X(hipStreamEndCapture)                                                                                             \
    X(hipGraphInstantiate)                                                                                             \
    X(hipGraphLaunch)                                                                                                  \
    X(hipGraphDestroy)                                                                                                 \
    X(hipGraphExecDestroy)                                                                                             \
    X(hipEventCreate)                                                                                                  \
    X(hipEventDestroy)                                                                                                 \
    X(hipEventRecord)                                                                                                  \
    X(hipEventElapsedTime)                                                                                             \
    X(hipModuleLoadData)                                                                                               \
    X(hipModuleUnload)                                                                                                 \
    X(hipModuleGetFunction)                                                                                            \
    X(hipModuleLaunchKernel)

typedef struct rocm_functions {
#define ROCM_DECLARE(name) __typeof__(name) *(name);
    ROCM_FUNCTIONS(ROCM_DECLARE)
#undef ROCM_DECLARE
} rocm_functions;

/* Valid once rocm_runtime_open has succeeded. */
extern rocm_functions rocm;

/* Set by the entry point. */
extern const moe_host *_Atomic rocm_host;

moe_status rocm_runtime_open(moe_error *error);

/* Turns a failure of the function `name` into a status and a message. */
moe_status rocm_check(hipError_t result, const char *name, moe_error *error);

#define ROCM_CALL(error, name, ...) rocm_check(rocm.name(__VA_ARGS__), #name, error)

/* Writes the device's architecture without its feature suffixes: "gfx942" for "gfx942:sramecc+:xnack-". */
moe_status rocm_read_arch(int device, char *arch, size_t size, moe_error *error);

/* HIP keeps a current device for each thread, and it is the host's. These make `device` current and put it back. */
typedef struct rocm_visit {
    int device;
    int previous;
} rocm_visit;

moe_status rocm_enter(int device, rocm_visit *visit, moe_error *error);

/* Returns `status`. */
moe_status rocm_leave(const rocm_visit *visit, moe_status status);

#endif
