/* A Level Zero driver that runs SPIR-V kernels on a CPU, through OpenCL.
 *
 * It is as unhelpful as the specification allows. Nothing runs until the host waits for it; commands with no barrier
 * between them run last first; new memory is full of NaN and ends at a guard page. A broken rule aborts the process. */
#ifndef XPU_EMULATOR_DRIVER_H
#define XPU_EMULATOR_DRIVER_H

#include "inspect.h"

#include <level_zero/ze_ddi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition, rule)                                                                                       \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "xpu emulator: %s: %s\n", __func__, rule);                                                 \
            abort();                                                                                                   \
        }                                                                                                              \
    } while (0)

/* Hands the loader a table of functions. */
#define TABLE(name, type, ...)                                                                                         \
    ze_result_t zeGet##name##ProcAddrTable(ze_api_version_t version, __typeof__(type) *pDdiTable)                      \
    {                                                                                                                  \
        (void)version;                                                                                                 \
        *pDdiTable = (type){__VA_ARGS__};                                                                              \
        return ZE_RESULT_SUCCESS;                                                                                      \
    }

enum {
    COMPUTE_ORDINAL = 1, /* queue group 0 only copies */
    MAX_LOCAL_BYTES = 65536,
    MAX_ARGUMENTS = 24,
    MAX_ARGUMENT_BYTES = 128
};

#define MEMORY_BYTES (UINT64_C(16) << 30)
#define MAX_ALLOCATION_BYTES (UINT64_C(1) << 26) /* unless it is relaxed; small, so that tests pass it */

struct _ze_device_handle_t {
    const char *arch;
    uint32_t ip_version;
    uint32_t xmx_lanes;
    bool reports_xmx; /* its driver answers the query for dot products */
};

struct _ze_context_handle_t {
    atomic_int objects; /* made in it and not yet destroyed */
};

typedef struct argument {
    size_t bytes; /* 0 until it is set */
    bool is_null; /* set without a value: local memory, or a NULL pointer */
    pthread_t set_by;
    char value[MAX_ARGUMENT_BYTES];
} argument;

/* A launch copies this whole. */
struct _ze_kernel_handle_t {
    ze_module_handle_t module;
    char name[64];
    uint32_t global_pointers; /* a bit for each argument that is one */
    size_t group_size[3];
    argument arguments[MAX_ARGUMENTS];
};

static inline void *zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes);
    REQUIRE(memory, "out of memory");
    return memory;
}

/* memory.c */
bool context_owns(ze_context_handle_t context, const void *start, size_t bytes);
bool is_device_memory(const void *address);
bool fails_now(void);

/* module.c. A module may not be destroyed between the two. */
void kernel_queued(const struct _ze_kernel_handle_t *kernel, ze_context_handle_t context, ze_device_handle_t device);
void kernel_execute(const struct _ze_kernel_handle_t *kernel, ze_group_count_t groups);

#endif
