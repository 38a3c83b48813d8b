/* The CPU runtime behind the driver. Its callers take turns. */
#ifndef XPU_EMULATOR_OPENCL_H
#define XPU_EMULATOR_OPENCL_H

#include "driver.h"

#include <CL/cl.h>

/* Links a SPIR-V module with the XMX built-ins of that width. Programs are kept, in memory and on disk. */
cl_kernel opencl_kernel(const void *spirv, size_t bytes, uint32_t xmx_lanes, const char *name);

/* Runs the kernel to its end. Its pointers must be the context's. */
void opencl_run(cl_kernel kernel, const struct _ze_kernel_handle_t *launch, ze_group_count_t groups,
                ze_context_handle_t context);

#endif
