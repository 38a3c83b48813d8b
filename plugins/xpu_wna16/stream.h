/* Queuing kernels and copies on a command list, in order and from any thread. */
#ifndef XPU_STREAM_H
#define XPU_STREAM_H

#include "library.h"

#include <stdbool.h>

/* A list takes one thread at a time. A host sees to that for its lists, but cannot for a device's own, which uploads
 * and self-checks use too. So those are known here, and a run holds their lock. */
typedef struct xpu_own_list {
    ze_command_list_handle_t list;
    pthread_mutex_t lock;
    struct xpu_own_list *next;
} xpu_own_list;

/* `own->list` must be set. These two create and destroy the lock. */
void xpu_own_list_add(xpu_own_list *own);
void xpu_own_list_remove(xpu_own_list *own);

/* The commands of one run. After a failure, later launches do nothing. */
typedef struct xpu_stream {
    ze_command_list_handle_t list;
    xpu_own_list *own; /* NULL for a host's list */
    bool queued;       /* since the last wait */
    moe_status status;
    moe_error *error;
} xpu_stream;

typedef struct xpu_argument {
    size_t bytes;
    const void *value; /* NULL for local memory */
} xpu_argument;

/* clang-format off */
#define XPU_VALUE(object) {sizeof(object), &(object)}
#define XPU_POINTER(pointer) {sizeof(void *), &(const void *){pointer}}
/* clang-format on */

/* To be paired with xpu_stream_end. */
xpu_stream xpu_stream_begin(ze_command_list_handle_t list, moe_error *error);

/* These two queue their work after all that is on the list, whether or not the list keeps order by itself. */
void xpu_launch(xpu_stream *stream, xpu_kernel *kernel, ze_group_count_t groups, const xpu_argument *arguments,
                uint32_t count);
void xpu_copy(xpu_stream *stream, void *to, const void *from, uint64_t bytes);

/* Blocks until all that is on the list is complete. No other thread may be using the event. */
void xpu_wait(xpu_stream *stream, ze_event_handle_t event);

/* Makes what the caller appends next wait for our work, and gives the first failure. */
moe_status xpu_stream_end(xpu_stream *stream);

#endif
