/* What the CUDA device table's `open` returns. */
#ifndef MOE_CUDA_DEVICE_H
#define MOE_CUDA_DEVICE_H

#include "common/cuda/staging.h"

typedef struct cuda_device {
    int index;
    uint32_t multiprocessors;
    cudaStream_t stream;
    cudaEvent_t start, stop;
    staging staging;
} cuda_device;

/* Starts a run of calls on the device's own stream. */
static inline cuda_queue cuda_begin_own(const cuda_device *device)
{
    return cuda_begin(device->index, device->stream, false);
}

/* In cache.c. */
extern const struct moe_cache_table cuda_cache_table;

#endif
