#include "device.h"

#include "base/numeric.h"
#include "module.h"

#include <stdlib.h>

typedef struct device {
    int index;
    uint32_t compute_units;
    const rocm_arch *arch; /* NULL if there are no kernels for it */
    hipStream_t stream;
    hipEvent_t start;
    hipEvent_t stop;
} device;

/* ---- Opening ---- */

static moe_status describe(moe_device_info *info, moe_error *error)
{
    int units = 0;
    int l2_bytes = 0;
    int lds_bytes = 0;
    size_t memory_bytes = 0;
    MOE_TRY(ROCM_CALL(error, hipDeviceGetAttribute, &units, hipDeviceAttributeMultiprocessorCount, info->index));
    MOE_TRY(ROCM_CALL(error, hipDeviceGetAttribute, &l2_bytes, hipDeviceAttributeL2CacheSize, info->index));
    MOE_TRY(
        ROCM_CALL(error, hipDeviceGetAttribute, &lds_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, info->index));
    MOE_TRY(ROCM_CALL(error, hipDeviceTotalMem, &memory_bytes, info->index));
    MOE_TRY(ROCM_CALL(error, hipDeviceGetName, info->name, sizeof info->name - 1, info->index));
    MOE_TRY(rocm_read_arch(info->index, info->arch, sizeof info->arch, error));

    const rocm_arch *arch = rocm_find_arch(info->arch);
    info->compute_units = units;
    info->memory_bytes = memory_bytes;
    info->cache_bytes = MOE_MAX((uint64_t)l2_bytes, arch ? arch->infinity_cache_bytes : 0);
    info->shared_memory_bytes = lds_bytes;
    return MOE_OK;
}

static moe_status create_handles(device *self, moe_error *error)
{
    MOE_TRY(ROCM_CALL(error, hipStreamCreateWithFlags, &self->stream, hipStreamNonBlocking));
    MOE_TRY(ROCM_CALL(error, hipEventCreate, &self->start));
    return ROCM_CALL(error, hipEventCreate, &self->stop);
}

static void device_close(void *handle)
{
    device *self = handle;
    if (self->stop)
        rocm.hipEventDestroy(self->stop);
    if (self->start)
        rocm.hipEventDestroy(self->start);
    if (self->stream)
        rocm.hipStreamDestroy(self->stream);
    free(self);
}

static moe_status device_open(moe_device_info *info, void **handle, moe_error *error)
{
    MOE_TRY(rocm_runtime_open(error));
    int count = 0;
    const hipError_t counted = rocm.hipGetDeviceCount(&count);
    if (counted == hipErrorNoDevice || (counted == hipSuccess && count == 0))
        return rocm_host->fail(error, MOE_ERROR_DEVICE, "the HIP runtime finds no AMD GPU");
    MOE_TRY(rocm_check(counted, "hipGetDeviceCount", error));
    if (info->index < 0 || info->index >= count)
        return rocm_host->fail(error, MOE_ERROR_DEVICE, "there is no ROCm device %d: the HIP runtime finds %d",
                               info->index, count);
    MOE_TRY(describe(info, error));

    rocm_visit visit;
    MOE_TRY(rocm_enter(info->index, &visit, error));
    device *self = malloc(sizeof *self);
    if (!self)
        return rocm_leave(&visit, rocm_host->fail(error, MOE_ERROR_MEMORY, "no host memory for a ROCm device"));
    *self = (device){.index = info->index, .compute_units = info->compute_units, .arch = rocm_find_arch(info->arch)};
    const moe_status status = create_handles(self, error);
    if (status == MOE_OK)
        *handle = self;
    else
        device_close(self);
    return rocm_leave(&visit, status);
}

/* ---- Memory. Pointers and streams know their device, so only allocation needs it to be current. ---- */

static moe_status device_allocate(void *handle, uint64_t bytes, void **memory, moe_error *error)
{
    const device *self = handle;
    rocm_visit visit;
    MOE_TRY(rocm_enter(self->index, &visit, error));
    const moe_status status = rocm_leave(&visit, ROCM_CALL(error, hipMalloc, memory, MOE_MAX(bytes, 1)));
    if (status == MOE_ERROR_MEMORY)
        return rocm_host->fail(error, status, "ROCm device %d has no room for %llu more bytes", self->index,
                               (unsigned long long)bytes);
    return status;
}

static void device_free(void *handle, void *memory)
{
    (void)handle;
    rocm.hipFree(memory);
}

static void *device_stream(void *handle)
{
    return ((device *)handle)->stream;
}

static moe_status device_wait(void *handle, moe_error *error)
{
    return ROCM_CALL(error, hipStreamSynchronize, device_stream(handle));
}

static moe_status device_upload(void *handle, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    MOE_TRY(ROCM_CALL(error, hipMemcpyAsync, to, from, bytes, hipMemcpyHostToDevice, device_stream(handle)));
    return device_wait(handle, error);
}

static moe_status device_download(void *handle, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    MOE_TRY(ROCM_CALL(error, hipMemcpyAsync, to, from, bytes, hipMemcpyDeviceToHost, device_stream(handle)));
    return device_wait(handle, error);
}

/* A null stream is the current device's, so these two make ours current. */
static moe_status device_wait_for(void *handle, void *stream, moe_error *error)
{
    rocm_visit visit;
    MOE_TRY(rocm_enter(((device *)handle)->index, &visit, error));
    return rocm_leave(&visit, ROCM_CALL(error, hipStreamSynchronize, stream));
}

static moe_status device_copy(void *handle, void *to, const void *from, uint64_t bytes, void *stream, moe_error *error)
{
    rocm_visit visit;
    MOE_TRY(rocm_enter(((device *)handle)->index, &visit, error));
    return rocm_leave(&visit, ROCM_CALL(error, hipMemcpyAsync, to, from, bytes, hipMemcpyDeviceToDevice, stream));
}

/* ---- Graphs and timing ---- */

static moe_status capture(device *self, moe_work *work, void *context, void **executable, moe_error *error)
{
    MOE_TRY(ROCM_CALL(error, hipStreamBeginCapture, self->stream, hipStreamCaptureModeThreadLocal));
    moe_status status = work(context, error);
    hipGraph_t graph = NULL;
    const hipError_t ended = rocm.hipStreamEndCapture(self->stream, &graph); /* also after a failure */
    if (status == MOE_OK)
        status = rocm_check(ended, "hipStreamEndCapture", error);
    hipGraphExec_t instance = NULL;
    if (status == MOE_OK)
        status = ROCM_CALL(error, hipGraphInstantiate, &instance, graph, NULL, NULL, 0);
    if (graph)
        rocm.hipGraphDestroy(graph);
    *executable = instance;
    return status;
}

static moe_status device_record(void *handle, moe_work *work, void *context, void **graph, moe_error *error)
{
    device *self = handle;
    rocm_visit visit;
    MOE_TRY(rocm_enter(self->index, &visit, error));
    return rocm_leave(&visit, capture(self, work, context, graph, error));
}

/* Waits, and gives the time since the start event. */
static moe_status stop_clock(device *self, double *seconds, moe_error *error)
{
    float milliseconds = 0;
    MOE_TRY(ROCM_CALL(error, hipEventRecord, self->stop, self->stream));
    MOE_TRY(device_wait(self, error));
    MOE_TRY(ROCM_CALL(error, hipEventElapsedTime, &milliseconds, self->start, self->stop));
    *seconds = milliseconds * 1e-3;
    return MOE_OK;
}

static moe_status time_graph(device *self, hipGraphExec_t graph, double *seconds, moe_error *error)
{
    MOE_TRY(ROCM_CALL(error, hipEventRecord, self->start, self->stream));
    MOE_TRY(ROCM_CALL(error, hipGraphLaunch, graph, self->stream));
    return stop_clock(self, seconds, error);
}

static moe_status device_replay(void *handle, void *graph, double *microseconds, moe_error *error)
{
    device *self = handle;
    rocm_visit visit;
    double seconds = 0;
    MOE_TRY(rocm_enter(self->index, &visit, error));
    MOE_TRY(rocm_leave(&visit, time_graph(self, graph, &seconds, error)));
    if (microseconds)
        *microseconds = seconds * 1e6;
    return MOE_OK;
}

static void device_free_graph(void *handle, void *graph)
{
    (void)handle;
    rocm.hipGraphExecDestroy(graph);
}

/* ---- Rates ---- */

enum {
    RATE_GROUPS_PER_UNIT = 4, /* four waves or more on every SIMD, which covers the latency of memory and products */
    LEAST_READ_ROUNDS = 32,   /* 4 MiB for each compute unit, which is several times any L2 */
    READ_CACHES = 4,          /* and this many times the Infinity Cache, which a Radeon has much of for its size */
    MAX_MULTIPLY_ROUNDS = 1 << 16,
    RATE_TRIES = 3 /* the best counts, as the first also loads the code and raises the clock */
};

static const double long_launch_seconds = 2e-3; /* a launch's own few microseconds are then under 1% */

static moe_status time_kernel(device *self, const rocm_queue *queue, rocm_kernel kernel, const rocm_rate_params *params,
                              double *best, moe_error *error)
{
    *best = INFINITY;
    for (int i = 0; i < RATE_TRIES; i++) {
        double seconds = 0;
        MOE_TRY(ROCM_CALL(error, hipEventRecord, self->start, self->stream));
        MOE_TRY(
            rocm_launch(queue, kernel, (rocm_grid){self->compute_units * RATE_GROUPS_PER_UNIT, 1, 0}, params, error));
        MOE_TRY(stop_clock(self, &seconds, error));
        *best = MOE_MIN(*best, seconds);
    }
    return MOE_OK;
}

static moe_status time_rates(device *self, const rocm_module *module, moe_device_rates *rates, moe_error *error)
{
    const rocm_queue queue = {module, self->stream};
    const uint64_t threads = (uint64_t)self->compute_units * RATE_GROUPS_PER_UNIT * ROCM_THREADS;
    const uint64_t round_bytes = threads * ROCM_RATE_UNROLL * 16;
    const uint32_t rounds = MOE_MAX(LEAST_READ_ROUNDS, READ_CACHES * self->arch->infinity_cache_bytes / round_bytes);
    const uint64_t bytes = rounds * round_bytes;
    void *memory = NULL;
    MOE_TRY(device_allocate(self, bytes, &memory, error));

    double seconds = 0;
    rocm_rate_params params = {.memory = memory, .sink = memory, .rounds = rounds};
    moe_status status = time_kernel(self, &queue, rocm_rate_read, &params, &seconds, error);
    rates->read_bytes_per_second = (double)bytes / seconds;

    /* Longer and longer, until the launch itself no longer counts. */
    seconds = 0;
    for (params.rounds = 4; status == MOE_OK && seconds < long_launch_seconds && params.rounds < MAX_MULTIPLY_ROUNDS;) {
        params.rounds *= 4;
        status = time_kernel(self, &queue, rocm_rate_multiply, &params, &seconds, error);
        /* Each of a lane's eight values meets 16 columns. */
        rates->operations_per_second = (double)threads * params.rounds * ROCM_RATE_UNROLL * (2 * 8 * 16) / seconds;
    }
    device_free(self, memory);
    return status;
}

static moe_status device_measure(void *handle, moe_device_rates *rates, moe_error *error)
{
    device *self = handle;
    if (!self->arch)
        return MOE_OK;
    rocm_visit visit;
    MOE_TRY(rocm_enter(self->index, &visit, error));
    rocm_module *module = NULL;
    moe_status status = rocm_module_acquire(self->index, self->arch->family, &module, error);
    if (status == MOE_OK) {
        status = time_rates(self, module, rates, error);
        rocm_module_release(module);
    }
    return rocm_leave(&visit, status);
}

const moe_device_table rocm_devices = {
    .struct_size = sizeof rocm_devices,
    .open = device_open,
    .close = device_close,
    .allocate = device_allocate,
    .free = device_free,
    .stream = device_stream,
    .upload = device_upload,
    .download = device_download,
    .wait = device_wait,
    .record = device_record,
    .replay = device_replay,
    .free_graph = device_free_graph,
    .measure = device_measure,
    .wait_for = device_wait_for,
    .copy = device_copy,
};
