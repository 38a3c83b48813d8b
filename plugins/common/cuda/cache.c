/* The table of moe/cache_plugin.h for CUDA. */
#include <stdlib.h>

#include "common/cuda/cache_kernels.h"
#include "common/cuda/device.h"

enum {
    /* Twelve blocks fill an H100's link. More finish a single expert sooner; fewer leave the multiprocessors to a GEMM
     * on the other stream. */
    FETCH_BLOCKS = 32,
    FETCH_BLOCKS_BESIDE = 16,
    WIDE_BLOCKS_FACTOR = 4, /* restoring blocks is bound by its instructions */
    SMALL_STEP_THREADS = 256,
    SMALL_STEP_PAIRS = 32, /* up to this many, `post` has little to copy */
    MOST_COLLECT_BLOCKS = 32,
    /* A side stream stays part of a capture until that ends, so each capture that is under way needs its own. */
    SIDE_STREAMS = 16
};

typedef struct cuda_link {
    const cuda_device *device;
    bool pdl;
    uint32_t wide_warps; /* as many as shared memory has room for */
    cache_state *state;
    cudaEvent_t event;
    cudaStream_t sides[SIDE_STREAMS]; /* NULL until they are needed; the first is for work that is not captured */
} cuda_link;

static moe_status free_bytes(void *device, uint64_t *bytes, moe_error *error)
{
    size_t available = 0, total = 0;
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaMemGetInfo(&available, &total));
    *bytes = available;
    return cuda_end(&queue, "asking how much GPU memory is free", error);
}

static moe_status pin(void *device, void *memory, uint64_t bytes, void **address, moe_error *error)
{
    cuda_queue queue = cuda_begin_own(device);
    if (CUDA_TRY(&queue, cudaHostRegister(memory, bytes, cudaHostRegisterMapped)) == cudaSuccess &&
        CUDA_TRY(&queue, cudaHostGetDevicePointer(address, memory, 0)) != cudaSuccess)
        (void)cudaHostUnregister(memory);
    return cuda_end(&queue, "pinning host memory", error);
}

/* It waits for the GPU, as freeing device memory does. */
static void unpin(void *device, void *memory)
{
    cuda_queue queue = cuda_begin_own(device);
    (void)cudaDeviceSynchronize();
    CUDA_TRY(&queue, cudaHostUnregister(memory));
    (void)cuda_end(&queue, "unpinning host memory", &(moe_error){0});
}

static void close_link(void *opaque)
{
    cuda_link *link = opaque;
    cuda_queue queue = cuda_begin_own(link->device);
    for (int i = 0; i < SIDE_STREAMS; i++) {
        if (link->sides[i])
            CUDA_TRY(&queue, cudaStreamDestroy(link->sides[i]));
    }
    if (link->event)
        CUDA_TRY(&queue, cudaEventDestroy(link->event));
    CUDA_TRY(&queue, cudaFree(link->state));
    (void)cuda_end(&queue, "closing an expert cache", &(moe_error){0});
    free(link);
}

static moe_status open_link(void *device, void **opened, moe_error *error)
{
    cuda_link *link = calloc(1, sizeof *link);
    if (!link)
        return cuda_host->fail(error, MOE_ERROR_MEMORY, "opening an expert cache: out of host memory");
    link->device = device;
    cuda_queue queue = cuda_begin_own(device);
    int shared_bytes = 0;
    CUDA_TRY(&queue,
             cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, link->device->index));
    link->wide_warps = MOE_MIN((uint32_t)shared_bytes / FETCH_WIDE_TILE_BYTES, FETCH_WARPS);
    link->pdl = cuda_load(&queue, cache_fetch_kernel(0), 0);
    cuda_load(&queue, cache_fetch_kernel(1), link->wide_warps * FETCH_WIDE_TILE_BYTES);
    cuda_load(&queue, cache_post_kernel(), 0);
    cuda_load(&queue, cache_collect_kernel(), 0);
    cuda_load(&queue, cache_end_kernel(), 0);
    CUDA_TRY(&queue, cudaEventCreateWithFlags(&link->event, cudaEventDisableTiming));
    CUDA_TRY(&queue, cudaMalloc((void **)&link->state, sizeof *link->state));
    CUDA_TRY(&queue, cudaMemsetAsync(link->state, 0, sizeof *link->state, queue.stream));
    CUDA_TRY(&queue, cudaStreamSynchronize(queue.stream));
    const moe_status status = cuda_end(&queue, "opening an expert cache", error);
    if (status == MOE_OK)
        *opened = link;
    else
        close_link(link);
    return status;
}

static moe_status count(void *opaque, moe_cache_info *info, moe_error *error)
{
    const cuda_link *link = opaque;
    cache_state state = {0};
    cuda_queue queue = cuda_begin_own(link->device);
    CUDA_TRY(&queue, cudaMemcpyAsync(&state, link->state, sizeof state, cudaMemcpyDeviceToHost, queue.stream));
    CUDA_TRY(&queue, cudaStreamSynchronize(queue.stream));
    cache_read_counts(&state, info);
    return cuda_end(&queue, "reading an expert cache's counts", error);
}

/* ---- Two streams ---- */

static void queue_follow(const cuda_link *link, cuda_queue *queue, cudaStream_t stream, cudaStream_t leader)
{
    CUDA_TRY(queue, cudaEventRecord(link->event, leader));
    CUDA_TRY(queue, cudaStreamWaitEvent(stream, link->event, 0));
}

static moe_status follow(void *opaque, void *stream, void *leader, moe_error *error)
{
    const cuda_link *link = opaque;
    cuda_queue queue = cuda_begin_own(link->device);
    queue_follow(link, &queue, stream, leader);
    return cuda_end(&queue, "ordering two streams", error);
}

/* The capture that a stream is part of, plus 1; 0 if there is none. */
static unsigned long long capture_of(cuda_queue *queue, cudaStream_t stream)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
#if CUDART_VERSION >= 13000
    CUDA_TRY(queue, cudaStreamGetCaptureInfo(stream, &status, &id, NULL, NULL, NULL, NULL));
#else
    CUDA_TRY(queue, cudaStreamGetCaptureInfo(stream, &status, &id, NULL, NULL, NULL));
#endif
    return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

static bool serves(cuda_queue *queue, cudaStream_t side, unsigned long long capture)
{
    const unsigned long long own = side ? capture_of(queue, side) : 0;
    return !own || own == capture;
}

/* Streams share the hardware's queues. So the step takes its turn only once the side stream has been through its queue:
 * otherwise its fetches could be stuck there behind a step that waits for this one's turn to end. */
static moe_status side_stream(void *opaque, void *stream, void **side, moe_error *error)
{
    cuda_link *link = opaque;
    cuda_queue queue = cuda_begin_own(link->device);
    const unsigned long long capture = capture_of(&queue, stream);
    int index = capture ? 1 : 0, least = 0, greatest = 0;
    while (capture && index + 1 < SIDE_STREAMS && !serves(&queue, link->sides[index], capture))
        index++;
    if (!link->sides[index]) {
        CUDA_TRY(&queue, cudaDeviceGetStreamPriorityRange(&least, &greatest));
        CUDA_TRY(&queue, cudaStreamCreateWithPriority(&link->sides[index], cudaStreamNonBlocking, greatest));
    }
    *side = link->sides[index];
    if (!capture) {
        queue_follow(link, &queue, *side, stream);
        queue_follow(link, &queue, stream, *side);
    }
    return cuda_end(&queue, "opening a stream for experts in transit", error);
}

/* ---- Kernels ---- */

static moe_status fetch(void *opaque, const moe_fetch *asked, moe_error *error)
{
    const cuda_link *link = opaque;
    const fetch_job job = fetch_describe(asked);
    const uint32_t blocks = asked->beside ? FETCH_BLOCKS_BESIDE : FETCH_BLOCKS;
    cuda_queue queue = cuda_begin(link->device->index, asked->stream, link->pdl && !asked->beside);
    cuda_shape shape = {{blocks}, FETCH_WARPS * 32, FETCH_WARPS * FETCH_TILE_BYTES};
    if (job.has_wide_tiles)
        shape = (cuda_shape){
            {WIDE_BLOCKS_FACTOR * blocks}, link->wide_warps * 32, link->wide_warps * FETCH_WIDE_TILE_BYTES};
    shape.blocks[0] = MOE_MIN(shape.blocks[0], link->device->multiprocessors);
    cuda_launch(&queue, cache_fetch_kernel((int)job.has_wide_tiles), shape, &job);
    return cuda_end(&queue, "fetching experts", error);
}

static moe_status launch_step(const cuda_link *link, const moe_cache_step *step, const void *kernel, cuda_shape shape,
                              moe_error *error)
{
    cuda_queue queue = cuda_begin(link->device->index, step->stream, link->pdl);
    cuda_launch(&queue, kernel, shape, &(cache_step_args){*step, link->state});
    return cuda_end(&queue, "launching an expert cache's kernels", error);
}

static moe_status post(void *link, const moe_cache_step *step, moe_error *error)
{
    const uint32_t threads = step->num_tokens * step->top_k <= SMALL_STEP_PAIRS ? SMALL_STEP_THREADS : STEP_MAX_THREADS;
    return launch_step(link, step, cache_post_kernel(),
                       (cuda_shape){{1}, threads, step->num_experts * POST_EXPERT_BYTES}, error);
}

/* A thread should read once, since each read is a round trip over the link. */
static moe_status collect(void *link, const moe_cache_step *step, moe_error *error)
{
    const uint64_t pieces = moe_ceil_div(2ULL * step->num_tokens * step->hidden_size, sizeof(piece));
    const uint32_t threads = (uint32_t)MOE_MIN(moe_round_up(pieces, SMALL_STEP_THREADS), STEP_MAX_THREADS);
    const uint32_t blocks = (uint32_t)MOE_MIN(moe_ceil_div(pieces, threads), MOST_COLLECT_BLOCKS);
    return launch_step(link, step, cache_collect_kernel(), (cuda_shape){{blocks}, threads, 0}, error);
}

static moe_status end(void *link, const moe_cache_step *step, moe_error *error)
{
    return launch_step(link, step, cache_end_kernel(), (cuda_shape){{1}, SMALL_STEP_THREADS, 0}, error);
}

const moe_cache_table cuda_cache_table = {
    .struct_size = sizeof(moe_cache_table),
    .free_bytes = free_bytes,
    .pin = pin,
    .unpin = unpin,
    .open = open_link,
    .close = close_link,
    .count = count,
    .side_stream = side_stream,
    .follow = follow,
    .fetch = fetch,
    .post = post,
    .collect = collect,
    .end = end,
};
