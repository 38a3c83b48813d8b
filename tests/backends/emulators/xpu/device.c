/* The driver, its GPUs and their contexts. */
#include "driver.h"

/* The last is newer than any that the plugin lists. */
static struct _ze_device_handle_t gpus[] = {{"pvc", 0x030f0007, 16, true},
                                            {"dg2", 0x030dc008, 8, false},
                                            {"bmg", 0x05004000, 16, true},
                                            {"mtl", 0x0311c004, 0, true},
                                            {"xe-xmx16", 0x0a000000, 16, true}};

enum {
    NUM_GPUS = sizeof gpus / sizeof gpus[0],
    IP_VERSION_STYPE = 0x1000f,
    DOT_PRODUCTS_STYPE = 0x30013,
    DP4A = 1,
    DPAS = 2
};

static ze_result_t init(ze_init_flags_t flags)
{
    (void)flags;
    return ZE_RESULT_SUCCESS;
}

/* A count of 0 asks how many there are. Returns how many to write. */
static uint32_t enumerate(uint32_t *count, const void *array, uint32_t available)
{
    const bool asking = *count == 0 || !array;
    if (*count == 0 || *count > available)
        *count = available;
    return asking ? 0 : *count;
}

static ze_result_t driver_get(uint32_t *count, ze_driver_handle_t *drivers)
{
    if (enumerate(count, drivers, 1))
        drivers[0] = (ze_driver_handle_t)gpus;
    return ZE_RESULT_SUCCESS;
}

/* Device 0 is the one that MOE_EMULATE_ARCH names. */
static ze_result_t device_get(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *devices)
{
    (void)driver;
    const char *arch = getenv("MOE_EMULATE_ARCH");
    uint32_t first = 0;
    while (arch && *arch && first < NUM_GPUS && strcmp(gpus[first].arch, arch) != 0)
        first++;
    REQUIRE(first < NUM_GPUS, "MOE_EMULATE_ARCH must be pvc, dg2, bmg, mtl or xe-xmx16");
    for (uint32_t i = enumerate(count, devices, NUM_GPUS); i-- > 0;)
        devices[i] = &gpus[(first + i) % NUM_GPUS];
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_properties(ze_device_handle_t device, ze_device_properties_t *properties)
{
    REQUIRE(properties->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, "wrong stype");
    properties->type = ZE_DEVICE_TYPE_GPU;
    properties->vendorId = 0x8086;
    properties->maxMemAllocSize = MAX_ALLOCATION_BYTES;
    properties->numSlices = 2;
    properties->numSubslicesPerSlice = 4;
    snprintf(properties->name, sizeof properties->name, "Emulated Intel GPU");
    for (ze_base_properties_t *next = properties->pNext; next; next = next->pNext)
        if ((uint32_t)next->stype == IP_VERSION_STYPE)
            memcpy(next + 1, &device->ip_version, sizeof device->ip_version);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_compute(ze_device_handle_t device, ze_device_compute_properties_t *properties)
{
    properties->maxSharedLocalMemory = MAX_LOCAL_BYTES;
    properties->numSubGroupSizes = device->xmx_lanes == 16 ? 2 : 3;
    memcpy(properties->subGroupSizes, (uint32_t[]){32, 16, 8}, properties->numSubGroupSizes * sizeof(uint32_t));
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_module_properties(ze_device_handle_t device, ze_device_module_properties_t *properties)
{
    REQUIRE(properties->stype == ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES, "wrong stype");
    const uint32_t flags = device->xmx_lanes ? DP4A | DPAS : DP4A;
    for (ze_base_properties_t *next = properties->pNext; next && device->reports_xmx; next = next->pNext)
        if ((uint32_t)next->stype == DOT_PRODUCTS_STYPE)
            memcpy(next + 1, &flags, sizeof flags);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_memories(ze_device_handle_t device, uint32_t *count, ze_device_memory_properties_t *memories)
{
    (void)device;
    if (enumerate(count, memories, 1))
        memories[0].totalSize = MEMORY_BYTES;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_caches(ze_device_handle_t device, uint32_t *count, ze_device_cache_properties_t *caches)
{
    (void)device;
    if (enumerate(count, caches, 1))
        caches[0].cacheSize = 1 << 20;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_queue_groups(ze_device_handle_t device, uint32_t *count,
                                    ze_command_queue_group_properties_t *groups)
{
    (void)device;
    for (uint32_t i = enumerate(count, groups, 2); i-- > 0;) {
        groups[i].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
        groups[i].flags |= i == COMPUTE_ORDINAL ? ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE : 0;
        groups[i].numQueues = 1;
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t context_create(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                                  ze_context_handle_t *context)
{
    (void)driver;
    (void)desc;
    *context = zeroed(sizeof **context);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t context_destroy(ze_context_handle_t context)
{
    REQUIRE(context->objects == 0, "the context still has memory, modules, lists or event pools");
    free(context);
    return ZE_RESULT_SUCCESS;
}

TABLE(Global, ze_global_dditable_t, .pfnInit = init)
TABLE(Driver, ze_driver_dditable_t, .pfnGet = driver_get)
TABLE(Device, ze_device_dditable_t, .pfnGet = device_get, .pfnGetProperties = get_properties,
      .pfnGetComputeProperties = get_compute, .pfnGetModuleProperties = get_module_properties,
      .pfnGetMemoryProperties = get_memories, .pfnGetCacheProperties = get_caches,
      .pfnGetCommandQueueGroupProperties = get_queue_groups)
TABLE(Context, ze_context_dditable_t, .pfnCreate = context_create, .pfnDestroy = context_destroy)
