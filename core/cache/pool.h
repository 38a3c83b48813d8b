/* A pool: the device's slots for the banks of one share, and all else that those banks have in common. */
#ifndef MOE_CACHE_POOL_H
#define MOE_CACHE_POOL_H

#include "cache/budget.h"
#include "cache/pinned.h"
#include "cache/policy.h"
#include "runtime/slots.h"

/* Batches of 1, 2 to 3, 4 to 7 and so on, up to MOE_HELPED_TOKENS. */
#define MOE_BATCH_CLASSES 9

/* Where one bank lives: its row of the pool's table, and its host memory. */
typedef struct moe_berth {
    bool is_taken;
    moe_pinned weights;
} moe_berth;

/* Where the device leaves the CPU a step's routing and input, and finds its output. */
typedef struct moe_mailbox {
    moe_pinned pinned;
    int32_t *experts;
    float *weights;
    void *input;
    void *output;
    void *workspace; /* the keeper's */
} moe_mailbox;

typedef struct moe_pool {
    struct moe_pool *next;
    moe_share share;
    moe_arena arena;
    moe_op ops[2]; /* one that overwrites the output and one that adds to it, over the same slots */
    void *prepared[2];
    moe_slots slots;
    uint8_t *records;
    int32_t *slot_of_place; /* these two are NULL if no expert stays */
    int32_t *place_of_slot;
    moe_mailbox mailbox;
    /* The rest change, under the cache's lock. */
    moe_berth *berths;
    uint32_t free_berths;
    moe_policy policy;
    moe_cost link_ns; /* 0 until they are first needed */
    moe_cost cpu_ns[MOE_BATCH_CLASSES];
} moe_pool;

/* Close it even if this fails, unless it is NULL. */
moe_status moe_pool_open(const moe_share *share, moe_device *device, const moe_device *cpu, moe_pool **opened,
                         moe_error *error);
void moe_pool_close(moe_pool *pool);

/* Makes the device forget that it holds a run of places. No step of their bank may be under way. */
moe_status moe_pool_evict(moe_pool *pool, uint32_t first_place, uint32_t count, moe_error *error);

/* The waves of a step, as moe_cache_step has them. */
typedef struct moe_waves {
    moe_cache_ask ask;
    uint32_t experts;
    uint32_t count;
    uint32_t joined;
    uint32_t late;
    bool beside; /* they are fetched on a side stream, into the two halves of the records by turns */
} moe_waves;

moe_waves moe_pool_waves(const moe_pool *pool, uint32_t num_tokens, bool may_help);

#endif
