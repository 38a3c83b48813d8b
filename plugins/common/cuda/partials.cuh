// Partial sums of split items, which pass from a warp to the same warp of the block that has the item's last split.
#pragma once

#include "common/cuda/schedule.cuh"

// This lane's first sums of one split. The next are 32 further on.
MOE_DEVICE float4 *partials_of(const pipeline_args &args, const job &j, uint32_t split, uint32_t lane)
{
    return reinterpret_cast<float4 *>(args.partials +
                                      (j.first_partial + split) * args.partial_tokens * PIPELINE_TILE_ROWS) +
           lane;
}

MOE_DEVICE void announce_partials(const pipeline_args &args, const job &j, uint32_t warp, uint32_t lane)
{
    __syncwarp();
    if (lane == 0)
        store_release(args.flags + (j.first_partial + j.split) * PIPELINE_WARPS + warp, 1);
}

MOE_DEVICE void wait_for_partials(const pipeline_args &args, const job &j, uint32_t warp, uint32_t lane)
{
    if (lane < j.split) {
        uint32_t *flag = args.flags + (j.first_partial + lane) * PIPELINE_WARPS + warp;
        while (load_acquire(flag) == 0) {
        }
        *flag = 0;
    }
    __syncwarp();
}
