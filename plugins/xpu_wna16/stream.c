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

moe_status xpu_stream_end(xpu_stream *stream)
{
    append_barrier(stream);
    if (stream->own)
        pthread_mutex_unlock(&stream->own->lock);
    return stream->status;
}
