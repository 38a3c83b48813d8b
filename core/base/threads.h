/* Threads for loading. They are started for each job and joined at its end, so the library has none while idle and
 * a host may fork. */
#ifndef MOE_BASE_THREADS_H
#define MOE_BASE_THREADS_H

#include "moe/plugin.h"

#define MOE_MAX_THREADS 1024

/* What moe_allowed_cpus and the CPU quota allow; at least 1. */
uint32_t moe_available_threads(void);

/* As moe_host.parallel_for. The caller is worker 0. Of several failures it reports the one with the least index. */
moe_status moe_parallel_for(uint32_t num_threads, uint64_t count, moe_task *task, void *context, moe_error *error);

#endif
