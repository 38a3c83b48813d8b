#include "runtime/memory.h"

#include "base/error.h"
#include "base/numeric.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct moe_block {
    struct moe_block *next;
    void *memory;
    moe_memory where;
} moe_block;

void moe_arena_open(moe_arena *arena, moe_device *device, const moe_prepare_options *options)
{
    *arena = (moe_arena){.device = device};
    if (options)
        arena->options = *options;
    pthread_mutex_init(&arena->lock, NULL);
}

void moe_arena_close(moe_arena *arena)
{
    while (arena->blocks) {
        moe_block *block = arena->blocks;
        arena->blocks = block->next;
        if (block->where == MOE_MEMORY_HOST)
            moe_cpu_table.free(NULL, block->memory);
        else if (arena->options.free)
            arena->options.free(arena->options.context, block->memory);
        else
            moe_device_free(arena->device, block->memory);
        free(block);
    }
    pthread_mutex_destroy(&arena->lock);
}

static moe_status ask_host(moe_arena *arena, uint64_t bytes, void **memory, moe_error *error)
{
    pthread_mutex_lock(&arena->lock);
    void *given = arena->options.allocate(arena->options.context, bytes);
    const int misaligned = (uintptr_t)given % MOE_MEMORY_ALIGNMENT != 0;
    if (misaligned)
        arena->options.free(arena->options.context, given);
    pthread_mutex_unlock(&arena->lock);

    if (!given)
        return moe_fail(error, MOE_ERROR_MEMORY, "the host's allocator refused %" PRIu64 " bytes", bytes);
    if (misaligned)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the host's allocator gave memory that is not aligned to %d bytes",
                        MOE_MEMORY_ALIGNMENT);
    *memory = given;
    return MOE_OK;
}

static moe_status allocate(moe_arena *arena, moe_memory where, uint64_t bytes, void **memory, moe_error *error)
{
    if (where == MOE_MEMORY_DEVICE)
        return arena->options.allocate ? ask_host(arena, bytes, memory, error)
                                       : moe_device_allocate(arena->device, bytes, memory, error);
    if (where != MOE_MEMORY_HOST)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin asked for memory of unknown kind %d", (int)where);
    MOE_TRY(moe_cpu_table.allocate(NULL, bytes, memory, error));
    memset(*memory, 0, bytes);
    return MOE_OK;
}

moe_status moe_arena_allocate(moe_arena *arena, moe_memory where, uint64_t bytes, void **memory, moe_error *error)
{
    *memory = NULL;
    moe_block *block = calloc(1, sizeof *block);
    if (!block)
        return moe_out_of_memory(error, "the list of a layer's memory");
    const moe_status status = allocate(arena, where, MOE_MAX(bytes, 1), &block->memory, error);
    if (status != MOE_OK) {
        free(block);
        return status;
    }
    block->where = where;
    *memory = block->memory;
    pthread_mutex_lock(&arena->lock);
    block->next = arena->blocks;
    arena->blocks = block;
    pthread_mutex_unlock(&arena->lock);
    return MOE_OK;
}
