// A grouped GEMM's shared memory: its latest jobs, and a ring of stages. A stage holds one chunk of one job: first its
// tokens, swizzled as wgmma_descriptor says, and then its weights, in a form that is the kernel's own business. The
// loading and the multiplying warps meet only at a stage's two barriers, so loads run ahead across jobs. A stage with
// nothing in it follows the last job.
//
// Rows that a job lacks keep whatever was there. They reach only sums that are never stored.
#pragma once

#include "common/cuda/schedule.cuh"

constexpr uint32_t token_loader_threads = 64;

extern __shared__ __align__(1024) uint8_t pipeline_memory[];

// A block's jobs in order, as its scheduler leaves them. Each has two barriers at which the scheduler's lanes arrive,
// and one at which the multiplying warps do.
struct job_list {
    static constexpr uint32_t kept = 16, job_bytes = 48; // the scheduler is at most 4 jobs more than the stages ahead
    static constexpr uint32_t known = 16, input_ready = 24, stored = 32;
    static_assert(kept >= PIPELINE_MAX_STAGES + 4 && kept * job_bytes < PIPELINE_JOBS_BYTES, "room for the jobs");
    uint32_t address = nearly_done() - job_bytes;
    uint32_t parity = 1;

    // The loader of weights arrives here once for each job. It lies just after the jobs.
    static MOE_DEVICE uint32_t nearly_done()
    {
        return shared_address(pipeline_memory) + kept * job_bytes;
    }

    MOE_DEVICE void advance()
    {
        address += job_bytes;
        if (address % PIPELINE_JOBS_BYTES == kept * job_bytes) {
            address -= kept * job_bytes;
            parity ^= 1;
        }
    }

    MOE_DEVICE job next_once(uint32_t barrier)
    {
        advance();
        barrier_wait(address + barrier, parity);
        return current();
    }

    MOE_DEVICE void mark_stored() const
    {
        barrier_arrive(address + stored);
    }

    // Asking again costs a few instructions, which is less than the registers to remember.
    MOE_DEVICE job current() const
    {
        uint32_t w[4];
        load_shared_16(w, address);
        return unpack_job({w[0], w[1], uniform(w[2]), uniform(w[3])}); // the two that steer branches
    }
};

// The barriers are 16 bytes at `BarriersAt` from the start of the weights.
template <uint32_t BarriersAt>
struct ring {
    static constexpr uint32_t empty_at = BarriersAt + 8;
    const pipeline_args &args;
    uint32_t weights; // the address of the current stage's
    uint32_t parity = 0;

    static MOE_DEVICE uint32_t base()
    {
        return shared_address(pipeline_memory) + PIPELINE_JOBS_BYTES;
    }
    MOE_DEVICE explicit ring(const pipeline_args &a) : args(a), weights(base() + a.tile_tokens * PIPELINE_TOKEN_BYTES)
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
        return weights + empty_at;
    }
    MOE_DEVICE void advance()
    {
        weights += args.stage_bytes;
        if (weights >= base() + args.ring_bytes) {
            weights -= args.ring_bytes;
            parity ^= 1;
        }
    }

    // The whole block calls this first.
    MOE_DEVICE void start() const
    {
        if (threadIdx.x < args.stages) {
            const uint32_t offset = threadIdx.x * args.stage_bytes;
            barrier_init(full() + offset, token_loader_threads + (MOE_TMA ? 1 : 32));
            // Every lane arrives. That is as fast as one for the warp, and racecheck can follow it.
            barrier_init(empty() + offset, 32 * PIPELINE_WARPS);
            fence_async_proxy();
        }
        if (threadIdx.x < job_list::kept) {
            const uint32_t at = shared_address(pipeline_memory) + threadIdx.x * job_list::job_bytes;
            barrier_init(at + job_list::known, 32);
            barrier_init(at + job_list::input_ready, 32);
            barrier_init(at + job_list::stored, 32 * PIPELINE_WARPS);
        }
        if (threadIdx.x == 0)
            barrier_init(job_list::nearly_done(), 32);
        __syncthreads();
        if (args.follows_sort)
            wait_for_previous_kernel();
        let_next_kernel_start();
    }

    // For the multiplying warps. It returns once the job's first stage is full, and so all its input is there.
    MOE_DEVICE bool next_job(job_list &jobs, job &j) const
    {
        barrier_wait(full(), parity);
        jobs.advance();
        j = jobs.current();
        if (j.rows == 0)
            barrier_arrive(empty());
        return j.rows != 0;
    }
};
