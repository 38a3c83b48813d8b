/* Device memory. */
#include "driver.h"

#include <sys/mman.h>
#include <unistd.h>

typedef struct allocation {
    struct allocation *next;
    ze_context_handle_t context;
    char *start;
    size_t bytes;
    char *mapping;
    size_t mapped_bytes;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation *allocations;
static unsigned until_failure;

unsigned xpu_emulator_fail_after(unsigned n)
{
    pthread_mutex_lock(&lock);
    const unsigned left = until_failure;
    until_failure = n;
    pthread_mutex_unlock(&lock);
    return left;
}

bool fails_now(void)
{
    pthread_mutex_lock(&lock);
    const bool fails = until_failure && --until_failure == 0;
    pthread_mutex_unlock(&lock);
    return fails;
}

static ze_context_handle_t owner(const void *start, size_t bytes)
{
    pthread_mutex_lock(&lock);
    const allocation *found = allocations;
    while (found && !(bytes <= found->bytes && (uintptr_t)start - (uintptr_t)found->start <= found->bytes - bytes))
        found = found->next;
    ze_context_handle_t context = found ? found->context : NULL;
    pthread_mutex_unlock(&lock);
    return context;
}

bool context_owns(ze_context_handle_t context, const void *start, size_t bytes)
{
    return owner(start, bytes) == context;
}

bool is_device_memory(const void *address)
{
    return owner(address, 1) != NULL;
}

static size_t round_up(size_t bytes, size_t step)
{
    return (bytes + step - 1) / step * step;
}

static ze_result_t allocate(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc, size_t bytes,
                            size_t alignment, ze_device_handle_t device, void **memory)
{
    (void)device;
    const ze_relaxed_allocation_limits_exp_desc_t *relaxed = desc->pNext;
    const bool any_size = relaxed && relaxed->stype == ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC &&
                          (relaxed->flags & ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE);
    if (bytes > MAX_ALLOCATION_BYTES && !any_size)
        return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    if (bytes > MEMORY_BYTES || fails_now())
        return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;

    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t aligned = round_up(bytes, alignment ? alignment : 1);
    const size_t usable = round_up(aligned, page);
    char *mapping = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mapping != MAP_FAILED && mprotect(mapping + page, usable, PROT_READ | PROT_WRITE) == 0, "out of memory");
    memset(mapping + page, 0xff, usable);
    *memory = mapping + page + usable - aligned;

    allocation *added = zeroed(sizeof *added);
    pthread_mutex_lock(&lock);
    *added = (allocation){allocations, context, *memory, bytes, mapping, usable + 2 * page};
    allocations = added;
    pthread_mutex_unlock(&lock);
    context->objects++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t free_memory(ze_context_handle_t context, void *memory)
{
    pthread_mutex_lock(&lock);
    allocation **link = &allocations;
    while (*link && (*link)->start != memory)
        link = &(*link)->next;
    allocation *freed = *link;
    REQUIRE(freed && freed->context == context, "not an allocation of this context");
    *link = freed->next;
    pthread_mutex_unlock(&lock);
    munmap(freed->mapping, freed->mapped_bytes);
    free(freed);
    context->objects--;
    return ZE_RESULT_SUCCESS;
}

TABLE(Mem, ze_mem_dditable_t, .pfnAllocDevice = allocate, .pfnFree = free_memory)
