// A grouped GEMM's ring of stages in shared memory. A stage holds one chunk of one job: first its tokens, swizzled as
// wgmma_descriptor says, and then its weights, in a form that is the kernel's own business. The loading and the
// multiplying warps meet only at a stage's two barriers, so loads run ahead across jobs.
//
// Rows that a job lacks keep whatever was there. They reach only sums that are never stored.
#pragma once

#include "common/cuda/schedule.cuh"

constexpr uint32_t token_loader_warps = 2;
constexpr uint32_t weight_loader_warps = MOE_HOPPER ? 1 : 2;

// The barriers are 16 bytes at `BarriersAt` from the start of the weights.
template <uint32_t BarriersAt>
struct ring {
    const pipeline_args &args;
    uint32_t weights; // the address of the current stage's
    uint32_t stage = 0;
    uint32_t parity = 0;

    MOE_DEVICE ring(const pipeline_args &a, const void *stages)
        : args(a), weights(shared_address(stages) + a.tile_tokens * PIPELINE_TOKEN_BYTES)
    {
    }
    MOE_DEVICE uint32_t tokens() const
    {
        return weights - args.tile_tokens * PIPELINE_TOKEN_BYTES;
    }
    MOE_DEVICE uint32_t full() const
    {
        return weights + BarriersAt;
    }
    MOE_DEVICE uint32_t empty() const
    {
        return full() + 8;
    }
    MOE_DEVICE void advance()
    {
        weights += args.stage_bytes;
        if (++stage == args.stages) {
            weights -= stage * args.stage_bytes;
            stage = 0;
            parity ^= 1;
        }
    }

    // The whole block calls this first. Each thread must still wait for the previous kernel before it ends, and before
    // it touches anything but weights and sorted rows.
    MOE_DEVICE void start() const
    {
        if (threadIdx.x < args.stages) {
            const uint32_t offset = threadIdx.x * args.stage_bytes;
            barrier_init(full() + offset, 32 * token_loader_warps + (MOE_HOPPER ? 1 : 32 * weight_loader_warps));
            // Every lane arrives. That is as fast as one for the warp, and racecheck can follow it.
            barrier_init(empty() + offset, 32 * PIPELINE_WARPS);
            fence_async_proxy();
        }
        __syncthreads();
        if (args.follows_sort)
            wait_for_previous_kernel();
        let_next_kernel_start();
    }
};

// Eight threads copy a row's 128 bytes, and the two warps together copy eight rows at a time.
template <int MaxTokens, typename Ring>
MOE_DEVICE void load_tokens(Ring r)
{
    constexpr int passes = MaxTokens / 8;
    const pipeline_args &args = r.args;
    const uint32_t row = threadIdx.x % (32 * token_loader_warps) / 8, piece = threadIdx.x % 8;
    const uint32_t place = row * PIPELINE_TOKEN_BYTES + (piece ^ row) * 16;
    job j;
    for (job_list jobs; jobs.next(args, j);) {
        uint32_t offsets[passes];
#pragma unroll
        for (uint32_t pass = 0; pass < passes; pass++) {
            offsets[pass] = j.first_row + min(8 * pass + row, j.rows - 1);
            if (args.input_row && 8 * pass < j.rows)
                offsets[pass] = __ldcg(args.input_row + offsets[pass]);
        }
#pragma unroll
        for (uint32_t &offset : offsets)
            offset *= args.input.stride_bytes;
        wait_for_previous_kernel();

#pragma unroll 1
        for (uint32_t chunk = j.first_chunk; chunk < j.end_chunk; chunk++, r.advance()) {
            const uint32_t at = chunk * PIPELINE_TOKEN_BYTES + piece * 16, bytes = at < args.input.bytes ? 16 : 0;
            const uint8_t *from = static_cast<const uint8_t *>(args.input.data) + (bytes ? at : 0);
            barrier_wait(r.empty(), r.parity ^ 1);
#pragma unroll
            for (uint32_t pass = 0; pass < passes; pass++) {
                if (8 * pass >= j.rows)
                    break;
                copy_16_or_zero(r.tokens() + place + pass * 8 * PIPELINE_TOKEN_BYTES, from + offsets[pass], bytes);
            }
            barrier_arrive_after_copies(r.full());
        }
    }
    wait_for_all_copies();
}

// ---- Partial sums of split items, which pass from a warp to the same warp of a higher block ----

// This lane's first sums. The next are 32 further on.
MOE_DEVICE float4 *partials_of(const pipeline_args &args, uint32_t block, uint32_t warp, uint32_t lane)
{
    const uint32_t warp_floats = PIPELINE_TILE_ROWS / PIPELINE_WARPS * args.tile_tokens;
    return reinterpret_cast<float4 *>(args.partials + (block * PIPELINE_WARPS + warp) * warp_floats) + lane;
}

MOE_DEVICE void announce_partials(const pipeline_args &args, uint32_t warp, uint32_t lane)
{
    __syncwarp();
    if (lane == 0)
        store_release(args.flags + blockIdx.x * PIPELINE_WARPS + warp, 1);
}

MOE_DEVICE void wait_for_partials(const pipeline_args &args, const job &j, uint32_t warp, uint32_t lane)
{
    static_assert(PIPELINE_MAX_PARTS <= 32, "a lane for each contributor");
    if (j.first_contributor + lane < blockIdx.x) {
        uint32_t *flag = args.flags + (j.first_contributor + lane) * PIPELINE_WARPS + warp;
        while (load_acquire(flag) == 0) {
        }
        *flag = 0;
    }
    __syncwarp();
}
