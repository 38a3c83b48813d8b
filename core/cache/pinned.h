/* Host memory that the device reads and writes too. */
#ifndef MOE_CACHE_PINNED_H
#define MOE_CACHE_PINNED_H

#include "moe/cache_plugin.h"
#include "runtime/device.h"

typedef struct moe_pinned {
    uint8_t *memory;  /* NULL if it is not open */
    uint8_t *address; /* the same bytes, for the device */
    uint64_t bytes;
} moe_pinned;

/* Fails, with the sizes, if the system cannot spare so much. */
moe_status moe_pinned_check(uint64_t bytes, moe_error *error);

/* The memory is zeroed. A forked child does not have it. */
moe_status moe_pinned_open(moe_pinned *pinned, moe_device *device, uint64_t bytes, moe_error *error);
void moe_pinned_close(moe_pinned *pinned, moe_device *device);

static inline void *moe_pinned_address(const moe_pinned *pinned, const void *memory)
{
    return pinned->address + ((const uint8_t *)memory - pinned->memory);
}

#endif
