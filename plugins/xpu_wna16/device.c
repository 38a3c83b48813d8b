#include "device.h"

#include "arch.h"
#include "stream.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    INTEL_VENDOR_ID = 0x8086,
    MAX_LISTED = 64, /* devices of a driver, and memories, caches or queue groups of a device */
    ALIGNMENT = 256
};

/* The shape of ze_device_ip_version_ext_t and of ze_intel_device_module_dp_exp_properties_t, which the oldest headers
 * that we build with lack. A driver that does not know one leaves its answer at 0. */
typedef struct query {
    uint32_t stype;
    const void *next;
    uint32_t answer;
} query;

enum {
    IP_VERSION_STYPE = 0x1000f,
    DOT_PRODUCTS_STYPE = 0x30013,
    HAS_DPAS = 1 << 1
};

typedef struct event {
    ze_event_pool_handle_t pool;
    ze_event_handle_t handle;
} event;

typedef struct device {
    ze_device_handle_t handle;
    ze_context_handle_t context;
    bool owns_context;
    uint64_t max_allocation_bytes;
    xpu_library *library; /* held so that kernels outlive the layers that built them */
    xpu_own_list stream;
    event finished; /* under the stream's lock */
} device;

typedef struct gpu_list {
    uint32_t count;
    ze_driver_handle_t drivers[MAX_LISTED];
    ze_device_handle_t devices[MAX_LISTED];
} gpu_list;

static bool is_intel_gpu(const ze_device_properties_t *properties)
{
    return properties->type == ZE_DEVICE_TYPE_GPU && properties->vendorId == INTEL_VENDOR_ID;
}

/* In the order of the drivers and of their devices. */
static moe_status list_gpus(gpu_list *gpus, moe_error *error)
{
    for (uint32_t i = 0; i < xpu_drivers.count; i++) {
        ze_device_handle_t devices[MAX_LISTED];
        uint32_t num_devices = MAX_LISTED;
        MOE_TRY(XPU_ZE(error, DeviceGet, xpu_drivers.handles[i], &num_devices, devices));
        for (uint32_t j = 0; j < num_devices && gpus->count < MAX_LISTED; j++) {
            ze_device_properties_t properties = {.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
            MOE_TRY(XPU_ZE(error, DeviceGetProperties, devices[j], &properties));
            if (is_intel_gpu(&properties)) {
                gpus->drivers[gpus->count] = xpu_drivers.handles[i];
                gpus->devices[gpus->count++] = devices[j];
            }
        }
    }
    return MOE_OK;
}

/* Takes the host's handles, or else makes a context for the GPU with the given index. */
static moe_status attach(device *self, moe_device_info *info, moe_error *error)
{
    gpu_list gpus = {0};
    MOE_TRY(list_gpus(&gpus, error));
    if (info->native_context) {
        self->context = info->native_context;
        self->handle = info->native_device;
        /* A tile of a larger GPU is not in the list, and keeps index 0. */
        for (uint32_t i = 0; i < gpus.count; i++)
            if (gpus.devices[i] == self->handle)
                info->index = (int32_t)i;
        return MOE_OK;
    }
    if ((uint32_t)info->index >= gpus.count)
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "there is no Intel GPU %d: Level Zero lists %u", info->index,
                              gpus.count);
    const ze_context_desc_t plain = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    MOE_TRY(XPU_ZE(error, ContextCreate, gpus.drivers[info->index], &plain, &self->context));
    self->owns_context = true;
    info->native_context = self->context;
    info->native_device = self->handle = gpus.devices[info->index];
    return MOE_OK;
}

static moe_status describe_memory(const device *self, moe_device_info *info, moe_error *error)
{
    ze_device_memory_properties_t memories[MAX_LISTED];
    ze_device_cache_properties_t caches[MAX_LISTED];
    for (uint32_t i = 0; i < MAX_LISTED; i++) {
        memories[i] = (ze_device_memory_properties_t){.stype = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES};
        caches[i] = (ze_device_cache_properties_t){.stype = ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES};
    }
    uint32_t count = MAX_LISTED;
    MOE_TRY(XPU_ZE(error, DeviceGetMemoryProperties, self->handle, &count, memories));
    for (uint32_t i = 0; i < count; i++)
        info->memory_bytes += memories[i].totalSize;
    count = MAX_LISTED;
    MOE_TRY(XPU_ZE(error, DeviceGetCacheProperties, self->handle, &count, caches));
    for (uint32_t i = 0; i < count; i++)
        info->cache_bytes = MOE_MAX(info->cache_bytes, caches[i].cacheSize);
    return MOE_OK;
}

static moe_status describe(device *self, moe_device_info *info, moe_error *error)
{
    query ip = {.stype = IP_VERSION_STYPE};
    ze_device_properties_t properties = {.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, .pNext = &ip};
    MOE_TRY(XPU_ZE(error, DeviceGetProperties, self->handle, &properties));
    snprintf(info->name, sizeof info->name, "%.*s", (int)sizeof info->name - 1, properties.name);
    if (!is_intel_gpu(&properties))
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "the Level Zero device \"%s\" is not an Intel GPU", info->name);

    query dot_products = {.stype = DOT_PRODUCTS_STYPE};
    ze_device_module_properties_t module = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES,
                                            .pNext = &dot_products};
    ze_device_compute_properties_t compute = {.stype = ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES};
    MOE_TRY(XPU_ZE(error, DeviceGetModuleProperties, self->handle, &module));
    MOE_TRY(XPU_ZE(error, DeviceGetComputeProperties, self->handle, &compute));
    uint32_t narrowest = compute.subGroupSizes[0]; /* XMX is as wide as the narrowest sub-group */
    for (uint32_t i = 1; i < compute.numSubGroupSizes; i++)
        narrowest = MOE_MIN(narrowest, compute.subGroupSizes[i]);
    const int xmx_lanes = !dot_products.answer ? -1 : dot_products.answer & HAS_DPAS ? (int)narrowest : 0;
    snprintf(info->arch, sizeof info->arch, "%s", xpu_arch_name(ip.answer, xmx_lanes));
    info->shared_memory_bytes = compute.maxSharedLocalMemory;
    info->compute_units = properties.numSlices * properties.numSubslicesPerSlice;
    self->max_allocation_bytes = properties.maxMemAllocSize;
    return describe_memory(self, info, error);
}

/* After a failure too, it is to be destroyed. */
static moe_status create_event(device *self, event *created, moe_error *error)
{
    const ze_event_pool_desc_t pool = {
        .stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE, .count = 1};
    const ze_event_desc_t scopes = {
        .stype = ZE_STRUCTURE_TYPE_EVENT_DESC, .signal = ZE_EVENT_SCOPE_FLAG_HOST, .wait = ZE_EVENT_SCOPE_FLAG_HOST};
    MOE_TRY(XPU_ZE(error, EventPoolCreate, self->context, &pool, 1, &self->handle, &created->pool));
    return XPU_ZE(error, EventCreate, created->pool, &scopes, &created->handle);
}

static void destroy_event(event created)
{
    if (created.handle)
        xpu_ze.EventDestroy(created.handle);
    if (created.pool)
        xpu_ze.EventPoolDestroy(created.pool);
}

static moe_status create_stream(device *self, moe_error *error)
{
    ze_command_queue_group_properties_t groups[MAX_LISTED];
    uint32_t count = MAX_LISTED;
    for (uint32_t i = 0; i < count; i++)
        groups[i] = (ze_command_queue_group_properties_t){.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES};
    MOE_TRY(XPU_ZE(error, DeviceGetCommandQueueGroupProperties, self->handle, &count, groups));
    ze_command_queue_desc_t queue = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                     .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    while (queue.ordinal < count && !(groups[queue.ordinal].flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE))
        queue.ordinal++;
    if (queue.ordinal == count)
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "the GPU has no compute engine");
    MOE_TRY(XPU_ZE(error, CommandListCreateImmediate, self->context, self->handle, &queue, &self->stream.list));
    xpu_own_list_add(&self->stream);
    return create_event(self, &self->finished, error);
}

static moe_status copy_and_wait(void *opened, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    const device *self = opened;
    xpu_stream stream = xpu_stream_begin(self->stream.list, error);
    xpu_copy(&stream, to, from, bytes);
    xpu_wait(&stream, self->finished.handle);
    return xpu_stream_end(&stream);
}

static moe_status wait_for_own(void *opened, moe_error *error)
{
    return copy_and_wait(opened, NULL, NULL, 0, error);
}

static void close_device(void *opened)
{
    device *self = opened;
    if (self->finished.handle)
        wait_for_own(self, &(moe_error){""}); /* a list that is in use may not be destroyed */
    destroy_event(self->finished);
    if (self->stream.list) {
        xpu_own_list_remove(&self->stream);
        xpu_ze.CommandListDestroy(self->stream.list);
    }
    xpu_library_release(self->library);
    if (self->owns_context)
        xpu_ze.ContextDestroy(self->context);
    free(self);
}

static moe_status set_up(device *self, moe_device_info *info, moe_error *error)
{
    MOE_TRY(attach(self, info, error));
    MOE_TRY(describe(self, info, error));
    MOE_TRY(create_stream(self, error));
    return xpu_library_acquire(info, &self->library, error);
}

static moe_status open_device(moe_device_info *info, void **opened, moe_error *error)
{
    MOE_TRY(xpu_load_level_zero(error));
    device *self = calloc(1, sizeof *self);
    if (!self)
        return xpu_out_of_memory(error, sizeof *self);
    const moe_status status = set_up(self, info, error);
    if (status == MOE_OK)
        *opened = self;
    else
        close_device(self);
    return status;
}

static moe_status allocate(void *opened, uint64_t bytes, void **memory, moe_error *error)
{
    const device *self = opened;
    /* One projection of a large model passes the 4 GiB to which Arc limits an allocation by default. */
    const ze_relaxed_allocation_limits_exp_desc_t any_size = {.stype =
                                                                  ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
                                                              .flags = ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE};
    const ze_device_mem_alloc_desc_t kind = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
                                             .pNext = bytes > self->max_allocation_bytes ? &any_size : NULL};
    const moe_status status =
        XPU_ZE(error, MemAllocDevice, self->context, &kind, MOE_MAX(bytes, 1), ALIGNMENT, self->handle, memory);
    if (status == MOE_ERROR_MEMORY)
        xpu_host->fail(error, status, "could not allocate %llu bytes on the GPU", (unsigned long long)bytes);
    return status;
}

static void free_memory(void *opened, void *memory)
{
    const device *self = opened;
    if (memory)
        xpu_ze.MemFree(self->context, memory);
}

static void *own_stream(void *opened)
{
    const device *self = opened;
    return self->stream.list;
}

/* With an event of its own, so that a slow list of the host's holds up no other. NULL stands for our own. */
static moe_status wait_for(void *opened, void *list, moe_error *error)
{
    if (!list)
        return wait_for_own(opened, error);
    event finished = {0};
    moe_status status = create_event(opened, &finished, error);
    if (status == MOE_OK) {
        xpu_stream stream = xpu_stream_begin(list, error);
        xpu_wait(&stream, finished.handle);
        status = xpu_stream_end(&stream);
    }
    destroy_event(finished);
    return status;
}

static moe_status copy(void *opened, void *to, const void *from, uint64_t bytes, void *list, moe_error *error)
{
    (void)opened;
    xpu_stream stream = xpu_stream_begin(list, error);
    xpu_copy(&stream, to, from, bytes);
    return xpu_stream_end(&stream);
}

const moe_device_table xpu_device_table = {.struct_size = sizeof(moe_device_table),
                                           .open = open_device,
                                           .close = close_device,
                                           .allocate = allocate,
                                           .free = free_memory,
                                           .stream = own_stream,
                                           .upload = copy_and_wait,
                                           .download = copy_and_wait,
                                           .wait = wait_for_own,
                                           .wait_for = wait_for,
                                           .copy = copy};
