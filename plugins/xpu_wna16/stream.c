#include "stream.h"

static pthread_mutex_t own_lists_lock = PTHREAD_MUTEX_INITIALIZER;
static xpu_own_list *own_lists;

void xpu_own_list_add(xpu_own_list *own)
{
    pthread_mutex_init(&own->lock, NULL);
    pthread_mutex_lock(&own_lists_lock);
    own->next = own_lists;
    own_lists = own;
    pthread_mutex_unlock(&own_lists_lock);
}

void xpu_own_list_remove(xpu_own_list *own)
{
    pthread_mutex_lock(&own_lists_lock);
    xpu_own_list **link = &own_lists;
    while (*link != own)
        link = &(*link)->next;
    *link = own->next;
    pthread_mutex_unlock(&own_lists_lock);
    pthread_mutex_destroy(&own->lock);
}

xpu_stream xpu_stream_begin(ze_command_list_handle_t list, moe_error *error)
{
    if (!list)
        return (xpu_stream){
            .status = xpu_host->fail(error, MOE_ERROR_ARGUMENT,
                                     "stream is NULL, and Level Zero has no default one: pass an immediate "
                                     "command list of the device's context, such as moe_device_stream gives")};
    pthread_mutex_lock(&own_lists_lock);
    xpu_own_list *own = own_lists;
    while (own && own->list != list)
        own = own->next;
    pthread_mutex_unlock(&own_lists_lock);
    if (own)
        pthread_mutex_lock(&own->lock);
    return (xpu_stream){.list = list, .own = own, .error = error};
}

/* Intel's driver drops a barrier from a list that is in order anyway. */
static void append_barrier(xpu_stream *stream)
{
    stream->queued = true;
    if (stream->status == MOE_OK)
        stream->status = XPU_ZE(stream->error, CommandListAppendBarrier, stream->list, NULL, 0, NULL);
}

void xpu_launch(xpu_stream *stream, xpu_kernel *kernel, ze_group_count_t groups, const xpu_argument *arguments,
                uint32_t count)
{
    append_barrier(stream);
    pthread_mutex_lock(&kernel->lock);
    for (uint32_t i = 0; i < count && stream->status == MOE_OK; i++)
        stream->status =
            XPU_ZE(stream->error, KernelSetArgumentValue, kernel->handle, i, arguments[i].bytes, arguments[i].value);
    if (stream->status == MOE_OK)
        stream->status =
            XPU_ZE(stream->error, CommandListAppendLaunchKernel, stream->list, kernel->handle, &groups, NULL, 0, NULL);
    pthread_mutex_unlock(&kernel->lock);
}

void xpu_copy(xpu_stream *stream, void *to, const void *from, uint64_t bytes)
{
    append_barrier(stream);
    if (stream->status == MOE_OK && bytes)
        stream->status =
            XPU_ZE(stream->error, CommandListAppendMemoryCopy, stream->list, to, from, bytes, NULL, 0, NULL);
}

/* An event, because zeCommandListHostSynchronize is newer than the loaders of stable distributions. */
void xpu_wait(xpu_stream *stream, ze_event_handle_t event)
{
    if (stream->status == MOE_OK)
        stream->status = XPU_ZE(stream->error, CommandListAppendBarrier, stream->list, event, 0, NULL);
    if (stream->status == MOE_OK)
        stream->status = XPU_ZE(stream->error, EventHostSynchronize, event, UINT64_MAX);
    if (stream->status == MOE_OK)
        stream->status = XPU_ZE(stream->error, EventHostReset, event);
    stream->queued = false;
}

moe_status xpu_stream_end(xpu_stream *stream)
{
    if (stream->queued)
        append_barrier(stream);
    if (stream->own)
        pthread_mutex_unlock(&stream->own->lock);
    return stream->status;
}
