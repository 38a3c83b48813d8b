/* The thread that answers the device's reports: it runs the policy, and has the CPU compute its share of the misses. */
#ifndef MOE_CACHE_WORKER_H
#define MOE_CACHE_WORKER_H

#include "moe/cache.h"

moe_status moe_worker_start(moe_cache *cache, moe_error *error);

/* Does nothing if it has not started. */
void moe_worker_stop(moe_cache *cache);

#endif
