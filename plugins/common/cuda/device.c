/* The CUDA device table. */
#include <stdio.h>
#include <stdlib.h>

#include "base/numeric.h"
#include "common/cuda/device.h"
#include "common/cuda/gather_arrays.h"
#include "common/cuda/rates.h"

static void close_device(void *opaque)
{
    cuda_device *device = opaque;
    cuda_queue queue = cuda_begin_own(device);
    staging_close(&device->staging);
    if (device->start)
        (void)cudaEventDestroy(device->start);
    if (device->stop)
        (void)cudaEventDestroy(device->stop);
    if (device->stream)
        (void)cudaStreamDestroy(device->stream);
    (void)cuda_end(&queue, "closing a CUDA device", &(moe_error){0});
    free(device);
}

static moe_status describe(moe_device_info *info, moe_error *error)
{
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return cuda_host->fail(error, MOE_ERROR_DEVICE, "no NVIDIA driver is installed (libcuda.so.1)");
    if (driver / 1000 < CUDART_VERSION / 1000)
        return cuda_host->fail(error, MOE_ERROR_DEVICE,
                               "the NVIDIA driver serves CUDA %d, and this plugin was built with CUDA %d: update the "
                               "driver, or build with an older toolkit",
                               driver / 1000, CUDART_VERSION / 1000);
    moe_status status = cuda_check(cudaGetDeviceCount(&count), "looking for CUDA devices", error);
    if (status != MOE_OK)
        return status;
    if (info->index >= count)
        return cuda_host->fail(error, MOE_ERROR_DEVICE, "there is no CUDA device %d, only %d in all", info->index,
                               count);

    struct cudaDeviceProp properties;
    status = cuda_check(cudaGetDeviceProperties(&properties, info->index), "describing the CUDA device", error);
    if (status != MOE_OK)
        return status;
    info->compute_units = (uint32_t)properties.multiProcessorCount;
    info->memory_bytes = properties.totalGlobalMem;
    info->cache_bytes = (uint64_t)properties.l2CacheSize;
    info->shared_memory_bytes = properties.sharedMemPerBlockOptin;
    (void)snprintf(info->arch, sizeof info->arch, "sm_%d%d", properties.major, properties.minor);
    (void)snprintf(info->name, sizeof info->name, "%.95s", properties.name);
    return MOE_OK;
}

static moe_status open_device(moe_device_info *info, void **opened, moe_error *error)
{
    moe_status status = describe(info, error);
    if (status != MOE_OK)
        return status;
    cuda_device *device = calloc(1, sizeof *device);
    if (!device)
        return cuda_host->fail(error, MOE_ERROR_MEMORY, "opening the CUDA device: out of host memory");
    staging_open(&device->staging);
    device->index = info->index;
    device->multiprocessors = info->compute_units;

    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking));
    CUDA_TRY(&queue, cudaEventCreate(&device->start));
    CUDA_TRY(&queue, cudaEventCreate(&device->stop));
    status = cuda_end(&queue, "opening the CUDA device", error);
    if (status == MOE_OK)
        *opened = device;
    else
        close_device(device);
    return status;
}

static moe_status allocate(void *device, uint64_t bytes, void **memory, moe_error *error)
{
    char doing[64];
    (void)snprintf(doing, sizeof doing, "allocating %llu bytes on the GPU", (unsigned long long)bytes);
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaMalloc(memory, bytes));
    return cuda_end(&queue, doing, error);
}

static void free_memory(void *device, void *memory)
{
    moe_error ignored;
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaFree(memory));
    (void)cuda_end(&queue, "freeing GPU memory", &ignored);
}

static void *own_stream(void *device)
{
    return ((cuda_device *)device)->stream;
}

static moe_status upload(void *opaque, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    cuda_device *device = opaque;
    cuda_queue queue = cuda_begin_own(device);
    staging_upload(&device->staging, &queue, to, from, bytes);
    CUDA_TRY(&queue, cudaStreamSynchronize(queue.stream));
    return cuda_end(&queue, "copying to the GPU, through pinned host memory", error);
}

static moe_status download(void *device, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue.stream));
    CUDA_TRY(&queue, cudaStreamSynchronize(queue.stream));
    return cuda_end(&queue, "copying from the GPU", error);
}

static moe_status wait_for_own(void *device, moe_error *error)
{
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaStreamSynchronize(queue.stream));
    return cuda_end(&queue, "waiting for the GPU", error);
}

/* Waiting for a stream that is being captured would ruin the capture. */
static moe_status wait_for(void *device, void *stream, moe_error *error)
{
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaStreamIsCapturing(stream, &capture));
    if (capture == cudaStreamCaptureStatusNone)
        CUDA_TRY(&queue, cudaStreamSynchronize(stream));
    MOE_TRY(cuda_end(&queue, "waiting for the host's stream", error));
    if (capture != cudaStreamCaptureStatusNone)
        return cuda_host->fail(error, MOE_ERROR_ARGUMENT,
                               "the stream is being captured, but loading or changing a layer has to wait for it");
    return MOE_OK;
}

static moe_status copy(void *device, void *to, const void *from, uint64_t bytes, void *stream, moe_error *error)
{
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
    return cuda_end(&queue, "copying within the GPU", error);
}

static moe_status gather(void *opaque, const moe_gather *list, const moe_gather *on_device, uint32_t count,
                         uint32_t *flawed, moe_error *error)
{
    /* Few gathers of a list are large, so each gets many more blocks than its even share of the device. */
    const uint32_t blocks_per_multiprocessor = 128, most_gathers = UINT16_MAX;
    const cuda_device *device = opaque;
    if (!count)
        return MOE_OK;
    uint64_t items = 1;
    for (uint32_t i = 0; i < count; i++)
        items = MOE_MAX(items, (uint64_t)gather_row_items(&list[i]) * list[i].rows.padded);
    const uint64_t blocks = MOE_MIN(moe_ceil_div(items, GATHER_THREADS),
                                    moe_ceil_div(device->multiprocessors * blocks_per_multiprocessor, count));
    cuda_queue queue = cuda_begin_own(device);
    for (uint32_t done = 0; done < count; done += most_gathers) {
        const cuda_shape shape = {{(uint32_t)blocks, MOE_MIN(count - done, most_gathers)}, GATHER_THREADS, 0};
        cuda_launch(&queue, gather_arrays_kernel(), shape, &(gather_arrays_args){on_device + done, flawed});
    }
    return cuda_end(&queue, "reading weights on the GPU", error);
}

static moe_status record(void *device, moe_work *work, void *context, void **recorded, moe_error *error)
{
    cuda_queue queue = cuda_begin_own(device);
    moe_status status = MOE_OK;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    if (CUDA_TRY(&queue, cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeThreadLocal)) == cudaSuccess) {
        status = work(context, error);
        CUDA_TRY(&queue, cudaStreamEndCapture(queue.stream, &graph));
    }
    if (status == MOE_OK)
        CUDA_TRY(&queue, cudaGraphInstantiate(&executable, graph, 0));
    if (graph)
        (void)cudaGraphDestroy(graph);
    *recorded = executable;

    moe_error later; /* a failure of the work is the one to report */
    moe_status ended = cuda_end(&queue, "capturing a CUDA graph", status == MOE_OK ? error : &later);
    if (ended != MOE_OK && executable)
        (void)cudaGraphExecDestroy(executable);
    return status == MOE_OK ? ended : status;
}

/* Waits for what was queued since the start event, and gives the seconds that it took. */
static double stop_clock(const cuda_device *device, cuda_queue *queue)
{
    float milliseconds = 0;
    CUDA_TRY(queue, cudaEventRecord(device->stop, queue->stream));
    CUDA_TRY(queue, cudaEventSynchronize(device->stop));
    CUDA_TRY(queue, cudaEventElapsedTime(&milliseconds, device->start, device->stop));
    return milliseconds * 1e-3;
}

static moe_status replay(void *opaque, void *graph, double *microseconds, moe_error *error)
{
    const cuda_device *device = opaque;
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaEventRecord(device->start, queue.stream));
    CUDA_TRY(&queue, cudaGraphLaunch(graph, queue.stream));
    double seconds = stop_clock(device, &queue);
    if (microseconds)
        *microseconds = seconds * 1e6;
    return cuda_end(&queue, "replaying a CUDA graph", error);
}

static void free_graph(void *device, void *graph)
{
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaGraphExecDestroy(graph));
    (void)cuda_end(&queue, "freeing a CUDA graph", &(moe_error){0});
}

static double best_seconds(const cuda_device *device, cuda_queue *queue, const void *kernel, uint32_t blocks,
                           rates_args args)
{
    const int tries = 8; /* the first few warm the clocks up */
    double best = 0;
    for (int i = 0; i < tries; i++) {
        CUDA_TRY(queue, cudaEventRecord(device->start, queue->stream));
        cuda_launch(queue, kernel, (cuda_shape){.blocks = {blocks}, .threads = RATES_THREADS}, &args);
        double seconds = stop_clock(device, queue);
        if (i == 0 || seconds < best)
            best = seconds;
    }
    return best;
}

/* By the copy engine. `memory` is on the device, and large enough. */
static double link_rate(const cuda_device *device, cuda_queue *queue, void *memory)
{
    const size_t bytes = 64 << 20;
    const int tries = 4;
    void *pinned = NULL;
    double best = 0;
    if (queue->result != cudaSuccess || cudaMallocHost(&pinned, bytes) != cudaSuccess)
        return 0;
    for (int i = 0; i < tries; i++) {
        CUDA_TRY(queue, cudaEventRecord(device->start, queue->stream));
        CUDA_TRY(queue, cudaMemcpyAsync(memory, pinned, bytes, cudaMemcpyHostToDevice, queue->stream));
        best = fmax(best, (double)bytes / stop_clock(device, queue));
    }
    (void)cudaFreeHost(pinned);
    return best;
}

static moe_status measure(void *opaque, moe_device_rates *rates, moe_error *error)
{
    const cuda_device *device = opaque;
    const uint64_t bytes = UINT64_C(2) << 30, pieces = bytes / 16, rounds = 1024;
    const uint32_t multipliers = 2 * device->multiprocessors;
    void *memory = NULL;
    cuda_queue queue = cuda_begin_own(device);
    CUDA_TRY(&queue, cudaMalloc(&memory, bytes));
    CUDA_TRY(&queue, cudaMemsetAsync(memory, 0x5a, bytes, queue.stream));
    double reading = best_seconds(device, &queue, rates_read_kernel(), (uint32_t)(pieces / 4 / RATES_THREADS),
                                  (rates_args){memory, pieces});
    double multiplying =
        best_seconds(device, &queue, rates_multiply_kernel(), multipliers, (rates_args){memory, rounds});
    const double link = link_rate(device, &queue, memory);
    if (queue.result == cudaSuccess) {
        if (rates->struct_size > offsetof(moe_device_rates, link_bytes_per_second))
            rates->link_bytes_per_second = link;
        rates->read_bytes_per_second = (double)bytes / reading;
        const uint64_t warps = (uint64_t)multipliers * (RATES_THREADS / 32);
        rates->operations_per_second = (double)(rounds * warps * RATES_WARP_OPERATIONS) / multiplying;
    }
    (void)cudaFree(memory);
    return cuda_end(&queue, "measuring the GPU's rates", error);
}

const moe_device_table cuda_devices = {
    .struct_size = sizeof(moe_device_table),
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .free = free_memory,
    .stream = own_stream,
    .upload = upload,
    .download = download,
    .wait = wait_for_own,
    .record = record,
    .replay = replay,
    .free_graph = free_graph,
    .measure = measure,
    .wait_for = wait_for,
    .copy = copy,
    .gather = gather,
    .cache = &cuda_cache_table,
};
