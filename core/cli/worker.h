/* Work in a process of its own, so that a crash or a hang in a backend can be reported. */
#ifndef MOE_CLI_WORKER_H
#define MOE_CLI_WORKER_H

#include "output.h"

typedef void worker_task(void *context, FILE *channel);
typedef void worker_listener(void *context, json_object *message);

/* Runs `task` in a child, and gives `listen` each message that it sends. It fails, with the cause, unless the task
 * returns. A child cannot use a GPU that its parent has opened, so the caller must open none. */
moe_status worker_run(worker_task *task, worker_listener *listen, void *context, moe_error *error);

/* Takes over the message. A task that sends none for five minutes is stopped. */
void worker_send(FILE *channel, json_object *message);

#endif
