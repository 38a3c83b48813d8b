/* Immediate command lists, and the events that a host waits on. */
#include "driver.h"

typedef struct command {
    enum {
        BARRIER,
        COPY,
        LAUNCH
    } kind;
    ze_event_handle_t signal;
    void *to;
    const void *from;
    size_t bytes;
    struct _ze_kernel_handle_t kernel;
    ze_group_count_t groups;
} command;

struct _ze_command_list_handle_t {
    ze_context_handle_t context;
    ze_device_handle_t device;
    ze_command_queue_desc_t queue;
    atomic_int users; /* threads inside a call */
    size_t count;
    command *commands;
};

struct _ze_event_pool_handle_t {
    ze_context_handle_t context;
};

struct _ze_event_handle_t {
    ze_context_handle_t context;
    ze_command_list_handle_t signaller;
    bool signalled;
};

static void execute(ze_command_list_handle_t list, const command *next)
{
    if (next->kind == LAUNCH)
        kernel_execute(&next->kernel, next->groups);
    if (next->kind == COPY) {
        REQUIRE(!is_device_memory(next->to) || context_owns(list->context, next->to, next->bytes),
                "the destination is not within one allocation of the list's context");
        REQUIRE(!is_device_memory(next->from) || context_owns(list->context, next->from, next->bytes),
                "the source is not within one allocation of the list's context");
        memcpy(next->to, next->from, next->bytes);
    }
    if (next->signal)
        next->signal->signalled = true;
}

static void flush(ze_command_list_handle_t list)
{
    for (size_t begin = 0, end = 0; begin < list->count; begin = ++end) {
        while (end < list->count && list->commands[end].kind != BARRIER)
            end++;
        for (size_t i = end; i-- > begin;)
            execute(list, &list->commands[i]);
        if (end < list->count)
            execute(list, &list->commands[end]);
    }
    list->count = 0;
}

static ze_result_t append(ze_command_list_handle_t list, const command *added, uint32_t num_waits)
{
    REQUIRE(num_waits == 0, "waiting for events is not emulated");
    REQUIRE(list->users++ == 0, "two threads use one list at once");
    if (added->signal) {
        REQUIRE(added->signal->context == list->context, "the event is of another context");
        REQUIRE(!added->signal->signalled, "the event was not reset");
        added->signal->signaller = list;
    }
    command *grown = realloc(list->commands, (list->count + 1) * sizeof *added);
    REQUIRE(grown, "out of memory");
    list->commands = grown;
    list->commands[list->count++] = *added;
    if (list->queue.mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS)
        flush(list);
    list->users--;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t append_barrier(ze_command_list_handle_t list, ze_event_handle_t signal, uint32_t num_waits,
                                  ze_event_handle_t *waits)
{
    (void)waits;
    return append(list, &(command){.kind = BARRIER, .signal = signal}, num_waits);
}

static ze_result_t append_copy(ze_command_list_handle_t list, void *to, const void *from, size_t bytes,
                               ze_event_handle_t signal, uint32_t num_waits, ze_event_handle_t *waits)
{
    (void)waits;
    return append(list, &(command){.kind = COPY, .signal = signal, .to = to, .from = from, .bytes = bytes}, num_waits);
}

static ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                 const ze_group_count_t *groups, ze_event_handle_t signal, uint32_t num_waits,
                                 ze_event_handle_t *waits)
{
    (void)waits;
    REQUIRE(list->queue.ordinal == COMPUTE_ORDINAL, "the list's queue group cannot run kernels");
    REQUIRE(groups->groupCountX && groups->groupCountY && groups->groupCountZ, "the grid is empty");
    const command launch = {.kind = LAUNCH, .signal = signal, .kernel = *kernel, .groups = *groups};
    kernel_queued(&launch.kernel, list->context, list->device);
    return append(list, &launch, num_waits);
}

static ze_result_t list_create(ze_context_handle_t context, ze_device_handle_t device,
                               const ze_command_queue_desc_t *queue, ze_command_list_handle_t *list)
{
    *list = zeroed(sizeof **list);
    **list = (struct _ze_command_list_handle_t){.context = context, .device = device, .queue = *queue};
    context->objects++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t list_destroy(ze_command_list_handle_t list)
{
    REQUIRE(list->count == 0, "the list has commands that nobody waited for");
    list->context->objects--;
    free(list->commands);
    free(list);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t pool_create(ze_context_handle_t context, const ze_event_pool_desc_t *desc, uint32_t num_devices,
                               ze_device_handle_t *devices, ze_event_pool_handle_t *pool)
{
    (void)num_devices;
    (void)devices;
    REQUIRE(desc->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE, "only events that the host can see are emulated");
    *pool = zeroed(sizeof **pool);
    (*pool)->context = context;
    context->objects++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t pool_destroy(ze_event_pool_handle_t pool)
{
    pool->context->objects--;
    free(pool);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t event_create(ze_event_pool_handle_t pool, const ze_event_desc_t *desc, ze_event_handle_t *event)
{
    REQUIRE(desc->signal & ZE_EVENT_SCOPE_FLAG_HOST, "the host would not see what was written before this event");
    *event = zeroed(sizeof **event);
    (*event)->context = pool->context;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t event_destroy(ze_event_handle_t event)
{
    free(event);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t event_wait(ze_event_handle_t event, uint64_t timeout)
{
    (void)timeout;
    REQUIRE(event->signaller, "nothing will signal this event");
    REQUIRE(event->signaller->users++ == 0, "waiting on a list while another thread appends to it is not emulated");
    flush(event->signaller);
    event->signaller->users--;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t event_reset(ze_event_handle_t event)
{
    event->signaller = NULL;
    event->signalled = false;
    return ZE_RESULT_SUCCESS;
}

TABLE(CommandList, ze_command_list_dditable_t, .pfnCreateImmediate = list_create, .pfnDestroy = list_destroy,
      .pfnAppendBarrier = append_barrier, .pfnAppendMemoryCopy = append_copy, .pfnAppendLaunchKernel = append_launch)
TABLE(EventPool, ze_event_pool_dditable_t, .pfnCreate = pool_create, .pfnDestroy = pool_destroy)
TABLE(Event, ze_event_dditable_t, .pfnCreate = event_create, .pfnDestroy = event_destroy,
      .pfnHostSynchronize = event_wait, .pfnHostReset = event_reset)
