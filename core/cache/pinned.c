#include "cache/pinned.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/quota.h"
#include "base/threads.h"
#include "cache/size.h"

#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (UINT64_C(2) << 20)
/* What a thread faults in at once: several huge pages, so that no two threads clear the same one. */
#define TOUCH_BYTES (8 * HUGE_PAGE_BYTES)

moe_status moe_pinned_check(uint64_t bytes, moe_error *error)
{
    const uint64_t available = moe_available_memory();
    if (bytes <= available)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_MEMORY, "the expert cache needs %s of host memory, but only %s is available",
                    moe_size_write(bytes).text, moe_size_write(available).text);
}

static moe_status touch_pages(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    (void)worker;
    (void)error;
    const moe_pinned *pinned = context;
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    for (uint64_t at = index * TOUCH_BYTES; at < MOE_MIN((index + 1) * TOUCH_BYTES, pinned->bytes); at += page)
        ((volatile uint8_t *)pinned->memory)[at] = 0;
    return MOE_OK;
}

/* Huge pages spare the CPU's kernels their TLB misses, and make pinning far quicker. */
static uint8_t *map_huge_pages(uint64_t bytes)
{
    uint8_t *mapped = mmap(NULL, bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    const uint64_t before = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    if (before)
        (void)munmap(mapped, before);
    (void)munmap(mapped + before + bytes, HUGE_PAGE_BYTES - before);
    (void)madvise(mapped + before, bytes, MADV_HUGEPAGE);
    /* A fork would have to copy pinned pages at once. */
    (void)madvise(mapped + before, bytes, MADV_DONTFORK);
    return mapped + before;
}

moe_status moe_pinned_open(moe_pinned *pinned, moe_device *device, uint64_t bytes, moe_error *error)
{
    bytes = moe_round_up(bytes, (uint64_t)sysconf(_SC_PAGESIZE));
    MOE_TRY(moe_pinned_check(bytes, error));
    *pinned = (moe_pinned){.memory = map_huge_pages(bytes), .bytes = bytes};
    if (!pinned->memory)
        return moe_fail(error, MOE_ERROR_MEMORY, "out of host memory for %s of experts", moe_size_write(bytes).text);
    moe_error cause = {""};
    moe_status status =
        moe_parallel_for(device->runtime->num_threads, moe_ceil_div(bytes, TOUCH_BYTES), touch_pages, pinned, &cause);
    if (status == MOE_OK)
        status = device->table.cache->pin(device->handle, pinned->memory, bytes, (void **)&pinned->address, &cause);
    if (status == MOE_OK)
        return MOE_OK;
    (void)munmap(pinned->memory, bytes);
    pinned->memory = NULL;
    return moe_fail(error, status, "%s could not be pinned: %.1500s", moe_size_write(bytes).text, cause.message);
}

void moe_pinned_close(moe_pinned *pinned, moe_device *device)
{
    if (!pinned->memory)
        return;
    device->table.cache->unpin(device->handle, pinned->memory);
    (void)munmap(pinned->memory, pinned->bytes);
    pinned->memory = NULL;
}
