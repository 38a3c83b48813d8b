/* Owns what plugins allocate while they prepare, so that no plugin needs a path of its own to undo a failure. */
#ifndef MOE_RUNTIME_MEMORY_H
#define MOE_RUNTIME_MEMORY_H

#include "runtime/device.h"

typedef struct moe_arena {
    moe_device *device;
    moe_prepare_options options; /* the host's allocator, if it has one */
    pthread_mutex_t lock;        /* for the list, and so that the host's allocator is called on one thread at a time */
    struct moe_block *blocks;
} moe_arena;

/* `options` may be NULL. */
void moe_arena_open(moe_arena *arena, moe_device *device, const moe_prepare_options *options);
void moe_arena_close(moe_arena *arena);

/* As moe_host.allocate. */
moe_status moe_arena_allocate(moe_arena *arena, moe_memory where, uint64_t bytes, void **memory, moe_error *error);

#endif
