/* Kernels: each is built once for a device. */
#ifndef XPU_LIBRARY_H
#define XPU_LIBRARY_H

#include "loader.h"

#include <pthread.h>

/* The kernels of one device in one context, shared by every op there. */
typedef struct xpu_library xpu_library;

typedef struct xpu_kernel {
    /* Arguments live in the handle until a launch copies them, so setting them and launching is one step. */
    pthread_mutex_t lock;
    ze_module_handle_t module;
    ze_kernel_handle_t handle;
} xpu_kernel;

/* Takes a reference to the library for the device's native handles. */
moe_status xpu_library_acquire(const moe_device_info *device, xpu_library **library, moe_error *error);

/* Accepts NULL. The last reference destroys the kernels. */
void xpu_library_release(xpu_library *library);

/* The kernel of the module with this name. The first call has the driver compile it. */
moe_status xpu_library_kernel(xpu_library *library, const char *name, uint32_t group_size, xpu_kernel **kernel,
                              moe_error *error);

#endif
