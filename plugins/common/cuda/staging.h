/* Pinned buffers for uploads. The driver has its own for pageable memory, but fills them for one thread at a time. */
#ifndef MOE_CUDA_STAGING_H
#define MOE_CUDA_STAGING_H

#include <pthread.h>
#include <stdatomic.h>

#include "common/cuda/launch.h"

enum {
    STAGING_BUFFERS = 8, /* 16 threads queue for fewer, and more take longer to pin than they save */
    STAGING_BYTES = 1 << 20
};

typedef struct staging_buffer {
    pthread_mutex_t lock;
    void *memory; /* NULL until its first use */
    cudaEvent_t copied;
} staging_buffer;

typedef struct staging {
    staging_buffer buffers[STAGING_BUFFERS];
    atomic_uint turn;
} staging;

void staging_open(staging *s);
void staging_close(staging *s);

/* Queues a copy to the device. Any number of threads may call it at once. */
void staging_upload(staging *s, cuda_queue *queue, void *to, const void *from, uint64_t bytes);

#endif
