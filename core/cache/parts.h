/* A cache and its banks, as the files of this folder share them. */
#ifndef MOE_CACHE_PARTS_H
#define MOE_CACHE_PARTS_H

#include "cache/pool.h"
#include "runtime/layer.h"

#include <unistd.h>

/* One layer's routed experts of one kind. */
typedef struct moe_bank {
    moe_delegate delegate;
    moe_cache *cache;
    moe_pool *pool;
    moe_berth *berth; /* one of the pool's, or own_berth */
    moe_berth own_berth;
    uint32_t row;    /* in the pool's table and policy */
    uint32_t number; /* in reports */
    bool adds;
    const int32_t *expert_map; /* in device memory; NULL if ids are experts */
    moe_op host_op;
    moe_op fetched_op; /* the same with the layer's map, by which the host is asked for weights */
    void *host_prepared;
    uint64_t used_bytes; /* of the berth */
    uint32_t num_arrays;
    moe_fetch_array arrays[MOE_FETCH_ARRAYS];
} moe_bank;

struct moe_cache {
    atomic_uint references; /* the host holds one, and each bank another */
    pid_t process;
    moe_device *device;
    moe_device *cpu;
    atomic_uint cpu_threads; /* the most that the latest run allows the CPU's share; 0 means no limit */
    const moe_cache_table *table;
    bool holds_all; /* then its layers are ordinary ones, and it has no link, board, worker or pool */
    bool is_empty;
    bool is_gradual;
    void *link;
    moe_pinned board;
    pthread_t worker;
    bool has_worker;
    atomic_bool stops;
    pthread_mutex_t queue_lock; /* keeps the work of one step together, and guards `info` */
    moe_cache_info info;

    pthread_mutex_t lock; /* for the rest. The worker holds it while it answers a report. */
    moe_pool *pools;
    moe_bank **banks; /* by number, which is never used twice; NULL for one that is gone */
    uint32_t num_banks;
    int64_t computed_ns; /* when the CPU last finished */
};

/* A forked child has neither the worker nor the pinned memory, and may have inherited a lock that is held. */
static inline bool moe_cache_is_inherited(const moe_cache *cache)
{
    return cache->process != getpid();
}

#endif
