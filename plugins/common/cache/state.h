/* What a device keeps for an expert cache's steps, beside what moe/cache_plugin.h describes. */
#ifndef MOE_CACHE_STATE_H
#define MOE_CACHE_STATE_H

#include "base/numeric.h"
#include "moe/cache_plugin.h"

/* One for each link, in device memory, and zero at first. Only the step that has the turn writes any but the first. */
typedef struct cache_state {
    uint32_t turns_taken;
    uint32_t turns_ended;
    uint32_t posted;
    uint32_t finished; /* the last that is known of the board's */
    uint32_t asked;    /* the last report that asked for something */
    uint32_t timed_bank;
    uint32_t timed_experts;
    uint64_t timed_ns;
    uint64_t hits, computed, fetched, late, computed_bytes, fetched_bytes;
} cache_state;

/* The start of a step's scratch. A route for each expert ends it. */
typedef struct cache_scratch {
    uint64_t posted_ns;
    uint32_t report;
    uint32_t patience_us;
    uint32_t moves;
    uint32_t for_cpu; /* experts */
    uint32_t verdict;
} cache_scratch;

MOE_INLINE uint32_t *scratch_routes(const moe_cache_step *step)
{
    return (uint32_t *)((uint8_t *)step->scratch + MOE_CACHE_SCRATCH_BYTES(0));
}

static inline void cache_read_counts(const cache_state *state, moe_cache_info *info)
{
    info->hits = state->hits;
    info->computed_misses = state->computed;
    info->fetched_misses = state->fetched;
    info->late_misses = state->late;
    info->computed_bytes = state->computed_bytes;
    info->fetched_bytes = state->fetched_bytes;
}

#endif
