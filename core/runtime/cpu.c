/* The CPU as a device. It is built in, since the self-check needs it whatever plugins there are. */
#include "base/error.h"
#include "base/numeric.h"
#include "runtime/device.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (UINT64_C(2) << 20)

static uint64_t system_figure(int name)
{
    const long value = sysconf(name);
    return value > 0 ? (uint64_t)value : 0;
}

static void read_model_name(char *name, size_t size)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    char line[256];
    while (file && fgets(line, sizeof line, file)) {
        const char *colon = strstr(line, ": ");
        if (colon && strncmp(line, "model name", strlen("model name")) == 0) {
            (void)snprintf(name, size, "%.*s", (int)strcspn(colon + 2, "\n"), colon + 2);
            break;
        }
    }
    if (file)
        (void)fclose(file);
}

void moe_cpu_describe(const moe_runtime *runtime, moe_device_info *info)
{
    const uint64_t level3 = system_figure(_SC_LEVEL3_CACHE_SIZE);
    *info = MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CPU, .compute_units = runtime->num_threads,
                     .memory_bytes = system_figure(_SC_PHYS_PAGES) * system_figure(_SC_PAGESIZE),
                     .cache_bytes = level3 ? level3 : system_figure(_SC_LEVEL2_CACHE_SIZE), .name = "CPU");
    struct utsname system;
    if (uname(&system) == 0)
        (void)snprintf(info->arch, sizeof info->arch, "%.*s", (int)sizeof info->arch - 1, system.machine);
    read_model_name(info->name, sizeof info->name);
}

static moe_status allocate(void *device, uint64_t bytes, void **memory, moe_error *error)
{
    (void)device;
    /* Weights are streamed from end to end, so huge pages save faults at load and TLB misses at run. */
    const int huge = bytes >= 2 * HUGE_PAGE_BYTES;
    if (bytes > PTRDIFF_MAX || posix_memalign(memory, huge ? HUGE_PAGE_BYTES : MOE_MEMORY_ALIGNMENT, bytes) != 0)
        return moe_fail(error, MOE_ERROR_MEMORY, "out of host memory for %" PRIu64 " bytes", bytes);
    if (huge)
        (void)madvise(*memory, bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    return MOE_OK;
}

static void release(void *device, void *memory)
{
    (void)device;
    free(memory);
}

static void *stream(void *device)
{
    (void)device;
    return NULL;
}

static moe_status copy(void *device, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    (void)device;
    (void)error;
    memmove(to, from, bytes);
    return MOE_OK;
}

static moe_status wait_for_nothing(void *device, moe_error *error)
{
    (void)device;
    (void)error;
    return MOE_OK;
}

static moe_status wait_for_stream(void *device, void *ignored, moe_error *error)
{
    (void)ignored;
    return wait_for_nothing(device, error);
}

static moe_status copy_on_stream(void *device, void *to, const void *from, uint64_t bytes, void *ignored,
                                 moe_error *error)
{
    (void)ignored;
    return copy(device, to, from, bytes, error);
}

const moe_device_table moe_cpu_table = {.struct_size = sizeof(moe_device_table),
                                        .allocate = allocate,
                                        .free = release,
                                        .stream = stream,
                                        .upload = copy,
                                        .download = copy,
                                        .wait = wait_for_nothing,
                                        .wait_for = wait_for_stream,
                                        .copy = copy_on_stream};
