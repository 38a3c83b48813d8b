/* How the calls of a timed graph take turns on weights, so that none finds its own in the cache. */
#ifndef MOE_VERIFY_ROTATION_H
#define MOE_VERIFY_ROTATION_H

#include "moe/device.h"

#include <stdbool.h>

typedef struct rotation_needs {
    uint32_t calls;
    uint32_t most_groups; /* calls that can share a copy of the layer and have no expert in common */
    double call_bytes;
    uint64_t copy_bytes;
} rotation_needs;

/* A weight comes round again after copies x groups calls. */
typedef struct rotation {
    uint32_t copies;
    uint32_t groups;
    bool cold; /* at least the cache is read in between */
} rotation;

rotation plan_rotation(const moe_device_info *device, rotation_needs needs);

#endif
