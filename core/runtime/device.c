/* moe/device.h: checks the arguments, and hands each call to the platform's device table. Plugins are promised an
 * `error` that is not NULL, so each call brings a spare. */
#include "runtime/device.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"

#include <stdlib.h>
#include <time.h>

#define OR_SPARE(error) ((error) ? (error) : &(moe_error){{0}})

struct moe_recording {
    moe_device *device;
    moe_work *work;
    void *context;
    void *graph;
};

const char *moe_platform_name(moe_platform platform)
{
    static const char *const names[] = {[MOE_PLATFORM_CPU] = "cpu",
                                        [MOE_PLATFORM_CUDA] = "cuda",
                                        [MOE_PLATFORM_ROCM] = "rocm",
                                        [MOE_PLATFORM_XPU] = "xpu"};
    return (size_t)platform < MOE_COUNT_OF(names) ? names[platform] : NULL;
}

static const moe_device_table *table_of(const moe_runtime *runtime, moe_platform platform)
{
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *backend = &runtime->backends[i];
        if (backend->has_devices && backend->plugin.platform == platform)
            return &backend->devices;
    }
    return NULL;
}

static moe_status explain_no_table(const moe_runtime *runtime, moe_platform platform, moe_error *error)
{
    moe_set_message(error, "no plugin can open %s devices", moe_platform_name(platform));
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend_info *info = &runtime->backends[i].info;
        if (info->platform != (int32_t)platform)
            continue;
        if (!info->path)
            moe_append(error, "; %s is not installed", info->name);
        else
            moe_append(error, "; %s: %s", info->name, info->refusal ? info->refusal : "it has no device table");
    }
    return MOE_ERROR_DEVICE;
}

/* A CPU plugin's table adds `measure`, and perhaps `open` and `close` for what that needs. */
static moe_status open_cpu(moe_device *device, moe_error *error)
{
    if (device->info.index != 0)
        return moe_fail(error, MOE_ERROR_DEVICE, "there is no cpu device %d; the CPU is device 0", device->info.index);
    moe_cpu_describe(device->runtime, &device->info);
    device->table = moe_cpu_table;
    device->handle = &device->info;

    const moe_device_table *extra = table_of(device->runtime, MOE_PLATFORM_CPU);
    if (!extra)
        return MOE_OK;
    device->table.measure = extra->measure;
    device->table.close = extra->open ? extra->close : NULL;
    return extra->open ? extra->open(&device->info, &device->handle, error) : MOE_OK;
}

static moe_status open_gpu(moe_device *device, moe_error *error)
{
    const moe_device_table *table = table_of(device->runtime, device->info.platform);
    if (!table)
        return explain_no_table(device->runtime, device->info.platform, error);
    device->table = *table;
    return table->open(&device->info, &device->handle, error);
}

static moe_status begin_open(const moe_runtime *runtime, moe_device **device, moe_error *error)
{
    if (device)
        *device = NULL;
    if (!runtime || !device)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot open a device: `runtime` or `device` is NULL");
    return MOE_OK;
}

/* `info` has a platform and an index, or else describes a target. */
static moe_status open_device(moe_runtime *runtime, moe_device_info info, moe_device **device, moe_error *error)
{
    if (!moe_platform_name(info.platform))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "platform %d is unknown", (int)info.platform);
    moe_device *opened = calloc(1, sizeof *opened);
    if (!opened)
        return moe_out_of_memory(error, "a device");
    opened->runtime = runtime;
    opened->info = info;

    moe_status status = MOE_OK;
    if (moe_device_is_real(opened))
        status = (info.platform == MOE_PLATFORM_CPU ? open_cpu : open_gpu)(opened, OR_SPARE(error));
    if (status != MOE_OK) {
        free(opened);
        return status;
    }
    opened->info.arch[sizeof info.arch - 1] = '\0';
    opened->info.name[sizeof info.name - 1] = '\0';
    pthread_mutex_init(&opened->staging_lock, NULL);
    *device = opened;
    return MOE_OK;
}

moe_status moe_device_open(moe_runtime *runtime, moe_platform platform, uint32_t index, moe_device **device,
                           moe_error *error)
{
    MOE_TRY(begin_open(runtime, device, error));
    if (index > INT32_MAX)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "device index %u is past %d", index, INT32_MAX);
    return open_device(runtime, MOE_INIT(moe_device_info, .platform = platform, .index = (int32_t)index), device,
                       error);
}

moe_status moe_device_open_native(moe_runtime *runtime, moe_platform platform, void *native_context,
                                  void *native_device, moe_device **device, moe_error *error)
{
    MOE_TRY(begin_open(runtime, device, error));
    if (platform != MOE_PLATFORM_XPU || !native_context || !native_device)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_device_open_native takes MOE_PLATFORM_XPU and two handles that are not NULL");
    const moe_device_info info = MOE_INIT(moe_device_info, .platform = platform, .native_context = native_context,
                                          .native_device = native_device);
    return open_device(runtime, info, device, error);
}

moe_status moe_device_open_target(moe_runtime *runtime, const char *arch, moe_device **device, moe_error *error)
{
    MOE_TRY(begin_open(runtime, device, error));
    moe_device_info info;
    MOE_TRY(moe_target_describe(runtime, arch ? arch : "", &info, error));
    info.index = -1;
    return open_device(runtime, info, device, error);
}

void moe_device_close(moe_device *device)
{
    if (!device)
        return;
    moe_device_free(device, device->staging);
    pthread_mutex_destroy(&device->staging_lock);
    if (device->table.close)
        device->table.close(device->handle);
    free(device);
}

const moe_device_info *moe_device_get_info(const moe_device *device)
{
    return device ? &device->info : NULL;
}

moe_status moe_device_require(const moe_device *device, const char *action, moe_error *error)
{
    if (!device)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot %s: the device is NULL", action);
    if (!moe_device_is_real(device))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot %s: %s is a target, which can only be planned for", action,
                        device->info.arch);
    return MOE_OK;
}

moe_status moe_device_allocate(moe_device *device, uint64_t bytes, void **memory, moe_error *error)
{
    if (!memory)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot allocate: `memory` is NULL");
    *memory = NULL;
    MOE_TRY(moe_device_require(device, "allocate", error));
    void *allocated = NULL;
    MOE_TRY(device->table.allocate(device->handle, MOE_MAX(bytes, 1), &allocated, OR_SPARE(error)));
    *memory = allocated;
    return MOE_OK;
}

void moe_device_free(moe_device *device, void *memory)
{
    if (device && memory && device->table.free)
        device->table.free(device->handle, memory);
}

void *moe_device_stream(moe_device *device)
{
    return device && device->table.stream ? device->table.stream(device->handle) : NULL;
}

moe_status moe_device_wait(moe_device *device, moe_error *error)
{
    MOE_TRY(moe_device_require(device, "wait", error));
    return device->table.wait(device->handle, OR_SPARE(error));
}

static moe_status lacks(const moe_device *device, const char *ability, moe_error *error)
{
    return moe_fail(error, MOE_ERROR_UNSUPPORTED, "the plugin that opened this %s device cannot %s",
                    moe_platform_name(device->info.platform), ability);
}

moe_status moe_device_wait_for(moe_device *device, void *stream, moe_error *error)
{
    if (!device->table.wait_for)
        return lacks(device, "wait for a host's stream, which changing a layer and weights on the device need", error);
    return device->table.wait_for(device->handle, stream, error);
}

moe_status moe_device_copy(moe_device *device, void *to, const void *from, uint64_t bytes, void *stream,
                           moe_error *error)
{
    if (!device->table.copy)
        return lacks(device, "copy within it, which this layer needs to run in place", error);
    return device->table.copy(device->handle, to, from, bytes, stream, error);
}

static moe_status copy(moe_device *device, int up, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    const char *action = up ? "upload" : "download";
    MOE_TRY(moe_device_require(device, action, error));
    if (!bytes)
        return moe_device_wait(device, error);
    if (!to || !from)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot %s %s NULL", action, to ? "from" : "to");
    return (up ? device->table.upload : device->table.download)(device->handle, to, from, bytes, OR_SPARE(error));
}

moe_status moe_device_upload(moe_device *device, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    return copy(device, 1, to, from, bytes, error);
}

moe_status moe_device_download(moe_device *device, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    return copy(device, 0, to, from, bytes, error);
}

moe_status moe_device_record(moe_device *device, moe_work *work, void *context, moe_recording **recording,
                             moe_error *error)
{
    if (recording)
        *recording = NULL;
    if (!work || !recording)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot record: `work` or `recording` is NULL");
    MOE_TRY(moe_device_require(device, "record", error));
    moe_recording *made = malloc(sizeof *made);
    if (!made)
        return moe_out_of_memory(error, "a recording");
    *made = (moe_recording){device, work, context, NULL};

    const moe_status status = device->table.record
                                  ? device->table.record(device->handle, work, context, &made->graph, OR_SPARE(error))
                                  : MOE_OK;
    if (status == MOE_OK)
        *recording = made;
    else
        free(made);
    return status;
}

static moe_status replay_by_calling(const moe_recording *recording, double *microseconds, moe_error *error)
{
    struct timespec start;
    struct timespec end;
    MOE_TRY(moe_device_wait(recording->device, error));
    clock_gettime(CLOCK_MONOTONIC, &start);
    MOE_TRY(recording->work(recording->context, error));
    MOE_TRY(moe_device_wait(recording->device, error));
    clock_gettime(CLOCK_MONOTONIC, &end);
    *microseconds = (double)(end.tv_sec - start.tv_sec) * 1e6 + (double)(end.tv_nsec - start.tv_nsec) / 1e3;
    return MOE_OK;
}

moe_status moe_recording_replay(moe_recording *recording, double *microseconds, moe_error *error)
{
    if (!recording)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot replay: the recording is NULL");
    const moe_device *device = recording->device;
    double unwanted = 0;
    double *time = microseconds ? microseconds : &unwanted;
    return device->table.replay ? device->table.replay(device->handle, recording->graph, time, OR_SPARE(error))
                                : replay_by_calling(recording, time, OR_SPARE(error));
}

void moe_recording_free(moe_recording *recording)
{
    if (recording && recording->device->table.free_graph)
        recording->device->table.free_graph(recording->device->handle, recording->graph);
    free(recording);
}

moe_status moe_device_measure(moe_device *device, moe_device_rates *rates, moe_error *error)
{
    moe_device_rates measured = {.struct_size = sizeof measured};
    MOE_TRY(moe_device_require(device, "measure", error));
    MOE_TRY(MOE_STRUCT_WRITE(moe_device_rates, rates, &measured, error));
    if (device->table.measure)
        MOE_TRY(device->table.measure(device->handle, &measured, OR_SPARE(error)));
    return MOE_STRUCT_WRITE(moe_device_rates, rates, &measured, error);
}
