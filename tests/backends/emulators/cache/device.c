/* The device table. A device is its own stream. */
#include "gpu.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    HEADER_BYTES = 256 /* before each allocation, for its size */
};

emulated_settings emulated_controls = EMULATED_DEFAULTS;

typedef struct copy_args {
    void *to;
    const void *from;
    uint64_t bytes;
} copy_args;

static moe_status open_device(moe_device_info *info, void **device, moe_error *error)
{
    if (info->index > 0)
        return emulated_host->fail(error, MOE_ERROR_DEVICE, "there is only one emulated GPU");
    info->compute_units = 1;
    info->memory_bytes = emulated_controls.memory_bytes;
    memcpy(info->arch, "emulated", sizeof "emulated");
    memcpy(info->name, "Emulated GPU", sizeof "Emulated GPU");
    *device = stream_open();
    return MOE_OK;
}

static void close_device(void *device)
{
    stream_close(device);
}

static moe_status allocate(void *device, uint64_t bytes, void **memory, moe_error *error)
{
    (void)device;
    void *block = NULL;
    if (emulated_controls.used_bytes + bytes > emulated_controls.memory_bytes ||
        posix_memalign(&block, HEADER_BYTES, HEADER_BYTES + bytes) != 0)
        return emulated_host->fail(error, MOE_ERROR_MEMORY, "the emulated GPU is full");
    const uint64_t used = atomic_fetch_add(&emulated_controls.used_bytes, bytes) + bytes;
    if (used > emulated_controls.most_used_bytes)
        emulated_controls.most_used_bytes = used;
    *(uint64_t *)block = bytes;
    *memory = memset((char *)block + HEADER_BYTES, 0xff, bytes);
    return MOE_OK;
}

static void free_memory(void *device, void *memory)
{
    (void)device;
    uint64_t *block = (uint64_t *)((char *)memory - HEADER_BYTES);
    emulated_controls.used_bytes -= *block;
    free(block);
}

static void *own_stream(void *device)
{
    return device;
}

static void copy_bytes(const void *argument)
{
    const copy_args *args = argument;
    memcpy(args->to, args->from, args->bytes);
}

static moe_status copy(void *device, void *to, const void *from, uint64_t bytes, void *on, moe_error *error)
{
    (void)device;
    (void)error;
    stream_launch(on, copy_bytes, &(copy_args){to, from, bytes}, sizeof(copy_args));
    return MOE_OK;
}

static moe_status wait_for(void *device, void *on, moe_error *error)
{
    (void)device;
    if (stream_is_capturing(on))
        return emulated_host->fail(error, MOE_ERROR_ARGUMENT, "the stream is being captured");
    stream_wait(on);
    return MOE_OK;
}

static moe_status wait_for_own(void *device, moe_error *error)
{
    return wait_for(device, device, error);
}

static moe_status transfer(void *device, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    copy(device, to, from, bytes, device, error);
    return wait_for_own(device, error);
}

static moe_status record(void *device, moe_work *work, void *context, void **graph, moe_error *error)
{
    stream_begin_capture(device);
    const moe_status status = work(context, error);
    *graph = stream_end_capture(device);
    if (status != MOE_OK)
        graph_free(*graph);
    return status;
}

static moe_status replay(void *device, void *graph, double *microseconds, moe_error *error)
{
    (void)error;
    const uint64_t start = wall_ns();
    stream_replay(device, graph);
    stream_wait(device);
    if (microseconds)
        *microseconds = (double)(wall_ns() - start) / 1e3;
    return MOE_OK;
}

static void free_graph(void *device, void *graph)
{
    (void)device;
    graph_free(graph);
}

/* Round figures, from which a test can work out what the command should say. */
static moe_status measure(void *device, moe_device_rates *rates, moe_error *error)
{
    (void)device;
    (void)error;
    rates->read_bytes_per_second = 1e12;
    rates->operations_per_second = 1e14;
    rates->link_bytes_per_second = 1e10;
    return MOE_OK;
}

const moe_device_table emulated_devices = {
    .struct_size = sizeof(moe_device_table),
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .free = free_memory,
    .stream = own_stream,
    .upload = transfer,
    .download = transfer,
    .wait = wait_for_own,
    .record = record,
    .replay = replay,
    .free_graph = free_graph,
    .measure = measure,
    .wait_for = wait_for,
    .copy = copy,
    .cache = &emulated_cache,
};
