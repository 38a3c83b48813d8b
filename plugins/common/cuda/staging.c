#include "common/cuda/staging.h"

#include "base/numeric.h"

void staging_open(staging *s)
{
    *s = (staging){0};
    for (size_t i = 0; i < STAGING_BUFFERS; i++)
        s->buffers[i].lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

void staging_close(staging *s)
{
    for (staging_buffer *b = s->buffers; b < s->buffers + STAGING_BUFFERS; b++) {
        if (b->memory)
            (void)cudaFreeHost(b->memory);
        if (b->copied)
            (void)cudaEventDestroy(b->copied);
        pthread_mutex_destroy(&b->lock);
    }
}

static void upload_through(staging_buffer *b, cuda_queue *queue, void *to, const void *from, uint64_t bytes)
{
    if (!b->copied)
        CUDA_TRY(queue, cudaEventCreateWithFlags(&b->copied, cudaEventDisableTiming));
    if (!b->memory)
        CUDA_TRY(queue, cudaMallocHost(&b->memory, STAGING_BYTES));
    if (CUDA_TRY(queue, cudaEventSynchronize(b->copied)) != cudaSuccess)
        return;
    memcpy(b->memory, from, bytes);
    CUDA_TRY(queue, cudaMemcpyAsync(to, b->memory, bytes, cudaMemcpyHostToDevice, queue->stream));
    CUDA_TRY(queue, cudaEventRecord(b->copied, queue->stream));
}

void staging_upload(staging *s, cuda_queue *queue, void *to, const void *from, uint64_t bytes)
{
    /* Memory that CUDA knows needs no staging, and work on the stream may still be writing it. */
    struct cudaPointerAttributes source = {0};
    CUDA_TRY(queue, cudaPointerGetAttributes(&source, from));
    if (source.type != cudaMemoryTypeUnregistered) {
        CUDA_TRY(queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, queue->stream));
        return;
    }
    for (uint64_t at = 0; at < bytes && queue->result == cudaSuccess; at += STAGING_BYTES) {
        staging_buffer *b = &s->buffers[atomic_fetch_add(&s->turn, 1) % STAGING_BUFFERS];
        pthread_mutex_lock(&b->lock);
        upload_through(b, queue, (uint8_t *)to + at, (const uint8_t *)from + at, MOE_MIN(bytes - at, STAGING_BYTES));
        pthread_mutex_unlock(&b->lock);
    }
}
