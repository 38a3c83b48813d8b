/* The kernels of an expert cache. What they do is in common/cache. */
#ifndef MOE_CUDA_CACHE_KERNELS_H
#define MOE_CUDA_CACHE_KERNELS_H

#include "common/cache/fetch_wide.h"
#include "common/cache/state.h"

MOE_BEGIN_DECLS

enum {
    FETCH_WARPS = 16,
    STEP_MAX_THREADS = 1024,
    POST_EXPERT_BYTES = 8 /* of shared memory */
};

typedef struct cache_step_args {
    moe_cache_step step;
    cache_state *state;
} cache_step_args;

/* It takes a fetch_job, and shared memory for a tile in each warp. */
const void *cache_fetch_kernel(int has_wide_tiles);
const void *cache_post_kernel(void);
const void *cache_collect_kernel(void);
const void *cache_end_kernel(void);

MOE_END_DECLS

#endif
